"""Write the map in a .fhz file, on its input's own grid and with its mask and metadata."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("decompress", __doc__)
    parser.add_argument("input", metavar="IN.fhz", help="a file that `fasthp compress` wrote")
    parser.add_output("the map: .fits, .fits.gz, .nc, .zarr or .png")
    parser.add_argument("--time", nargs="+", metavar="T", help="only these steps: ISO dates, or the axis's numbers")
    parser.run(_decompress, argv)


def _decompress(arguments: argparse.Namespace) -> None:
    from fasthp.codec.extensions import describe_extensions
    from fasthp.codec.maps import decompress_file
    from fasthp.io.files import format_size, size_on_disk
    from fasthp.io.writers import check_format

    output = arguments.output
    source = decompress_file(arguments.input, output, time=arguments.time, overwrite=arguments.overwrite, progress=True)
    if source.extensions and not check_format(output).startswith(".fits"):
        print(f"left out, as only FITS holds them: {describe_extensions(source.extensions)}")
    info = source.info
    steps = f", {info.steps:,} steps" * (info.steps > 1)
    print(f"wrote {output}: {info.grid}{steps}, {format_size(size_on_disk(output))}")
