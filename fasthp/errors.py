"""The exceptions that fasthp raises on purpose, and the checks of settings that raise them."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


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
    """Turn a failed allocation into an InputError. On a CPU, torch's has no type of its own."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory|bad_alloc", cause):
            raise
        raise InputError(f"ran out of memory: choose a coarser grid or a smaller batch ({cause[:200]})") from None
