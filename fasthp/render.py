"""`python -m fasthp.render`."""

from fasthp.cli.render import main

if __name__ == "__main__":
    main()
