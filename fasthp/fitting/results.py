"""What a fit gives: the field, what its file says of the fit, and the summary."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import neighbour_mean_errors
from fasthp.field import Field
from fasthp.fitting.feed import Advance, Feed
from fasthp.fitting.methods import MapFit
from fasthp.fitting.plan import Design, Plan, scored_pixels
from fasthp.fitting.series import join_steps
from fasthp.io.meaning import Meaning, accumulations
from fasthp.models.coverage import Coverage, Verbatim
from fasthp.models.file import Contents, verbatim_bytes
from fasthp.models.model import Keyframe, Normalisation, Predictor
from fasthp.ops.backend import add_at, describe_device
from fasthp.ops.geometry import Pixels, directions
from fasthp.sphere.grids import TILE, Healpix, LatLon, Scattered
from fasthp.sphere.levels import HealpixLevels
from fasthp.sphere.pixels import containing
from fasthp.summary import FieldScore, Summary, WorstRegion, psnr

CURVE_POINTS = 50  # of the training curve, in the model file
TOLERANCE = 5e-6  # of a value; a lossless field keeps a pixel as it is if its model misses it by more
REGION_NSIDE = 4  # pixels of about 15 degrees
FEWEST_REGION_PIXELS = 16


def make_field(plan: Plan, fits: Sequence[MapFit]) -> Field:
    """Return the field of the steps that have been begun. It shares their models."""
    info, times, meanings = plan.info, plan.info.times, _meanings(plan, fits)
    if times is not None and plan.models > 1:
        info = replace(info, times=replace(times, values=times.values[: len(fits)]))
        predictor = replace(join_steps(fits, times.values, plan.pairs), still=accumulations(meanings))
    else:
        span = (times.values[0], times.values[-1]) if times and info.steps > 1 else ()
        predictor = Predictor([Keyframe(fits[0].model, fits[0].survey.normalisation)], span, pairs=plan.pairs)
    coverages = _coverages(plan, fits)
    record = _record(plan, fits, coverages)
    if isinstance(plan.source.info.grid, Scattered):  # points come back on a grid that has no gaps
        coverages = [Coverage.whole(info.without_times())] * info.steps
    noise = plan.denoised.noise[: info.steps] if plan.denoised else ()
    return Field(Contents(info, predictor, coverages, plan.precision, record, meanings, plan.verbatim, noise))


def finish_field(plan: Plan, fits: Sequence[MapFit], field: Field, advance: Advance) -> Field:
    """Return the field with its summary, and if it is lossless, with the pixels that its model misses."""
    tally, info = _Tally(plan, fits), plan.source.info
    for step, moment in enumerate(info.times.values if info.times else [None]):
        with Feed(plan.source.at(step), field.device, windows=plan.pass_windows, threads=plan.threads, seed=0) as feed:
            for index in range(feed.windows):
                tiles = feed.store.part(*feed.window(index, prefetch=index + 1 < feed.windows))
                for piece in tiles.pieces(min(field.batch_size, scored_pixels(len(info.columns)))):
                    pixels = Pixels(info.grid, piece.ids, TILE)
                    tally.add(step, pixels, piece.values.flatten(1), field.at(pixels, moment, True))
                    advance(pixels.size)
        tally.end_step(step)
    missed = {column: Verbatim.joined(parts) for column, parts in tally.missed.items()}
    record = field.training | ({} if plan.lossless or plan.denoised else {"rmse": tally.rmses()})
    field = Field(replace(field.contents, training=record, verbatim={**field.contents.verbatim, **missed}))
    field.summary = _summary(plan, fits, field, tally.scores(_coverages(plan, fits)))
    return field


class _Tally:
    """A field's errors against its input, in a unit for each column, whose own squares might overflow."""

    def __init__(self, plan: Plan, fits: Sequence[MapFit]) -> None:
        self._plan, self._fits, self._info = plan, fits, plan.source.info
        count, device = len(self._info.columns), plan.method.device
        self._scales = [max(fit.survey.columns[place].deviation for fit in fits) or 1.0 for place in range(count)]
        offsets = [fits[0].survey.columns[place].offset for place in range(count)]
        self._units, self._offsets = torch.tensor([self._scales, offsets], dtype=torch.float64, device=device)[
            :, :, None
        ]
        # Area times squared error, and area: of the trained pixels, the hidden ones, and those by the neighbour mean.
        self._sums = self._units.new_zeros((3, 2, count))
        self._regions = self._units.new_zeros((12 * REGION_NSIDE**2, 4, count))  # pixels, values, squares, errors
        self._worst: list[tuple[float, int]] = [(0.0, 0)] * count
        self._extremes = self._units.new_full((2, count), -math.inf)  # the negative of the lowest, and the highest
        self.missed: dict[int, list[Verbatim]] = defaultdict(list)

    def add(self, step: int, pixels: Pixels, truth: Tensor, found: Tensor) -> None:
        holdout, valid, errors = self._plan.holdout(step), truth == truth, found.double() - truth
        extremes = torch.stack([(-truth).nan_to_num(-math.inf).amax(1), truth.nan_to_num(-math.inf).amax(1)])
        self._extremes = torch.maximum(self._extremes, extremes)
        hidden = valid & holdout.hides(pixels.numbers()) if holdout.share else None
        trained = valid if hidden is None else valid & ~hidden
        if self._plan.lossless:
            errors.masked_fill_(self._note_misses(step, pixels, truth, errors, trained), 0.0)
        for row, meaning in zip(errors, self._plan.meanings, strict=True):
            if meaning.kind == "angle":
                row.copy_((row + meaning.turn / 2).remainder(meaning.turn) - meaning.turn / 2)
        squares, areas = errors.div_(self._units).square_(), pixels.areas()
        for sums, counted in zip(self._sums, [trained] if hidden is None else [trained, hidden], strict=False):
            weights = counted if areas is None else counted * areas
            sums += torch.stack([(squares * weights).where(counted, 0.0).sum(1), weights.sum(1, dtype=torch.float64)])
        if not self._plan.lossless:
            self._add_regions(
                pixels,
                ((truth - self._offsets) / self._units).where(trained, 0.0),
                squares.where(trained, 0.0),
                trained,
            )

    def _note_misses(self, step: int, pixels: Pixels, truth: Tensor, errors: Tensor, trained: Tensor) -> Tensor:
        """Such as a pole's row that varies, or values over more decades than float32 has. Whole numbers are exact."""
        sizes = truth.abs()
        for first, second, _ in self._plan.pairs:
            sizes[first] = sizes[second] = torch.maximum(sizes[first], sizes[second]).clamp(
                min=self._plan.meanings[first].turn
            )
        for row, column in zip(sizes, self._info.columns, strict=True):
            row *= TOLERANCE * (np.dtype(column.dtype).kind == "f")
        missed = (errors.abs() > sizes.where(truth != 0, 0.0)) & trained
        columns, places = missed.nonzero().T
        if len(places):
            numbers, values = (
                (step * self._info.npix + pixels.numbers()[places]).cpu().numpy(),
                truth[columns, places].cpu().numpy(),
            )
            for column in np.unique(which := columns.cpu().numpy()).tolist():
                self.missed[column].append(
                    Verbatim.of(numbers[which == column], values[which == column], everywhere=False)
                )
        return missed

    def _add_regions(self, pixels: Pixels, values: Tensor, squares: Tensor, counted: Tensor) -> None:
        """Neighbours in storage order go to a region together, where they span a small part of one."""
        grid, group = pixels.grid, 1
        if isinstance(grid, LatLon) or (isinstance(grid, Healpix) and grid.stored_nest):
            most = (
                (grid.nside // REGION_NSIDE) ** 2
                if isinstance(grid, Healpix)
                else int(min(2 / grid.step, grid.count / 32))
            )
            group = min(1 << max(most.bit_length() - 1, 0), TILE)
        parts = (
            part.unflatten(1, (-1, group)).sum(2, dtype=torch.float64)
            for part in (counted, values, values.square(), squares)
        )
        firsts = directions(pixels._replace(tiles=pixels.numbers()[::group], tile_size=1))
        add_at(self._regions, containing(Healpix(REGION_NSIDE), *firsts), torch.stack(list(parts)).permute(2, 0, 1))

    def end_step(self, step: int) -> None:
        plan, survey = self._plan, self._fits[min(step, len(self._fits) - 1)].survey
        if plan.given.holdout:
            means = tuple(column.mean for column in survey.columns[: len(self._scales)])
            units = Normalisation(means, tuple(self._scales))
            errors = neighbour_mean_errors(plan.source.at(step), plan.holdout(step), units, plan.threads)
            self._sums[2] += torch.from_numpy(errors).to(self._sums.device)
        pixels, values, squares, errors = self._regions.cpu().numpy().transpose(1, 2, 0)
        with np.errstate(all="ignore"):
            spreads = squares - values**2 / pixels
            shares = np.sqrt(
                np.where((pixels >= FEWEST_REGION_PIXELS) & (spreads > 1e-12 * squares), errors / spreads, 0)
            )
        self._worst = [
            max(worst, (float(row.max()), int(row.argmax()))) for worst, row in zip(self._worst, shares, strict=True)
        ]
        self._regions.zero_()

    def rmses(self) -> list[float]:
        """Of each column's trained pixels, to three digits."""
        squares = (self._sums[0, 0] / self._sums[0, 1]).nan_to_num(0.0).tolist()
        return [float(f"{scale * math.sqrt(square):.3g}") for scale, square in zip(self._scales, squares, strict=True)]

    def scores(self, coverages: Sequence[Coverage]) -> dict[str, FieldScore]:
        sums, extremes = self._sums.cpu().numpy(), self._extremes.cpu().numpy()
        if not np.isfinite(sums).all():
            raise InputError("the fit diverged: lower --lr")
        counts, scores = np.sum([coverage.counts for coverage in coverages], axis=0), {}
        labels = self._info.labels
        for name, columns, axes in self._info.variables:
            scales, span = np.array(self._scales)[columns], float(extremes[:, columns].max(1).sum())
            unit = float(scales.max())
            totals, areas = sums[:, 0, columns] @ (scales / unit) ** 2, sums[:, 1, columns].sum(1)
            rmses = [unit * math.sqrt(t / area) if area else None for t, area in zip(totals, areas, strict=True)]
            trained, *others = ((rmse, psnr(span, rmse)) for rmse in rmses)
            trained = (trained[0], math.inf) if self._plan.lossless else trained
            valid = int(counts[columns].sum())
            missing = self._info.steps * self._info.npix * len(columns) - valid
            worst = max(columns, key=self._worst.__getitem__)
            region = _region(*self._worst[worst], labels[worst].removeprefix(name + " ") if axes else "")
            figures: list[Any] = [*trained, *others[0], *others[1], region, *self._chi_square(columns)]
            scores[name] = FieldScore(self._info.columns[worst].unit, valid, missing, *figures)
        return scores

    def _chi_square(self, columns: range) -> list[float]:
        """Return its value, its pixels and the value to expect, or nothing for a fit without variances."""
        denoised = self._plan.denoised
        parts = [part for column in columns if denoised and (part := denoised.chi_squares[column])]
        return [sum(figures) for figures in zip(*parts, strict=True)]


def _region(share: float, number: int, level: str) -> WorstRegion | None:
    if not share:
        return None
    theta, phi = directions(Pixels(Healpix(REGION_NSIDE), torch.tensor([number]), 1))
    return WorstRegion(share, round(math.degrees(phi), 1), round(90 - math.degrees(theta), 1), level)


def _summary(plan: Plan, fits: Sequence[MapFit], field: Field, scores: dict[str, FieldScore]) -> Summary:
    shape = plan.method.architecture
    levels = shape.pyramids.get("detail") or shape.pyramids.get("grid")
    masks = sum(runs.nbytes for coverage in field.contents.coverages for runs in coverage.runs)
    verbatim = verbatim_bytes(field.contents.verbatim.values(), field.info)
    noise = plan.denoised.stored_bytes if plan.denoised else 0
    return Summary(
        device=str(field.device),
        device_name=describe_device(field.device),
        backend=field.model.backend.name,
        encoding=shape.name,
        architecture=shape.lines() + plan.method.lines(),
        values=field.contents.value_lines(),
        nside_grid=levels.nsides[-1] if isinstance(levels, HealpixLevels) else None,
        parameters=field.parameters,
        model_bytes=Design(plan.method, plan.precision, plan.models).stored_bytes + masks + verbatim + noise,
        streamed=plan.windows > 1 or plan.shelved,
        samples=field.training["samples"],
        read_seconds=sum(fit.read_seconds for fit in fits),
        train_seconds=sum(fit.seconds for fit in fits),
        pass_errors=fits[0].position.errors,
        fields=scores,
    )


def _meanings(plan: Plan, fits: Sequence[MapFit]) -> list[Meaning]:
    """Add the range that the data show. Between scattered points, only a guide tells of values beyond theirs."""
    meanings = list(plan.meanings)
    for place in (place for place, meaning in enumerate(plan.output_meanings) if meaning):
        low = min(fit.survey.columns[place].low for fit in fits)
        high = max(fit.survey.columns[place].high for fit in fits)
        meanings[place] = meanings[place].seen(low, high)
        if isinstance(plan.source.info.grid, Scattered) and not plan.given.guide and low <= high:
            meanings[place] = replace(meanings[place], low=low, high=high)
    return meanings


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
    if isinstance(plan.source.info.grid, Scattered):
        record["scattered"] = True
    if not plan.given.deterministic:
        record["train_seconds"] = float(f"{sum(fit.seconds for fit in fits):.4g}")
    return record
