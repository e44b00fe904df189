"""Plotly charts of a report's figures. They hold none of the user's text: the page gives names and units."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from fasthp.evaluation.report.spectra import FIRST_MULTIPOLE, TOLERANCE

BLUE, ORANGE, GREY = "#2166ac", "#e08214", "#777777"
_CONFIG = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
_AXIS = {"exponentformat": "e", "gridcolor": "#ececec", "zerolinecolor": "#bbbbbb", "automargin": True}
_FEW = 70  # points, up to which each is marked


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
