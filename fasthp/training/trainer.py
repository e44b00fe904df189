"""The training loop. A round visits every window of the map, and makes one or more passes over each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fasthp.io.source import TILE
from fasthp.models.model import Model
from fasthp.models.network_model import NetworkModel
from fasthp.progress import Progress
from fasthp.training.feed import Feed, Window
from fasthp.training.network_step import NetworkStep
from fasthp.training.ranks import Ranks
from fasthp.training.recipe import EXACT, MOST_PASSES, PROGRESS, SLOWDOWN, choose_recipe
from fasthp.training.resolution import matches
from fasthp.training.sampler import Sampler
from fasthp.training.scoring import squared_errors
from fasthp.training.settings import FitSettings
from fasthp.training.start import QUICK, THOROUGH, LevelFit
from fasthp.training.step import BaseStep, Step

SMALLEST_START_ERROR = 1e-6
PROBE_TILES = 1024
BURST_STEPS = 8  # extra steps that are queued together
MOST_BURSTS = 20  # on one window
POLL_SECONDS = 5e-4


@dataclass
class Position:
    """How far a fit has come."""

    visit: int = 0  # round * windows + window
    step: int = 0  # in this visit
    start_error: float | None = None
    errors: list[float] = field(default_factory=list)  # of each pass as it trained, in standard deviations
    stalls: int = 0
    passes: float = 0  # over the map
    seconds: float = 0  # spent in the runs before this one


class Trainer:
    def __init__(
        self, model: Model | NetworkModel, feed: Feed, settings: FitSettings, valid: int, ranks: Ranks | None
    ) -> None:
        """`valid` counts the values that a round trains on."""
        self.model, self.feed, self.position = model, feed, Position()
        self._settings, self._valid, self.ranks = settings, valid, ranks
        self._recipe = choose_recipe(settings, model.architecture, feed.windows * feed.capacity * TILE, model.device)
        self._sampler = Sampler(feed.store, feed.capacity, self._recipe.tile, self._recipe.batch_size)
        self._step: BaseStep
        if isinstance(model, Model):
            self._step = Step(model, self._recipe, self._sampler, deterministic=settings.deterministic, ranks=ranks)
        else:
            self._step = NetworkStep(model, self._recipe, self._sampler)
        budget = self._recipe.steps and max(round(self._recipe.steps / (feed.windows * self._sampler.steps)), 1)
        self.epochs = settings.epochs or budget
        self._round_errors = model.weights.new_zeros(self._recipe.repeats, dtype=torch.float64)
        self._finest: LevelFit | None = None
        if isinstance(model, Model) and model.architecture.skip:
            self._finest = LevelFit(model, model.pyramid.levels - 1, deterministic=settings.deterministic)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs beside `position`."""
        named = {"round_errors": self._round_errors, **self._step.tensors()}
        return named if self._finest is None else named | {"start_weights": self._finest.weights}

    def run(self, bar: Progress, pause: Callable[[], None]) -> None:
        """Train to the end. `pause` is called wherever a checkpoint can be taken."""
        while not self._finished():
            if self.position.visit >= self.feed.windows:
                self._finest = None
            # Launches take several times longer while the feed's threads compete for the interpreter, so on a
            # GPU those start once a window's work is queued.
            window = self.feed.visit(self.position.visit, prefetch=self.model.device.type == "cpu")
            self._visit(window, bar, pause if self.ranks is None else lambda: None)
            self.position.visit, self.position.step = self.position.visit + 1, 0
            if self.position.visit % self.feed.windows == 0:
                self._end_round()
                bar.note(f"pass {len(self.position.errors)}, error {self.position.errors[-1]:.4g} standard deviations")
                pause()
        self._finest = None

    def _finished(self) -> bool:
        errors = self.position.errors
        if errors and not math.isfinite(errors[-1]):
            return True
        if self.epochs is not None:
            return len(errors) >= self.epochs
        exact = bool(errors) and errors[-1] < EXACT
        return exact or self.position.stalls >= self._recipe.stalls or len(errors) >= MOST_PASSES

    def _repeats(self) -> int:
        left = (self.epochs or MOST_PASSES) - len(self.position.errors)
        return min(self._recipe.repeats, left) if self.feed.windows > 1 else 1

    def _visit(self, window: Window, bar: Progress, pause: Callable[[], None]) -> None:
        position, sampler, tiles = self.position, self._sampler, window.stop - window.start
        if self._finest is not None and position.step == 0:
            exact = matches(self.model.architecture.pyramids["grid"], self.feed.info.grid)  # after one sweep
            self._finest.sweep(self.feed.store.part(*window), QUICK if exact else THOROUGH)
        if position.start_error is None:
            position.start_error = self._probe(window) if self.model.architecture.skip else 1.0
        self._step.start_error = position.start_error
        for repeat in range(position.step // sampler.steps, self._repeats()):
            sampler.shuffle(window, [self._settings.seed, position.visit, repeat], position.step % sampler.steps)
            for step in range(position.step % sampler.steps, sampler.steps):
                self._take_step(window, repeat + step / sampler.steps)
                position.step += 1
                if step + 1 == sampler.steps:
                    self._round_errors[repeat] += self._step.take_squared_error()
                bar.advance(tiles * TILE // sampler.steps)
                pause()
        self.feed.prefetch(position.visit + 1)
        if self._may_reuse():
            self._reuse(window)

    def _take_step(self, window: Window, passes_in_visit: float) -> None:
        self._step(self._rate(passes_in_visit))
        self.position.passes += (window.stop - window.start) / len(self.feed.tile_ids) / self._sampler.steps

    def _may_reuse(self) -> bool:
        """Whether the number of passes may follow the speed of the disk."""
        free = self.epochs is None and not self._settings.deterministic and self.ranks is None
        return free and self.model.device.type == "cuda" and (self.position.visit + 1) % self.feed.windows > 0

    def _reuse(self, window: Window) -> None:
        """Go on training on this window until the next has arrived, rather than leave the GPU idle."""
        stream = torch.cuda.current_stream()
        ends = [stream.record_event()]
        while len(ends) <= MOST_BURSTS and not self.feed.arrives(self.position.visit + 1, POLL_SECONDS):
            if len(ends) < 2 or ends[-2].query():  # so one burst always waits behind the work that runs
                for _ in range(BURST_STEPS):
                    self._take_step(window, 0)
                ends.append(stream.record_event())
        self._step.take_squared_error()

    def _rate(self, passes_in_visit: float) -> float:
        """The factor of the rates: it falls at each stall or, given the epochs, to zero over their second half."""
        if self.epochs is None:
            return SLOWDOWN**self.position.stalls
        return min(1.0, 2 - 2 * (len(self.position.errors) + passes_in_visit) / self.epochs)

    def _probe(self, window: Window) -> float:
        """Return the model's error on tiles spread through a window."""
        tiles, stride = self.feed.store.part(*window), -(-(window.stop - window.start) // PROBE_TILES)
        spread = tiles._replace(ids=tiles.ids[::stride].contiguous(), values=tiles.values[:, ::stride])
        total, count = self._summed(squared_errors(self.model, [spread]).sum(1)).tolist()
        return max(math.sqrt(total / max(count, 1)), SMALLEST_START_ERROR)

    def _end_round(self) -> None:
        errors = self.position.errors
        errors += self._summed(self._round_errors)[: self._repeats()].div(max(self._valid, 1)).sqrt().tolist()
        self._round_errors.zero_()
        if len(errors) > 1 and errors[-1] > (1 - PROGRESS) * errors[-2]:
            self.position.stalls += 1
        if self.ranks is not None:
            for table in self._step.grid_tensors().values():
                self.ranks.average_borders(table)

    def _summed(self, tensor: Tensor) -> Tensor:
        return tensor if self.ranks is None else self.ranks.sum(tensor)
