"""`fasthp COMMAND ...` runs `python -m fasthp.COMMAND ...`."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from fasthp import __version__
from fasthp.cli.parser import Parser, own_process

COMMANDS = {
    "fit": "fit a field to a map",
    "render": "write a model's map as FITS, NetCDF, Zarr or PNG",
    "query": "add a model's values to a CSV file of points",
    "compress": "compress a map under an error bound, or to a size",
    "decompress": "write a compressed map as FITS, NetCDF or Zarr",
    "info": "describe a map, a model or a compressed file",
    "report": "compare a result with its original, in an HTML page",
    "convert": "convert a FITS map to a Zarr store",
    "app": "look at maps, and watch them being fitted, in the browser",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("", "Fast neural fields on the sphere.")
    parser.add_argument("--version", action="version", version=f"fasthp {__version__}")
    parser.add_argument("command", choices=COMMANDS, help="; ".join(f"{name}: {job}" for name, job in COMMANDS.items()))
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `fasthp COMMAND --help`")
    chosen = parser.parse_args(argv)
    if argv is None:
        own_process()
    import_module(f"fasthp.cli.{chosen.command}").main(chosen.arguments)


if __name__ == "__main__":
    main()
