"""A whole fit, from a map to a field with its scores."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from fasthp import __version__
from fasthp.errors import InputError
from fasthp.evaluation.baselines import neighbour_mean_errors
from fasthp.evaluation.summary import FieldScore, Summary, psnr
from fasthp.field import Field
from fasthp.io.source import TILE, Source, require_values
from fasthp.models.model import Model
from fasthp.models.normalisation import Normalisation
from fasthp.ops.backend import describe_device, running_on
from fasthp.progress import Progress
from fasthp.training.checkpoint import WINDOWS, Checkpointing, Checkpoints
from fasthp.training.feed import Feed
from fasthp.training.holdout import Holdout
from fasthp.training.memory import plan_memory
from fasthp.training.phases import phase
from fasthp.training.ranks import Ranks, Share
from fasthp.training.region import find_region
from fasthp.training.scoring import squared_errors
from fasthp.training.settings import FitSettings
from fasthp.training.start import start_coarse_levels
from fasthp.training.survey import overview_factor, survey
from fasthp.training.tiles import Tiles
from fasthp.training.trainer import Position, Trainer

Errors = list[float | None]  # an RMSE for each column, in its unit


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
    require_values(source)
    # The kernels choose their own precision, and nothing here is for autograd.
    with running_on(options.device), torch.autocast(options.device.type, enabled=False), torch.no_grad():
        return _Fit(source, settings, options).run()


class _Fit:
    def __init__(self, source: Source, settings: FitSettings, options: RunOptions) -> None:
        self.source, self.settings, self.options = source, settings, options
        self.opened_at = time.perf_counter()
        self.holdout = Holdout(settings.holdout, settings.seed)
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if options.shared else (0, 1)
        architecture = settings.architecture(source.info, find_region(source))
        self.plan = plan_memory(
            source, architecture, settings, options.device, options.max_memory, stream=options.stream, ranks=self.ranks
        )
        windows = max(self.plan.windows, options.checkpointing.fewest_windows() if options.checkpointing else 1)
        if self.ranks > 1:  # they may have different amounts of memory, but must take the same steps
            most = torch.tensor(windows, device=options.device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            windows = int(most)
        self.plan = replace(self.plan, windows=windows)
        self.model = Model(architecture, options.device).randomise(settings.seed)

    def run(self) -> Field:
        position, trained = self._alone() if self.ranks == 1 else self._with_others()
        model = self.model
        field = Field(model, self.survey.normalisation, self.survey.coverage, asdict(self.settings))
        if self.rank == 0:
            field.summary = Summary(
                device=str(model.device),
                device_name=describe_device(model.device),
                backend=model.backend.name,
                nside_grid=model.architecture.nside,
                parameters=model.architecture.parameters,
                model_bytes=4 * model.architecture.parameters + sum(t.nbytes for t in field.coverage.toggles),
                streamed=self.plan.windows > 1,
                samples=round(position.passes * max(self.survey.counts)),
                read_seconds=self.surveyed_at - self.opened_at,
                train_seconds=position.seconds,
                pass_errors=position.errors,
                fields=self._scores(trained or self._streamed_errors(hidden=False)),
            )
        return field

    def _alone(self) -> tuple[Position, Errors | None]:
        with self._feed(self.source, self.plan.windows) as feed:
            self._start(feed)
            position = self._train(feed, None)
            return position, self._errors(feed, position.visit)

    def _with_others(self) -> tuple[Position, Errors | None]:
        with self._feed(self.source, self.plan.windows_of_a_pass) as feed:
            self._start(feed)
        share = Share(self.source, self.rank, self.ranks)
        with self._feed(share, self.plan.windows) as feed:
            return self._train(feed, Ranks(self.model, share)), None

    def _feed(self, source: Source, windows: int) -> Feed:
        return Feed(source, self.options.device, windows=windows, threads=self.plan.threads, seed=self.settings.seed)

    def _bar(self, task: str, passes: int | None, feed: Feed) -> Progress:
        return Progress(task, passes and passes * len(feed.tile_ids) * TILE, shown=self.options.progress)

    def _start(self, feed: Feed) -> None:
        """Survey the map and start the coarse levels."""
        architecture = self.model.architecture
        with phase("survey"), self._bar("reading", 1, feed) as bar:
            self.survey, overview = survey(feed, self.holdout, overview_factor(feed.info, architecture), bar)
        self.surveyed_at, policy = time.perf_counter(), self.options.checkpointing
        if architecture.skip and not (policy and policy.resume):
            with phase("coarse start"):
                start_coarse_levels(self.model, overview, deterministic=self.settings.deterministic)

    def _train(self, feed: Feed, ranks: Ranks | None) -> Position:
        feed.prepare = partial(_prepare, self.holdout, self.survey.normalisation, False)
        trainer = Trainer(self.model, feed, self.settings, sum(self.survey.counts), ranks)
        policy = self.options.checkpointing
        checkpoints = policy and Checkpoints(policy, trainer, self._identity())
        with phase("training"), self._bar("training", self.settings.epochs, feed) as bar, checkpoints or nullcontext():
            bar.advance(round(trainer.position.passes * len(feed.tile_ids) * TILE))
            trainer.run(bar, checkpoints.pause if checkpoints else lambda: None)
            if checkpoints:
                checkpoints.pause(finished=True)
        if ranks is not None:
            self.model.table.copy_(ranks.gathered(self.model.table))
        trainer.position.seconds += time.perf_counter() - self.surveyed_at
        return trainer.position

    def _identity(self) -> dict[str, object]:
        return asdict(self.settings) | {
            "data": [self.survey.checksum, self.survey.counts, asdict(self.model.architecture)],
            "fasthp version": __version__,
            "back end": self.model.backend.name,
            "number of ranks": self.ranks,
            WINDOWS: self.plan.windows,
        }

    def _errors(self, feed: Feed, first_visit: int) -> Errors:
        with phase("scoring"), self._bar("scoring", 1, feed) as bar:
            parts = (feed.store.part(*feed.visit(first_visit + window)) for window in range(feed.windows))
            return self._in_units(squared_errors(self.model, parts, bar))

    def _streamed_errors(self, *, hidden: bool) -> Errors:
        with self._feed(self.source, self.plan.windows_of_a_pass) as feed:
            feed.prepare = partial(_prepare, self.holdout, self.survey.normalisation, hidden)
            return self._errors(feed, 0)

    def _in_units(self, totals: Tensor) -> Errors:
        if not totals.isfinite().all():
            raise InputError("the fit diverged: lower --lr")
        columns = zip(*totals.tolist(), self.survey.normalisation.scales, strict=True)
        return [scale * math.sqrt(total / count) if count else None for total, count, scale in columns]

    def _scores(self, trained: Errors) -> dict[str, FieldScore]:
        hidden: Errors = [None] * len(trained)
        baseline, info, scores = hidden, self.source.info, {}
        if self.holdout.share:
            hidden = self._streamed_errors(hidden=True)
            totals = neighbour_mean_errors(self.source, self.holdout, self.survey.normalisation, self.plan.threads)
            baseline = self._in_units(torch.from_numpy(totals))
        for column, valid, span, *errors in zip(
            info.columns, self.survey.coverage.counts, self.survey.spans, trained, hidden, baseline, strict=True
        ):
            figures = [figure for rmse in errors for figure in (rmse, psnr(span, rmse))]
            scores[column.name] = FieldScore(column.unit, valid, info.npix - valid, *figures)
        return scores


def _prepare(holdout: Holdout, normalisation: Normalisation, hidden: bool, tiles: Tiles) -> None:
    holdout.keep(tiles, hidden=hidden)
    normalisation.apply(tiles.values)
