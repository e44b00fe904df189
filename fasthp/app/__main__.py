"""`python -m fasthp.app`."""

from fasthp.cli.app import main

if __name__ == "__main__":
    main()
