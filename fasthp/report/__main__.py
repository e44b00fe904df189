"""`python -m fasthp.report`."""

from fasthp.cli.report import main

if __name__ == "__main__":
    main()
