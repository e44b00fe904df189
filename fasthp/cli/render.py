"""Write a model's map as FITS, NetCDF, Zarr or a picture: by default on its input's grid, with its metadata."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fasthp.cli.parser import Parser, assignment, lists_by_name
from fasthp.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from fasthp.field import Field
    from fasthp.io.source import Source


VIEW = "nside", "shape", "window", "time", "fill_gaps", "pixels"
UNCERTAINTY = "realisation", "errors", "spectrum"
NO_GAPS = "--fill-gaps: the model's input had no gaps; to fill a mask, fit with --mask"


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("render", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a model that `fasthp fit` wrote")
    parser.add_output("the map: .fits, .fits.gz, .nc, .zarr or .png")
    grid = parser.add_mutually_exclusive_group().add_argument
    grid("--nside", type=int, metavar="N", help="sample the field at the pixel centres of this Nside")
    grid("--shape", type=int, nargs=2, metavar=("NLAT", "NLON"), help="or on a latitude-longitude grid")
    grid("--like", metavar="FILE", help="or on another map's grid, and at its times if it has any")
    add = parser.add_argument
    add("--window", type=float, nargs=4, metavar=("LON0", "LON1", "LAT0", "LAT1"), help="only this box, in degrees")
    add("--time", nargs="+", metavar="T", help="dates, or numbers in the series' own unit (default: its steps)")
    add("--select", action="append", type=assignment, metavar="DIM=V,...", help="such as level=725 (default: all)")
    add("--pixels", choices=["points", "means"], help="centres, or means over pixels (default on a coarser grid)")
    add("--fill-gaps", action="store_true", help="predict where the input was missing or masked")
    add("--realisation", type=int, metavar="SEED", help="with --fill-gaps: a random draw that agrees with the data")
    add("--errors", action="store_true", help="add NAME_STD, the standard error of each value")
    add("--spectrum", metavar="FILE", help="C_l for those two, as healpy reads it (default: estimated from the map)")
    add("--device", metavar="cpu|cuda[:N]", help="default: the GPU if there is one")
    parser.run(_render, argv)


def _render(arguments: argparse.Namespace) -> None:
    from fasthp.io.files import check_output, format_size, size_on_disk
    from fasthp.io.inputs import open_grid
    from fasthp.io.writers import check_format, write_map

    check_format(arguments.output)
    inputs = filter(None, [arguments.model, arguments.like, arguments.spectrum])
    check_output(arguments.output, overwrite=arguments.overwrite, inputs=inputs)
    like = open_grid(arguments.like) if arguments.like else None

    from fasthp.field import load_field

    field = load_field(arguments.model, arguments.device)
    options = {name: getattr(arguments, name) for name in VIEW}
    options.update(like=like, select=_selection(field, arguments))
    _check_times(field.as_source(**options), field, arguments.fill_gaps)
    source = field.as_source(**options, **{name: getattr(arguments, name) for name in UNCERTAINTY}, progress=True)
    if arguments.fill_gaps and not field.has_gaps:
        print(NO_GAPS)
    write_map(source, arguments.output, progress=True)
    size, steps = format_size(size_on_disk(arguments.output)), f", {source.info.steps} steps" * (source.info.steps > 1)
    print(f"wrote {arguments.output}: {source.info.grid}{steps}, {size} ({field.model.backend.name} back end)")


def _selection(field: "Field", arguments: argparse.Namespace) -> dict[str, list[str]]:
    from fasthp.models.axes import outside, read_choice, span_of

    select = lists_by_name("--select", arguments.select)
    for number, wanted in read_choice(field.info, select).items():
        axis = field.info.axes[number]
        _tell_outside(outside(axis, wanted), axis.name, "axis", span_of(axis), arguments.fill_gaps)
    return select


def _tell_outside(outside: "np.ndarray", name: str, whole: str, span: str, fill_gaps: bool) -> None:
    if outside.all() and not fill_gaps:
        raise InputError(f"no {name} asked for lies in the model's {whole}, which runs {span}")
    if outside.any():
        fate = "repeat its ends" if fill_gaps else "are missing"
        print(f"{outside.sum()} of the {name}s lie outside the {whole}, {span}, and so {fate}")


def _check_times(source: "Source", field: "Field", fill_gaps: bool) -> None:
    import numpy as np

    from fasthp.io.times import format_time

    if (own := field.info.times) and source.info.times and source.info.times != own:
        times = np.array(source.info.times.values)
        span = "from {} to {}".format(*(format_time(own.values[end], own) for end in (0, -1)))
        _tell_outside((times < own.values[0]) | (times > own.values[-1]), "time", "series", span, fill_gaps)
