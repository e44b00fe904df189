"""A fitted field: a model that answers in the unit, and with the gaps, of the map that it was fitted to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.files import check_output
from fasthp.io.meaning import Meaning
from fasthp.io.source import MapInfo, Series, Source, all_tiles, check_grid
from fasthp.io.targets import Window, target_grid
from fasthp.kernels.operands import Directions
from fasthp.models.coverage import known_between, own_pixels
from fasthp.models.file import Contents, parse, read_model, serialise, write_model
from fasthp.models.model import Time
from fasthp.ops.backend import resolve_device
from fasthp.ops.geometry import Pixels, Points, as_angles, check_colatitude
from fasthp.regridding import are_means, covers, pixel_means, solid_angles
from fasthp.sphere.grids import TILE, Grid, Healpix, Scattered, same_pixels, tile_count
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
        self._verbatim = {column: kept.to(self.device) for column, kept in contents.verbatim.items()}
        self.has_gaps = not all(coverage.complete for coverage in self._coverages)
        self.dtype = torch.float32 if self.info.read_dtype == np.float32 else torch.float64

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
        pixels: str | None = None,
    ) -> np.ndarray:
        """Return the field at the pixels of a map: by default on the input's grid, in its order and at its times.

        `pixels` is "points" for the value at each centre, or "means": the default on a grid coarser than the input.
        """
        grid = target_grid(self.info.grid, nside, nest, shape, window)
        values = self._render(grid, time, fill_gaps, pixels, torch.device("cpu")).numpy()
        return values if isinstance(grid, Healpix) else in_user_order(replace(self.info, grid=grid), values)

    def render_tensor(
        self,
        nside: int | None = None,
        *,
        nest: bool | None = None,
        time: Any = None,
        fill_gaps: bool = False,
        pixels: str | None = None,
    ) -> Tensor:
        """As `render`, into a tensor on the field's device. A latitude-longitude map starts in the north-west."""
        grid = target_grid(self.info.grid, nside, nest)
        values = self._render(grid, time, fill_gaps, pixels, self.device)
        return values if isinstance(grid, Healpix) else values.unflatten(-1, grid.shape)

    def as_source(
        self,
        nside: int | None = None,
        *,
        time: Any = None,
        fill_gaps: bool = False,
        pixels: str | None = None,
        **target: Any,
    ) -> Source:
        """As `render`, as a map that is rendered piece by piece as it is read."""
        grid = target_grid(self.info.grid, nside, **target)
        return self.on(grid, None if time is None else np.unique(self.times(time)), fill_gaps=fill_gaps, pixels=pixels)

    def to_xarray(self, nside: int | None = None, **options: Any) -> "xarray.Dataset":
        """As `render`, with coordinates and the input's attributes."""
        from fasthp.io.cf.xarray_writer import to_dataset

        return to_dataset(self.as_source(nside, **options))

    def on(
        self, grid: Grid, times: ArrayLike | None = None, *, fill_gaps: bool = False, pixels: str | None = None
    ) -> Source:
        """As `as_source`, for any grid and for rising `times` in the field's own unit."""
        check_grid(grid)
        columns = tuple(replace(column, dtype=column.float_dtype.name) for column in self.info.columns)
        partial = self.info.partial and isinstance(grid, Healpix) and not fill_gaps
        info = replace(self.info, grid=grid, columns=columns, partial=partial, times=None)
        tiles = self.listed_tiles(grid) if partial else all_tiles(grid.size)

        def rendering(time: float | None) -> Source:
            source = _Rendering(self, info, time, fill_gaps, pixels)
            source.tiles = tiles
            return source

        if self.info.times is None:
            return rendering(None)
        if times is not None and not np.isfinite(times).all():
            raise InputError("a map's time must be a date or a finite number")
        steps = self.info.times if times is None else replace(self.info.times, values=tuple(np.ravel(times).tolist()))
        return Series(replace(info, times=steps), tiles, lambda step: rendering(steps.values[step]))

    def times(self, time: Any) -> np.ndarray:
        """Return dates or numbers as numbers in the unit of the field's own times."""
        from fasthp.io.times import parse_times

        if self.info.times is None:
            raise InputError("this field was fitted to a single map, so it takes no time")
        return parse_times(time.numpy(force=True) if isinstance(time, Tensor) else time, self.info.times)

    def _render(self, grid: Grid, time: Any, fill_gaps: bool, pixels: str | None, device: torch.device) -> Tensor:
        own = np.array(self.info.times.values if self.info.times else None)
        times = own if time is None else np.asarray(self.times(time))
        tiles, size = torch.arange(tile_count(grid.size), device=self.device), self.model.batch_size
        values = torch.empty((len(self.info.columns), times.size, grid.size), dtype=self.dtype, device=device)
        for step, moment in enumerate(times.ravel().tolist()):
            rendering = _Rendering(self, replace(self.info, grid=grid), moment, fill_gaps, pixels)
            for piece, out in zip(tiles.split(size // TILE), values[:, step].split(size, 1), strict=True):
                some = Pixels(grid, piece, TILE, ring_order=isinstance(grid, Healpix) and not grid.nest)
                out.copy_(rendering.values(some)[:, : out.shape[1]])
        return values.view(len(values), *times.shape, grid.size).squeeze(0)

    def _at_directions(self, coordinates: Sequence[Tensor], fill_gaps: bool) -> Tensor:
        coordinates = [coordinate.to(self.device) for coordinate in coordinates]
        finite = sum(coordinates[1:], coordinates[0]).isfinite()
        theta, phi, *time = (coordinate.where(finite, 0.0) for coordinate in coordinates)
        return self.at(Directions(theta, phi), time[0] if time else None, fill_gaps).where(finite, math.nan)

    def at(self, points: Points, time: Time, fill_gaps: bool) -> Tensor:
        """As `sample`, [columns, n], for finite points on the field's device and times in its own unit."""
        # An upsampled model gives its own map back as it came, which for HEALPix is as means.
        own_grid = isinstance(points, Pixels) and same_pixels(points.grid, self.info.grid)
        columns = self.contents.predictor.values(points, time, detail=not own_grid)
        rows = [_in_range(row, meaning) for row, meaning in zip(columns, self.contents.meanings, strict=True)]
        for column, kept in self._verbatim.items():
            if kept.everywhere or own_grid:
                is_class = self.contents.meanings[column].kind == "class"
                rows[column] = kept.at(
                    self._numbers(points, time, nearest=is_class), math.nan if is_class else rows[column]
                )
        values = torch.stack([row.to(self.dtype) for row in rows])
        if fill_gaps or not (self.has_gaps or self.info.times):
            return values
        if self.info.times is None or time is None:
            return values.where(self._coverages[0].at(points), math.nan)
        return values.where(known_between(self._coverages, self.info.times.values, points, time), math.nan)

    def _numbers(self, points: Points, time: Time, *, nearest: bool) -> Tensor:
        """Return the input's pixels as `Verbatim` counts them: at the `nearest` step, or else -1 between steps."""
        pixels = own_pixels(self.info.grid, points)
        if self.info.times is None or time is None:
            return pixels
        knots = torch.tensor(self.info.times.values, dtype=torch.float64, device=self.device)
        time = torch.as_tensor(time, dtype=torch.float64, device=self.device).reshape(-1).clamp(knots[0], knots[-1])
        step = torch.searchsorted((knots[1:] + knots[:-1]) / 2, time)
        return (step * self.info.npix + pixels).where((pixels >= 0) & ((knots[step] == time) | nearest), -1)

    def listed_tiles(self, grid: Grid) -> np.ndarray:
        """Return the tiles of a map on `grid` outside which the field has no value."""
        if not (self.info.partial and isinstance(grid, Healpix)):
            return all_tiles(grid.size)
        return np.unique(np.concatenate([coverage.tiles(grid.nside) for coverage in self._coverages]))


class _Rendering(Source):
    """The field on one grid at one time."""

    def __init__(self, field: Field, info: MapInfo, time: float | None, fill_gaps: bool, pixels: str | None) -> None:
        self.info, self._field, self._time, self._fill_gaps = info, field, time, fill_gaps
        self._own, kinds = field.info.grid, [meaning.kind for meaning in field.contents.meanings]
        self._means = are_means(self._own, info.grid, pixels)
        regridded = not (isinstance(info.grid, Scattered) or same_pixels(self._own, info.grid))
        self._totals = [place for place, kind in enumerate(kinds) if kind == "total" and regridded]
        self._unblended = [place for place, kind in enumerate(kinds) if kind in ("class", "angle")]

    def read(self, start: int, stop: int) -> np.ndarray:
        pixels = Pixels(self.info.grid, torch.tensor(self.tiles[start:stop], device=self._field.device), TILE)
        values = self.values(pixels).cpu().numpy()
        values = values.reshape(len(values), -1, TILE)
        values[:, -1, self.info.npix - self.tiles[stop - 1] * TILE :] = np.nan
        return values

    def values(self, pixels: Pixels) -> Tensor:
        values = self._regridded(pixels, self._fill_gaps)
        for column in self._totals:
            values[column] += values[column].abs() * self._shortfalls[column]
        return values

    def _regridded(self, pixels: Pixels, fill_gaps: bool) -> Tensor:
        field = self._field

        def read(points: Points) -> Tensor:
            """Totals are blended as densities. A missing part of a pixel adds nothing to its total."""
            values = field.at(points, self._time, fill_gaps)
            if not self._totals:
                return values
            values, areas = values.double(), solid_angles(self._own, points)
            densities = [values[column].nan_to_num(0.0) / areas for column in self._totals]
            return torch.cat([values, torch.stack(densities)])

        values = pixel_means(read, self._own, pixels, field.model.batch_size) if self._means else read(pixels)
        values, densities = values.split([len(self.info.columns), len(self._totals)])
        for column, density in zip(self._totals, densities, strict=True):
            values[column] = (density * solid_angles(pixels.grid, pixels)).where(values[column].isfinite(), math.nan)
        if self._means and self._unblended:
            centres = field.at(pixels, self._time, fill_gaps)
            for column in self._unblended:
                values[column] = centres[column]
        return values.to(field.dtype)

    @cached_property
    def _shortfalls(self) -> Tensor:
        """For each column, what the regridded values lack of its sum, as a share of their sizes."""
        field = self._field
        if not covers(self.info.grid, self._own):
            return torch.zeros(len(self.info.columns), dtype=torch.float64, device=field.device)

        def sums(grid: Grid, read: Callable[[Pixels], Tensor]) -> Tensor:
            parts = []
            for tiles in (
                torch.from_numpy(field.listed_tiles(grid)).to(field.device).split(field.model.batch_size // TILE)
            ):
                inside = (tiles[:, None] * TILE + torch.arange(TILE, device=field.device)).flatten() < grid.size
                values = read(Pixels(grid, tiles, TILE)).double().where(inside, 0.0)
                parts.append(torch.stack([values.nansum(1), values.abs().nansum(1)]))
            return torch.stack(parts).sum(0)

        wanted, _ = sums(self._own, lambda pixels: field.at(pixels, self._time, False))
        found, size = sums(self.info.grid, lambda pixels: self._regridded(pixels, False))
        return ((wanted - found) / size).where(size > 0, 0.0)


def _in_range(values: Tensor, meaning: Meaning) -> Tensor:
    if meaning.kind == "angle":
        return (values - meaning.low).remainder(meaning.turn) + meaning.low
    return (
        values.clamp(meaning.low, meaning.high) if math.isfinite(meaning.low) or math.isfinite(meaning.high) else values
    )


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
