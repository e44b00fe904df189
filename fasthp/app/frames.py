"""A frame: the original, the result and the error at the dots of a viewer, which colours them itself."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fasthp.app.maps import Opened, Values, shown_pixels, values_at
from fasthp.errors import InputError
from fasthp.field import Field
from fasthp.io.source import Axis, MapInfo
from fasthp.io.times import format_time
from fasthp.report.views import colour_scales
from fasthp.sphere.grids import Scattered

SMOOTH_FROM = 2.0  # dots a pixel. Below it, a model is shown at the pixels' centres, where its error is anyway


class Dots(NamedTuple):
    """As `Projection.dots` in projection.js gives them. All are in degrees."""

    lon: float
    lat: float
    size: float
    offsets: bytes  # float32 pairs


@dataclass(frozen=True)
class Wanted:
    """Which of a file's maps is shown. The step and the places may lie between whole numbers."""

    layers: list[str]
    variable: int
    places: list[float]  # along each axis
    step: float
    fill: bool  # the gaps of a model


class Frame(NamedTuple):
    layers: dict[str, np.ndarray | str]  # the values at the dots, or why there are none
    scales: dict[str, Any]
    labels: dict[str, Any]  # of the time, and of the place on each axis


def make_frame(opened: Opened, result: Values | str, reaches: np.ndarray, dots: Dots, wanted: Wanted) -> Frame:
    """`result` may be a text that says why there is none. `reaches` has the end of each column's scale of errors."""
    info, moment = opened.info, _Moment(opened.info, wanted)
    if isinstance(result, Field) and result.info.steps <= wanted.step:
        result = "This step is not fitted yet"
    picture = _Picture(opened, result, _located(opened, dots), moment)
    layers = {layer: getattr(picture, layer.lower()) for layer in wanted.layers}
    column = moment.column
    scales = colour_scales(opened.sample[column].astype(np.float64), reaches[column], info.columns[column].unit)
    return Frame(layers, scales, moment.labels())


class _Moment:
    """What `Wanted` means for one map."""

    def __init__(self, info: MapInfo, wanted: Wanted) -> None:
        self.info, self.wanted, self.step = info, wanted, round(wanted.step)
        _, columns, axes = info.variables[wanted.variable]
        lengths = [len(axis.values) for axis in info.axes]
        if not all(
            0 <= at <= count - 1
            for at, count in zip([wanted.step, *wanted.places], [info.steps, *lengths], strict=True)
        ):
            raise InputError("the map has no such time or level")
        own = [wanted.places[axis] for axis in axes]
        self.column = columns[np.ravel_multi_index([*map(round, own), 0], [*(lengths[axis] for axis in axes), 1])]
        self.between = any(at % 1 for at in (wanted.step, *own))
        self.time = info.times and _between(info.times.values, wanted.step)
        self.at = {axis.name: _coordinate(axis, place) for axis, place in zip(info.axes, wanted.places, strict=True)}

    def labels(self) -> dict[str, Any]:
        values = (value if isinstance(value, str) else f"{value:.6g}" for value in self.at.values())
        axes = [f"{value} {axis.unit}".rstrip() for value, axis in zip(values, self.info.axes, strict=True)]
        return {"time": self.info.times and format_time(self.time or 0, self.info.times), "axes": axes}


def _between(values: tuple[Any, ...], place: float) -> Any:
    first, share = int(place), place % 1
    return values[first] + share * (values[first + 1] - values[first]) if share else values[first]


def _coordinate(axis: Axis, place: float) -> float | str:
    return _between(axis.values, round(place) if axis.spacing == "none" else place)


class _Located:
    """Dots on a map. Many dots may share a pixel, which is then read once."""

    def __init__(self, opened: Opened, dots: Dots) -> None:
        offsets = np.frombuffer(dots.offsets, "<f4").reshape(-1, 2).astype(np.float64)
        self.lon, self.lat = dots.lon + offsets[:, 0], (dots.lat + offsets[:, 1]).clip(-90, 90)
        if not np.isfinite(self.lon + self.lat + dots.size).all():
            raise InputError("the view is not a place on the sphere")
        pixels = opened.locator.pixels_at(self.lon, self.lat, dots.size)
        if not isinstance(opened.values, Field):
            pixels = shown_pixels(opened.values, pixels)
        self.outside = pixels < 0
        self.pixels, self._places = np.unique(pixels.clip(min=0), return_inverse=True)
        self.resolves_pixels = opened.locator.window.pixel > SMOOTH_FROM * dots.size

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From values at `pixels` to those at the dots."""
        return np.where(self.outside, np.nan, values[self._places])


_located = lru_cache(maxsize=2)(_Located)  # while a fit is watched, the dots stay the same


@dataclass
class _Picture:
    opened: Opened
    held: Values | str
    dots: _Located
    moment: _Moment

    @property
    def original(self) -> np.ndarray | str:
        if self.opened.original is None or self.moment.between:
            return "There is no original here"
        return self.dots.spread(self._original_pixels)

    @property
    def result(self) -> np.ndarray | str:
        held, dots, moment = self.held, self.dots, self.moment
        if isinstance(held, str):
            return held
        if not isinstance(held, Field):
            return "Only a model has values here" if moment.between else dots.spread(self._result_pixels)
        scattered = isinstance(self.opened.info.grid, Scattered)
        if not (scattered or dots.resolves_pixels or moment.between):
            return dots.spread(self._result_pixels)
        found = held.sample(lon=dots.lon, lat=dots.lat, time=moment.time, at=moment.at, fill_gaps=moment.wanted.fill)
        values = found.reshape(len(held.info.variables), -1)[moment.wanted.variable]
        return values if scattered else np.where(dots.outside, np.nan, values)

    @property
    def error(self) -> np.ndarray | str:
        """At the pixels' centres: elsewhere it would be mostly the field's own slope."""
        if isinstance(self.held, str) or self.opened.original is None or self.moment.between:
            return ""
        return self.dots.spread(self._result_pixels - self._original_pixels)

    @cached_property
    def _original_pixels(self) -> np.ndarray:
        return self._at_pixels(self.opened.values)

    @cached_property
    def _result_pixels(self) -> np.ndarray:
        assert not isinstance(self.held, str)
        return self._at_pixels(self.held)

    def _at_pixels(self, values: Values) -> np.ndarray:
        moment, grid = self.moment, self.opened.info.grid
        column = slice(moment.column, moment.column + 1)
        return values_at(values, self.dots.pixels, moment.step, column, grid=grid, fill=moment.wanted.fill)[0]
