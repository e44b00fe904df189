"""Saving a fit as it goes, by the clock and when the process is told to stop, and going on from there."""

import json
import signal
import threading
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from fasthp.errors import InputError, Stopped
from fasthp.models.container import read_tensors, write_tensors
from fasthp.training.trainer import Position, Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300.0
SECONDS_WORTH_KEEPING = 30.0  # of training, while the finished model is scored and written
WINDOWS = "streaming (--stream, --max-memory)"  # the key of the number of windows in an identity
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@dataclass(frozen=True)
class Checkpointing:
    path: Path
    resume: bool = False
    seconds: float = SECONDS_BETWEEN_CHECKPOINTS

    def fewest_windows(self) -> int:
        """A resumed fit streams as it did before, even if more memory is free now."""
        return read_tensors(self.path, "checkpoint", record_only=True)[1].get(WINDOWS, 1) if self.resume else 1


class Checkpoints:
    """While it is open, a stop signal ends the fit at the next `pause`, with a checkpoint."""

    def __init__(self, policy: Checkpointing, trainer: Trainer, identity: dict[str, Any]) -> None:
        """`identity` holds all that the fit depends on. A checkpoint with another is refused."""
        self._policy, self._trainer, self._identity = policy, trainer, json.loads(json.dumps(identity))
        self._began = self._saved_at = time.monotonic()
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        if policy.resume:
            self._restore()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _restore(self) -> None:
        path = self._policy.path
        saved, record = read_tensors(path, "checkpoint")
        for key, value in self._identity.items():
            if record.get(key) != value:
                raise InputError(
                    f"{path} is from a fit that differs in {key}: restore that, or start anew with --overwrite"
                )
        self._trainer.position = Position(**record["position"])
        tensors = self._trainer.tensors()
        for name in list(saved):
            tensors[name].copy_(saved.pop(name))

    def pause(self, *, finished: bool = False) -> None:
        interval = SECONDS_WORTH_KEEPING if finished else self._policy.seconds
        ranks, stop, due = self._trainer.ranks, self._signal, time.monotonic() - self._saved_at > interval
        if ranks is not None:
            wishes = torch.tensor([stop, due], device=self._trainer.model.device)
            dist.all_reduce(wishes, dist.ReduceOp.MAX)
            stop, due = wishes.tolist()
        if stop or due:
            self._save()
        if stop:
            raise Stopped(f"stopped; add --resume to go on from {self._policy.path}", stop)

    def _save(self) -> None:
        ranks, tensors = self._trainer.ranks, self._trainer.tensors()
        if ranks is not None:
            tensors |= {name: ranks.gathered(tensor) for name, tensor in tensors.items() if name.startswith("grid.")}
        if ranks is None or dist.get_rank() == 0:
            position = self._trainer.position
            position = replace(position, seconds=position.seconds + time.monotonic() - self._began)
            write_tensors(tensors, self._identity | {"position": asdict(position)}, self._policy.path)
        self._saved_at = time.monotonic()

    def _note_signal(self, number: int, _: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT and self._trainer.ranks is None:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number
