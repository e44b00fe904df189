"""Fitting one model to one map: survey, start, train, complete, round and score."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fasthp import __version__
from fasthp.io.source import TILE, Source
from fasthp.kernels.operands import Directions
from fasthp.models.base import BaseModel
from fasthp.models.model import Model
from fasthp.models.network_model import build_model
from fasthp.models.normalisation import Normalisation
from fasthp.models.pairs import Pair, project
from fasthp.ops.places import Places, directions
from fasthp.progress import Progress
from fasthp.smoothing.completion import Completion
from fasthp.sphere.grids import LatLon, Scattered
from fasthp.training.checkpoint import WINDOWS, Checkpoints
from fasthp.training.design import Design
from fasthp.training.feed import Feed
from fasthp.training.holdout import Holdout
from fasthp.training.memory import MemoryPlan
from fasthp.training.options import RunOptions
from fasthp.training.phases import phase
from fasthp.training.ranks import Ranks, Share
from fasthp.training.resolution import matches, spacing
from fasthp.training.rounding import round_model
from fasthp.training.scoring import squared_errors
from fasthp.training.settings import FitSettings
from fasthp.training.start import cells_with_data, start_coarse_levels, start_context
from fasthp.training.survey import Survey, overview_factor, survey
from fasthp.training.tiles import Tiles
from fasthp.training.trainer import Position, Trainer


class Job(NamedTuple):
    """What the fits of all the steps of a series share."""

    settings: FitSettings
    options: RunOptions
    design: Design
    plan: MemoryPlan
    pairs: Sequence[Pair]
    completion: Completion


class Fitted(NamedTuple):
    model: BaseModel
    survey: Survey
    position: Position
    read_seconds: float
    scales: tuple[float, ...]  # for each of the map's columns, the unit of the errors below
    trained: Tensor | None  # as `squared_errors` gives them; None on all ranks but the first
    hidden: Tensor | None


class MapFit:
    def __init__(self, source: Source, holdout: Holdout, job: Job) -> None:
        self.source, self.holdout, self.job = source, holdout, job
        self.settings, self.options, self.plan = job.settings, job.options, job.plan
        self.opened_at = time.perf_counter()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if self.options.shared else (0, 1)
        windows = max(self.plan.windows, policy.fewest_windows() if (policy := self.options.checkpointing) else 1)
        if self.ranks > 1:  # they may have different amounts of memory, but must take the same steps
            most = torch.tensor(windows, device=self.options.device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            windows = int(most)
        self.plan = replace(self.plan, windows=windows)
        self.model = build_model(job.design.architecture, self.options.device).randomise(self.settings.seed)

    def run(self) -> Fitted:
        position, trained = self._alone() if self.ranks == 1 else self._with_others()
        hidden = None
        if self.holdout.share and self.rank == 0:
            with self._whole_map(hidden=True) as feed:
                hidden = self._errors(feed, 0)
        return Fitted(
            self.model, self.survey, position, self.surveyed_at - self.opened_at, self.scales, trained, hidden
        )

    def _alone(self) -> tuple[Position, Tensor | None]:
        with self._feed(self.source, self.plan.windows) as feed:
            self._start(feed)
            position = self._train(feed, None)
            return position, self._finish(feed, position.visit, position)

    def _with_others(self) -> tuple[Position, Tensor | None]:
        with self._feed(self.source, self.plan.windows_of_a_pass) as feed:
            self._start(feed)
        assert isinstance(self.model, Model)
        share = Share(self.source, self.rank, self.ranks)
        with self._feed(share, self.plan.windows) as feed:
            position = self._train(feed, Ranks(self.model, share))
        if self.rank:
            return position, None
        with self._whole_map(hidden=False) as feed:
            return position, self._finish(feed, 0, position)

    def _feed(self, source: Source, windows: int) -> Feed:
        return Feed(source, self.options.device, windows=windows, threads=self.plan.threads, seed=self.settings.seed)

    def _whole_map(self, *, hidden: bool) -> Feed:
        feed = self._feed(self.source, self.plan.windows_of_a_pass)
        feed.prepare = partial(_prepare, self.holdout, self.survey.normalisation, hidden)
        return feed

    def _bar(self, task: str, passes: int | None, feed: Feed) -> Progress:
        return Progress(task, passes and passes * len(feed.tile_ids) * TILE, shown=self.options.progress)

    def _start(self, feed: Feed) -> None:
        """Survey the map and start the coarse levels."""
        factor = overview_factor(feed.info.grid, self.model.architecture)
        with phase("survey"), self._bar("reading", 1, feed) as bar:
            self.survey, overview = survey(feed, self.holdout, factor, bar, may_be_empty=self.job.design.keys > 1)
        self.surveyed_at, policy = time.perf_counter(), self.options.checkpointing
        scales = list(self.survey.normalisation.scales)
        for z, (first, second, _) in enumerate(self.job.pairs, len(scales) - len(self.job.pairs)):
            scales[first] = scales[second] = max(scales[first], scales[second], scales[z])
        self.scales = tuple(scales[: len(scales) - len(self.job.pairs)])
        if policy and policy.resume:
            return
        with phase("coarse start"):
            if not isinstance(self.model, Model):
                start_context(self.model, overview, deterministic=self.settings.deterministic)
            elif self.model.architecture.skip:
                start_coarse_levels(self.model, overview, deterministic=self.settings.deterministic)

    def _train(self, feed: Feed, ranks: Ranks | None) -> Position:
        feed.prepare = partial(_prepare, self.holdout, self.survey.normalisation, False)
        trainer = Trainer(self.model, feed, self.settings, sum(self.survey.counts), ranks)
        policy = self.options.checkpointing
        checkpoints = policy and Checkpoints(policy, trainer, self._identity())
        with phase("training"), self._bar("training", trainer.epochs, feed) as bar, checkpoints or nullcontext():
            bar.advance(round(trainer.position.passes * len(feed.tile_ids) * TILE))
            trainer.run(bar, checkpoints.pause if checkpoints else lambda: None)
            if checkpoints:
                checkpoints.pause(finished=True)
        if ranks is not None and isinstance(self.model, Model):
            self.model.table.copy_(ranks.gathered(self.model.table))
        trainer.position.seconds += time.perf_counter() - self.surveyed_at
        return trainer.position

    def _identity(self) -> dict[str, object]:
        return asdict(self.settings) | {
            "data": [self.survey.checksum, self.survey.counts, self.model.architecture.to_json()],
            "fasthp version": __version__,
            "back end": self.model.backend.name,
            "number of ranks": self.ranks,
            WINDOWS: self.plan.windows,
        }

    def _finish(self, feed: Feed, visit: int, position: Position) -> Tensor:
        """Complete and round the model, and return its errors. `visit` begins a round of the feed."""
        began = time.perf_counter()
        if isinstance(self.model, Model) and self.model.architecture.skip and self._has_gaps(self.model):
            with phase("smoothing"), Progress("smoothing", None, shown=self.options.progress) as bar:
                bar.note("solving for the cells between the data")
                self._complete(self.model, _round_of(feed, visit))
            visit += feed.windows
        round_model(self.model, self.job.design.precision)
        position.seconds += time.perf_counter() - began
        return self._errors(feed, visit)

    def _has_gaps(self, model: Model) -> bool:
        """Whether any cell may be without data."""
        grid = self.source.info.grid
        if self.job.design.detail or isinstance(grid, LatLon | Scattered) or min(self.survey.counts) < grid.size:
            return True
        levels = model.architecture.levels
        return not matches(levels, grid) and levels.spacing < 1.1 * spacing(grid)

    def _complete(self, model: Model, parts: Iterator[Tiles]) -> None:
        grid, completion, floors = self.source.info.grid, self.job.completion, self.survey.floors
        if isinstance(grid, Scattered):
            batches = [(*directions(batch.places), batch.values.clone()) for part in parts for batch in part.batches()]
            theta, phi, targets = (torch.cat(column, -1) for column in zip(*batches, strict=True))
            return completion.fit_points(model, Directions(theta, phi), targets, floors)
        known = cells_with_data(model, parts, deterministic=self.settings.deterministic)
        if not known.all():
            completion.fill(model, known, floors)
        if self.job.design.detail:
            completion.upsample(model, self.job.design.detail, known, floors, means=grid.means)

    def _errors(self, feed: Feed, visit: int) -> Tensor:
        with phase("scoring"), self._bar("scoring", 1, feed) as bar:
            return squared_errors(self.model, _round_of(feed, visit), bar, self._to_columns if self.job.pairs else None)

    def _to_columns(self, errors: Tensor, places: Places) -> Tensor:
        own, common = (
            errors.new_tensor(s, dtype=torch.float64)[:, None] for s in (self.survey.normalisation.scales, self.scales)
        )
        return project(self.job.pairs, errors * own, directions(places)) / common.where(common > 0, 1.0)


def _round_of(feed: Feed, visit: int) -> Iterator[Tiles]:
    return (feed.store.part(*feed.visit(visit + window)) for window in range(feed.windows))


def _prepare(holdout: Holdout, normalisation: Normalisation, hidden: bool, tiles: Tiles) -> None:
    holdout.keep(tiles, hidden=hidden)
    normalisation.apply(tiles.values)
