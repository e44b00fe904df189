"""Plotly's charts and globe. They hold none of the user's text: the page gives names and units."""

import html
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
from matplotlib import colormaps
from matplotlib.colors import to_hex

from fasthp.io.picture import MISSING_GREY
from fasthp.report.pictures import Palette
from fasthp.report.spectra import FIRST_MULTIPOLE, TOLERANCE
from fasthp.report.views import Views

BLUE, ORANGE, GREY = "#2166ac", "#e08214", "#777777"
_CONFIG = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
_AXIS = {"exponentformat": "e", "gridcolor": "#ececec", "zerolinecolor": "#bbbbbb", "automargin": True}
_FEW = 70  # points, up to which each is marked
_LOWEST, _HIGHEST = 4, 255  # levels of colour; 0 is missing, and bleeds into the next few
_LONGEST_LABEL = 60
_NO_MARKS = {axis: {"highlight": False} for axis in "xyz"}
_SURFACE = {
    "showscale": False,
    "hoverinfo": "skip",
    "contours": _NO_MARKS,
    "lighting": {"ambient": 1, "diffuse": 0, "specular": 0, "fresnel": 0},
}


def embed(figure: go.Figure, height: int) -> str:
    """Return HTML that draws `figure` in a page which has loaded plotly.js."""
    figure.update_layout(template="none", font={"family": "system-ui, sans-serif", "size": 12})
    return figure.to_html(_CONFIG, include_plotlyjs=False, full_html=False, default_height=height)


def histogram(figures: dict[str, Any]) -> str:
    edges = np.array(figures["edges"])
    bars = go.Bar(x=(edges[1:] + edges[:-1]) / 2, y=figures["shares"], width=edges[1] - edges[0], marker_color=BLUE)
    beyond = f" ({100 * figures['beyond']:.2g}% lie beyond)" if figures["beyond"] else ""
    y_axis = {"title": "share of the area"} | _scale(figures["shares"])
    return _chart([bars], {"title": f"result minus original{beyond}"}, y_axis)


def by_latitude(figures: dict[str, Any]) -> str:
    return _error_lines(figures["latitude"], figures, {"title": "latitude in degrees"})


def by_time(figures: dict[str, Any], dated: bool) -> str:
    """Dates are labels on an axis of numbers, since a calendar may have days that the browser's lacks."""
    times, labels = figures["time"], figures["label"]
    ticks = np.unique(np.linspace(0, len(times) - 1, 3).round().astype(int))
    axis = {"tickvals": [times[t] for t in ticks], "ticktext": [labels[t].replace("T", "<br>") for t in ticks]}
    hover = {"text": labels, "hovertemplate": "%{y:.4g} at %{text}"}
    return _error_lines(times, figures, axis if dated else {"title": "time"}, hover)


def spectrum(figures: dict[str, Any]) -> str:
    ell = np.arange(FIRST_MULTIPOLE, figures["lmax"] + 1)
    styles: dict[str, Any] = {"original": (BLUE, 3), "result": (ORANGE, 1.5), "error": (GREY, 1.5)}
    powers = {name: ell * (ell + 1) / (2 * np.pi) * np.array(figures[name][FIRST_MULTIPOLE:], float) for name in styles}
    lines = [_line(ell, powers[name], name, *styles[name]) for name in styles if powers[name].any()]
    y_axis = {"title": "l (l + 1) C<sub>l</sub> / 2π"} | _scale(list(powers.values()))
    return _chart(lines, {"title": "multipole l"}, y_axis)


def spectrum_ratio(figures: dict[str, Any]) -> str:
    ratio, right = np.array(figures["ratio"][FIRST_MULTIPOLE:], float), figures["right_to_multipole"]
    # The highest multipoles may be far off, and must not flatten the rest.
    reach = float(np.clip(2 * np.percentile(np.nan_to_num(np.abs(ratio - 1), nan=1), 60), 2 * TOLERANCE, 1))
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": 1 - TOLERANCE, "y1": 1 + TOLERANCE}
    shapes = [band | {"fillcolor": "#dcefdc", "line_width": 0, "layer": "below"}]
    if right is not None and right < figures["lmax"]:
        end = {"type": "line", "x0": right, "x1": right, "yref": "paper", "y0": 0, "y1": 1}
        shapes.append(end | {"line": {"color": GREY, "dash": "dot", "width": 1.5}})
    line = _line(np.arange(len(ratio)) + FIRST_MULTIPOLE, ratio, "ratio", ORANGE)
    y_axis = {"title": "result over original", "range": [1 - reach, 1 + reach]}
    return _chart([line], {"title": "multipole l"}, y_axis, shapes=shapes)


def training_curve(errors: list[float], passes: float) -> str:
    """Of a long fit, a model file keeps only every so many passes."""
    line = _line(1 + np.arange(len(errors)) * np.ceil(passes / len(errors)), errors, "RMSE", BLUE)
    y_axis = {"title": "RMSE in standard deviations"} | _scale(errors)
    return _chart([line], {"title": "pass"} | ({"dtick": 1} if len(errors) < 10 else {}), y_axis)


def _scale(values: Any) -> dict[str, Any]:
    """Return a logarithmic axis, unless the values are too alike for one."""
    values = np.array(values, float)
    decades = np.ptp(np.log10(values[values > 0])) if (values > 0).any() else 0
    return {"type": "log", "dtick": np.ceil(decades / 8)} if decades > 2 else {"rangemode": "tozero"}


def _error_lines(x: Any, figures: dict[str, Any], x_axis: dict[str, Any], hover: dict[str, Any] | None = None) -> str:
    lines = [_line(x, figures["rmse"], "RMSE", BLUE), _line(x, figures["bias"], "bias", ORANGE)]
    return _chart([line.update(hover) for line in lines], x_axis, {"rangemode": "tozero"})


def _line(x: Any, y: Any, name: str, colour: str, width: float = 1.5) -> go.Scatter:
    mode = "lines+markers" if len(x) <= _FEW else "lines"
    return go.Scatter(
        x=x, y=np.array(y, float), name=name, mode=mode, marker_size=5, line={"color": colour, "width": width}
    )


def _chart(traces: list[Any], x_axis: dict[str, Any], y_axis: dict[str, Any], **more: Any) -> str:
    layout = {
        "xaxis": _AXIS | x_axis,
        "yaxis": _AXIS | y_axis,
        "margin": {"l": 70, "r": 15, "t": 30, "b": 45},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hovermode": "x",
    }
    return embed(go.Figure(traces, layout | more), 320)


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
