"""The maps that guide a fit: opening them, and reading them at the cells of its grid."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.field import Field
from fasthp.fitting.settings import MOST_POINT_CELLS, Settings, finest_level, spacing
from fasthp.io.files import naming
from fasthp.io.inputs import open_data, split_field
from fasthp.io.masks import check_same_frame
from fasthp.io.source import MapInfo, Source, at_steps, require_values
from fasthp.io.times import convert_times, describe_times
from fasthp.kernels.operands import Directions
from fasthp.priors.gaps import first_guess
from fasthp.priors.smoothness import Tick
from fasthp.priors.upsampling import cell_means
from fasthp.sphere.grids import MAX_NSIDE, MAX_SIDE, TILE, Healpix, Scattered
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels, count_cells

MAX_GUIDES = 8
MOST_PARTS, MOST_PLACES = 8, 1 << 26  # at which a finer guide is read: each way in a cell, and in all
A_VALUE = 24  # bytes
SAME_TIME = 1e-3  # of a step

FitSource = Callable[[Source, Settings], Field]


class Guides:
    def __init__(self, source: Source, settings: Settings, fit: FitSource) -> None:
        """`fit` makes a guide into a field, which can be read anywhere."""
        own = Settings(device=settings.device, deterministic=settings.deterministic, max_memory=settings.max_memory)
        self._source = source
        self._guides = [
            _Guide(_open(item, source.info), source.info, lambda map: fit(map, own)) for item in settings.guide
        ]
        self.count = sum(len(guide.source.info.columns) for guide in self._guides)
        if self.count > MAX_GUIDES:
            raise InputError(f"{self.count} guides are past the limit of {MAX_GUIDES}, where each level counts as one")
        self.spacing = min(spacing(guide.source.info.grid) for guide in self._guides)
        self.timed = any(guide.places is not None for guide in self._guides)

    @property
    def held_bytes(self) -> int:
        """Of their fields, each with its spline, and two steps of one that has times."""
        values = (len(guide.source.info.columns) * len(guide.source.tiles) * TILE for guide in self._guides)
        return A_VALUE * sum(values) * (1 + self.timed)

    def suited(self, settings: Settings) -> Settings:
        """Return resolved settings in which scattered points get a grid as fine as the finest guide, within reason."""
        free = not (settings.nside_grid or settings.grid_rows or settings.max_size)
        if not (free and isinstance(self._source.info.grid, Scattered) and settings.model in ("healpix", "equirect")):
            return settings
        level = finest_level(self._source, settings)
        most = math.sqrt(MOST_POINT_CELLS / count_cells(level))
        factor = min(level.spacing / self.spacing, most)
        if factor <= 1:
            return settings
        if isinstance(level, HealpixLevels):
            return replace(settings, nside_grid=1 << math.ceil(math.log2(level.nsides[0] * factor) - 0.2))
        return replace(settings, grid_rows=min(round((level.shapes[0][0] - 1) * factor) + 1, MAX_SIDE // 2))

    def on(self, level: Levels, step: int, device: torch.device, tick: Tick) -> tuple[Tensor, Tensor]:
        """Return their values [guides, cells] at a step of the map, and the cells at which all of them have one.

        A guide that is finer than the level gives its means. Where it has a gap it is smooth, and so adds no detail.
        """
        values = torch.cat([guide.on(level, step, device, tick) for guide in self._guides])
        knowns = values == values
        for row, known in zip(values, knowns, strict=True):
            if not known.any():
                row.zero_()
            elif not known.all():
                row.copy_(first_guess(level, row, known, 0.0, tick))
        return values, knowns[knowns.any(1)].all(0)


class _Guide:
    def __init__(self, source: Source, info: MapInfo, fit: Callable[[Source], Field]) -> None:
        self.source, self.places, self._fit = source, _places(source.info, info), fit
        self._steps: Sequence[int] = ()
        self._field: Field | None = None
        self._units: Tensor | None = None  # [2, columns, 1]: an offset and a scale, the same at every step

    def on(self, level: Levels, step: int, device: torch.device, tick: Tick) -> Tensor:
        field, time = self._at(step)
        if self._units is None:
            self._units = _units(self.source).to(field.device)
        offsets, scales = self._units

        def read(points: Directions) -> Tensor:
            tick()
            return ((field.at(points, time, False) - offsets) / scales).float()

        return cell_means(read, level, _parts(level, spacing(self.source.info.grid)), device)

    def _at(self, step: int) -> tuple[Field, float | None]:
        """Return a field of the one or two steps that this one of the map needs, and the time at which to read it."""
        place, times = 0.0 if self.places is None else float(self.places[step]), self.source.info.times
        steps = sorted({math.floor(place), math.ceil(place)})
        if self._field is None or steps != self._steps:
            self._field = None
            with naming("a guide"):
                self._field = self._fit(self.source.at(steps[0]) if len(steps) == 1 else at_steps(self.source, steps))
            self._steps = steps
        if times is None or len(steps) == 1:
            return self._field, None
        return self._field, float(np.interp(place, range(len(times.values)), times.values))


def _open(item: Any, info: MapInfo) -> Source:
    if not isinstance(item, Source):
        data, fields = split_field(item) if isinstance(item, str | os.PathLike) else (item, [])
        is_array = isinstance(data, np.ndarray | Tensor)
        if is_array and not isinstance(info.grid, Healpix):
            raise InputError(
                "an array as a guide is a HEALPix map in the map's ordering: here, pass an xarray.DataArray"
            )
        with naming("a guide"):
            item = open_data(data, nest=info.nest if is_array else None, field=fields or None)
    check_same_frame(info, item.info, "a guide")
    with naming("a guide"):
        require_values(item)
    return item


def _places(guide: MapInfo, info: MapInfo) -> np.ndarray | None:
    """Return where each step of the map lies among those of a guide, or None for a guide that is one map."""
    if guide.times is None or guide.steps == 1:
        return None
    if info.times is None:
        raise InputError("a guide has times, and the map has none: give one step of the guide")
    with naming("a guide"):
        wanted, knots = convert_times(info.times, guide.times), np.array(guide.times.values)
    slack = SAME_TIME * np.diff(knots).min()
    if wanted.min() < knots[0] - slack or wanted.max() > knots[-1] + slack:
        raise InputError(f"a guide has {describe_times(guide.times)}, which do not span the map's times")
    places = np.interp(wanted, knots, range(len(knots)))
    return np.where(np.abs(places - places.round()) < SAME_TIME, places.round(), places)


def _units(source: Source) -> Tensor:
    """Return an offset and a scale [2, columns, 1] with which float32 keeps a guide's detail, in any unit."""
    first = source.at(0)
    some = np.concatenate([first.read(*block)[:, :, ::61] for block in first.blocks()], 1).astype(np.float64)
    values = torch.from_numpy(some).flatten(1)
    offsets = values.nanmedian(1, keepdim=True).values.nan_to_num(0.0)
    scales = (values - offsets).abs().nan_to_num(0.0).amax(1, keepdim=True)
    return torch.stack([offsets, scales.where(scales > 0, 1.0)])


def _parts(level: Levels, spacing: float) -> int:
    if isinstance(level, EquirectLevels):
        most = 1 if level.thinned else MAX_SIDE // max(level.shapes[0])
    else:
        most = MAX_NSIDE // level.nsides[0]
    return max(min(round(level.spacing / spacing), MOST_PARTS, most, math.isqrt(MOST_PLACES // count_cells(level))), 1)
