"""`python -m fasthp.info`."""

from fasthp.cli.info import main

if __name__ == "__main__":
    main()
