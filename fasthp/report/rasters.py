"""The maps in a report's page: values on boxes of longitude and latitude, which report.js shows in a viewer."""

import math
import zlib
from base64 import b64encode
from dataclasses import replace
from typing import Any

import numpy as np

from fasthp.report.comparison import KeptStep
from fasthp.report.views import Extent, Locator, colour_scales

SAMPLES = 450_000  # of a whole map, at most
SAMPLES_A_PIXEL = 16  # along a side, at most
CLOSE_UP_PIXELS, CLOSE_UP_SAMPLES = 120, 150_000  # across, and in all
_ERROR_PERCENTILE = 99.5
_NO_VALUE, _LARGEST_CODE = -32768, 32767
_LINEAR_SHARE = 0.125  # of a colour scale's half width: within that, codes are evenly spaced
_MOST_GAIN = 1500  # codes for each factor of e; more would only make the page larger


class Raster:
    """Samples in rows from the south, each going east."""

    def __init__(self, locator: Locator, box: Extent, samples: int) -> None:
        aspect = float(np.clip(box.aspect, 1 / 8, 8))
        finest = SAMPLES_A_PIXEL * max((box.north - box.south) / box.pixel, 20)
        rows = round(min(math.sqrt(samples / aspect), finest))
        columns = round(rows * aspect)
        lon, lat = np.meshgrid(_middles(box.west, box.east, columns), _middles(box.south, box.north, rows))
        self._box, self.pixels = box, locator.pixels_at(lon, lat, (box.north - box.south) / rows)

    @property
    def hides_pixels(self) -> bool:
        return (self._box.north - self._box.south) / self._box.pixel > len(self.pixels) * 2 / 3

    def packed(self, layers: np.ndarray, scales: dict[str, Any]) -> dict[str, Any]:
        """The result is the original plus the error, so it is stored only `beyond` the original."""
        original, result, error = layers
        rows, columns = self.pixels.shape
        return vars(self._box) | {
            "rows": rows,
            "columns": columns,
            "original": pack(original, scales["Original"]),
            "error": pack(error, scales["Error"]),
            "beyond": pack(np.where(np.isnan(original), result, np.nan), scales["Original"]),
        }


def page_maps(step: KeptStep, locator: Locator, whole: Raster, unit: str) -> dict[str, Any]:
    """Return what report.js needs to show one field. Around its largest error, every pixel can be made out."""
    layers = step.at(whole.pixels)
    sizes = np.abs(layers[2][~np.isnan(layers[2])])
    reach = float(np.percentile(sizes, _ERROR_PERCENTILE) or sizes.max()) if sizes.any() else 0.0
    scales = colour_scales(layers[0], reach, unit)
    rasters = [whole.packed(layers, scales)]
    maps = {"box": locator.box, "scales": scales, "rasters": rasters, "worst": None}
    if step.worst is None or not sizes.any():
        return maps
    window, (theta, phi) = locator.window, step.grid.centres(np.array([step.worst]))
    lon, lat, side = math.degrees(phi[0]), 90 - math.degrees(theta[0]), CLOSE_UP_PIXELS * window.pixel
    if whole.hides_pixels:
        across = min(side / 2 / max(math.cos(math.radians(lat)), 1e-6), 180)
        south, north = max(lat - side / 2, -90), min(lat + side / 2, 90)
        box = replace(window, west=lon - across, east=lon + across, south=south, north=north)
        close = Raster(locator, box, CLOSE_UP_SAMPLES)
        rasters.insert(0, close.packed(step.at(close.pixels), scales))
    zoom = 1.3 * min(window.north - window.south, math.degrees(2)) / side
    return maps | {"worst": {"lon": lon, "lat": lat, "zoom": max(zoom, 1.5)}}


def pack(values: np.ndarray, scale: dict[str, Any]) -> dict[str, Any]:
    """Return deflated int16 codes of `centre + size * sinh(code / gain)`, which keep faint values and bright ones."""
    half = scale["high"] / 2 - scale["low"] / 2
    centre, size = scale["low"] + half, _LINEAR_SHARE * half
    with np.errstate(over="ignore"):
        stretched = np.arcsinh((values - centre) / size).clip(-700, 700)
    gain = min(_LARGEST_CODE / np.fmax.reduce(np.abs(stretched), None, initial=1.0), _MOST_GAIN)
    codes = np.nan_to_num(np.rint(gain * stretched), nan=_NO_VALUE).astype("<i2")
    return {"codes": b64encode(zlib.compress(codes.data, 3)).decode(), "centre": centre, "size": size, "gain": gain}


def _middles(first: float, last: float, count: int) -> np.ndarray:
    return first + (np.arange(count) + 0.5) * (last - first) / count
