"""A fit's errors for each field, pooled over the steps of a series, beside those of the neighbour mean."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fasthp.errors import InputError
from fasthp.evaluation.baselines import neighbour_mean_errors
from fasthp.evaluation.summary import FieldScore, psnr
from fasthp.io.source import Source
from fasthp.models.coverage import Coverage
from fasthp.models.normalisation import Normalisation
from fasthp.training.holdout import Holdout
from fasthp.training.run import Fitted

Totals = tuple[Sequence[float], np.ndarray]  # each column's unit, and [2, columns] as `squared_errors` gives


def score_fields(
    source: Source,
    fits: Sequence[Fitted],
    coverages: Sequence[Coverage],
    holdouts: Sequence[Holdout],
    paired_spans: Mapping[int, float],
    threads: int,
) -> dict[str, FieldScore]:
    """There is a coverage and a holdout for each step, and a fit for each step or for all."""
    info, scores = source.info, {}
    trained = [(fit.scales, fit.trained.cpu().numpy()) for fit in fits if fit.trained is not None]
    hidden = [(fit.scales, fit.hidden.cpu().numpy()) for fit in fits if fit.hidden is not None]
    baseline = []
    for step, holdout in enumerate(holdouts if hidden else ()):
        fit = fits[min(step, len(fits) - 1)]
        normalisation = Normalisation(fit.survey.normalisation.means[: len(fit.scales)], fit.scales)
        baseline.append((fit.scales, neighbour_mean_errors(source.at(step), holdout, normalisation, threads)))
    for place, column in enumerate(info.columns):
        span = max(fit.survey.highs[place] for fit in fits) - min(fit.survey.lows[place] for fit in fits)
        errors = [_pooled(totals, place) for totals in (trained, hidden, baseline)]
        figures = [figure for rmse in errors for figure in (rmse, psnr(paired_spans.get(place, span), rmse))]
        valid = sum(coverage.counts[place] for coverage in coverages)
        scores[column.name] = FieldScore(column.unit, valid, info.steps * info.npix - valid, *figures)
    return scores


def _pooled(parts: Iterable[Totals], column: int) -> float | None:
    """Return the RMSE in the column's own unit, whose square may overflow."""
    figures = [(scales[column], *totals[:, column].tolist()) for scales, totals in parts]
    if not np.isfinite(figures).all():
        raise InputError("the fit diverged: lower --lr")
    area = sum(own_area for _, _, own_area in figures)
    return math.hypot(*(scale * math.sqrt(total / area) for scale, total, _ in figures)) if area else None
