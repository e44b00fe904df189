"""Write a model's map as FITS, Zarr or a Mollweide picture: by default on its input's grid, with its metadata."""

import argparse
from collections.abc import Sequence

from fasthp.cli import Parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("render", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a model that `fasthp fit` wrote")
    parser.add_output("the map: .fits, .fits.gz, .zarr or .png")
    grid = parser.add_mutually_exclusive_group()
    grid.add_argument("--nside", type=int, metavar="N", help="sample the field at the pixel centres of this Nside")
    grid.add_argument("--like", metavar="FILE", help="take the Nside and the ordering from another map")
    parser.add_argument("--fill-gaps", action="store_true", help="predict where the input was missing or masked")
    parser.add_argument("--device", metavar="cpu|cuda[:N]", help="default: the GPU if there is one")
    parser.run(_render, argv)


def _render(arguments: argparse.Namespace) -> None:
    from fasthp.io.inputs import format_size, open_map, size_on_disk
    from fasthp.io.masks import check_same_frame
    from fasthp.io.outputs import check_output
    from fasthp.io.writers import check_format, write_map

    check_format(arguments.output)
    check_output(
        arguments.output, overwrite=arguments.overwrite, inputs=filter(None, [arguments.model, arguments.like])
    )
    like = open_map(arguments.like).info if arguments.like else None

    from fasthp.field import load_field

    field = load_field(arguments.model, arguments.device)
    if like is not None:
        check_same_frame(field.info, like, arguments.like)
    nside, nest = (like.nside, like.nest) if like else (arguments.nside, None)
    source = field.as_source(nside, nest=nest, fill_gaps=arguments.fill_gaps)
    write_map(source, arguments.output, progress=True)
    size = format_size(size_on_disk(arguments.output))
    print(f"wrote {arguments.output}: Nside {source.info.nside}, {size} ({field.model.backend.name} back end)")


if __name__ == "__main__":
    main()
