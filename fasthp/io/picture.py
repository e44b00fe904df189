"""Mollweide pictures of maps, with longitude 0 in the middle and east to the left, as the sky is seen."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import healpy
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

from fasthp.io.ordering import blocks_with_progress
from fasthp.io.outputs import atomic_output
from fasthp.io.source import TILE, Source

MISSING_GREY = "0.6"
_PANEL_INCHES = (6.0, 4.1)
_MOST_DPI = 200
_MOST_PICTURE_WIDTH = 2400  # in dots, which bounds the memory however many panels there are
_LIMIT_PERCENTILES = (1, 99)

Panel = tuple[str, str, np.ndarray]  # title, unit, and the values at the dots of the sky


def write_png(source: Source, path: Path, *, progress: bool) -> None:
    """Draw one panel for each column."""
    sheet = _Sheet(len(source.info.columns))
    images = zip(source.info.columns, sheet.sample(source, progress), strict=True)
    sheet.draw([(column.name, column.unit, values) for column, values in images], path)


def write_panels(panels: Sequence[tuple[str, Source]], path: str | Path) -> None:
    """Draw the first column of each map under its title, and write the picture atomically."""
    sheet = _Sheet(len(panels))
    drawn = [(title, source.info.columns[0].unit, sheet.sample(source, False)[0]) for title, source in panels]
    with atomic_output(path) as temporary:
        sheet.draw(drawn, temporary)


class _Sheet:
    """A grid of panels, and the direction that each dot of a panel shows."""

    def __init__(self, panels: int) -> None:
        self._across = panels if panels <= 3 else math.ceil(math.sqrt(panels))
        self._down = math.ceil(panels / self._across)
        self._dpi = min(_MOST_DPI, _MOST_PICTURE_WIDTH / (self._across * _PANEL_INCHES[0]))
        projection = healpy.projector.MollweideProj(xsize=2 * round(self._dpi * _PANEL_INCHES[0] / 2))
        x, y = projection.ij2xy()
        self._on_sky = ~np.ma.getmaskarray(x)
        self._vectors = projection.xy2vec(np.asarray(x)[self._on_sky], np.asarray(y)[self._on_sky])

    def sample(self, source: Source, progress: bool) -> np.ndarray:
        """Return the values [columns, dots] of the pixels under the dots, reading only blocks that have any."""
        pixels = healpy.vec2pix(source.info.nside, *self._vectors, source.info.stored_nest)
        dots = np.argsort(pixels)
        dots = dots[np.isin(pixels[dots] // TILE, source.tiles)]
        places = np.searchsorted(source.tiles, pixels[dots] // TILE)
        values = np.full((len(source.info.columns), len(pixels)), np.nan)
        for start, stop in blocks_with_progress(source, "drawing", shown=progress):
            first, last = np.searchsorted(places, (start, stop))
            if first < last:
                here = dots[first:last]
                values[:, here] = source.read(start, stop)[:, places[first:last] - start, pixels[here] % TILE]
        return values

    def draw(self, panels: Sequence[Panel], path: Path) -> None:
        size = (_PANEL_INCHES[0] * self._across, _PANEL_INCHES[1] * self._down)
        figure = Figure(figsize=size, dpi=self._dpi, layout="constrained", facecolor="white")
        for number, panel in enumerate(panels, 1):
            self._draw_panel(figure.add_subplot(self._down, self._across, number), panel)
        with warnings.catch_warnings(action="ignore"):  # a name may have letters that the font lacks
            figure.savefig(path, format="png", dpi=self._dpi)

    def _draw_panel(self, axes: Axes, panel: Panel) -> None:
        title, unit, values = panel
        low, high = _colour_limits(values)
        # A field that swings evenly about zero reads best on a scale that is centred there.
        centred = low < 0 < high and max(-low, high) < 2 * min(-low, high)
        if centred:
            low, high = min(low, -high), max(-low, high)
        colours = colormaps["RdBu_r" if centred else "viridis"].with_extremes(bad=MISSING_GREY)
        image = np.full(self._on_sky.shape, np.nan)
        image[self._on_sky] = values
        shown = axes.imshow(image, colours, vmin=low, vmax=high, origin="lower", interpolation="nearest")
        height, width = image.shape
        shown.set_clip_path(
            Ellipse(((width - 1) / 2, (height - 1) / 2), width - 2, height - 2, transform=axes.transData)
        )
        axes.set_axis_off()
        axes.set_title(title, parse_math=False)
        bar = axes.figure.colorbar(shown, ax=axes, location="bottom", shrink=0.7, aspect=30, pad=0.03, extend="both")
        bar.set_label(unit, parse_math=False)
        bar.ax.ticklabel_format(axis="x", scilimits=(-2, 4))


def _colour_limits(values: np.ndarray) -> tuple[float, float]:
    """Return limits that a few bright sources do not stretch."""
    known = values[~np.isnan(values)]
    if not known.size:
        return 0.0, 1.0
    low, high = np.percentile(known, _LIMIT_PERCENTILES)
    if low == high:  # nearly all of the map is one value, so the rest is what there is to see
        low, high = known.min(), known.max()
    margin = 0 if low < high else abs(low) / 10 or 1
    return float(low - margin), float(high + margin)
