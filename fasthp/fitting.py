"""A whole fit, from a map or a series to a field with its scores."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fasthp.errors import InputError
from fasthp.evaluation.fit_scores import score_fields
from fasthp.evaluation.summary import Summary
from fasthp.field import Field
from fasthp.io.source import TILE, Source, require_values
from fasthp.models.architecture import Architecture
from fasthp.models.coverage import Coverage, count_toggles
from fasthp.models.file import Contents, bytes_beside_tensors
from fasthp.models.normalisation import Normalisation
from fasthp.models.predictor import Key, Predictor
from fasthp.ops.backend import describe_device, running_on
from fasthp.progress import Progress
from fasthp.sizes import parse_size
from fasthp.smoothing.completion import Completion
from fasthp.smoothing.motion import estimate_motion
from fasthp.sphere.grids import Scattered
from fasthp.sphere.levels import EquirectLevels, HealpixLevels
from fasthp.training.design import choose_design
from fasthp.training.holdout import Holdout
from fasthp.training.memory import plan_memory
from fasthp.training.options import RunOptions
from fasthp.training.resolution import matching_model, output_grid
from fasthp.training.run import Fitted, Job, MapFit
from fasthp.training.settings import FitSettings
from fasthp.training.views import Stacked, embedded, usable_pairs

CURVE_POINTS = 50  # of the training curve, in the model file
POINTS_ROWS = 361  # of the grid on which a network that was fitted to points is rendered


def fit_source(source: Source, settings: FitSettings, options: RunOptions) -> Field:
    require_values(source)
    # The kernels choose their own precision, and autograd is asked for where it is needed.
    with running_on(options.device), torch.autocast(options.device.type, enabled=False), torch.no_grad():
        return _Fit(source, settings, options).run()


class _Fit:
    def __init__(self, source: Source, settings: FitSettings, options: RunOptions) -> None:
        self.source, self.given = source, settings
        settings = settings.resolved(matching_model(source.info.grid))
        pairs, self.spans = usable_pairs(source)
        self.trained_on = embedded(source, pairs)
        design = choose_design(self.trained_on, settings, self._room(settings))
        ranks = dist.get_world_size() if options.shared else 1
        if ranks > 1 and not (isinstance(design.architecture, Architecture) and source.info.steps == 1):
            raise InputError("ranks can share only a grid model of a single map: run this fit without torchrun")
        first = Stacked(self.trained_on) if design.architecture.timed else self.trained_on.at(0)
        plan = plan_memory(first, design, settings, options, ranks)
        self.job = Job(settings, options, design, plan, pairs, Completion())
        step_size = -(-source.info.npix // TILE) * TILE
        self.holdouts = [
            Holdout(settings.holdout, settings.seed, step * step_size) for step in range(source.info.steps)
        ]

    def run(self) -> Field:
        info, design = self.source.info, self.job.design
        if design.keys > 1:
            fits = self._fit_steps()
        else:
            whole = Stacked(self.trained_on) if design.architecture.timed else self.trained_on.at(0)
            fits = [MapFit(whole, self.holdouts[0], self.job).run()]
        began = time.perf_counter()
        predictor = self._predictor(fits)
        seconds = time.perf_counter() - began + sum(fit.position.seconds for fit in fits)
        coverages = [part for fit in fits for part in fit.survey.coverage.steps(len(info.columns))]
        samples = round(sum(fit.position.passes * max(fit.survey.counts) for fit in fits))
        record = self._record(fits, coverages, samples, seconds)
        if isinstance(info.grid, Scattered):  # a field does not keep the points
            levels = getattr(design.architecture, "levels", EquirectLevels.whole_sphere(POINTS_ROWS))
            info = replace(info, grid=output_grid(info.grid, levels))
        kept = coverages if info is self.source.info else [Coverage.whole(info.without_times())] * info.steps
        field = Field(Contents(info, predictor, kept, design.precision, record))
        if fits[0].trained is not None:
            model, levels = fits[0].model, design.detail or getattr(design.architecture, "levels", None)
            field.summary = Summary(
                device=str(model.device),
                device_name=describe_device(model.device),
                backend=model.backend.name,
                encoding=model.architecture.name,
                architecture=model.architecture.lines(),
                nside_grid=levels.nsides[-1] if isinstance(levels, HealpixLevels) else None,
                parameters=field.parameters,
                model_bytes=design.stored_bytes + sum(t.nbytes for coverage in kept for t in coverage.toggles),
                streamed=self.job.plan.windows > 1,
                samples=samples,
                read_seconds=sum(fit.read_seconds for fit in fits),
                train_seconds=seconds,
                pass_errors=fits[0].position.errors,
                fields=score_fields(self.source, fits, coverages, self.holdouts, self.spans, self.job.plan.threads),
            )
        return field

    def _fit_steps(self) -> list[Fitted]:
        info, fits = self.source.info, []
        job = self.job._replace(options=replace(self.job.options, progress=False, checkpointing=None))
        with Progress("fitting the steps", info.steps * info.npix, shown=self.job.options.progress) as bar:
            for step, holdout in zip(self.trained_on.steps(), self.holdouts, strict=True):
                fits.append(MapFit(step, holdout, job).run())
                bar.advance(info.npix)
        for place, column in enumerate(info.columns):
            if not any(fit.survey.counts[place] for fit in fits):
                raise InputError(
                    f"every pixel of {column.name} is missing, masked or held out: there is nothing to fit"
                )
        return fits

    def _predictor(self, fits: Sequence[Fitted]) -> Predictor:
        times, pairs = self.source.info.times, self.job.pairs
        if len(fits) == 1:
            span = (times.values[0], times.values[-1]) if times and len(times.values) > 1 else ()
            return Predictor([Key(fits[0].model, fits[0].survey.normalisation)], span, pairs=pairs)
        assert times is not None
        steps = [step for step, fit in enumerate(fits) if any(fit.survey.counts)]  # the others are interpolated
        keys = [Key(fits[step].model, _with_borrowed_means(fits, step)) for step in steps]
        if len(keys) == 1:
            return Predictor(keys, pairs=pairs)
        key_times = [times.values[step] for step in steps]
        with Progress("following the motion", None, shown=self.job.options.progress) as bar:
            return Predictor(keys, key_times, estimate_motion(keys, key_times, bar), pairs)

    def _record(
        self, fits: Sequence[Fitted], coverages: list[Coverage], samples: int, seconds: float
    ) -> dict[str, Any]:
        """What the model file says of its fit."""
        errors, sizes = fits[0].position.errors, [np.dtype(c.dtype).itemsize for c in self.source.info.columns]
        record = asdict(self.given) | {
            "pass_errors": [float(f"{error:.4g}") for error in errors[:: math.ceil(len(errors) / CURVE_POINTS)]],
            "passes": len(errors),
            "samples": samples,
            "device_name": describe_device(fits[0].model.device),
            "source_values": sum(sum(coverage.counts) for coverage in coverages),
            "source_bytes": sum(int(np.dot(coverage.counts, sizes)) for coverage in coverages),
        }
        return record if self.given.deterministic else record | {"train_seconds": float(f"{seconds:.4g}")}

    def _room(self, settings: FitSettings) -> int | None:
        """Return what --max-size leaves for a design."""
        if settings.max_size is None:
            return None
        design = choose_design(self.trained_on, settings, 2**60)
        info, toggles = self.source.info, 2 * len(self.source.info.columns)
        if isinstance(info.grid, Scattered):
            info = replace(info, grid=output_grid(info.grid, EquirectLevels.whole_sphere(POINTS_ROWS)))
        else:
            toggles = sum(map(count_toggles, self.source.steps()))
        return parse_size(settings.max_size) - bytes_beside_tensors(info, design.architecture, design.detail, toggles)


def _with_borrowed_means(fits: Sequence[Fitted], step: int) -> Normalisation:
    """A field that is wholly missing at this step takes its mean from the nearest step that has it."""
    own = fits[step].survey.normalisation
    if all(fits[step].survey.counts):
        return own
    by_distance = [fits[other].survey for other in sorted(range(len(fits)), key=lambda other: abs(other - step))]
    lenders = (next(survey for survey in by_distance if survey.counts[place]) for place in range(len(own.means)))
    return Normalisation(tuple(survey.normalisation.means[place] for place, survey in enumerate(lenders)), own.scales)
