"""Runs of the fit and of the compressor, one at a time in a thread of their own, and watching them."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from fasthp.app.budget import Options
from fasthp.app.maps import Opened, Values, open_result, values_at
from fasthp.codec.maps import compress_map
from fasthp.errors import InputError, Stopped, explaining_memory_errors
from fasthp.evaluation.holdout import Holdout, neighbour_mean_errors
from fasthp.evaluation.metrics import Errors, measure
from fasthp.field import Field
from fasthp.fitting.fit import Fit
from fasthp.fitting.observers import Event
from fasthp.fitting.settings import Settings
from fasthp.io.source import Source, tile_pixels
from fasthp.models.model import Normalisation
from fasthp.report.comparison import TileReader

LEAST_SECONDS_APART = 0.2  # of snapshots
MOST_WATCHING = 0.05  # the share of a fit's time that snapshots may take
MOST_POINTS = 400  # of a curve
# An error map's scale reaches so many times the first RMSE, and so fades as the fit learns; but not to nothing.
FIRST_REACH, MOST_REACH = 2.5, 6.0


class Point(NamedTuple):
    """Errors as `Opened.overall` gives them. The last two are NaN if nothing is held out."""

    seconds: float
    trained: float
    held_out: float
    baseline: float  # of the neighbour mean, on the held-out pixels


@dataclass(eq=False)
class Run:
    number: int
    opened: Opened
    kind: str  # "fit", "compression", or "file" for a result that was opened
    options: Options
    path: Path  # of the result, once it is finished
    status: str = "queued"  # then "running" or "paused", and lastly "finished", "cancelled" or "failed"
    wish: str = "go"  # the user's: "go", "pause" or "stop"
    message: str = ""  # why it failed
    event: Event | None = None  # the latest, while it runs
    stopped_at: tuple[int, int] | None = None  # the step and the pixels done, if the user ended its training
    snapshot: Field | None = None
    version: int = 0  # counts the results that it has shown
    curve: list[Point] = field(default_factory=list)
    reaches: np.ndarray | None = None  # of each column's scale of errors
    rate: float | None = None  # samples a second, while training
    rmse: float | None = None  # over all pixels, once it is finished
    size: int | None = None
    parameters: int | None = None
    precisions: list[str] = field(default_factory=list)  # in which it can be saved, with its own first

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "cancelled", "failed")

    def note_errors(self, rmses: np.ndarray) -> None:
        first = FIRST_REACH * rmses if self.reaches is None else self.reaches
        self.reaches = np.nan_to_num(np.clip(first, FIRST_REACH * rmses, MOST_REACH * rmses))
        self.version += 1

    def finish(self, result: Values) -> None:
        self.size = self.path.stat().st_size
        if isinstance(result, Field):
            self.parameters, contents = result.parameters, result.contents
            self.precisions = list(dict.fromkeys([contents.precision, *contents.architecture.precisions]))
        self.status = "finished"


class Turns:
    """Keeps a fit and other work from sharing the device: they would slow each other, and break a CUDA graph."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._fitting, self._guests = False, 0

    @contextmanager
    def guest(self) -> Iterator[None]:
        """Work between two events of the fit."""
        with self._changed:
            self._guests += 1
            self._changed.wait_for(lambda: not self._fitting)
        try:
            yield
        finally:
            with self._changed:
                self._guests -= 1
                self._changed.notify_all()

    def take(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        """For the fit: let any guests work, and then go on alone."""
        with self._changed:
            self.give()
            self._changed.wait_for(lambda: not self._guests and may_go_on())
            self._fitting = True

    def give(self) -> None:
        with self._changed:
            self._fitting = False
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class _Closed(Exception):
    """The app is ending."""


class Worker:
    """Works through the runs. `began` hears of each as it starts."""

    def __init__(self, device: torch.device, began: Callable[[Run], None]) -> None:
        self.turns, self.closed, self._device, self._began = Turns(), False, device, began
        self._queue: SimpleQueue[Run | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="runs", daemon=True)
        self._thread.start()

    def submit(self, run: Run) -> None:
        self._queue.put(run)

    def close(self, seconds: float) -> bool:
        """Give up all runs, and return whether the thread ended in time. The compressor cannot be interrupted."""
        self.closed = True
        self._queue.put(None)
        self.turns.wake()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self) -> None:
        while (run := self._queue.get()) is not None and not self.closed:
            if run.status != "queued":
                continue
            run.status = "running"
            self._began(run)
            try:
                with explaining_memory_errors():
                    self._fit(run) if run.kind == "fit" else self._compress(run)
            except (Stopped, _Closed):
                run.status = "cancelled"
            except Exception as error:  # one run's failure must not end the others
                run.status, run.message = "failed", explain(error)
            finally:
                run.snapshot = run.event = None
                self.turns.give()

    def _fit(self, run: Run) -> None:
        assert run.opened.original is not None
        self.turns.take()
        fit = Fit(run.opened.original, Settings(**run.options, device=self._device))
        watcher = _Watcher(run, fit, self)
        result = fit.run([watcher])
        assert result is not None
        result.save(run.path)
        self.turns.give()
        run.snapshot, seconds = result, watcher.seconds()
        trained, held_out = score(run.opened, result, fit.plan.holdout)
        baseline = watcher.baseline(range(run.opened.info.steps))
        errors = (run.opened.overall([each.rmse for each in part]) for part in (trained, held_out))
        run.curve = [*run.curve, Point(seconds, *errors, baseline=baseline)]  # type: ignore[misc]
        _finish(run, result, [one + other for one, other in zip(trained, held_out, strict=True)])

    def _compress(self, run: Run) -> None:
        choices = {name: value for name, value in run.opened.keywords.items() if name != "mask"}
        compress_map(run.opened.path, run.path, **choices, **run.options)
        result = open_result(run.path, self._device)
        _finish(run, result, score(run.opened, result)[0])


