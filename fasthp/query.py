"""`python -m fasthp.query`."""

from fasthp.cli.query import main

if __name__ == "__main__":
    main()
