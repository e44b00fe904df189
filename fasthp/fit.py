"""`python -m fasthp.fit`."""

from fasthp.cli.fit import main

if __name__ == "__main__":
    main()
