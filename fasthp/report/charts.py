"""Plotly's figures, for `drawChart` in basics.js. They hold none of the user's text: the page gives names and units."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from fasthp.report.spectra import FIRST_MULTIPOLE, TOLERANCE

Chart = dict[str, Any]

BLUE, ORANGE, GREY, GREEN = "#3987dd", "#e8891a", "#8a939e", "#2ea35b"  # each reads on white and on black
_AXIS = {"exponentformat": "e", "automargin": True}
_FEW = 70  # points, up to which each is marked
_ERRORS = {"rmse": ("RMSE", BLUE), "bias": ("bias", ORANGE), "max_error": ("maximum", GREY)}


def histogram(figures: dict[str, Any]) -> Chart:
    edges = np.array(figures["edges"])
    bars = {"type": "bar", "x": (edges[1:] + edges[:-1]) / 2, "y": figures["shares"], "marker": {"color": BLUE}}
    beyond = f" ({100 * figures['beyond']:.2g}% lie beyond)" if figures["beyond"] else ""
    y_axis = axis("share of the area") | scale_for(figures["shares"])
    return chart([bars], axis(f"result minus original{beyond}"), y_axis, bargap=0, showlegend=False)


def by_latitude(figures: dict[str, Any]) -> Chart:
    return _error_lines(figures["latitude"], figures, axis("latitude in degrees"))


def by_time(figures: dict[str, Any], dated: bool) -> Chart:
    """A calendar may have days that the browser's lacks. Its dates are then labels, evenly spaced."""
    if not dated:
        return _error_lines(figures["time"], figures, axis("time"))
    with suppress(ValueError):
        dates = [datetime.fromisoformat(label).isoformat(" ") for label in figures["label"]]
        return _error_lines(dates, figures, {"type": "date", "hoverformat": "%Y-%m-%d %H:%M"})
    return _error_lines(figures["label"], figures, {"type": "category", "nticks": 4})


def by_axis(figures: dict[str, Any]) -> Chart:
    values = figures["values"]
    if isinstance(values[0], str):
        return _error_lines(np.arange(len(values)) + 1, figures, axis("in the file's order"))
    return _error_lines(values, figures, {"type": "log" if figures["spacing"] in ("log", "power") else "linear"})


def spectrum(figures: dict[str, Any]) -> Chart:
    ell = np.arange(FIRST_MULTIPOLE, figures["lmax"] + 1)
    styles: dict[str, Any] = {"original": (BLUE, 3), "result": (ORANGE, 1.5), "error": (GREY, 1.5)}
    powers = {name: ell * (ell + 1) / (2 * np.pi) * np.array(figures[name][FIRST_MULTIPOLE:], float) for name in styles}
    lines = [line(ell, powers[name], name, *styles[name]) for name in styles if powers[name].any()]
    return chart(lines, axis("multipole l"), axis("l (l + 1) C<sub>l</sub> / 2π") | scale_for(list(powers.values())))


def spectrum_ratio(figures: dict[str, Any]) -> Chart:
    """The range leaves the band a good share of the height, however far off the highest multipoles are."""
    ratio, right = np.array(figures["ratio"][FIRST_MULTIPOLE:], float), figures["right_to_multipole"]
    reach = float(np.clip(2 * np.percentile(np.nan_to_num(np.abs(ratio - 1), nan=1), 25), 4 * TOLERANCE, 0.25))
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": 1 - TOLERANCE, "y1": 1 + TOLERANCE}
    shapes = [band | {"fillcolor": "rgba(46,163,91,0.3)", "line": {"color": GREEN, "width": 1}, "layer": "below"}]
    if right is not None and right < figures["lmax"]:
        end = {"type": "line", "x0": right, "x1": right, "yref": "paper", "y0": 0, "y1": 1}
        shapes.append(end | {"line": {"color": GREY, "dash": "dot", "width": 1.5}})
    drawn = line(np.arange(len(ratio)) + FIRST_MULTIPOLE, ratio, "ratio", ORANGE)
    y_axis = axis("result over original") | {"range": [1 - reach, 1 + reach]}
    return chart([drawn], axis("multipole l"), y_axis, shapes=shapes, showlegend=False)


def training_curve(errors: list[float], passes: float) -> Chart:
    """Of a long fit, a model file keeps only every so many passes."""
    drawn = line(1 + np.arange(len(errors)) * np.ceil(passes / len(errors)), errors, "RMSE", BLUE)
    x_axis = axis("pass") | ({"dtick": 1} if len(errors) < 10 else {})
    return chart([drawn], x_axis, axis("RMSE in standard deviations") | scale_for(errors), showlegend=False)


def axis(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 8, "font": {"size": 12}}}


def scale_for(values: Any) -> dict[str, Any]:
    """Return a logarithmic axis, unless the values are too alike for one."""
    values = np.array(values, float)
    decades = np.ptp(np.log10(values[values > 0])) if (values > 0).any() else 0
    return {"type": "log", "dtick": np.ceil(decades / 8)} if decades > 2 else {"type": "linear", "rangemode": "tozero"}


def line(x: Any, y: Any, name: str, colour: str, width: float = 1.5) -> Chart:
    style = {"line": {"color": colour, "width": width}, "marker": {"size": 5}, "hovertemplate": "%{y:.4g}"}
    return {"x": x, "y": y, "name": name, "mode": "lines+markers" if len(x) <= _FEW else "lines"} | style


def chart(traces: Sequence[Chart], x_axis: Mapping[str, Any], y_axis: Mapping[str, Any], **more: Any) -> Chart:
    layout = {
        "xaxis": {**_AXIS, **x_axis},
        "yaxis": {**_AXIS, **y_axis},
        "margin": {"l": 50, "r": 12, "t": 28, "b": 42},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font": {"size": 11}},
        "showlegend": True,
        "hovermode": "x",
    }
    return {"data": traces, "layout": layout | more}


def _error_lines(x: Any, figures: dict[str, Any], x_axis: dict[str, Any]) -> Chart:
    """The maximum has an axis of its own, as it would flatten the others."""
    lines = [line(x, figures[key], *style) for key, style in _ERRORS.items() if key in figures]
    more = {}
    if "max_error" in figures:
        lines[-1] |= {"yaxis": "y2", "name": "maximum →"}
        own_ticks = {"rangemode": "tozero", "tickmode": "auto", "showgrid": False}
        more["yaxis2"] = _AXIS | {"overlaying": "y", "side": "right"} | own_ticks
    return chart(lines, x_axis, {"rangemode": "tozero"}, **more)