def _finish(run: Run, result: Values, errors: list[Errors]) -> None:
    rmses = np.array([each.rmse for each in errors])
    run.rmse = run.opened.overall(rmses)
    run.note_errors(rmses)
    run.finish(result)


def explain(error: Exception) -> str:
    """Return a message for the page. An error that is not the user's also leaves its traceback in the terminal."""
    if isinstance(error, InputError | OSError):
        return str(error)
    traceback.print_exception(error)
    return f"fasthp failed: {type(error).__name__}: {error}"


def score(
    opened: Opened, result: Values, holdouts: Callable[[int], Holdout] = lambda _: Holdout(0, 0)
) -> tuple[list[Errors], list[Errors]]:
    """Return each column's errors on all steps: at the pixels that were fitted, and at those that were held out."""
    assert opened.original is not None
    info = opened.info
    found = result.on(info.grid) if isinstance(result, Field) else result
    sums = [Errors()] * len(info.columns), [Errors()] * len(info.columns)
    for step, truth in enumerate(opened.original.steps()):
        reader = TileReader(found, step)
        for start, stop in truth.blocks():
            pixels = tile_pixels(truth.tiles[start:stop]).clip(max=info.npix - 1)
            truths, results = (
                truth.read(start, stop).reshape(len(info.columns), -1),
                reader.read(truth.tiles[start:stop]),
            )
            for total, errors in zip(sums, _split(opened, pixels, truths, results, holdouts(step)), strict=True):
                total[:] = map(Errors.__add__, total, errors)
    return sums


def _split(
    opened: Opened, pixels: np.ndarray, truths: np.ndarray, results: np.ndarray, holdout: Holdout
) -> list[list[Errors]]:
    hidden, areas = holdout.hides(torch.from_numpy(pixels)).numpy(), opened.info.grid.areas(pixels)
    columns = list(zip(truths, results, strict=True))
    return [
        [measure(truth[part], result[part], areas[part]) for truth, result in columns] for part in (~hidden, hidden)
    ]


class _Watcher:
    """A fit's observer. It takes snapshots, measures them on a sample of the pixels, and heeds the user."""

    def __init__(self, run: Run, fit: Fit, worker: Worker) -> None:
        self._run, self._plan, self._worker = run, fit.plan, worker
        self._began, self._paused, self._due = time.perf_counter(), 0.0, 0.0
        self._step_began: dict[int, tuple[float, int]] = {}  # the seconds and the pixels done, at its first event
        self._neighbour_sums = cache(self._sum_neighbour_errors)

    def seconds(self) -> float:
        return time.perf_counter() - self._began - self._paused

    def __call__(self, event: Event) -> bool:
        run, training = self._run, event.stage == "training"
        run.event = event
        if training:
            began, done = self._step_began.setdefault(event.step, (self.seconds(), event.done))
            run.rate = (event.done - done) / (self.seconds() - began) or run.rate
            if self.seconds() >= self._due or (run.wish == "pause" and run.status == "running"):
                self._look(event)
        self._wait()
        # Once a fit has learnt something, only its training is cut short, and it still makes a usable field.
        stop = run.wish == "stop" and (training or not self._step_began)
        if stop and training:
            run.stopped_at = run.stopped_at or (event.step, event.done)
        return stop

    def _wait(self) -> None:
        run, worker, began = self._run, self._worker, time.perf_counter()
        if pausing := run.wish == "pause":
            run.status = "paused"
        worker.turns.take(lambda: not pausing or run.wish != "pause" or worker.closed)
        run.status = "running"
        self._paused += (time.perf_counter() - began) * pausing
        if worker.closed:
            raise _Closed

    def _look(self, event: Event) -> None:
        run, opened = self._run, self._run.opened
        baseline, began = self.baseline(range(event.step, event.step + 1)), self.seconds()
        snapshot = event.snapshot()
        truths, results = (
            values_at(values, opened.pixels, event.step, grid=opened.info.grid) for values in (opened.values, snapshot)
        )
        parts = _split(opened, opened.pixels, truths, results, self._plan.holdout(event.step))
        trained, held_out = (np.array([each.rmse for each in part]) for part in parts)
        point = Point(began, opened.overall(trained), opened.overall(held_out), baseline)
        run.curve = [*run.curve[:: 1 + (len(run.curve) >= MOST_POINTS)], point]
        run.snapshot = snapshot
        run.note_errors(trained)
        self._due = self.seconds() + max(LEAST_SECONDS_APART, (self.seconds() - began) / MOST_WATCHING)

    def baseline(self, steps: range) -> float:
        if not self._plan.given.holdout:
            return math.nan
        squares, areas = sum(map(self._neighbour_sums, steps), np.zeros((2, 1)))
        with np.errstate(invalid="ignore"):
            return self._run.opened.overall(np.sqrt(squares / areas) * self._run.opened.deviations)

    def _sum_neighbour_errors(self, step: int) -> np.ndarray:
        opened, plan = self._run.opened, self._plan
        means = np.nan_to_num([measure(column, column).mean for column in opened.sample])
        source: Source = plan.source.at(step)
        units = Normalisation(tuple(means.tolist()), tuple(opened.deviations.tolist()))
        return neighbour_mean_errors(source, plan.holdout(step), units, plan.threads)
