"""A fitted field: a model that answers in the unit, and with the gaps, of the map that it was fitted to."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.files import check_output
from fasthp.io.source import MapInfo, Series, Source, all_tiles, check_grid
from fasthp.io.targets import Window, target_grid
from fasthp.kernels.operands import Directions
from fasthp.models.coverage import known_between
from fasthp.models.file import Contents, parse, read_model, serialise, write_model
from fasthp.models.predictor import Time
from fasthp.ops.backend import resolve_device
from fasthp.ops.geometry import Pixels, Points, as_angles, check_colatitude
from fasthp.sphere.grids import TILE, Grid, Healpix, same_pixels, tile_count
from fasthp.summary import Summary

if TYPE_CHECKING:
    import xarray


AngleLike = ArrayLike | Tensor | None


class Field:
    """Made by `fit_field` and `load_field`. With several columns, every result has a leading axis for them."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.training, self.model = contents, contents.training, contents.predictor.keyframes[0].model
        self.summary: Summary | None = None  # the errors and speed, straight after a fit
        self._coverages = [coverage.to(self.device) for coverage in contents.coverages]
        self._has_gaps = not all(coverage.complete for coverage in self._coverages)
        self._dtype = torch.float32 if self.info.read_dtype == np.float32 else torch.float64

    @property
    def info(self) -> MapInfo:
        """The input's grid, times, columns, units and metadata."""
        return self.contents.info

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def parameters(self) -> int:
        return self.contents.parameters

    def to(self, device: str | torch.device) -> "Field":
        """Return a copy on `device`."""
        return Field(parse(*serialise(self.contents), resolve_device(device)))

    def save(self, path: str | Path) -> None:
        """Write the model file. An earlier file there is replaced, once the new one is whole."""
        check_output(path, overwrite=True)
        write_model(self.contents, path)

    def sample(
        self,
        *,
        lon: AngleLike = None,
        lat: AngleLike = None,
        theta: AngleLike = None,
        phi: AngleLike = None,
        time: Any = None,
        fill_gaps: bool = False,
    ) -> Any:
        """Return the field at `lon` and `lat` in degrees, or at colatitude `theta` and longitude `phi` in radians.

        A series also needs `time`: dates, or numbers in its own unit. Arrays give an array. Tensors give a tensor on
        their device, differentiable in the angles. The result is NaN for a NaN coordinate and, unless `fill_gaps`,
        where the input had no value.
        """
        given = next((angle for angle in (lon, lat, theta, phi) if isinstance(angle, Tensor)), None)
        home = torch.device("cpu") if given is None else given.device
        coordinates = [*_directions(lon, lat, theta, phi, home)]
        check_colatitude(coordinates[0])
        if time is not None:
            coordinates = [*torch.broadcast_tensors(*coordinates, as_angles(self.times(time), coordinates[0], home)[0])]
        elif self.info.steps > 1:
            raise InputError(f"this field is a series of {self.info.steps} steps: say when, with time=")
        pieces = zip(*(array.flatten().split(self.model.batch_size) for array in coordinates), strict=True)
        values = torch.cat([self._at_directions(piece, fill_gaps).to(home) for piece in pieces], 1)
        values = values.view(len(values), *coordinates[0].shape).squeeze(0)
        return values.numpy()[()] if given is None else values

    def render(
        self,
        nside: int | None = None,
        *,
        nest: bool | None = None,
        shape: Sequence[int] | None = None,
        window: Window | None = None,
        time: Any = None,
        fill_gaps: bool = False,
    ) -> np.ndarray:
        """Return the field at the pixels of a map: by default on the input's grid, in its order and at its times."""
        grid = target_grid(self.info.grid, nside, nest, shape, window)
        values = self._render(grid, time, fill_gaps, torch.device("cpu")).numpy()
        return values if isinstance(grid, Healpix) else in_user_order(replace(self.info, grid=grid), values)

    def render_tensor(
        self, nside: int | None = None, *, nest: bool | None = None, time: Any = None, fill_gaps: bool = False
    ) -> Tensor:
        """As `render`, into a tensor on the field's device. A latitude-longitude map starts in the north-west."""
        grid = target_grid(self.info.grid, nside, nest)
        values = self._render(grid, time, fill_gaps, self.device)
        return values if isinstance(grid, Healpix) else values.unflatten(-1, grid.shape)

    def as_source(
        self, nside: int | None = None, *, time: Any = None, fill_gaps: bool = False, **target: Any
    ) -> Source:
        """As `render`, as a map that is rendered piece by piece as it is read."""
        grid = target_grid(self.info.grid, nside, **target)
        return self.on(grid, None if time is None else np.unique(self.times(time)), fill_gaps=fill_gaps)

    def to_xarray(self, nside: int | None = None, **options: Any) -> "xarray.Dataset":
        """As `render`, with coordinates and the input's attributes."""
        from fasthp.io.cf.xarray_writer import to_dataset

        return to_dataset(self.as_source(nside, **options))

    def on(self, grid: Grid, times: ArrayLike | None = None, *, fill_gaps: bool = False) -> Source:
        """As `as_source`, for any grid and for rising `times` in the field's own unit."""
        check_grid(grid)
        columns = tuple(replace(column, dtype=column.float_dtype.name) for column in self.info.columns)
        partial = self.info.partial and isinstance(grid, Healpix) and not fill_gaps
        info = replace(self.info, grid=grid, columns=columns, partial=partial, times=None)
        tiles = all_tiles(grid.size)
        if partial:
            tiles = np.unique(np.concatenate([coverage.tiles(info.nside) for coverage in self._coverages]))
        if self.info.times is None:
            return _Rendering(self, info, tiles, None, fill_gaps)
        if times is not None and not np.isfinite(times).all():
            raise InputError("a map's time must be a date or a finite number")
        steps = self.info.times if times is None else replace(self.info.times, values=tuple(np.ravel(times).tolist()))
        return Series(
            replace(info, times=steps), tiles, lambda step: _Rendering(self, info, tiles, steps.values[step], fill_gaps)
        )

    def times(self, time: Any) -> np.ndarray:
        """Return dates or numbers as numbers in the unit of the field's own times."""
        from fasthp.io.times import parse_times

        if self.info.times is None:
            raise InputError("this field was fitted to a single map, so it takes no time")
        return parse_times(time.numpy(force=True) if isinstance(time, Tensor) else time, self.info.times)

    def _render(self, grid: Grid, time: Any, fill_gaps: bool, device: torch.device) -> Tensor:
        own = np.array(self.info.times.values if self.info.times else None)
        times = own if time is None else np.asarray(self.times(time))
        tiles, size = torch.arange(tile_count(grid.size), device=self.device), self.model.batch_size
        values = torch.empty((len(self.info.columns), times.size, grid.size), dtype=self._dtype, device=device)
        for step, moment in enumerate(times.ravel().tolist()):
            for piece, out in zip(tiles.split(size // TILE), values[:, step].split(size, 1), strict=True):
                pixels = Pixels(grid, piece, TILE, ring_order=isinstance(grid, Healpix) and not grid.nest)
                out.copy_(self._at(pixels, moment, fill_gaps)[:, : out.shape[1]])
        return values.view(len(values), *times.shape, grid.size).squeeze(0)

    def _at_directions(self, coordinates: Sequence[Tensor], fill_gaps: bool) -> Tensor:
        coordinates = [coordinate.to(self.device) for coordinate in coordinates]
        finite = sum(coordinates[1:], coordinates[0]).isfinite()
        theta, phi, *time = (coordinate.where(finite, 0.0) for coordinate in coordinates)
        return self._at(Directions(theta, phi), time[0] if time else None, fill_gaps).where(finite, math.nan)

    def _at(self, points: Points, time: Time, fill_gaps: bool) -> Tensor:
        # An upsampled model gives its own map back as it came, which for HEALPix is as means.
        own_grid = isinstance(points, Pixels) and same_pixels(points.grid, self.info.grid)
        values = self.contents.predictor.values(points, time, detail=not own_grid).to(self._dtype)
        if fill_gaps or not (self._has_gaps or self.info.times):
            return values
        if self.info.times is None or time is None:
            return values.where(self._coverages[0].at(points), math.nan)
        return values.where(known_between(self._coverages, self.info.times.values, points, time), math.nan)


class _Rendering(Source):
    def __init__(self, field: Field, info: MapInfo, tiles: np.ndarray, time: float | None, fill_gaps: bool) -> None:
        self.info, self.tiles, self._field, self._time, self._fill_gaps = info, tiles, field, time, fill_gaps

    def read(self, start: int, stop: int) -> np.ndarray:
        pixels = Pixels(self.info.grid, torch.tensor(self.tiles[start:stop], device=self._field.device), TILE)
        values = self._field._at(pixels, self._time, self._fill_gaps).cpu().numpy()
        values = values.reshape(len(values), -1, TILE)
        values[:, -1, self.info.npix - self.tiles[stop - 1] * TILE :] = np.nan
        return values


def load_field(path: str | Path, device: str | torch.device | None = None) -> Field:
    """Read a model file, onto the GPU if there is one and `device` does not say otherwise."""
    return Field(read_model(path, resolve_device(device)))


def _directions(
    lon: AngleLike, lat: AngleLike, theta: AngleLike, phi: AngleLike, device: torch.device
) -> tuple[Tensor, Tensor]:
    if lon is not None and lat is not None and theta is None and phi is None:
        lon, lat = as_angles(lon, lat, device)
        return torch.deg2rad(90 - lat), torch.deg2rad(lon)
    if theta is not None and phi is not None and lon is None and lat is None:
        return as_angles(theta, phi, device)
    raise InputError("give either lon and lat, in degrees, or theta and phi, in radians")
