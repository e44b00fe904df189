"""The methods of a fit with guides. Each takes their trend from a map, fits the rest as usual, and adds it back."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import Holdout
from fasthp.fitting.decoding import DecoderMethod
from fasthp.fitting.exact import ExactMethod
from fasthp.fitting.feed import NormalisedFeed
from fasthp.fitting.guides import Guides
from fasthp.fitting.methods import FLOAT, ChosenPriors, MapFit, Method
from fasthp.fitting.observers import Monitor
from fasthp.fitting.points import PointsMethod
from fasthp.fitting.settings import CELLS_A_POINT, finest_level, pixels_are_means, spacing
from fasthp.io.source import Source
from fasthp.kernels.operands import Directions
from fasthp.models.interpolant import Interpolant
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Pixels, directions, select
from fasthp.ops.spline import Spline
from fasthp.priors.gaps import FEW_GAPS
from fasthp.priors.relation import NEIGHBOURS, Neighbourhoods, Relation, Samples, with_details
from fasthp.priors.scattered import fit_to_points
from fasthp.priors.smoothness import Prior, Tick
from fasthp.priors.trends import Trends, Verdict, hidden_samples, in_patches, judge
from fasthp.priors.upsampling import Subdivision, cell_means
from fasthp.sphere.grids import TILE, Scattered
from fasthp.sphere.levels import Levels, count_cells

FEWEST_SAMPLES = 2 * NEIGHBOURS
MOST_EXAMPLES = 16_384
MOST_STEPS = 4  # of a series, that a relation is learnt from
FINER = 0.9  # of the map's spacing; a guide with a wider one tells nothing of what lies between the pixels
GUIDED, TRIAL = "guided ", "trial "  # before the use of a prior for what a trend leaves, and of one that judges it
UNUSED = (
    f"guides: not used. They need {FEWEST_SAMPLES} values of the map where all have one, and either gaps to fill or"
    " --upsample and a finer grid than the map's"
)
UNBOUNDED = -math.inf, math.inf


def guided(method: Method, guides: Guides, source: Source, holdouts: Callable[[int], Holdout]) -> Method:
    """Return the method that does the work of this one with the help of guides. `source` holds the model's outputs."""
    own = method._own_grid if isinstance(method, DecoderMethod) else method
    kind = _GUIDED.get(type(method))
    if kind is None or not isinstance(own, ExactMethod | PointsMethod):
        raise InputError(
            "--guide needs the default model, on the map's own grid or one up to 3 times as coarse; for a finer one,"
            " use --upsample"
        )
    return kind(**vars(method), guidance=Guidance(own, guides, source, holdouts))


