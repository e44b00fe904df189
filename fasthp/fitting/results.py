"""What a fit gives: the field, what its file says of the fit, and the summary."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import neighbour_mean_errors
from fasthp.field import Field
from fasthp.fitting.feed import NormalisedFeed
from fasthp.fitting.methods import MapFit
from fasthp.fitting.plan import Design, Plan
from fasthp.fitting.series import join_steps
from fasthp.fitting.survey import Advance, squared_errors
from fasthp.models.coverage import Coverage
from fasthp.models.file import Contents
from fasthp.models.model import Normalisation
from fasthp.models.pairs import project
from fasthp.models.predictor import Keyframe, Predictor
from fasthp.ops.backend import describe_device
from fasthp.ops.geometry import Pixels, directions
from fasthp.priors.smoothness import Tick
from fasthp.sphere.grids import Scattered
from fasthp.sphere.levels import HealpixLevels
from fasthp.summary import FieldScore, Summary, psnr

CURVE_POINTS = 50  # of the training curve, in the model file

Totals = tuple[Sequence[float], np.ndarray]  # each column's unit, and [2, columns] as `squared_errors` gives


def make_field(plan: Plan, fits: Sequence[MapFit]) -> Field:
    """Return the field of the steps that have been begun. It shares their models."""
    info, times = plan.info, plan.info.times
    if times is not None and plan.models > 1:
        info = replace(info, times=replace(times, values=times.values[: len(fits)]))
        predictor = join_steps(fits, times.values, plan.pairs)
    else:
        span = (times.values[0], times.values[-1]) if times and info.steps > 1 else ()
        predictor = Predictor([Keyframe(fits[0].model, fits[0].survey.normalisation)], span, pairs=plan.pairs)
    coverages = _coverages(plan, fits)
    record = _record(plan, fits, coverages)
    if isinstance(plan.source.info.grid, Scattered):  # points come back on a grid that has no gaps
        coverages = [Coverage.whole(info.without_times())] * info.steps
    return Field(Contents(info, predictor, coverages, plan.precision, record))


def score_map(plan: Plan, fit: MapFit, data: NormalisedFeed, advance: Advance) -> Tensor:
    """Return `squared_errors` for the map's own columns, in the units that `_units` gives."""
    if not plan.pairs:
        return squared_errors(fit.model, data.parts(), advance)
    scales = fit.survey.normalisation.scales, _units(plan, fit)
    own, common = (torch.tensor(row, dtype=torch.float64, device=fit.model.device)[:, None] for row in scales)

    def to_columns(errors: Tensor, pixels: Pixels) -> Tensor:
        return project(plan.pairs, errors * own, directions(pixels)) / common.where(common > 0, 1.0)

    return squared_errors(fit.model, data.parts(), advance, to_columns)


def summarise(plan: Plan, fits: Sequence[MapFit], field: Field, tick: Tick) -> Summary:
    shape = plan.method.architecture
    levels = shape.pyramids.get("detail") or shape.pyramids.get("grid")
    masks = sum(runs.nbytes for coverage in field.contents.coverages for runs in coverage.runs)
    return Summary(
        device=str(field.device),
        device_name=describe_device(field.device),
        backend=field.model.backend.name,
        encoding=shape.name,
        architecture=shape.lines(),
        nside_grid=levels.nsides[-1] if isinstance(levels, HealpixLevels) else None,
        parameters=field.parameters,
        model_bytes=Design(plan.method, plan.precision, plan.models).stored_bytes + masks,
        streamed=plan.windows > 1,
        samples=field.training["samples"],
        read_seconds=sum(fit.read_seconds for fit in fits),
        train_seconds=sum(fit.seconds for fit in fits),
        pass_errors=fits[0].position.errors,
        fields=_scores(plan, fits, tick),
    )


def _coverages(plan: Plan, fits: Sequence[MapFit]) -> list[Coverage]:
    return [step for fit in fits for step in fit.survey.coverage.steps(len(plan.info.columns))]


def _record(plan: Plan, fits: Sequence[MapFit], coverages: Sequence[Coverage]) -> dict[str, Any]:
    errors = fits[0].position.errors
    counts = np.sum([coverage.counts for coverage in coverages], axis=0)
    record = plan.given.to_json() | {
        "pass_errors": [float(f"{error:.4g}") for error in errors[:: math.ceil(len(errors) / CURVE_POINTS) or 1]],
        "passes": len(errors),
        "samples": round(sum(fit.position.passes * max(fit.survey.counts) for fit in fits)),
        "device_name": describe_device(plan.method.device),
        "source_values": int(counts.sum()),
        "source_bytes": int(counts @ [np.dtype(column.dtype).itemsize for column in plan.info.columns]),
    }
    if not plan.given.deterministic:
        record["train_seconds"] = float(f"{sum(fit.seconds for fit in fits):.4g}")
    return record


def _units(plan: Plan, fit: MapFit) -> tuple[float, ...]:
    """Return a unit for the errors of each of the map's columns. The members of a pair share one."""
    scales, columns = list(fit.survey.normalisation.scales), len(plan.info.columns)
    for z, (first, second, _) in enumerate(plan.pairs, columns):
        scales[first] = scales[second] = max(scales[first], scales[second], scales[z])
    return tuple(scales[:columns])


def _scores(plan: Plan, fits: Sequence[MapFit], tick: Tick) -> dict[str, FieldScore]:
    """Pool each field's errors over the steps, beside those of the neighbour mean."""
    info = plan.source.info
    trained = [(_units(plan, fit), fit.trained.cpu().numpy()) for fit in fits if fit.trained is not None]
    hidden = [(_units(plan, fit), fit.hidden.cpu().numpy()) for fit in fits if fit.hidden is not None]
    baseline = []
    for step in range(info.steps if hidden else 0):
        fit = fits[min(step, len(fits) - 1)]
        units = Normalisation(fit.survey.normalisation.means[: len(info.columns)], _units(plan, fit))
        errors = neighbour_mean_errors(plan.source.at(step), plan.holdout(step), units, plan.threads)
        baseline.append((units.scales, errors))
        tick()
    counts = np.sum([coverage.counts for coverage in _coverages(plan, fits)], axis=0).tolist()
    scores = {}
    for place, (column, valid) in enumerate(zip(info.columns, counts, strict=True)):
        span = max(fit.survey.highs[place] for fit in fits) - min(fit.survey.lows[place] for fit in fits)
        rmses = [_pooled(totals, place) for totals in (trained, hidden, baseline)]
        figures = [figure for rmse in rmses for figure in (rmse, psnr(plan.spans.get(place, span), rmse))]
        scores[column.name] = FieldScore(column.unit, valid, info.steps * info.npix - valid, *figures)
    return scores


def _pooled(parts: Iterable[Totals], column: int) -> float | None:
    """Return the RMSE in the column's own unit, whose square may overflow."""
    figures = [(scales[column], *totals[:, column].tolist()) for scales, totals in parts]
    if not np.isfinite(figures).all():
        raise InputError("the fit diverged: lower --lr")
    area = sum(own_area for _, _, own_area in figures)
    return math.hypot(*(scale * math.sqrt(total / area) for scale, total, _ in figures)) if area else None
