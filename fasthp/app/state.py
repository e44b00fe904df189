"""A session as the page sees it: one JSON record, with the charts."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from fasthp.app.maps import Choice, Opened
from fasthp.app.repeating import command_line, python_lines, result_name
from fasthp.app.runs import Run
from fasthp.app.session import Session
from fasthp.field import Field
from fasthp.report import charts
from fasthp.report.assets import plain

_CURVES = {"trained": charts.BLUE, "held out": charts.ORANGE, "neighbour mean": charts.GREY}
_WORDS = {
    "nside_grid": "Nside {}",
    "grid_rows": "{} rows",
    "max_size": "at most {}",
    "bpp": "compressor, {:g} bit/value",
    "width": "width {}",
    "depth": "depth {}",
    "epochs": "{} passes",
    "lr": "rate {:g}",
    "seed": "seed {}",
    "holdout": "{:.0%} held out",
}


def describe(session: Session) -> dict[str, Any]:
    opened, shown, runs = session.opened, session.shown, session.runs
    own = [run for run in runs if run.opened is opened]
    record = {
        "map": _map(opened) | session.maps[opened],
        "unordered": session.unordered and _choice(session.unordered),
        "runs": [_run(run) | {"here": run.opened is opened} for run in runs],
        "shown": shown and _run(shown) | _details(shown),
        "curve": _curve(shown) if shown and shown.curve else None,
        "comparison": _comparison([run for run in own if run.status == "finished" and run.rmse], shown),
    }
    return plain(record)


def _choice(choice: Choice) -> dict[str, Any]:
    return asdict(choice) | {"select": dict(choice.select)}


def _map(opened: Opened) -> dict[str, Any]:
    info, original = opened.info, opened.original
    kind = "model" if isinstance(opened.values, Field) else "map" if original else "compressed file"
    return opened.menus | {
        "name": opened.name,
        "choice": _choice(opened.choice),
        "kind": kind,
        "about": str(info.grid) + f", {info.steps:,} steps" * (info.steps > 1),
        "notes": original.notes if original else (),
        "box": opened.locator.box,
        "variables": [{"name": name, "axes": axes} for name, _, axes in info.variables],
        "axes": [{"name": a.name, "count": len(a.values), "blends": a.spacing != "none"} for a in info.axes],
        "steps": info.steps,
        "value_bytes": opened.value_bytes if original else None,
        "error_unit": _error_unit(opened),
    }


def _error_unit(opened: Opened) -> str:
    return opened.info.columns[0].unit if len(opened.info.columns) == 1 else "standard deviations"


def _run(run: Run) -> dict[str, Any]:
    opened, event = run.opened, run.event
    words = [_WORDS.get(name, "{}").format(value) for name, value in run.options.items() if value]
    title = "as it was opened" if run.kind == "file" else ", ".join(words) or "default"
    fields = ", ".join(variable.name for variable in opened.info.variables)
    chosen = [fields, *map("=".join, opened.choice.select), *["masked"] * ("mask" in opened.keywords)]
    names = "number", "kind", "status", "wish", "message", "size", "parameters", "rmse"
    return {name: getattr(run, name) for name in names} | {
        "title": title + ", stopped early" * bool(run.stopped_at),
        "map": f"{opened.name}: {', '.join(chosen)}",
        "unit": _error_unit(opened),
        "ratio": opened.value_bytes / run.size if run.size and opened.original else None,
        "progress": event and {key: getattr(event, key) for key in ("stage", "done", "total", "step", "steps")},
    }


def _details(run: Run) -> dict[str, Any]:
    repeatable = run.kind != "file"
    return {
        "version": run.version,
        "is_model": run.kind == "fit" or bool(run.precisions),
        "rate": run.rate,
        "latest": run.curve[-1]._asdict() if run.curve else None,
        "precisions": run.precisions,
        "file_name": result_name(run),
        "stopped": bool(run.stopped_at),
        "command": command_line(run) if repeatable else None,
        "python": python_lines(run) if repeatable else None,
    }


def _curve(run: Run) -> charts.Chart:
    seconds, *errors = np.array(run.curve).T
    lines = [
        charts.line(seconds.round(3), values, name, colour, 2)
        for values, (name, colour) in zip(errors, _CURVES.items(), strict=True)
        if not np.isnan(values).all()
    ]
    for baseline in lines[2:]:
        baseline |= {"mode": "lines" if len(seconds) > 1 else "markers", "line": baseline["line"] | {"dash": "dot"}}
    return charts.chart(lines, charts.axis("seconds since Start"), charts.scale_for(errors))


def _comparison(runs: list[Run], shown: Run | None) -> charts.Chart | None:
    """An exact result has no place on a logarithmic axis, so it is only in the list."""
    traces = []
    for kind, name, colour in ("fit", "models", charts.BLUE), ("compression", "compressor", charts.GREEN):
        if own := sorted((run for run in runs if run.kind == kind), key=lambda run: run.size or 0):
            trace = charts.line([run.size for run in own], [run.rmse for run in own], name, colour)
            numbers = [run.number for run in own]
            trace |= {
                "mode": "markers+text" if kind == "fit" else "lines+markers+text",
                "text": numbers,
                "customdata": numbers,
                "textposition": "top right",
                "cliponaxis": False,
                "marker": {"color": colour, "size": [14 if run is shown else 8 for run in own]},
                "hovertemplate": "run %{text}: %{x:.3s}B, RMSE %{y:.4g}<extra></extra>",
            }
            traces.append(trace)
    if not traces:
        return None
    sizes = _log_axis([run.size for run in runs]) | {"tickformat": "~s", "ticksuffix": "B"}
    errors = _log_axis([run.rmse for run in runs]) | {"tickformat": ".3~g"}
    return charts.chart(traces, charts.axis("size of the file") | sizes, errors, hovermode="closest")


def _log_axis(values: list[Any]) -> dict[str, Any]:
    low, high = math.log10(min(values)) - 0.35, math.log10(max(values)) + 0.35
    factors = (1, 2, 5) if high - low < 2.5 else (1,)
    powers = range(math.floor(low), math.ceil(high), math.ceil((high - low) / 7))
    return {"type": "log", "range": [low, high], "tickvals": [f * 10.0**power for power in powers for f in factors]}
