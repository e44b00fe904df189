"""Add a model's values to a CSV file of points, with columns lon and lat in degrees and, for a series, time."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser
from fasthp.cli.render import NO_GAPS
from fasthp.errors import InputError


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("query", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a model that `fasthp fit` wrote")
    parser.add_argument("--points", required=True, metavar="IN.csv", help="other columns pass through")
    parser.add_output("the points with a column for each field")
    parser.add_argument("--time", metavar="T", help="for a series: one time for points that have none")
    parser.add_argument("--fill-gaps", action="store_true", help="predict where the input was missing or masked")
    parser.add_argument("--device", metavar="cpu|cuda[:N]", help="default: the GPU if there is one")
    parser.run(_query, argv)


def _query(arguments: argparse.Namespace) -> None:
    import numpy as np

    from fasthp.io.files import check_output
    from fasthp.io.points import read_points, write_points

    check_output(arguments.output, overwrite=arguments.overwrite, inputs=[arguments.model, arguments.points])
    points = read_points(arguments.points)

    from fasthp.field import load_field

    field, time = load_field(arguments.model, arguments.device), arguments.time
    if field.info.times is not None and (time is None) == (points.time is None):
        raise InputError(f"the model is a series: give either --time, or {arguments.points} a column named time")
    if field.info.times is not None and time is None:
        time = points.time
    if arguments.fill_gaps and not field.has_gaps:
        print(NO_GAPS)
    values = field.sample(lon=points.lon, lat=points.lat, time=time, fill_gaps=arguments.fill_gaps)
    values = values.reshape(len(field.info.columns), len(points.lon))
    write_points(points, {c.name: row for c, row in zip(field.info.columns, values, strict=True)}, arguments.output)
    missing = int(np.isnan(values).any(0).sum())
    print(f"wrote {arguments.output}: {len(points.lon):,} points" + f", {missing:,} without a value" * bool(missing))
