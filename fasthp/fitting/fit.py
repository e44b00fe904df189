"""A whole fit, from a map or a series to a field with its scores."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from fasthp import __version__
from fasthp.errors import InputError, Stopped
from fasthp.field import Field
from fasthp.fitting.feed import Feed, NormalisedFeed, Statistics, Tiles, survey_map
from fasthp.fitting.loop import Trainer
from fasthp.fitting.methods import ChosenPriors, MapFit, TrainingMethod
from fasthp.fitting.observers import Checkpoint, Monitor, Observer, ProgressDisplay, State
from fasthp.fitting.plan import make_plan
from fasthp.fitting.ranks import Ranks, Share
from fasthp.fitting.recipe import Position
from fasthp.fitting.results import finish_field, make_field
from fasthp.fitting.series import follow_motion
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import AxisValues, open_data, open_variance
from fasthp.io.source import Source
from fasthp.models.model import Normalisation
from fasthp.models.shelf import shelving
from fasthp.ops.backend import backend_for, running_on
from fasthp.priors.smoothness import Prior
from fasthp.sphere.grids import TILE

WINDOWS = "streaming (--stream, --max-memory)"  # how a checkpoint's record names the number of windows


def fit_field(
    data: Any,
    *,
    nest: bool | None = None,
    field: str | int | Sequence[str | int] | None = None,
    hdu: int | None = None,
    select: Mapping[str, object] | None = None,
    multiorder_nside: int | None = None,
    axis: AxisValues | None = None,
    mask: Any = None,
    progress: bool = False,
    callback: Observer | None = None,
    **settings: Any,
) -> Field:
    """Fit a field to a file, an xarray object, a DataFrame of points, or a HEALPix array [npix] or [columns, npix].

    `nest` gives the ordering of an array, or of a file that does not say. `mask` is a column's name, a
    file, or an array in the map's ordering. The other arguments are the flags of `fasthp fit`, which
    `Settings` lists: `nside_grid=1024` is `--nside-grid 1024`. The result's `summary` holds its errors.

    `callback` is given an `Event` many times in each stage. If it returns a true value while training, the field
    is finished as it stands; in any other stage, `Stopped` is raised.
    """
    chosen = Settings(**settings)
    choices: dict[str, Any] = {"nest": nest, "hdu": hdu, "select": select, "multiorder_nside": multiorder_nside}
    source = open_data(data, field=field, axis=axis, mask=mask, **choices)
    if chosen.variance is not None:
        chosen = replace(chosen, variance=open_variance(chosen.variance, source, data, **choices))
    return fit_source(source, chosen, progress=progress, callback=callback)


def fit_source(
    source: Source, settings: Settings, *, progress: bool = False, callback: Observer | None = None
) -> Field:
    field = Fit(source, settings).run([] if callback is None else [callback], progress=progress)
    assert field is not None
    return field


class Fit:
    """Runs the stages of a plan, once. The method of the plan does the work of each."""

    def __init__(
        self, source: Source, settings: Settings, *, shared: bool = False, checkpoint: Checkpoint | None = None
    ) -> None:
        # A resumed fit streams as it did before, even if more memory is free now.
        windows = checkpoint.record.get(WINDOWS, 1) if checkpoint else 1
        guides = None
        if settings.guide:
            from fasthp.fitting.guides import Guides

            guides = Guides(source, settings, fit_source)
        self.plan = make_plan(source, settings, shared=shared, fewest_windows=windows, guides=guides)
        self._checkpoint = checkpoint
        self._fits: list[MapFit] = []
        self._priors: ChosenPriors = [{} for _ in self.plan.outputs.info.columns]
        self._trainer: Trainer | None = None
        self._ranks: Ranks | None = None
        self._saved: dict[str, Tensor] = {}  # the trainer's tensors, from the checkpoint until there is a trainer
        self._stage_began = time.perf_counter()
        if checkpoint:
            checkpoint.require(self._identity(), checkpoint.record)
            saved = checkpoint.record["priors"]
            self._priors = [{use: Prior(*prior) for use, prior in chosen.items()} for chosen in saved]

    def run(self, observers: Sequence[Observer] = (), *, progress: bool = False) -> Field | None:
        """Return the field, or on every rank but the first, None."""
        plan, device = self.plan, self.plan.method.device
        with ExitStack() as stack:
            if progress:
                observers = [stack.enter_context(closing(ProgressDisplay())), *observers]
            # The kernels choose their own precision, and autograd is asked for where it is needed.
            for context in running_on(device), torch.autocast(device.type, enabled=False), torch.no_grad():
                stack.enter_context(context)
            monitor = Monitor(observers, self.snapshot, plan.models)
            shelve = shelving(plan.method.architecture, plan.precision, device) if plan.shelved else None
            for step in range(plan.models):
                self._fit_map(step, monitor)
                if shelve:
                    self._fits[-1].model = shelve(self._fits[-1].model)
            return None if plan.rank else self._finish(monitor)

    def _fit_map(self, step: int, monitor: Monitor) -> None:
        plan, method, source = self.plan, self.plan.method, self.plan.map(step)
        denoising = self._denoise(step, monitor)
        with self._feed(source, plan.windows if plan.ranks == 1 else plan.pass_windows) as feed:
            with monitor.stage("reading", step, feed.pixels):
                fit, overview = self._survey(feed, step, monitor)
            fit.seconds += denoising
            data = NormalisedFeed(feed, fit.survey.normalisation, plan.holdout(step))
            if "rounding" not in fit.finished:
                self._stage("preparing", monitor, method.prepare, fit, data, self._priors)
                fit.finished.remove("preparing")
            if plan.initial is None:
                self._stage("starting", monitor, method.start, fit, overview, data)
            del overview
            if isinstance(method, TrainingMethod) and not monitor.stopped:
                self._stage("training", monitor, self._train, method, fit, source, data)
            if plan.rank:
                return
            self._stage("smoothing", monitor, method.smooth, fit, data, self._priors)
            self._stage("upsampling", monitor, method.upsample, fit, data, self._priors)
            if plan.precision != "float32":
                self._stage("rounding", monitor, method.round, fit, data, plan.precision)
            fit.aids = None

    def _denoise(self, step: int, monitor: Monitor) -> float:
        """Filter the steps that this model is fitted to, and return the seconds that it took."""
        plan, began = self.plan, time.perf_counter()
        if plan.denoised is None:
            return 0.0
        with monitor.stage("denoising", step):
            for own in range(plan.source.info.steps) if plan.models == 1 else [step]:
                plan.denoised.prepare(own, monitor.advance)
        return time.perf_counter() - began

    def _finish(self, monitor: Monitor) -> Field:
        plan, fits = self.plan, self._fits
        field = make_field(plan, fits)
        if field.contents.predictor.motion is not None:
            began = time.perf_counter()
            with monitor.stage("motion", plan.models):
                follow_motion(field.contents.predictor, monitor.advance)
            fits[-1].seconds += time.perf_counter() - began
        with monitor.stage("scoring", plan.models, plan.source.info.steps * len(plan.source.tiles) * TILE):
            return finish_field(plan, fits, field, monitor.advance)

    def snapshot(self) -> Field:
        """Return a copy of the field as it stands. Of a series, it has the steps that were begun, and no motion."""
        if not self._fits:
            raise InputError("there is no model yet: ask for a snapshot once the map has been read")
        return make_field(
            replace(self.plan, precision="float32"), [replace(fit, model=fit.model.copy()) for fit in self._fits]
        )

    def _feed(self, source: Source, windows: int) -> Feed:
        return Feed(
            source, self.plan.method.device, windows=windows, threads=self.plan.threads, seed=self.plan.given.seed
        )

    def _stage(self, name: str, monitor: Monitor, work: Callable[..., None], *arguments: Any) -> None:
        """Do a stage that changes the latest model, unless a checkpoint had it done."""
        fit = self._fits[-1]
        if name not in fit.finished:
            self._stage_began = time.perf_counter()
            with monitor.stage(name, len(self._fits) - 1):
                work(*arguments, monitor)
            fit.finished.append(name)
            fit.seconds += time.perf_counter() - self._stage_began

    def _survey(self, feed: Feed, step: int, monitor: Monitor) -> tuple[MapFit, Tiles]:
        plan, method, began = self.plan, self.plan.method, time.perf_counter()

        def normalise(columns: Sequence[Statistics]) -> Normalisation:
            fresh = method.normalisation(columns)
            return plan.initial.normalisation(step, columns, fresh) if plan.initial else fresh

        survey, overview = survey_map(feed, plan.holdout(step), method.overview_factor, normalise, monitor.advance)
        model = method.architecture.build(method.device).randomise(plan.given.seed)
        if plan.initial:
            model.load(plan.initial.keyframe(step).model.tensors())
        fit = MapFit(
            model, survey, survey.bounds(plan.output_meanings), time.perf_counter() - began, step=step, pairs=plan.pairs
        )
        self._restore(fit, step)
        self._fits.append(fit)
        for name, columns, _ in plan.info.variables if step + 1 == plan.models else ():
            if not any(other.survey.columns[place].pixels for other in self._fits for place in columns):
                raise InputError(f"every pixel of {name} is missing, masked or held out: there is nothing to fit")
        return fit, overview

    def _train(
        self, method: TrainingMethod, fit: MapFit, source: Source, data: NormalisedFeed, monitor: Monitor
    ) -> None:
        plan = self.plan
        with ExitStack() as stack:
            if plan.ranks > 1:
                share = Share(source, plan.rank, plan.ranks)
                feed = stack.enter_context(self._feed(share, plan.windows))
                data, self._ranks = NormalisedFeed(feed, data.normalisation, data.holdout), Ranks(fit.model, share)
            recipe = method.recipe(data.feed.windows * data.feed.capacity * TILE)
            step = stack.enter_context(closing(method.step(fit, data, recipe, self._ranks)))
            self._trainer = Trainer(step, data, fit, plan.settings, self._ranks)
            for name, tensor in self._trainer.tensors().items() if self._saved else ():
                tensor.copy_(self._saved.pop(name))
            with suppress(Stopped):  # the later stages make the field usable
                self._trainer.run(monitor)
        if not all(map(math.isfinite, fit.position.errors)):
            raise InputError("the fit diverged: lower --lr")
        if self._ranks is not None:
            fit.model.table.copy_(self._ranks.gathered(fit.model.table))
        self._trainer = self._ranks = None

    # What checkpoints need.

    def agreed(self, wishes: Sequence[int]) -> Sequence[int]:
        if self._ranks is not None and self._trainer is not None and self._trainer.between_rounds:
            return self._ranks.largest(wishes)
        others_wait = self.plan.ranks > 1 and isinstance(self.plan.method, TrainingMethod)
        return (
            [0] * len(wishes) if others_wait and not any("training" in fit.finished for fit in self._fits) else wishes
        )

    def state(self) -> State | None:
        started = [fit for fit in self._fits if fit.finished]
        if (
            not started
            or self._saved
            or len(started) < len(self._checkpoint.record["maps"] if self._checkpoint else ())
        ):
            return None
        parts = [fit.model.packed or fit.model.tensors() for fit in started]
        maps = [
            {"data": _facts(fit), "finished": fit.finished, "position": asdict(fit.position), "seconds": fit.seconds}
            for fit in started
        ]
        if self._trainer is not None:
            parts[-1] = self._trainer.tensors()
            maps[-1] |= {"training": True, "seconds": started[-1].seconds + time.perf_counter() - self._stage_began}
            if self._ranks is not None:
                parts[-1] |= {
                    name: self._ranks.gathered(rows) for name, rows in parts[-1].items() if name.startswith("grid.")
                }
        tensors = {f"{step}.{name}": tensor for step, part in enumerate(parts) for name, tensor in part.items()}
        return None if self.plan.rank else (tensors, self._identity() | {"maps": maps, "priors": self._priors})

    def _restore(self, fit: MapFit, step: int) -> None:
        if self._checkpoint is None or step >= len(self._checkpoint.record["maps"]):
            return
        saved = self._checkpoint.record["maps"][step]
        self._checkpoint.require({"data": _facts(fit)}, saved)
        fit.finished, fit.position, fit.seconds = saved["finished"], Position(**saved["position"]), saved["seconds"]
        if saved.get("training"):
            self._saved = self._checkpoint.tensors(step)
        elif "rounding" in fit.finished:
            fit.model.unpack(self._checkpoint.tensors(step), self.plan.precision)
        else:
            fit.model.load(self._checkpoint.tensors(step))

    def _identity(self) -> dict[str, Any]:
        """All that the result depends on, beside the data."""
        plan = self.plan
        return plan.settings.to_json() | {
            "the model's shape": plan.method.architecture.to_json(),
            "the number of steps": plan.source.info.steps,
            "fasthp version": __version__,
            "back end": backend_for(plan.method.device).name,
            "number of ranks": plan.ranks,
            WINDOWS: plan.windows,
        }


def _facts(fit: MapFit) -> list[Any]:
    return [fit.survey.checksum, fit.survey.counts]
