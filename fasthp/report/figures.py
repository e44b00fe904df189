"""A report's figures, as JSON can hold them. docs/report.md lists the keys."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fasthp.evaluation.metrics import Errors
from fasthp.field import Field
from fasthp.io.files import is_url, size_on_disk
from fasthp.io.source import Column, MapInfo
from fasthp.io.times import format_time, has_dates
from fasthp.report.comparison import Comparison, Tally
from fasthp.report.opening import Result, is_path
from fasthp.report.views import Extent

Figures = dict[str, Any]

_ROUNDING = 1e-6  # of the values' size: a few steps of float32
_NEGLIGIBLE = 1e-3  # of a spread
_SPOILT = 0.1  # of a region's spread: such an error has about 1% of its power
_HIDDEN = 3  # times the whole map's relative error


def field_figures(column: Column, tally: Tally, info: MapInfo, window: Extent) -> Figures:
    errors, worst, by_time = tally.errors, tally.regions.worst(), None
    if info.times is not None:
        steps = [_error_figures(step, worst) for step in tally.by_step]
        labels = [format_time(time, info.times) for time in info.times.values]
        by_time = {"time": info.times.values, "label": labels} | {key: [s[key] for s in steps] for key in steps[0]}
    return {
        "unit": column.unit,
        **_error_figures(errors, worst),
        "worst_region": worst,
        "relative_rmse": errors.rmse / errors.std if errors.std else None,
        **{key: getattr(errors, key) for key in ("mean", "std", "low", "high")},
        "missing_in_input": info.npix * info.steps - tally.known,
        "missing_in_result": tally.known - errors.pixels,
        "histogram": tally.histogram(),
        "by_latitude": tally.by_latitude(window.south, window.north),
        "by_time": by_time,
        "spectrum": None,
    }


def hides_worst_region(field: Figures) -> bool:
    """Whether a region is spoilt that weighs too little to show in the whole map's figures."""
    worst, whole = field["worst_region"], field["relative_rmse"] or 0
    return worst is not None and bool(whole < 1 and worst["relative_rmse"] > max(_SPOILT, _HIDDEN * whole))


def input_figures(data: Any, info: MapInfo, comparison: Comparison) -> Figures:
    columns = zip(info.columns, comparison.tallies, strict=True)
    return _file_figures(data, "input") | {
        "grid": str(info.grid),
        "steps": info.steps,
        "dated": info.times is not None and has_dates(info.times),
        "values": sum(tally.known for tally in comparison.tallies),
        "value_bytes": sum(tally.known * np.dtype(column.dtype).itemsize for column, tally in columns),
    }


def result_figures(given: Any, result: Result, of_input: Figures, comparison: Comparison, *, whole: bool) -> Figures:
    """Sizes are set against the input's only if the comparison covers the `whole` of what the result holds."""
    figures: Figures = _file_figures(given, "result") | {
        "kind": result.kind,
        "grid": str(result.held.info.grid),
    }
    field = result.held if isinstance(result.held, Field) else None
    training = field.training if field else {}
    size, values, value_bytes = (
        figures["bytes"],
        *(of_input[key] if whole else None for key in ("values", "value_bytes")),
    )
    if _number(training.get("source_bytes")) and _number(training.get("source_values")):
        values, value_bytes = training["source_values"], training["source_bytes"]
    samples, seconds = _number(training.get("samples")), _number(training.get("train_seconds"))
    read_seconds = None if result.kind == "map" else comparison.read_seconds  # a map may be read as it is opened
    curve = training.get("pass_errors")
    curve = [error for error in curve if _number(error) is not None] if isinstance(curve, list) else []
    return figures | {
        "value_bytes": value_bytes,
        "compression_ratio": _ratio(value_bytes, size),
        "bits_per_value": _ratio(size and 8 * size, values),
        "read_seconds": read_seconds,
        "values_per_second": _ratio(of_input["values"], read_seconds),
        "parameters": field and field.parameters,
        "holdout": _number(training.get("holdout")),
        "device_name": training.get("device_name"),
        "samples": samples,
        "train_seconds": seconds,
        "samples_per_second": _ratio(samples, seconds),
        "passes": _number(training.get("passes")) or len(curve) or None,
        "pass_errors": curve or None,
    }


def axis_figures(info: MapInfo, tallies: Sequence[Tally]) -> dict[str, Figures]:
    """Return the errors of each variable along its longest axis, over all of its others."""
    profiles = {}
    for name, columns, axes in (variable for variable in info.variables if variable.axes):
        number = max(axes, key=lambda number: len(info.axes[number].values))
        axis = info.axes[number]
        errors = [Errors()] * len(axis.values)
        for column in columns:
            errors[info.columns[column].places[number] or 0] += tallies[column].errors
        about = {"axis": axis.name, "axis_unit": axis.unit, "spacing": axis.spacing, "values": axis.values}
        lines = {key: [getattr(each, key) for each in errors] for key in ("rmse", "bias", "max_error")}
        profiles[name] = about | {"unit": info.columns[columns[0]].unit} | lines
    return profiles


def _error_figures(errors: Errors, worst: Figures | None) -> Figures:
    """The PSNR of an exact result would measure only the rounding of its type."""
    rounded = errors.rmse <= min(_ROUNDING * math.hypot(errors.mean, errors.std), _NEGLIGIBLE * errors.std)
    exact = errors.rmse == 0 or (rounded and (worst is None or bool(worst["relative_rmse"] <= _NEGLIGIBLE)))
    figures = {key: getattr(errors, key) for key in ("pixels", "rmse", "mae", "bias", "max_error")}
    return figures | {"exact": exact, "psnr": None if exact else errors.psnr}


def _file_figures(given: Any, otherwise: str) -> Figures:
    """Only the last part of a path is named: a page gets passed on, and a URL may hold a token."""
    if not is_path(given):
        return {"name": otherwise, "bytes": None}
    if is_url(given):
        return {"name": given.partition("?")[0].rstrip("/").rpartition("/")[2].rpartition("@")[2], "bytes": None}
    return {"name": Path(given).absolute().name, "bytes": size_on_disk(given)}


def _number(value: object) -> float | None:
    """A model file's record of its training is free in form."""
    return value if isinstance(value, int | float) and 0 <= value < 1e30 else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None
