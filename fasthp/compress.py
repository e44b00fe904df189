"""`python -m fasthp.compress`."""

from fasthp.cli.compress import main

if __name__ == "__main__":
    main()
