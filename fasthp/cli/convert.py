"""Convert a HEALPix FITS map to a sharded Zarr store, losslessly and in bounded memory."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser, map_choices


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("convert", __doc__)
    parser.add_argument("input", metavar="IN.fits", help="the map to read")
    parser.add_argument("output", metavar="OUT.zarr", help="the store to write")
    parser.add_map_choices("all")
    parser.add_argument("--verify", action="store_true", help="read the store back and compare every value")
    parser.add_overwrite()
    parser.run(_convert, argv)


def _convert(arguments: argparse.Namespace) -> None:
    from fasthp.io.files import format_size, size_on_disk
    from fasthp.io.table import Choices
    from fasthp.io.zarr.conversion import convert

    choices = Choices(all_fields=True, **map_choices(arguments))
    source = convert(
        arguments.input,
        arguments.output,
        choices,
        verify=arguments.verify,
        overwrite=arguments.overwrite,
        progress=True,
    )
    for note in source.notes:
        print(note)
    names = ", ".join(variable.name for variable in source.info.variables)
    size = format_size(size_on_disk(arguments.output))
    print(f"wrote {arguments.output}: Nside {source.info.nside}, {names}, {size}{', verified' * arguments.verify}")
