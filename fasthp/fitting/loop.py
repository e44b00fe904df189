"""The training loop. A round takes every window of the map in turn, and makes one or more passes over each."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from fasthp.fitting.feed import NormalisedFeed, Slots, Tiles
from fasthp.fitting.methods import MapFit
from fasthp.fitting.observers import Monitor
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.settings import Settings
from fasthp.fitting.step import Step

SLOWDOWN = 0.3  # of the rates, each time the error stops falling
PROGRESS = 0.005  # a pass that lowers the error by less than this share has stalled
EXACT = 1e-5  # an error, in standard deviations, that is not worth lowering
MOST_PASSES = 200
SMALLEST_START_ERROR = 1e-6
PROBE_TILES = 1024
BURST_STEPS = 8  # extra steps that are queued together
MOST_BURSTS = 20  # on one window
POLL_SECONDS = 5e-4


class Trainer:
    def __init__(self, step: Step, data: NormalisedFeed, fit: MapFit, settings: Settings, ranks: Ranks | None) -> None:
        self._step, self._recipe, self._sampler = step, step.recipe, step.sampler
        self._data, self._feed, self._ranks = data, data.feed, ranks
        self._seed, self._deterministic = settings.seed, settings.deterministic
        self._on_gpu, self._valid = step.model.device.type == "cuda", step.targets_a_pass or sum(fit.survey.counts)
        self._round_errors = step.model.weights.new_zeros(self._recipe.repeats, dtype=torch.float64)
        self.position = fit.position
        steps_a_pass = self._feed.windows * self._sampler.steps
        self.epochs = (
            settings.epochs
            or self._recipe.epochs
            or (self._recipe.steps and max(round(self._recipe.steps / steps_a_pass), 1))
        )

    @property
    def between_rounds(self) -> bool:
        """Only then do the ranks agree on every cell."""
        return self.position.step == 0 and self.position.window % self._feed.windows == 0

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs beside `position`."""
        return {"round_errors": self._round_errors, **self._step.tensors()}

    def run(self, monitor: Monitor) -> None:
        """Train to the end. A checkpoint can be taken at every event."""
        position = self.position
        if position.start_error is None:
            position.window = self._data.next_round
            position.start_error = self._probe(self._window())
            if position.start_error < EXACT and self._error(self._data.parts()) < EXACT:
                return
        self._step.start_error = position.start_error if self._recipe.relative else 1.0
        while not self._finished():
            self._train_on(self._window(), monitor)
            position.window, position.step = position.window + 1, 0
            if self.between_rounds:
                self._end_round()
                self._report(
                    monitor, f"pass {len(position.errors)}, error {position.errors[-1]:.4g} standard deviations"
                )

    def _window(self) -> Slots:
        # Launches take several times longer while the feed's threads compete for the interpreter, so on a
        # GPU those start once a window's work is queued.
        return self._data.window(self.position.window, prefetch=not self._on_gpu)

    def _report(self, monitor: Monitor, note: str = "") -> None:
        position, pixels = self.position, self._feed.pixels
        error = position.errors[-1] if position.errors else position.start_error
        monitor.advance(
            done=round(position.passes * pixels), total=self.epochs and self.epochs * pixels, error=error, note=note
        )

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
        return min(self._recipe.repeats, left) if self._feed.windows > 1 else 1

    def _train_on(self, slots: Slots, monitor: Monitor) -> None:
        position, sampler = self.position, self._sampler
        for repeat in range(position.step // sampler.steps, self._repeats()):
            self._step.begin(slots, [self._seed, position.window, repeat], position.step % sampler.steps)
            for step in range(position.step % sampler.steps, sampler.steps):
                self._take_step(slots, repeat + step / sampler.steps)
                position.step += 1
                if step + 1 == sampler.steps:
                    self._round_errors[repeat] += self._step.take_squared_error()
                self._report(monitor)
        self._feed.prefetch(position.window + 1)
        if self._may_reuse():
            self._reuse(slots)

    def _take_step(self, slots: Slots, passes_in_window: float) -> None:
        self._step(self._rate(passes_in_window))
        self.position.passes += (slots.stop - slots.start) / len(self._feed.tile_ids) / self._sampler.steps

    def _may_reuse(self) -> bool:
        """Whether the number of passes may follow the speed of the disk."""
        free = self.epochs is None and not self._deterministic and self._ranks is None
        return free and self._on_gpu and (self.position.window + 1) % self._feed.windows > 0

    def _reuse(self, slots: Slots) -> None:
        """Go on training on this window until the next has arrived, rather than leave the GPU idle."""
        stream = torch.cuda.current_stream()
        ends = [stream.record_event()]
        while len(ends) <= MOST_BURSTS and not self._feed.arrives(self.position.window + 1, POLL_SECONDS):
            if len(ends) < 2 or ends[-2].query():  # so one burst always waits behind the work that runs
                for _ in range(BURST_STEPS):
                    self._take_step(slots, 0)
                ends.append(stream.record_event())
        self._step.take_squared_error()

    def _rate(self, passes_in_window: float) -> float:
        """The factor of the rates: it falls at each stall or, given the epochs, to zero over their second half."""
        if self.epochs is None:
            return SLOWDOWN**self.position.stalls
        return min(1.0, 2 - 2 * (len(self.position.errors) + passes_in_window) / self.epochs)

    def _probe(self, slots: Slots) -> float:
        """Return the model's error on tiles spread through a window."""
        tiles, stride = self._feed.store.part(*slots), -(-(slots.stop - slots.start) // PROBE_TILES)
        spread = tiles._replace(ids=tiles.ids[::stride].contiguous(), values=tiles.values[:, ::stride])
        return self._error([spread])

    def _error(self, parts: Iterable[Tiles]) -> float:
        """Return the model's error on these pixels, weighted by their areas."""
        model, sums = self._step.model, self._round_errors.new_zeros(2)
        for pixels, time, values in (batch for tiles in parts for batch in tiles.batches(model.batch_size)):
            areas = pixels.areas()
            weights = (values == values) * (1.0 if areas is None else areas)
            squares = model.predict(pixels, time).sub_(values).nan_to_num_(0.0).square_()
            sums += torch.stack([squares.mul_(weights).sum(), weights.sum()])
        total, count = self._summed(sums).tolist()
        return max(math.sqrt(total / max(count, 1)), SMALLEST_START_ERROR)

    def _end_round(self) -> None:
        errors = self.position.errors
        errors += self._summed(self._round_errors)[: self._repeats()].div(max(self._valid, 1)).sqrt().tolist()
        self._round_errors.zero_()
        if len(errors) > 1 and errors[-1] > (1 - PROGRESS) * errors[-2]:
            self.position.stalls += 1
        if self._ranks is not None:
            for table in self._step.grid_tensors().values():
                self._ranks.average_borders(table)

    def _summed(self, tensor: Tensor) -> Tensor:
        return tensor if self._ranks is None else self._ranks.sum(tensor)
