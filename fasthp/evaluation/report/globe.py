"""One globe to turn and zoom, with a menu of what it shows. A browser allows a page only a few WebGL scenes."""

import html
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
from matplotlib import colormaps
from matplotlib.colors import to_hex

from fasthp.evaluation.report.charts import embed
from fasthp.evaluation.report.pictures import Palette
from fasthp.evaluation.report.views import Views
from fasthp.io.picture import MISSING_GREY

_LOWEST, _HIGHEST = 4, 255  # levels of colour; 0 is missing, and bleeds into the next few
_LONGEST_LABEL = 60
_NO_MARKS = {axis: {"highlight": False} for axis in "xyz"}
_SURFACE = {
    "showscale": False,
    "hoverinfo": "skip",
    "contours": _NO_MARKS,
    "lighting": {"ambient": 1, "diffuse": 0, "specular": 0, "fresnel": 0},
}


@dataclass(frozen=True)
class Layer:
    label: str
    palette: Palette
    values: np.ndarray  # at the corners of `Views.mesh`

    def style(self) -> dict[str, Any]:
        levels = np.nan_to_num(_LOWEST + (_HIGHEST - _LOWEST) * self.palette.shares(self.values)).round()
        colours = colormaps[self.palette.name]
        stops = zip(np.linspace(_LOWEST / _HIGHEST, 1, 17), map(to_hex, colours(np.linspace(0, 1, 17))), strict=True)
        # plotly.py would write an array in a menu as a list of numbers, at three times the size.
        data, shape = b64encode(levels.astype(np.uint8).data).decode(), "{}, {}".format(*levels.shape)
        packed = {"dtype": "u1", "bdata": data, "shape": shape}
        return {"surfacecolor": packed, "colorscale": [(0, to_hex(MISSING_GREY)), *stops]}


def globe(views: Views, layers: Sequence[Layer]) -> str:
    x, y, z = _points(views, *views.mesh)
    z[np.all([np.isnan(layer.values) for layer in layers], 0)] = np.nan  # holes, through which the grey ball shows
    styles = [layer.style() for layer in layers]
    surface = go.Surface(x=x, y=y, z=z, cmin=0, cmax=_HIGHEST, **styles[0], **_SURFACE)
    buttons = [
        {
            "label": html.escape(layer.label[-_LONGEST_LABEL:], quote=False),  # plotly reads tags in labels
            "method": "restyle",
            "args": [{key: [value] for key, value in style.items()}, [0]],
        }
        for layer, style in zip(layers, styles, strict=True)
    ]
    distance = 0.65 + 0.8 * float(np.clip((views.window.north - views.window.south) / 70, 0.2, 1))
    eye = _points(views, views.window.middle[0], float(np.clip(views.window.middle[1], -89, 89)), radius=distance)
    scene = {f"{axis}axis": {"visible": False, "range": [-1.01, 1.01]} for axis in "xyz"} | {
        "aspectmode": "cube",
        "dragmode": "turntable",
        "hovermode": False,
        "camera": {"eye": dict(zip("xyz", map(float, eye), strict=True))},
    }
    layout = {
        "scene": scene,
        "margin": dict.fromkeys("lrtb", 0),
        "showlegend": False,
        "updatemenus": [{"buttons": buttons, "x": 0, "xanchor": "left", "y": 1, "bgcolor": "white"}],
    }
    return embed(go.Figure([surface, _ball(views), _graticule(views)], layout), 560)


def _ball(views: Views) -> go.Surface:
    x, y, z = _points(views, *np.meshgrid(np.linspace(0, 360, 121), np.linspace(-90, 90, 91)), radius=0.998)
    return go.Surface(x=x, y=y, z=z, colorscale=[to_hex(MISSING_GREY)] * 2, **_SURFACE)


def _graticule(views: Views) -> go.Scatter3d:
    turn = np.append(np.linspace(-180, 180, 121), np.nan)  # NaN lifts the pen
    lines = [(turn, turn * 0 + lat) for lat in range(-60, 90, 30)]
    lines += [(turn * 0 + lon, turn / 2) for lon in range(0, 360, 30)]
    x, y, z = _points(views, *np.concatenate(lines, 1), radius=1.002)
    return go.Scatter3d(x=x, y=y, z=z, mode="lines", line={"color": "#444444", "width": 1}, hoverinfo="skip")


def _points(views: Views, lon: Any, lat: Any, *, radius: float = 1.0) -> np.ndarray:
    """A sky is mirrored, so that from outside it looks as it does from inside."""
    lon, lat = np.radians(views.east * lon), np.radians(lat)
    points = radius * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    # plotly.js would take the specks left at a pole for uneven spacing, and refine the mesh many times over.
    return points.round(9).astype(np.float32)
