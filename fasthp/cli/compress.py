"""Compress a map or a series into a .fhz file, under a bound on every value's error or to a given size."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser, map_choices
from fasthp.codec.request import Request


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("compress", __doc__)
    parser.add_argument("input", metavar="INPUT", help="a FITS, NetCDF or GRIB file, or a Zarr store")
    parser.add_output("the compressed file, by custom NAME.fhz")
    aim = parser.add_mutually_exclusive_group()
    aim.add_argument(
        "--max-error",
        type=bounds,
        metavar="E[,E...]",
        help="in the field's unit, for all fields or for each, in order or as NAME=E; 0 is lossless"
        " (default: 1%% of the local spread)",
    )
    aim.add_argument(
        "--max-relative-error",
        type=bounds,
        metavar="R[,R...]",
        help="each value within R times its own size, for all fields or for each",
    )
    aim.add_argument("--bpp", type=float, metavar="B", help="bits for each pixel of each field, the whole file counted")
    parser.add_argument(
        "--effort",
        type=int,
        choices=[1, 2, 3],
        default=Request.effort,
        help="more is slower, and gives a slightly smaller file (default: %(default)s)",
    )
    parser.add_argument("--lossy-integers", action="store_true", help="by default, integer fields stay exact")
    parser.add_map_choices("all")
    parser.run(_compress, argv)


def bounds(text: str) -> list[float] | dict[str, float]:
    parts = text.split(",")
    if "=" not in text:
        return [float(part) for part in parts]
    named = {name.strip(): float(bound) for name, bound in (part.rsplit("=", 1) for part in parts)}
    if len(named) < len(parts):
        raise argparse.ArgumentTypeError("a field is named twice")
    return named


def _compress(arguments: argparse.Namespace) -> None:
    from fasthp.io.files import check_output, format_size
    from fasthp.io.inputs import open_map

    request = Request(
        arguments.max_error, arguments.bpp, arguments.effort, arguments.lossy_integers, arguments.max_relative_error
    )
    check_output(arguments.output, overwrite=arguments.overwrite, inputs=[arguments.input])
    source = open_map(arguments.input, all_fields=True, **map_choices(arguments))

    from fasthp.codec.writer import compress_source

    result = compress_source(source, arguments.output, request, progress=True)
    print(*source.notes, *result.lines(), sep="\n")
    print(f"wrote {arguments.output}: {format_size(result.size)}, {result.bits_per_pixel:.3g} bits a pixel")
