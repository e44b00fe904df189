"""A file that is open in the app: what can be chosen of it, and its values at any pixels."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from fasthp.codec.reader import is_compressed, open_compressed
from fasthp.errors import InputError
from fasthp.evaluation.metrics import measure
from fasthp.field import Field, load_field
from fasthp.fitting.plan import reading_threads
from fasthp.io.files import is_model, naming
from fasthp.io.inputs import find_stored_maps, open_data
from fasthp.io.source import MapInfo, Source
from fasthp.io.table import StoredMap
from fasthp.io.times import format_time
from fasthp.ops.geometry import Pixels
from fasthp.report.views import Locator
from fasthp.sphere.grids import TILE, tile_count

MOST_HELD_BYTES = 1 << 29  # of one step
SAMPLED = 1 << 15  # pixels, from which colours and live errors are worked out
MOST_OFFERED = 1000  # values of a dimension

Values = Field | Source


@dataclass(frozen=True)
class Choice:
    """What the user has chosen in the page."""

    file: str | None = None  # None is the demo sky
    field: int = 0  # in the menu
    nest: bool | None = None
    select: tuple[tuple[str, str], ...] = ()
    mask: str | None = None  # a column's name
    mask_file: str | None = None


class FieldOption(NamedTuple):
    label: str
    stored: StoredMap
    fields: list[str | int]


class Opened:
    """A map that can be fitted, or else a model or a compressed file, which has no `original`."""

    def __init__(self, choice: Choice, path: str | Path, mask_path: Path | None, device: torch.device) -> None:
        self.choice, self.path, self.name = choice, path, choice.file or Path(path).name
        self.inputs = [path] if mask_path is None else [path, mask_path]
        self.keywords: dict[str, Any] = {}  # of `open_data`
        self.menus: dict[str, Any] = {"fields": [], "masks": [], "dimensions": []}
        self.original: Source | None = None
        if is_model(path) or is_compressed(path):
            self.values = open_result(Path(path), device)
        else:
            self.values = self.original = self._open(mask_path)
        self.info = self.values.info
        source = self.values.on(self.info.grid) if isinstance(self.values, Field) else self.values
        self.locator = Locator(source.at(0))
        self.pixels = _some_pixels(source)
        self.sample = values_at(self.values, self.pixels, 0)  # [columns, pixels]

    @cached_property
    def deviations(self) -> np.ndarray:
        """Each column's standard deviation, or 1 if it has none."""
        return np.array([errors.std if errors.std > 0 else 1.0 for errors in map(measure, self.sample, self.sample)])

    @cached_property
    def counts(self) -> np.ndarray:
        """Each column's valid values, if all steps have as many as the first."""
        assert self.original is not None
        return self.info.steps * held_step(self.original, 0).counts

    @cached_property
    def value_bytes(self) -> int:
        return int(self.counts @ [np.dtype(column.dtype).itemsize for column in self.info.columns])

    def overall(self, rmses: Sequence[float] | np.ndarray) -> float:
        """Return one error for all columns: a single one's own, or else their RMS in standard deviations."""
        shares = np.ma.masked_invalid(rmses / self.deviations)
        return rmses[0] if len(rmses) == 1 else float(np.ma.filled(np.ma.mean(shares**2), np.nan)) ** 0.5

    def _open(self, mask_path: Path | None) -> Source:
        choice = self.choice
        with naming(self.name):
            maps = find_stored_maps(self.path)
            options = _field_options(maps)
        if choice.field not in range(len(options)):
            raise InputError(f"{self.name} has changed, and no longer has this field: open it again")
        _, stored, fields = options[choice.field]
        if choice.mask is not None and choice.mask not in stored.names():
            raise InputError(f"{self.name} has no column {choice.mask}")
        hdu = stored.number if len(maps) > 1 else None
        keywords: dict[str, Any] = {"field": fields, "hdu": hdu, "nest": choice.nest}
        whole = open_data(self.path, **keywords)
        keywords |= {"select": dict(choice.select) or None, "mask": choice.mask or mask_path}
        self.keywords = {name: value for name, value in keywords.items() if value is not None}
        self.menus = {
            "fields": [option.label for option in options],
            "masks": [name for name in stored.names() if name not in fields],
            "dimensions": _dimensions(whole.info),
        }
        return open_data(self.path, **self.keywords) if {"select", "mask"} & self.keywords.keys() else whole


