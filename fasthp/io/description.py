"""The lines with which `fasthp info` describes a map."""

from fasthp.io.choices import Choices, UnknownOrderingError
from fasthp.io.map_info import MapInfo
from fasthp.io.ordering import ordering_name
from fasthp.io.source import Source
from fasthp.io.table import StoredMap, TableMap
from fasthp.io.times import describe_times
from fasthp.sphere.grids import Healpix, LatLon


def describe_map(stored: StoredMap) -> list[str]:
    names, lines = stored.names(), []
    for part in stored.parts():
        # Names may repeat in a FITS table, which is all one part.
        places = list(range(len(names))) if part == names else [names.index(name) for name in part]
        source, ordered = open_anyhow(stored, places)
        info, width = source.info, max(map(len, part))
        title = "map" if stored.number is None else f"{stored.number_name} {stored.number}"
        lines.append(f"{title}: {', '.join(_facts(source, ordered))}")
        lines += [f"  {note}" for note in (*source.notes, *_time_facts(info), *stored.extra_dimensions(part[0]))]
        for place, column in zip(places, info.columns, strict=True):
            lines.append(f"  {place:>2}  {column.name:<{width}}  {column.dtype:<7}  {column.unit}".rstrip())
    return ["".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line) for line in lines]


def open_anyhow(stored: StoredMap, places: list[int]) -> tuple[Source, bool]:
    """Open columns with no choice from the user, and say whether the ordering is the file's own."""
    try:
        return stored.open(Choices(places, first_of_each=True)), True
    except UnknownOrderingError:  # any ordering will do to learn the rest
        return stored.open(Choices(places, ordering="ring", first_of_each=True)), False


def _facts(source: Source, ordered: bool) -> list[str]:
    info, grid = source.info, source.info.grid
    if isinstance(grid, Healpix):
        first = source.at(0)
        listed = f"{first.listed_count:,} of " if info.partial and isinstance(first, TableMap) else ""
        ordering = ordering_name(grid.nest) if ordered else "ordering not stated"
        return [
            str(grid),
            ordering,
            f"frame {info.cards.get('COORDSYS', 'not stated')}",
            f"{listed}{grid.size:,} pixels",
        ]
    if isinstance(grid, LatLon):
        east = grid.west + grid.step * (grid.count - 1)
        return [
            str(grid),
            f"latitude {grid.lats[-1]:g} to {grid.lats[0]:g}",
            f"longitude {grid.west:g} to {east:g}{'' if grid.period else ' (regional)'}",
            *["cell means"] * grid.means,
        ]
    return [str(grid)]


def _time_facts(info: MapInfo) -> list[str]:
    if info.times is None:
        return []
    calendar = "" if info.times.calendar == "standard" else f", {info.times.calendar} calendar"
    return [f"time: {describe_times(info.times)} ({info.times.units or 'no unit'}{calendar})"]
