"""Flat pictures of an input, its result and the error. They hold no text but numbers: the page gives the names."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import Figure

from fasthp.io.picture import MISSING_GREY, colour_scale
from fasthp.report.views import WIDTH, View

LAYERS = "Original", "Result", "Error"
_ERROR_PERCENTILE = 99.5
_DPI = 180
_SIDE, _TOP, _AXIS, _BAR = 20, 14, 50, 110  # margins in dots; ticks of latitude take two _AXIS more


@dataclass(frozen=True)
class Palette:
    name: str  # of a matplotlib colour map
    low: float
    high: float

    def shares(self, values: np.ndarray) -> np.ndarray:
        """Return where `values` lie on the scale, from 0 to 1, or NaN."""
        return (values.clip(self.low, self.high) - self.low) / (self.high - self.low)


def palettes(layers: np.ndarray) -> list[Palette]:
    """Choose a palette for each of LAYERS. The original and the result share one, so that they can be compared."""
    shared = Palette(*colour_scale(layers[0]))
    sizes = np.abs(layers[2][~np.isnan(layers[2])])
    reach = float(np.percentile(sizes, _ERROR_PERCENTILE) or sizes.max()) if sizes.any() else shared.high - shared.low
    return [shared, shared, Palette("PuOr_r", -reach, reach)]


def draw(view: View, values: np.ndarray, palette: Palette) -> str:
    """Return a picture with its colour bar, as a data URL."""
    dots = colormaps[palette.name].with_extremes(bad=to_rgba(MISSING_GREY))(palette.shares(values), bytes=True)
    if view.outline is not None:
        dots[~view.outline] = 255
    rows, columns = values.shape
    axis = _AXIS if view.extent else 0
    width, height = WIDTH + 2 * _SIDE + 2 * axis, _TOP + rows + axis + _BAR
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI, facecolor="white")
    axes = figure.add_axes(
        ((width - columns + axis) / 2 / width, (_BAR + axis) / height, columns / width, rows / height)
    )
    axes.imshow(dots, origin="lower", interpolation="nearest", extent=view.extent, aspect="auto")
    axes.tick_params(labelsize=8)
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(nbins=5)
    axes.set_axis_on() if view.extent else axes.set_axis_off()
    scale = ScalarMappable(Normalize(palette.low, palette.high), palette.name)
    bar = figure.add_axes((0.12, (_BAR - 42) / height, 0.76, 22 / height))
    figure.colorbar(scale, bar, orientation="horizontal", extend="both")
    bar.locator_params(axis="x", nbins=5)
    bar.xaxis.set_major_formatter("{x:.7g}")
    bar.tick_params(labelsize=9)
    file = io.BytesIO()
    figure.savefig(file, format="webp", dpi=_DPI, pil_kwargs={"quality": 92})
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
