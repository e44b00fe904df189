"""A whole fit, from a map to a field with its scores."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass

import numpy as np
import torch
import torch.distributed as dist

from fasthp import __version__
from fasthp.errors import InputError
from fasthp.evaluation.baselines import neighbour_mean_errors
from fasthp.evaluation.metrics import squared_errors
from fasthp.evaluation.summary import FieldScore, Summary, psnr
from fasthp.field import Field
from fasthp.io.source import TILE, Source
from fasthp.models.model import Model
from fasthp.ops.backend import describe_device, running_on
from fasthp.progress import Progress
from fasthp.training.checkpoint import Checkpointing, Checkpoints
from fasthp.training.feed import Feed
from fasthp.training.holdout import Holdout, Split
from fasthp.training.memory import KeptBlocks, plan_memory
from fasthp.training.phases import phase
from fasthp.training.ranks import Ranks, Share
from fasthp.training.region import find_region
from fasthp.training.settings import FitSettings
from fasthp.training.start import start_coarse_levels
from fasthp.training.survey import overview_factor, survey
from fasthp.training.trainer import Position, Trainer


@dataclass(frozen=True)
class RunOptions:
    """Where and how a fit runs."""

    device: torch.device
    max_memory: int | None = None
    stream: bool = False
    progress: bool = False
    checkpointing: Checkpointing | None = None
    shared: bool = False  # among the ranks of torch.distributed, which must all make this call


def fit_source(source: Source, settings: FitSettings, options: RunOptions) -> Field:
    # The kernels choose their own precision, and nothing here is for autograd.
    with running_on(options.device), torch.autocast(options.device.type, enabled=False), torch.no_grad():
        return _Fit(source, settings, options).run()


class _Fit:
    def __init__(self, source: Source, settings: FitSettings, options: RunOptions) -> None:
        self.settings, self.options, self.holdout = settings, options, Holdout(settings.holdout, settings.seed)
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if options.shared else (0, 1)
        architecture = settings.architecture(source.info, find_region(source))
        self.plan = plan_memory(
            source, architecture, settings, options.device, options.max_memory, stream=options.stream, ranks=self.ranks
        )
        self.source = KeptBlocks(source) if self.plan.keep_blocks else source
        factor = overview_factor(source.info, architecture)
        with phase("survey"):
            self.survey, self.overview = survey(
                self.source, self.holdout, factor, threads=self.plan.threads, progress=options.progress
            )
        with phase("new model"):
            self.model = Model(architecture, options.device).randomise(settings.seed)

    def run(self) -> Field:
        trained: Source = Split(self.source, self.holdout, hidden=False)
        share = Share(trained, self.rank, self.ranks) if self.ranks > 1 else trained
        with self._feed(share, self.plan.windows) as feed:
            position, seconds = self._train(share, feed)
            errors = self._errors(feed, position.visit) if self.ranks == 1 else None
        del feed
        field = Field(self.model, self.survey.normalisation, self.survey.coverage, asdict(self.settings))
        if self.rank == 0:
            field.summary = Summary(
                device=str(self.model.device),
                device_name=describe_device(self.model.device),
                backend=self.model.backend.name,
                nside_grid=self.model.architecture.nside,
                parameters=self.model.architecture.parameters,
                model_bytes=4 * self.model.architecture.parameters + sum(t.nbytes for t in field.coverage.toggles),
                streamed=self.plan.windows > 1,
                samples=round(position.tiles_seen / len(share.tiles) * max(self.survey.counts)),
                train_seconds=position.seconds + seconds,
                pass_errors=position.errors,
                fields=self._scores(errors or self._streamed_errors(trained)),
            )
        return field

    def _feed(self, source: Source, windows: int) -> Feed:
        normalisation, device = self.survey.normalisation, self.options.device
        return Feed(source, normalisation, device, windows=windows, threads=self.plan.threads, seed=self.settings.seed)

    def _train(self, share: Source, feed: Feed) -> tuple[Position, float]:
        model, policy, began = self.model, self.options.checkpointing, time.perf_counter()
        resuming = policy is not None and policy.resume
        if not resuming:
            feed.prefetch(0)
            if model.architecture.skip:
                self._start()
        del self.overview
        ranks = Ranks(model, share) if self.ranks > 1 else None
        trainer = Trainer(model, feed, self.settings, sum(self.survey.counts), ranks)
        checkpoints = None if policy is None else Checkpoints(policy, trainer, self._identity())
        if checkpoints is not None and resuming:
            checkpoints.restore()
        total = self.settings.epochs and self.settings.epochs * len(share.tiles) * TILE
        with (
            phase("training"),
            Progress("training", total, shown=self.options.progress) as bar,
            checkpoints or nullcontext(),
        ):
            bar.advance(round(trainer.position.tiles_seen) * TILE)
            trainer.run(bar, checkpoints.pause if checkpoints else lambda: None)
        if ranks is not None:
            model.table.copy_(ranks.gathered(model.table))
        return trainer.position, time.perf_counter() - began

    def _start(self) -> None:
        with phase("coarse start"):
            overview = self.overview.normalised(self.survey.normalisation, self.model.device)
            start_coarse_levels(self.model, overview, deterministic=self.settings.deterministic)

    def _identity(self) -> dict[str, object]:
        return asdict(self.settings) | {
            "data": [self.survey.checksum, asdict(self.survey.normalisation), asdict(self.model.architecture)],
            "fasthp version": __version__,
            "back end": self.model.backend.name,
            "number of ranks": self.ranks,
            "streaming (--stream, --max-memory)": self.plan.windows,
        }

    def _errors(self, feed: Feed, first_visit: int = 0) -> list[float | None]:
        visits = range(first_visit, first_visit + feed.windows)
        with phase("scoring"), Progress("scoring", None, shown=self.options.progress) as bar:
            totals = squared_errors(self.model, (feed.store.part(*feed.visit(visit)) for visit in visits), bar)
            return self._in_units(totals.cpu().numpy())

    def _streamed_errors(self, source: Source) -> list[float | None]:
        with self._feed(source, self.plan.windows * self.ranks * 2) as feed:
            return self._errors(feed)

    def _in_units(self, totals: np.ndarray) -> list[float | None]:
        if not np.isfinite(totals).all():
            raise InputError("the fit diverged: lower --lr")
        columns = zip(*totals.tolist(), self.survey.normalisation.scales, strict=True)
        return [scale * math.sqrt(total / count) if count else None for total, count, scale in columns]

    def _scores(self, trained: list[float | None]) -> dict[str, FieldScore]:
        hidden: list[float | None] = [None] * len(trained)
        baseline = hidden
        if self.holdout.share:
            hidden = self._streamed_errors(Split(self.source, self.holdout, hidden=True))
            normalisation = self.survey.normalisation
            baseline = self._in_units(
                neighbour_mean_errors(self.source, self.holdout, normalisation, self.plan.threads)
            )
        info, scores = self.source.info, {}
        for place, (column, valid) in enumerate(zip(info.columns, self.survey.coverage.counts, strict=True)):
            span = self.survey.spans[place]
            figures = [
                figure for rmse in (trained, hidden, baseline) for figure in (rmse[place], psnr(span, rmse[place]))
            ]
            scores[column.name] = FieldScore(column.unit, valid, info.npix - valid, *figures)
        return scores
