"""Add a model's values to a CSV file of points: lon and lat, ra and dec, or glon and glat in degrees, and for a series
time. A column named after an axis, such as level, gives the place on it; without one, each level gets a column.
"""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fasthp.cli.parser import Parser
from fasthp.cli.render import NO_GAPS
from fasthp.errors import InputError

if TYPE_CHECKING:
    from fasthp.io.points import PointsTable
    from fasthp.io.source import MapInfo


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
    from fasthp.io.masks import frame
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
    at = _places_on_axes(field.info, points)
    values = field.sample(
        lon=points.lon, lat=points.lat, time=time, at=at, frame=points.frame, fill_gaps=arguments.fill_gaps
    )
    columns = _named_columns(field.info, at, values, len(points.lon))
    write_points(points, columns, arguments.output)
    if own := frame(field.info.cards):
        names = " and ".join(points.header[points.places[role]].strip() for role in ("lon", "lat"))
        print(f"{names} were taken as {points.frame or own} coordinates; the map is in {own} ones")
    missing = int(np.isnan(list(columns.values())).any(0).sum())
    print(f"wrote {arguments.output}: {len(points.lon):,} points" + f", {missing:,} without a value" * bool(missing))


def _places_on_axes(info: "MapInfo", points: "PointsTable") -> dict[str, Any]:
    places = ((axis, place) for axis in info.axes if (place := points.column(axis.name)) is not None)
    return {
        axis.name: points.cells(place) if isinstance(axis.values[0], str) else points.numbers(place)
        for axis, place in places
    }


def _named_columns(info: "MapInfo", at: dict[str, Any], values: Any, count: int) -> dict[str, Any]:
    """Return a row of `values` for each variable, and each place on the axes that it has and the points do not."""
    whole = [number for number, axis in enumerate(info.axes) if axis.name not in at]
    cubes = values.reshape(len(info.variables), *(len(info.axes[number].values) for number in whole), count)
    columns = {}
    for variable, cube in zip(info.variables, cubes, strict=True):
        for column in (info.columns[place] for place in variable.columns):
            places = [(number, place) for number in whole if (place := column.places[number]) is not None]
            label = " ".join([variable.name, *(info.axes[number].label(place) for number, place in places)])
            columns[(not at and column.title) or label] = cube[tuple(column.places[number] or 0 for number in whole)]
    return columns