def _field_options(maps: Sequence[StoredMap]) -> list[FieldOption]:
    """Return each field alone, and each set that can be fitted together."""
    options = []
    for stored in maps:
        names, where = stored.names(), f" ({stored.number_name} {stored.number})" * (len(maps) > 1)
        for part in stored.parts():
            places = range(len(names)) if part == names else map(names.index, part)
            # A name that repeats, or looks like a flag, is given by its place.
            fields: list[str | int] = [
                p if names.count(names[p]) > 1 or names[p][:1] == "-" else names[p] for p in places
            ]
            options += [FieldOption(name + where, stored, [field]) for name, field in zip(part, fields, strict=True)]
            options += [FieldOption(f"together: {', '.join(part)}{where}", stored, fields)] * (len(part) > 1)
    return options


def _dimensions(info: MapInfo) -> list[dict[str, Any]]:
    """Return the values of each dimension beside space, as --select takes them."""

    def offered(values: Sequence[Any]) -> Sequence[Any]:
        return values[:: -(-len(values) // MOST_OFFERED)]

    found = [(axis.name, [str(value).removesuffix(".0") for value in offered(axis.values)]) for axis in info.axes]
    if info.times is not None:
        found.append(("time", [format_time(value, info.times) for value in offered(info.times.values)]))
    return [{"name": name, "values": values} for name, values in found if not info.columns[0].title]


def _some_pixels(source: Source) -> np.ndarray:
    """Return rising pixels, drawn evenly from those that the map lists."""
    places = np.unique(np.random.default_rng(0).integers(len(source.tiles) * TILE, size=SAMPLED))
    pixels = source.tiles[places // TILE] * TILE + places % TILE
    return np.unique(shown_pixels(source, pixels[pixels < source.info.npix]))


@lru_cache(maxsize=2)
def _open_result(path: Path, device: torch.device, _: int) -> Values:
    return load_field(path, device) if is_model(path) else open_compressed(path)


def open_result(path: Path, device: torch.device) -> Values:
    """Open a model or a compressed file. The latest few stay open, unless their files change."""
    return _open_result(path, device, path.stat().st_mtime_ns)


def _stride(source: Source) -> int:
    """Of a map that is too large to hold, only every so many pixels are shown."""
    size = len(source.info.columns) * len(source.tiles) * TILE * source.info.read_dtype.itemsize
    return next(stride for stride in (1, 4, 16, 64, TILE) if size <= stride * MOST_HELD_BYTES or stride == TILE)


def shown_pixels(source: Source, pixels: np.ndarray) -> np.ndarray:
    """Return the pixels that stand for these."""
    stride = _stride(source)
    return pixels if stride == 1 else np.where(pixels < 0, pixels, pixels - pixels % stride)


class HeldStep:
    """One map in memory, from which any pixels are quickly taken."""

    def __init__(self, source: Source) -> None:
        info, self._stride = source.info, _stride(source)
        # A last row of NaN answers for the tiles that the map does not list.
        self._values = np.empty((len(info.columns), len(source.tiles) + 1, TILE // self._stride), info.read_dtype)
        self._values[:, -1] = np.nan
        self._rows = np.full(tile_count(info.npix), len(source.tiles))
        self._rows[source.tiles] = np.arange(len(source.tiles))

        def hold(block: tuple[int, int]) -> np.ndarray:
            values = source.read(*block)
            self._values[:, slice(*block)] = values[:, :, :: self._stride]
            known = (values == values).reshape(len(values), -1)
            return np.array([[np.count_nonzero(row) for row in part] for part in (known, np.diff(known))])

        with ThreadPoolExecutor(reading_threads()) as pool:
            # Of each column: its valid values, and about how often they begin or end.
            self.counts, self.run_ends = sum(pool.map(hold, source.blocks()), np.zeros((2, len(info.columns)), int))

    def at(self, pixels: np.ndarray, columns: slice) -> np.ndarray:
        places = (self._rows[pixels // TILE] * TILE + pixels % TILE) // self._stride
        return self._values.reshape(len(self._values), -1)[columns].take(places, 1)


@lru_cache(maxsize=4)
def held_step(source: Source, step: int) -> HeldStep:
    return HeldStep(source.at(step))


def values_at(
    values: Values, pixels: np.ndarray, step: int, columns: slice = slice(None), *, grid: Any = None, fill: bool = False
) -> np.ndarray:
    """Return [columns, n] at rising pixels of a map's grid. For a model that is its own, unless `grid` is given."""
    if not isinstance(values, Field):
        return held_step(values, step).at(pixels, columns)
    time = None if values.info.times is None else values.info.times.values[step]
    batches = torch.from_numpy(pixels).to(values.device).split(values.batch_size)
    with torch.no_grad():
        parts = [values.at(Pixels(grid or values.info.grid, some, 1), time, fill)[columns] for some in batches]
    return torch.cat(parts, 1).cpu().numpy()
