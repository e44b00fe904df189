"""Describe a map or a model."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fasthp.cli import Parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("info", __doc__)
    parser.add_argument("file", metavar="FILE", help="a FITS file, a Zarr store or a model")
    parser.run(_info, argv)


def _info(arguments: argparse.Namespace) -> None:
    if _is_safetensors(Path(arguments.file)):
        from fasthp.models.description import describe
    else:
        from fasthp.io.inputs import describe
    print(*describe(arguments.file), sep="\n")


def _is_safetensors(path: Path) -> bool:
    """Such a file starts with eight bytes of length and then JSON, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


if __name__ == "__main__":
    main()
