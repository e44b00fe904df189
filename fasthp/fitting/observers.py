"""Who hears of a fit as it goes, and can stop it: the progress display, checkpoints and signals, and callbacks."""

import json
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol, Self

import torch.distributed as dist
from torch import Tensor

from fasthp.errors import InputError, Interrupted, Stopped
from fasthp.field import Field
from fasthp.models.file import read_tensors, write_tensors
from fasthp.ops.backend import phase
from fasthp.ops.threads import share_cores
from fasthp.progress import Progress

SECONDS_BETWEEN_CHECKPOINTS = 300.0
SECONDS_WORTH_KEEPING = 30.0  # of training, while the model is finished and written
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM

State = tuple[dict[str, Tensor], dict[str, Any]]  # a checkpoint's tensors and record


@dataclass(frozen=True)
class Event:
    """How far a fit has come. docs/python.md lists the stages."""

    stage: str
    done: int  # pixels of this stage
    total: int | None  # None where the end is not known
    error: float | None  # while training: that of the latest pass, or of the start, in standard deviations
    snapshot: Callable[[], Field]  # returns a copy of the field as it is now
    step: int = 0  # of a series with a model for each, from 0
    steps: int = 1
    note: str = ""  # news, in words


Observer = Callable[[Event], object]  # a true value asks the fit to stop


class Monitor:
    """Tells the observers of a fit's progress, and raises `Stopped` when one asks for that."""

    def __init__(self, observers: Sequence[Observer], snapshot: Callable[[], Field], steps: int) -> None:
        self._observers, self._event = observers, Event("", 0, None, None, snapshot, steps=steps)
        self.stopped = False  # from then on the fit only makes its field usable, and is not stopped again

    @contextmanager
    def stage(self, name: str, step: int, total: int | None = None) -> Iterator[None]:
        self._event = replace(self._event, stage=name, step=step, done=0, total=total, error=None)
        with phase(name):
            yield

    def advance(self, pixels: int = 0, **news: Any) -> None:
        """`news` are fields of the event. All but its note hold for the rest of the stage."""
        share_cores()
        news = {"done": self._event.done + pixels, "note": "", **news}
        self._event = replace(self._event, **news)
        wishes = [observer(self._event) for observer in self._observers]
        if any(wishes) and not self.stopped:
            self.stopped = True
            raise Stopped(f"the fit was stopped while {self._event.stage}")


class ProgressDisplay:
    """Shows each stage on stderr in turn, or the steps of a series."""

    def __init__(self) -> None:
        self._bars, self._task = ExitStack(), ""

    def __call__(self, event: Event) -> None:
        task, done, total, note = event.stage, event.done, event.total, event.note
        if event.step < event.steps > 1:
            task, done, total, note = "fitting the steps", event.step, event.steps, ""
        if task != self._task:
            self.close()
            unit = "px" if task == event.stage else "step"
            self._task, self._bar = task, self._bars.enter_context(Progress(task, total, shown=True, unit=unit))
        self._bar.advance(done - self._bar.done)
        if note:
            self._bar.note(note)

    def close(self) -> None:
        self._bars.close()


class Resumable(Protocol):
    def state(self) -> State | None:
        """Return all that is needed to go on from here, or None if that adds nothing, or is another rank's to write."""

    def agreed(self, wishes: Sequence[int]) -> Sequence[int]:
        """Return the largest of each wish among the ranks, or zeros where they cannot all pause."""


class Checkpoints:
    """Saves a fit by the clock. While it is open, a stop signal ends the fit at its next event, with a checkpoint."""

    def __init__(self, fit: Resumable, path: Path, seconds: float | None = None) -> None:
        self._fit, self._path = fit, path
        self._seconds = SECONDS_BETWEEN_CHECKPOINTS if seconds is None else seconds
        self._saved_at, self._stage, self._signal = time.monotonic(), "", 0

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._note_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def __call__(self, event: Event) -> None:
        trained = self._stage == "training" != event.stage and event.steps == 1
        self._stage, interval = event.stage, min(self._seconds, SECONDS_WORTH_KEEPING) if trained else self._seconds
        stop, due = self._fit.agreed([self._signal, time.monotonic() - self._saved_at > interval])
        if (stop or due) and (state := self._fit.state()) is not None:
            write_tensors(*state, self._path)
        if due:
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted("stopped" + f"; add --resume to go on from {self._path}" * self._path.exists(), stop)

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT and not (dist.is_available() and dist.is_initialized()):
            raise KeyboardInterrupt  # a second Ctrl-C does not wait; torchrun passes the first on, so ranks get two
        self._signal = number


class Checkpoint(NamedTuple):
    """A saved fit, to go on from."""

    path: Path
    record: dict[str, Any]

    @staticmethod
    def read(path: Path) -> "Checkpoint":
        return Checkpoint(path, read_tensors(path, "checkpoint", prefix=None)[1])

    def tensors(self, step: int) -> dict[str, Tensor]:
        return read_tensors(self.path, "checkpoint", prefix=f"{step}.")[0]

    def require(self, facts: dict[str, Any], saved: dict[str, Any]) -> None:
        """Refuse to go on if the fit has other `facts` than were saved."""
        for name, value in json.loads(json.dumps(facts)).items():
            if saved.get(name) != value:
                raise InputError(
                    f"{self.path} is from a fit that differs in {name}: restore that, or start anew with --overwrite"
                )