class Guidance:
    """What the steps of a fit share: the guides on its grids, what is learnt of them, and how much they helped."""

    def __init__(
        self, method: ExactMethod | PointsMethod, guides: Guides, source: Source, holdouts: Callable[[int], Holdout]
    ) -> None:
        self.guides, self.source, self._holdouts = guides, source, holdouts
        self.level, self.detail = method.architecture.level, method.architecture.detail
        self._device, self._seed = method.device, method.settings.seed
        self._means = pixels_are_means(method.grid, method.settings)
        grid = source.info.grid
        self.spacing = spacing(grid) * math.sqrt(CELLS_A_POINT) if isinstance(grid, Scattered) else self.level.spacing
        self.upsamples = self.detail is not None and guides.spacing < FINER * self.level.spacing
        self._relations: dict[int, Relation | None] = {}
        self._read: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        self.verdicts: dict[tuple[int, str], list[Verdict]] = defaultdict(list)  # by output and task

    @property
    def working_bytes(self) -> int:
        """Beside the method's own: the guides, the samples with their coefficients, and the trends."""
        count, outputs = 2 * self.guides.count, len(self.source.info.columns)
        samples = len(self.source.tiles) * TILE * (120 + FLOAT * (5 * count + 4))
        finest = count_cells(self.detail or self.level) * FLOAT * (3 * count + 2 * outputs + 4)
        examples = 2 * 8 * NEIGHBOURS * (4 + count) * min(MOST_EXAMPLES, self.source.info.npix)
        return self.guides.held_bytes + samples + finest + examples

    def lines(self) -> list[str]:
        lines, labels = [], self.source.info.labels
        for (output, task), verdicts in self.verdicts.items():
            found = "no help was shown, so they are not used"
            if any(verdict.trust for verdict in verdicts):
                found = f"errors at hidden values are {fmean(v.errors for v in verdicts):.0%} of those with none"
            lines.append(f"{labels[output]}: guides {task}: {found}")
        return lines or [UNUSED]

    def on_grids(self, step: int, tick: Tick) -> tuple[Tensor, Tensor, Tensor]:
        """Return the guides on the finest grid and on the map's own, and the cells of that where all are known."""
        step = step if self.guides.timed else 0
        if step not in self._read:
            self._read.clear()
            fine, known = self.guides.on(self.detail or self.level, step, self._device, tick)
            own = fine = with_details(self.detail or self.level, fine, self.spacing)
            if self.detail:
                own = torch.stack([self.coarsened(row) for row in fine])
                known = self.coarsened(known.float()) > 0.99
            self._read[step] = fine, own, known
        return self._read[step]

    def coarsened(self, fine: Tensor) -> Tensor:
        """Return what the map's own cells would hold of values on its finer grid."""
        assert self.detail is not None
        if self.subdivision is not None:
            return self.subdivision.means(fine)
        return _resampled(self.detail, fine, self.level)

    @cached_property
    def subdivision(self) -> Subdivision | None:
        return Subdivision(self.level, self.detail, self._device, lambda: None) if self.detail and self._means else None

    def trends(self, fit: MapFit, output: int, monitor: Monitor) -> Trends | None:
        """Return None if there is too little to learn from."""
        scale, tick = fit.survey.normalisation.scales[output], monitor.advance
        if not scale or fit.survey.counts[output] < FEWEST_SAMPLES:
            return None
        if output not in self._relations:
            monitor.advance(note="learning from the guides")
            self._relations[output] = self._learn(output, tick)
        if (relation := self._relations[output]) is None:
            return None
        return Trends(relation, scale, self.level, self.on_grids(fit.step, tick)[1], tick)

    def _learn(self, output: int, tick: Tick) -> Relation | None:
        """The examples come from steps all along a series, whichever is being fitted."""
        steps = np.unique(np.linspace(0, self.source.info.steps - 1, MOST_STEPS).round().astype(int)).tolist()
        random, seen, unseen = np.random.default_rng(self._seed), [], []
        for step in steps:
            points, values, guides, hidden = self._samples(step, output, tick)
            if len(values) >= FEWEST_SAMPLES:
                samples, is_hidden = Samples(points, values, guides, hidden), hidden.cpu().numpy()
                chosen = random.permutation(len(values))[: MOST_EXAMPLES // len(steps)]
                seen.append(samples.around(chosen[~is_hidden[chosen]]))
                unseen.append(samples.around(chosen[is_hidden[chosen]]))
        if not seen:
            return None
        examples = Neighbourhoods.joined(seen)
        relation = Relation(examples, self._seed)
        relation.train(examples, tick)
        if self.guides.count > 1:
            relation.drop_idle_guides(Neighbourhoods.joined(unseen))
        return relation

    def _samples(self, step: int, output: int, tick: Tick) -> tuple[Directions, Tensor, Tensor, Tensor]:
        """Return pixels at which the map and all guides have values: places, values, guides, and which are hidden."""
        source, device, holdout = self.source.at(step), self._device, self._holdouts(step)
        _, guides, known = self.on_grids(step, tick)
        grid, scattered = DirectGrid(self.level, len(guides) + 2, device), isinstance(source.info.grid, Scattered)
        hidden = hidden_samples(source.info.npix if scattered else len(known), device)
        grid.table.copy_(torch.cat([guides, known[None], known[None] if scattered else hidden[None]]).T)
        parts = []
        for start, stop in source.blocks():
            tick()
            pixels = Pixels(source.info.grid, torch.tensor(source.tiles[start:stop], device=device), TILE)
            values = torch.from_numpy(source.read(start, stop)[output]).to(device).flatten()
            points, numbers, read = directions(pixels), pixels.numbers(), grid(pixels)
            used = (values == values) & (read[-2] > 0.99) & ~holdout.hides(numbers)
            used &= in_patches(points, self.level.spacing, len(source.tiles) * TILE)
            is_hidden = hidden[numbers] if scattered else read[-1] > 0.5
            parts.append(torch.cat([torch.stack([*points, values.double(), is_hidden]), read[:-2]])[:, used])
        theta, phi, values, is_hidden, *rest = torch.cat(parts, 1)
        return Directions(theta, phi), values, torch.stack(rest), is_hidden > 0


@dataclass(frozen=True)
class _Guided(Method):
    guidance: Guidance

    def working_bytes(self, pixels: int) -> int:
        return super().working_bytes(pixels) + self.guidance.working_bytes  # type: ignore[safe-super]

    def lines(self) -> list[str]:
        return self.guidance.lines()


class GuidedExact(_Guided, ExactMethod):
    def smooth(self, fit: MapFit[Interpolant], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        table, guidance = fit.model.grids["grid"].table, self.guidance
        # The margin of a regional grid matters only to a finer one.
        if min(fit.survey.counts) == self.grid.size and not guidance.upsamples:
            return super().smooth(fit, data, priors, monitor)
        knowns, trends = self._known(fit, data, monitor), {}
        for output, (values, known) in enumerate(zip(table.T.contiguous(), knowns, strict=True)):
            if (~known).sum() > FEW_GAPS and (own := guidance.trends(fit, output, monitor)):
                has_gaps = fit.survey.counts[output] < self.grid.size
                verdict = _trial(own, values, known, priors[output], holes=has_gaps)
                if has_gaps:
                    guidance.verdicts[output, "for the gaps"].append(verdict)
                if verdict.trust:
                    trends[output] = verdict.trust * own.in_gaps(values, known, ~known)
        with _remainder(fit, trends, priors) as (rest, own_priors):
            super().smooth(rest, data, own_priors, monitor)
        filled = rest.model.grids["grid"].table
        for output, trend in trends.items():
            guess = (filled[:, output] + trend).clamp_(*fit.bounds[output])
            filled[:, output] = table[:, output].where(knowns[output], guess)
        table.copy_(filled)

    def upsample(self, fit: MapFit[Interpolant], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        fine, guidance = self.architecture.detail, self.guidance
        if fine is None or not guidance.upsamples:
            return super().upsample(fit, data, priors, monitor)
        columns, trends = fit.model.cell_values(), {}
        for output, (values, known) in enumerate(zip(columns, self._known(fit, data, monitor), strict=True)):
            if own := guidance.trends(fit, output, monitor):
                verdict = _trial(own, values, known, priors[output], holes=False)
                guidance.verdicts[output, "for upsampling"].append(verdict)
                if verdict.trust:
                    guides = guidance.on_grids(fit.step, monitor.advance)[0]
                    trends[output] = own.on_finer(values, known, fine, guides).mul_(verdict.trust)
        coarse = {output: guidance.coarsened(trend) for output, trend in trends.items()}
        with _remainder(fit, coarse, priors) as (rest, own_priors):
            super().upsample(rest, data, own_priors, monitor)
        detail = rest.model.grids["detail"].table
        for output, trend in trends.items():
            trend += detail[:, output]
            if guidance.subdivision is None:
                detail[:, output] = trend.clamp_(*fit.bounds[output])
            else:
                detail[:, output] = guidance.subdivision.bounded(trend, columns[output], fit.bounds[output])
        fit.model.grids["detail"].table.copy_(detail)


class GuidedDecoder(_Guided, DecoderMethod):
    @property
    def _own_grid(self) -> GuidedExact:
        return GuidedExact(**vars(super()._own_grid), guidance=self.guidance)

    def working_bytes(self, pixels: int) -> int:
        return DecoderMethod.working_bytes(self, pixels)  # which counts the guides with the teacher


class GuidedPoints(_Guided, PointsMethod):
    def solve(
        self, fit: MapFit, output: int, points: Directions, targets: Tensor, weights: Tensor | None, monitor: Monitor
    ) -> Tensor:
        """What the trend leaves is solved for on the grid that the points alone would get, which may be coarser."""
        level, guidance, tick = self.architecture.level, self.guidance, monitor.advance
        plain = finest_level(guidance.source, replace(self.settings, nside_grid=None, grid_rows=None))
        plain = max(level, plain, key=lambda level: level.spacing)
        used = ~targets.isnan() if weights is None else ~targets.isnan() & (weights > 0)

        def smoothest(values: Tensor, used: Tensor) -> Tensor:
            return fit_to_points(plain, points, values.where(used, math.nan), tick, weights)

        def at_points(level: Levels, cells: Tensor) -> Tensor:
            return Spline(level, cells[:, None])(points)[0]

        own = guidance.trends(fit, output, monitor)
        if own and used.sum() >= FEWEST_SAMPLES:
            guides = torch.stack([at_points(level, row) for row in guidance.on_grids(fit.step, tick)[1]])
            hidden = used & hidden_samples(len(used), self.device)
            given = used & ~hidden

            def trend_of(chosen: Tensor) -> Tensor:
                return own.of_points(select(points, chosen), targets[chosen], guides[:, chosen], guidance.spacing)

            trial = at_points(level, trend_of(given))
            unguided, rest = (at_points(plain, smoothest(values, given)) for values in (targets, targets - trial))
            verdict = judge(targets[hidden], unguided[hidden], (rest + trial)[hidden])
            guidance.verdicts[output, "between the points"].append(verdict)
            if verdict.trust:
                trend = verdict.trust * trend_of(used)
                rest = smoothest(targets - at_points(level, trend), used)
                return trend.add_(_resampled(plain, rest, level)).clamp_(*fit.bounds[output])
        cells = _resampled(plain, smoothest(targets, used), level)
        return cells.clamp_(*targets[used].aminmax()) if used.any() else cells


_GUIDED: dict[type[Method], type[_Guided]] = {
    ExactMethod: GuidedExact,
    DecoderMethod: GuidedDecoder,
    PointsMethod: GuidedPoints,
}


@contextmanager
def _remainder(
    fit: MapFit[Interpolant], trends: dict[int, Tensor], priors: ChosenPriors
) -> Iterator[tuple[MapFit[Interpolant], ChosenPriors]]:
    """Yield a copy of the fit less the trends [cells] of some outputs, and the priors for it, which are kept apart."""
    model, own = fit.model.copy(), list(priors)
    assert isinstance(model, Interpolant)
    for output, trend in trends.items():
        model.grids["grid"].table[:, output] -= trend
        own[output] = _under(GUIDED, priors[output])
    bounds = [UNBOUNDED if output in trends else bounds for output, bounds in enumerate(fit.bounds)]
    yield replace(fit, model=model, bounds=bounds), own
    for output in trends:
        priors[output] |= {GUIDED + use: prior for use, prior in own[output].items()}


def _trial(trends: Trends, values: Tensor, known: Tensor, chosen: dict[str, Prior], *, holes: bool) -> Verdict:
    """Its priors are kept apart, so that a guide which fails leaves the fit just as it would be without."""
    own = _under(TRIAL, chosen)
    verdict = trends.trial(values, known, own, holes=holes)
    chosen |= {TRIAL + use: prior for use, prior in own.items()}
    return verdict


def _under(prefix: str, chosen: dict[str, Prior]) -> dict[str, Prior]:
    return {use.removeprefix(prefix): prior for use, prior in chosen.items() if use.startswith(prefix)}


def _resampled(level: Levels, values: Tensor, other: Levels) -> Tensor:
    """Return the smooth surface through a level's `values` at the cells of another."""
    if level == other:
        return values
    return cell_means(Spline(level, values[:, None]), other, 1, values.device)[0]
