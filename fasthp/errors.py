"""The exceptions that fasthp raises on purpose, and the checks of settings that raise them."""

import math
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# Torch on a CPU, the loader of libraries and the starter of threads have no type for it.
_NO_MEMORY = re.compile(
    "out of memory|can(no|')t allocate memory|bad_alloc|failed to map segment|cannot map zero-fill"
    "|can't start new thread|memory allocation.* fail",
    re.IGNORECASE,
)


class InputError(ValueError):
    """A bad file, value or setting. The message names the cause and, where there is one, the fix."""


def require_integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


def require_positive(name: str, value: object, most: float = math.inf) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < most):
        raise InputError(f"{name} must be a positive number{f' below {most:g}' * (most < math.inf)}, not {value!r}")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise InputError(f"unknown {name} {value!r}: choose from {', '.join(map(str, choices))}")


class Stopped(Exception):
    """A callback stopped a fit outside its training, where there is no finished field to return."""


class Interrupted(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def parse_size(size: str | int | float) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *((?:[kmgt]i?)?)b?", str(size).strip().lower())
    if match is None:
        raise InputError(f"cannot read the size {size!r}: write it like 2GB, 1.5GiB or 800MB")
    return int(float(match[1]) * UNITS[match[2]])


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Turn a failed allocation into an InputError, even where a library or a reader took it for something else."""
    try:
        yield
    except Exception as error:
        if (failure := _failed_allocation(error)) is None:
            raise
        cause = str(failure).strip().partition("\n")[0][:200] or type(failure).__name__
        raise InputError(
            f"ran out of memory: allow more, or choose a coarser grid or smaller batch ({cause})"
        ) from None


def _failed_allocation(error: BaseException | None) -> BaseException | None:
    if error is None or isinstance(error, MemoryError):
        return error
    if not isinstance(error, InputError) and _NO_MEMORY.search(str(error)):
        return error
    return _failed_allocation(error.__cause__ if error.__suppress_context__ else error.__context__)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM wait until the block ends."""
    in_main = threading.current_thread() is threading.main_thread()  # no other thread is ever interrupted
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if in_main and callable(signal.getsignal(number))]
    waiting: list[int] = []
    handlers = {number: signal.signal(number, lambda caught, _: waiting.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if waiting:
            signal.raise_signal(waiting[0])
