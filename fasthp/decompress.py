"""`python -m fasthp.decompress`."""

from fasthp.cli.decompress import main

if __name__ == "__main__":
    main()
