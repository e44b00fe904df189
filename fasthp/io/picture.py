"""Pictures of maps: HEALPix in Mollweide's projection, other grids on axes of latitude and longitude.

East is to the left for the sky, as it is seen, and to the right for the Earth.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import healpy
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Ellipse

from fasthp.io.files import atomic_output
from fasthp.io.masks import pixels_under
from fasthp.io.ordering import blocks_with_progress
from fasthp.io.shading import colour_scale, shows_sky
from fasthp.io.source import MapInfo, Source
from fasthp.io.targets import bounding_window
from fasthp.io.times import format_time
from fasthp.sphere.grids import TILE, Curvilinear, Healpix, LatLon, Reduced, Scattered

MISSING_GREY = "0.6"
_PANEL_INCHES = (6.0, 4.1)
_FILE_DPI, _SCREEN_DPI = 200, 100
_MOST_PICTURE_WIDTH = 2400  # in dots, which bounds the memory however many panels there are
_STEPS_SHOWN = 4
_MOST_PANELS = 36

Panel = tuple[str, str, np.ndarray]  # title, unit, and the values at the dots


def write_png(source: Source, path: Path, *, progress: bool) -> None:
    _save(draw_map(source, dpi=_FILE_DPI, progress=progress), path)


def draw_map(
    source: Source, new_figure: Callable[..., Figure] = Figure, *, dpi: int = _SCREEN_DPI, progress: bool = False
) -> Figure:
    """Draw one panel for each column, and for a series, at a few steps from the first to the last."""
    info = source.info
    columns = _shown_columns(info)
    count = max(1, min(info.steps, _STEPS_SHOWN, _MOST_PANELS // len(columns)))
    steps = np.linspace(0, info.steps - 1, count).round().astype(int).tolist()
    sheet = _Sheet(len(columns) * count, info, dpi, count if count > 1 and len(columns) > 1 else None)
    images = [sheet.sample(source.at(step), columns, progress) for step in steps]
    when = [f", {format_time(info.times.values[step], info.times)}" if info.times else "" for step in steps]
    panels = [
        (info.labels[column] + time, info.columns[column].unit, image[place])
        for place, column in enumerate(columns)
        for time, image in zip(when, images, strict=True)
    ]
    return sheet.draw(panels, new_figure)


def _save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # a name may have letters that the font lacks
        figure.savefig(path, format="png", dpi="figure")


def _shown_columns(info: MapInfo) -> list[int]:
    """Where there are too many for one picture, each variable shows a few, from its first level to its last."""
    if len(info.columns) <= _MOST_PANELS:
        return list(range(len(info.columns)))
    each = max(_MOST_PANELS // len(info.variables), 1)
    places = (np.linspace(own[0], own[-1], min(each, len(own))).round() for _, own, _ in info.variables)
    return np.concatenate(list(places)).astype(int).tolist()


def write_panels(panels: Sequence[tuple[str, Source]], path: str | Path) -> None:
    """Draw the first column of each map under its title, and write the picture atomically."""
    sheet = _Sheet(len(panels), panels[0][1].info, _FILE_DPI)
    drawn = [(title, source.info.columns[0].unit, sheet.sample(source, [0], False)[0]) for title, source in panels]
    with atomic_output(path) as temporary:
        _save(sheet.draw(drawn, Figure), temporary)


class _Mollweide:
    def __init__(self, width: int, sky: bool) -> None:
        projection = healpy.projector.MollweideProj(xsize=width, flipconv="astro" if sky else "geo")
        x, y = projection.ij2xy()
        self._on_sky = ~np.ma.getmaskarray(x)
        self._vectors = projection.xy2vec(np.asarray(x)[self._on_sky], np.asarray(y)[self._on_sky])

    def pixels(self, info: MapInfo) -> np.ndarray:
        return healpy.vec2pix(info.nside, *self._vectors, info.stored_nest)

    def show(self, axes: Axes, values: np.ndarray, **style: Any) -> AxesImage:
        image = np.full(self._on_sky.shape, np.nan)
        image[self._on_sky] = values
        shown = axes.imshow(image, origin="lower", **style)
        height, width = image.shape
        shown.set_clip_path(
            Ellipse(((width - 1) / 2, (height - 1) / 2), width - 2, height - 2, transform=axes.transData)
        )
        axes.set_axis_off()
        return shown


class _Rectangle:
    def __init__(self, width: int, sky: bool, grid: LatLon | Reduced | Curvilinear) -> None:
        self._extent, self._sky = bounding_window(grid), sky
        dots = LatLon.cell_centred(width // 2, width, self._extent)
        if isinstance(grid, LatLon):  # it may go round more than once
            columns = ((np.arange(width) + 0.5) * grid.count / width).astype(int)
            self._pixels = np.searchsorted(grid.row_edges[1:-1], dots.theta)[:, None] * grid.count + columns
        else:
            self._pixels = pixels_under(dots, np.arange(dots.size), grid).reshape(dots.shape)

    def pixels(self, info: MapInfo) -> np.ndarray:
        return self._pixels.ravel()

    def show(self, axes: Axes, values: np.ndarray, **style: Any) -> AxesImage:
        shown = axes.imshow(values.reshape(self._pixels.shape), extent=self._extent, **style)
        axes.xaxis.set_inverted(self._sky)
        return shown


class _Sheet:
    """A grid of panels, which share a projection."""

    def __init__(self, panels: int, info: MapInfo, most_dpi: int, across: int | None = None) -> None:
        self._across = across or (panels if panels <= 3 else math.ceil(math.sqrt(panels)))
        self._down = math.ceil(panels / self._across)
        self._dpi = min(most_dpi, _MOST_PICTURE_WIDTH / (self._across * _PANEL_INCHES[0]))
        width, sky, grid = 2 * round(self._dpi * _PANEL_INCHES[0] / 2), shows_sky(info), info.grid
        self._view = _Mollweide(width, sky) if isinstance(grid, Healpix | Scattered) else _Rectangle(width, sky, grid)

    def sample(self, source: Source, columns: list[int], progress: bool) -> np.ndarray:
        """Return the values [columns, dots] of the pixels under the dots, reading only blocks that have any."""
        pixels = self._view.pixels(source.info)
        dots = np.argsort(pixels)
        dots = dots[np.isin(pixels[dots] // TILE, source.tiles)]
        places = np.searchsorted(source.tiles, pixels[dots] // TILE)
        values = np.full((len(columns), len(pixels)), np.nan)
        for start, stop in blocks_with_progress(source, "drawing", shown=progress):
            first, last = np.searchsorted(places, (start, stop))
            if first < last:
                here = dots[first:last]
                values[:, here] = source.read(start, stop)[columns][:, places[first:last] - start, pixels[here] % TILE]
        return values

    def draw(self, panels: Sequence[Panel], new_figure: Callable[..., Figure]) -> Figure:
        size = (_PANEL_INCHES[0] * self._across, _PANEL_INCHES[1] * self._down)
        figure = new_figure(figsize=size, dpi=self._dpi, layout="constrained", facecolor="white")
        for number, panel in enumerate(panels, 1):
            self._draw_panel(figure.add_subplot(self._down, self._across, number), panel)
        return figure

    def _draw_panel(self, axes: Axes, panel: Panel) -> None:
        title, unit, values = panel
        name, low, high = colour_scale(values)
        colours = colormaps[name].with_extremes(bad=MISSING_GREY)
        shown = self._view.show(axes, values, cmap=colours, vmin=low, vmax=high, interpolation="nearest")
        axes.set_title(title, parse_math=False)
        bar = axes.figure.colorbar(shown, ax=axes, location="bottom", shrink=0.7, aspect=30, pad=0.03, extend="both")
        bar.set_label(unit, parse_math=False)
        bar.ax.ticklabel_format(axis="x", scilimits=(-2, 4))
