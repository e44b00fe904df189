"""`python -m fasthp.convert`."""

from fasthp.cli.convert import main

if __name__ == "__main__":
    main()
