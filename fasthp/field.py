"""A fitted field: a model that answers in the unit, and with the gaps, of the map that it was fitted to."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.cf.output_axes import in_user_order, on_axes_of
from fasthp.io.files import check_output
from fasthp.io.frames import in_map_frame
from fasthp.io.masks import check_same_frame
from fasthp.io.source import MapInfo, Series, Source, all_tiles, check_grid
from fasthp.io.targets import Window, target_grid
from fasthp.kernels.operands import Directions
from fasthp.models.axes import Choice, as_cubes, info_at, read_choice, values_at
from fasthp.models.coverage import known_between, own_pixels
from fasthp.models.file import Contents, as_arrays, parse, read_model, serialise, write_model
from fasthp.models.model import Time
from fasthp.ops.backend import resolve_device
from fasthp.ops.geometry import Pixels, Points, as_angles, check_colatitude
from fasthp.progress import Progress
from fasthp.rendering import Rendering
from fasthp.sphere.grids import TILE, Grid, Gridded, Healpix, Scattered, same_pixels, tile_count
from fasthp.summary import Summary

if TYPE_CHECKING:
    import xarray

    from fasthp.models.module import FieldModule


AngleLike = ArrayLike | Tensor | None
NUMBERS = float, int, np.floating, np.integer
MOST_LINES = 24  # of a repr


@dataclass(frozen=True)
class View:
    """Which map of a field is wanted: the flags of `fasthp render`, and so the keywords of `Field.render`."""

    nside: int | None = None
    nest: bool | None = None
    shape: Sequence[int] | None = None
    like: Any = None
    window: Window | None = None
    time: Any = None
    select: Mapping[str, Any] | None = None
    fill_gaps: bool = False
    pixels: str | None = None
    realisation: int | None = None
    errors: bool = False
    spectrum: Any = None
    device: str | torch.device | None = None
    progress: bool = False


class Field:
    """Made by `fit_field` and `load_field`. With several variables, every result has a leading axis for them."""

    def __init__(self, contents: Contents) -> None:
        self.contents, self.training, self.meanings = contents, contents.training, contents.meanings
        self.info = contents.info  # the input's grid, times, axes, columns, units and metadata
        self.model = contents.predictor.keyframes[0].model
        self.device, self.batch_size = self.model.device, self.model.batch_size
        self.summary: Summary | None = None  # the errors and speed, straight after a fit
        self._coverages = [coverage.to(self.device) for coverage in contents.coverages]
        self._verbatim = {column: kept.to(self.device) for column, kept in contents.verbatim.items()}
        self.has_gaps = not all(coverage.complete for coverage in self._coverages)
        self.dtype = torch.float32 if self.info.read_dtype == np.float32 else torch.float64
        self._angles = [(column, meaning) for column, meaning in enumerate(self.meanings) if meaning.kind == "angle"]
        bounds = torch.tensor([(m.low, m.high) for m in self.meanings], dtype=torch.float64, device=self.device)
        plain = all(m.low == -math.inf and m.high == math.inf for m in self.meanings)
        self._bounds = None if plain and not (self._angles or self._verbatim) else bounds.T[:, :, None].unbind()

    def __repr__(self) -> str:
        from fasthp.models.facts import model_lines

        lines = model_lines(self.contents)
        shown = lines if len(lines) <= MOST_LINES else [*lines[: MOST_LINES // 2], "...", *lines[-MOST_LINES // 2 :]]
        return "\n  ".join([f"<fasthp.Field on {self.device}>", *shown])

    def __reduce__(self) -> tuple[Any, ...]:
        """As its file holds it, in arrays, which need no shared memory to reach another process."""
        tensors, record = serialise(self.contents)
        return _unpickled, (as_arrays(tensors), record, str(self.device), self.summary)

    @property
    def parameters(self) -> int:
        """How many numbers the model holds."""
        return self.contents.parameters

    def to(self, device: str | torch.device) -> "Field":
        """Return a copy on `device`."""
        return Field(parse(*serialise(self.contents), resolve_device(device)))

    def rounded(self, precision: str) -> "Field":
        """Return a copy in another precision. A fit in that precision does better: it makes up for the rounding."""
        predictor = self.contents.predictor
        copies = [(keyframe.model.copy(), keyframe) for keyframe in predictor.keyframes]
        keyframes = [old._replace(model=model.unpack(model.pack(precision), precision)) for model, old in copies]
        return Field(replace(self.contents, predictor=replace(predictor, keyframes=keyframes), precision=precision))

    def with_uncertainty(
        self, *, realisation: int | None = None, errors: bool = False, spectrum: Any = None, progress: bool = False
    ) -> "Field":
        """Return a random draw with the seed `realisation`, or with `errors` the field and NAME_STD, or both.

        `spectrum` is C_l in the map's unit squared, as a file that healpy reads, or its rows. None estimates it.
        """
        if realisation is None and not errors and spectrum is None:
            return self
        from fasthp.models.uncertainty import with_uncertainty

        with Progress("solving for the gaps", None, shown=progress, unit="steps") as shown:
            asked: dict[str, Any] = {"realisation": realisation, "errors": errors, "spectrum": spectrum}
            return Field(with_uncertainty(self.contents, **asked, tick=lambda: shown.advance(1)))

    def as_module(self) -> "FieldModule[Field]":
        """Return a `torch.nn.Module` from `theta` and `phi` in radians to what `sample` gives, in the map's unit.

        Train it under any loss, which leaves this field as it is. Its `to_field()` then gives one to save.
        """
        from fasthp.models.module import FieldModule

        return FieldModule(self)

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
        at: Mapping[str, Any] | None = None,
        frame: str | None = None,
        fill_gaps: bool = False,
    ) -> Any:
        """Return the field at `lon` and `lat` in degrees, or at colatitude `theta` and longitude `phi` in radians.

        They are in the map's own frame, or in `frame`: "icrs", "galactic" or "ecliptic". A series also needs `time`:
        dates, or numbers in its own unit. `at={"level": 725}` gives a place on an axis; an axis that it leaves out
        comes whole, before the points. All of these broadcast.

        The result is [variables, *axes, *points] in the map's unit, without the first if there is one variable. Arrays
        give an array. Tensors give a tensor on their device, differentiable in the angles. DataArrays broadcast by
        name and give a DataArray. It is NaN for a NaN coordinate and, unless `fill_gaps`, where the input had no value.
        """
        if time is None and at is None and frame is None and (point := _one_direction(lon, lat, theta, phi)):
            return self._at_one(point, fill_gaps)
        place, at = {"lon": lon, "lat": lat, "theta": theta, "phi": phi, "time": time}, at or {}
        xarray = sys.modules.get("xarray")
        if not (xarray and any(isinstance(one, xarray.DataArray) for one in (*place.values(), *at.values()))):
            return self._sample(**place, at=at, frame=frame, fill_gaps=fill_gaps)
        from fasthp.labelled import broadcast_by_name, label

        given = {**at, **place}
        plain = given | {name: array.to_numpy() for name, array in broadcast_by_name(given).items()}
        place, at = {name: plain[name] for name in place}, {name: plain[name] for name in at}
        values = self._sample(**place, at=at, frame=frame, fill_gaps=fill_gaps)
        return values if isinstance(values, Tensor) else label(values, self.info, given, set(map(str.casefold, at)))

    def _at_one(self, point: tuple[float, float], fill_gaps: bool) -> Any:
        """In a loop over points, the checks and batches that arrays need would take most of the time."""
        self._require_time(None)
        theta, phi = torch.from_numpy(np.array(point[:1])), torch.from_numpy(np.array(point[1:]))
        if self.device.type != "cpu":
            theta, phi = theta.to(self.device), phi.to(self.device)
        values = self._arranged(self.at(Directions(theta, phi), None, fill_gaps), {}).numpy(force=True)
        return values[0, ..., 0][()] if len(values) == 1 else values[..., 0]

    def _require_time(self, time: Any) -> None:
        if time is None and self.info.steps > 1:
            raise InputError(f"this field is a series of {self.info.steps} steps: say when, with time=")

    def _sample(
        self,
        lon: AngleLike,
        lat: AngleLike,
        theta: AngleLike,
        phi: AngleLike,
        time: Any,
        at: Mapping[str, Any],
        frame: str | None,
        fill_gaps: bool,
    ) -> Any:
        given = next((angle for angle in (lon, lat, theta, phi) if isinstance(angle, Tensor)), None)
        home = torch.device("cpu") if given is None else given.device
        coordinates = [*_directions(lon, lat, theta, phi, home)]
        check_colatitude(coordinates[0])
        if frame is not None:
            coordinates = [*in_map_frame(coordinates[0], coordinates[1], frame, self.info.cards)]
        self._require_time(time)
        choice = read_choice(self.info, at) if at else {}
        for numbers in (*choice.values(), *([] if time is None else [self.times(time)])):
            coordinates = [*torch.broadcast_tensors(*coordinates, as_angles(numbers, coordinates[0], home)[0])]
        values = self._at_coordinates([array.flatten() for array in coordinates], list(choice), fill_gaps)
        values = self._arranged(values, dict.fromkeys(choice, ()))
        values = values.reshape((*values.shape[:-1], *coordinates[0].shape)).squeeze(0)
        return values.numpy()[()] if given is None else values

    def render(self, nside: int | None = None, **options: Any) -> np.ndarray:
        """Return the field at the pixels of a map: by default on the input's grid, in its order and at its times.

        The keywords are the flags of `fasthp render`, which `View` lists. `select={"level": 725}` takes one value of an
        axis, or a list. `pixels` is "points" for the value at each centre, or "means": the default on a coarser grid.
        The result is [variables, times, *axes, *space], less those of which there is, or was asked for, a single one.
        """
        field, view = self._viewed(View(nside, **options))
        grid, values = field._render(view, torch.device("cpu"))
        if isinstance(grid, Healpix):
            return values.numpy()
        return in_user_order(_laid_out(replace(self.info, grid=grid), view), values.numpy())

    def render_tensor(self, nside: int | None = None, **options: Any) -> Tensor:
        """As `render`, into a tensor on the field's device. A latitude-longitude map starts in the north-west."""
        field, view = self._viewed(View(nside, **options))
        grid, values = field._render(view, field.device)
        return values if isinstance(grid, Healpix) else values.unflatten(-1, grid.shape)

    def as_source(self, nside: int | None = None, **options: Any) -> Source:
        """As `render`, as a map that is rendered piece by piece as it is read."""
        field, view = self._viewed(View(nside, **options))
        times = None if view.time is None else np.unique(self.times(view.time))
        source = field.on(self._grid(view), times, select=view.select, fill_gaps=view.fill_gaps, pixels=view.pixels)
        source.info = _laid_out(source.info, view)
        return source

    def to_xarray(self, nside: int | None = None, **options: Any) -> "xarray.Dataset":
        """As `render`, with coordinates and the input's attributes."""
        from fasthp.io.cf.xarray_writer import to_dataset

        return to_dataset(self.as_source(nside, **options))

    def plot(self, nside: int | None = None, **options: Any) -> Any:
        """Draw what `render` would give, in a new pyplot figure. Return its axes, or for several panels a list."""
        from matplotlib import pyplot

        from fasthp.io.picture import draw_map

        panels = [axes for axes in draw_map(self.as_source(nside, **options), pyplot.figure).axes if axes.images]
        return panels if len(panels) > 1 else panels[0]

    def on(
        self,
        grid: Grid,
        times: ArrayLike | None = None,
        *,
        select: Mapping[str, Any] | None = None,
        fill_gaps: bool = False,
        pixels: str | None = None,
    ) -> Source:
        """As `as_source`, for any grid and for rising `times` in the field's own unit."""
        check_grid(grid)
        info, choice = self._selected(select)
        columns = tuple(replace(column, dtype=column.float_dtype.name) for column in info.columns)
        partial = info.partial and isinstance(grid, Healpix) and not fill_gaps
        info = replace(info, grid=grid, columns=columns, partial=partial, times=None)
        tiles = self.listed_tiles(grid) if partial else all_tiles(grid.size)

        def rendering(time: float | None) -> Source:
            source = Rendering(self, info, time, choice, fill_gaps, pixels)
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

    def _viewed(self, view: View) -> tuple["Field", View]:
        """Return the field to render, and the view with `like` opened. What is wrong is refused before the work."""
        if view.like is not None:
            view = self._with_like(view)
        self._grid(view)
        self._selected(view.select)
        if view.realisation is not None and not view.fill_gaps and self.has_gaps:
            raise InputError("a realisation is a way to fill the gaps: add --fill-gaps (in Python, fill_gaps=True)")
        field = self if view.device is None or resolve_device(view.device) == self.device else self.to(view.device)
        asked = {name: getattr(view, name) for name in ("realisation", "errors", "spectrum", "progress")}
        return field.with_uncertainty(**asked), view

    def _with_like(self, view: View) -> View:
        from fasthp.io.inputs import open_grid
        from fasthp.io.times import convert_times

        if view.nside is not None or view.shape is not None:
            raise InputError("give only one of nside, shape and like")
        like = view.like if isinstance(view.like, MapInfo) else open_grid(view.like)
        check_same_frame(self.info, like, "the map of --like")
        if isinstance(like.grid, Scattered):
            raise InputError("--like needs a grid, and not points: use `fasthp query` or `sample`")
        if view.time is None and self.info.times and like.times:
            view = replace(view, time=convert_times(like.times, self.info.times))
        return replace(view, like=like)

    def _grid(self, view: View) -> Gridded:
        return target_grid((view.like or self.info).grid, view.nside, view.nest, view.shape, view.window)

    def _selected(self, select: Mapping[str, Any] | None) -> tuple[MapInfo, Choice]:
        choice = read_choice(self.info, select)
        on_device = {axis: torch.tensor(wanted.reshape(-1, 1), device=self.device) for axis, wanted in choice.items()}
        return info_at(self.info, choice), on_device

    def _render(self, view: View, device: torch.device) -> tuple[Gridded, Tensor]:
        grid, (info, choice) = self._grid(view), self._selected(view.select)
        own = np.array(self.info.times.values if self.info.times else None)
        times = own if view.time is None else np.asarray(self.times(view.time))
        tiles, size = torch.arange(tile_count(grid.size), device=self.device), self.batch_size
        values = torch.empty((len(info.columns), times.size, grid.size), dtype=self.dtype, device=device)
        for step, moment in enumerate(times.ravel().tolist()):
            rendering = Rendering(self, replace(info, grid=grid), moment, choice, view.fill_gaps, view.pixels)
            for piece, out in zip(tiles.split(size // TILE), values[:, step].split(size, 1), strict=True):
                some = Pixels(grid, piece, TILE, ring_order=isinstance(grid, Healpix) and not grid.nest)
                out.copy_(rendering.values(some)[:, : out.shape[1]])
        shapes = {axis: wanted.shape for axis, wanted in read_choice(self.info, view.select).items()}
        values = self._arranged(values, shapes).movedim(-2, 1)
        return grid, values.reshape(len(values), *times.shape, *values.shape[2:]).squeeze(0)

    def _arranged(self, values: Tensor, shapes: Mapping[int, tuple[int, ...]]) -> Tensor:
        """From [columns, ...] to [variables, *axes, ...], where the chosen axes have these shapes."""
        if not self.info.axes:
            return values
        cubes = as_cubes(self.info, values, {axis: math.prod(shape) for axis, shape in shapes.items()})
        sizes = [size for axis, own in enumerate(self.info.axes) for size in shapes.get(axis, [len(own.values)])]
        return cubes.reshape(len(cubes), *sizes, *values.shape[1:])

    def _at_coordinates(self, coordinates: Sequence[Tensor], axes: Sequence[int], fill_gaps: bool) -> Tensor:
        """The coordinates [n] are theta, phi, one for each of `axes`, and perhaps the time."""
        order = None
        if self.info.steps > 1 and len(coordinates[0]) > self.batch_size:  # so that a batch needs few keyframes
            order = coordinates[-1].argsort()
            coordinates = [coordinate[order] for coordinate in coordinates]
        parts = []
        for piece in zip(*(coordinate.split(self.batch_size) for coordinate in coordinates), strict=True):
            here = [coordinate.to(self.device) for coordinate in piece]
            finite = sum(here[1:], here[0]).isfinite()
            theta, phi, *others = (coordinate.where(finite, 0.0) for coordinate in here)
            values = self.at(Directions(theta, phi), others[-1] if len(others) > len(axes) else None, fill_gaps)
            if axes:
                choice = {axis: wanted[None] for axis, wanted in zip(axes, others, strict=False)}
                values = values_at(self.info, self.meanings, values, choice, extend=fill_gaps)
            parts.append(values.where(finite, math.nan).to(piece[0].device))
        values = torch.cat(parts, 1)
        return values if order is None else torch.empty_like(values).index_copy(1, order, values)

    def at(self, points: Points, time: Time, fill_gaps: bool) -> Tensor:
        """As `sample`, [columns, n], for finite points on the field's device and times in its own unit."""
        # An upsampled model gives its own map back as it came, which for HEALPix is as means.
        own_grid = isinstance(points, Pixels) and same_pixels(points.grid, self.info.grid)
        columns = self.contents.predictor.values(points, time, detail=not own_grid)
        values = columns if self._bounds is None else columns.clamp(*self._bounds)
        for column, angle in self._angles:
            values[column] = (columns[column] - angle.low).remainder(angle.turn) + angle.low
        for column, kept in self._verbatim.items():
            if kept.everywhere or own_grid:
                is_class = self.meanings[column].kind == "class"
                numbers = self._numbers(points, time, nearest=is_class)
                values[column] = kept.at(numbers, math.nan if is_class else values[column])
        values = values.to(self.dtype)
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


def _laid_out(info: MapInfo, view: View) -> MapInfo:
    return info if view.like is None else on_axes_of(info, view.like)


def load_field(path: str | Path, device: str | torch.device | None = None) -> Field:
    """Read a model file, onto the GPU if there is one and `device` does not say otherwise."""
    return Field(read_model(path, resolve_device(device)))


def _unpickled(arrays: Mapping[str, np.ndarray], record: dict[str, Any], device: str, summary: Summary | None) -> Field:
    """A field from a GPU comes to the CPU of a worker that has none."""
    tensors = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in arrays.items()}
    field = Field(parse(tensors, record, resolve_device(device if torch.cuda.is_available() else "cpu")))
    field.summary = summary
    return field


def _one_direction(lon: Any, lat: Any, theta: Any, phi: Any) -> tuple[float, float] | None:
    """Return theta and phi, if these are two plain numbers that lie on the sphere."""
    if theta is None and phi is None and isinstance(lon, NUMBERS) and isinstance(lat, NUMBERS):
        theta, phi = math.radians(90 - float(lat)), math.radians(lon)
    elif not (lon is None and lat is None and isinstance(theta, NUMBERS) and isinstance(phi, NUMBERS)):
        return None
    return (float(theta), float(phi)) if 0 <= theta <= math.pi and math.isfinite(phi) else None


def _directions(
    lon: AngleLike, lat: AngleLike, theta: AngleLike, phi: AngleLike, device: torch.device
) -> tuple[Tensor, Tensor]:
    if lon is not None and lat is not None and theta is None and phi is None:
        lon, lat = as_angles(lon, lat, device)
        return (90 - lat).deg2rad_(), torch.deg2rad(lon)
    if theta is not None and phi is not None and lon is None and lat is None:
        return as_angles(theta, phi, device)
    raise InputError("give either lon and lat, in degrees, or theta and phi, in radians")
