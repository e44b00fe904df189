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
from fasthp.io.map_info import MapInfo
from fasthp.io.source import TILE, Source, require_values, tile_count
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
from fasthp.training.design import Design, choose_design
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
        self.first = Stacked(self.trained_on) if design.architecture.timed else self.trained_on.at(0)
        plan = plan_memory(self.first, design, settings, options, ranks)
        self.job = Job(settings, options, design, plan, pairs, Completion())
        step_size = tile_count(source.info.npix) * TILE
        self.holdouts = [
            Holdout(settings.holdout, settings.seed, step * step_size) for step in range(source.info.steps)
        ]

    def run(self) -> Field:
        design = self.job.design
        fits = self._fit_steps() if design.keys > 1 else [MapFit(self.first, self.holdouts[0], self.job).run()]
        began = time.perf_counter()
        predictor = self._predictor(fits)
        seconds = time.perf_counter() - began + sum(fit.position.seconds for fit in fits)
        info = self._field_info(design)
        coverages = [part for fit in fits for part in fit.survey.coverage.steps(len(info.columns))]
        kept = coverages if info is self.source.info else [Coverage.whole(info.without_times())] * info.steps
        field = Field(Contents(info, predictor, kept, design.precision, self._record(fits, coverages, seconds)))
        if fits[0].trained is not None:
            field.summary = self._summary(field, fits, coverages, seconds)
        return field

    def _field_info(self, design: Design) -> MapInfo:
        """A field does not keep scattered points: it gets a grid around them."""
        info, shape = self.source.info, design.architecture
        if not isinstance(info.grid, Scattered):
            return info
        levels = shape.levels if isinstance(shape, Architecture) else EquirectLevels.whole_sphere(POINTS_ROWS)
        return replace(info, grid=output_grid(info.grid, levels))

    def _summary(self, field: Field, fits: Sequence[Fitted], coverages: list[Coverage], seconds: float) -> Summary:
        design, shape = self.job.design, field.model.architecture
        levels = design.detail or shape.pyramids.get("grid")
        masks = sum(toggles.nbytes for coverage in field.contents.coverages for toggles in coverage.toggles)
        return Summary(
            device=str(field.device),
            device_name=describe_device(field.device),
            backend=field.model.backend.name,
            encoding=shape.name,
            architecture=shape.lines(),
            nside_grid=levels.nsides[-1] if isinstance(levels, HealpixLevels) else None,
            parameters=field.parameters,
            model_bytes=design.stored_bytes + masks,
            streamed=self.job.plan.windows > 1,
            samples=field.training["samples"],
            read_seconds=sum(fit.read_seconds for fit in fits),
            train_seconds=seconds,
            pass_errors=fits[0].position.errors,
            fields=score_fields(self.source, fits, coverages, self.holdouts, self.spans, self.job.plan.threads),
        )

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

    def _record(self, fits: Sequence[Fitted], coverages: list[Coverage], seconds: float) -> dict[str, Any]:
        """What the model file says of its fit."""
        errors, sizes = fits[0].position.errors, [np.dtype(c.dtype).itemsize for c in self.source.info.columns]
        record = asdict(self.given) | {
            "pass_errors": [float(f"{error:.4g}") for error in errors[:: math.ceil(len(errors) / CURVE_POINTS)]],
            "passes": len(errors),
            "samples": round(sum(fit.position.passes * max(fit.survey.counts) for fit in fits)),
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
        info = self._field_info(design)
        toggles = sum(map(count_toggles, self.source.steps())) if info is self.source.info else 2 * len(info.columns)
        return parse_size(settings.max_size) - bytes_beside_tensors(info, design.architecture, design.detail, toggles)


def _with_borrowed_means(fits: Sequence[Fitted], step: int) -> Normalisation:
    """A field that is wholly missing at this step takes its mean from the nearest step that has it."""
    own = fits[step].survey.normalisation
    if all(fits[step].survey.counts):
        return own
    by_distance = [fits[other].survey for other in sorted(range(len(fits)), key=lambda other: abs(other - step))]
    lenders = (next(survey for survey in by_distance if survey.counts[place]) for place in range(len(own.means)))
    return Normalisation(tuple(survey.normalisation.means[place] for place, survey in enumerate(lenders)), own.scales)
