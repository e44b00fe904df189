"""The exceptions that fasthp raises on purpose."""

import math
from collections.abc import Sequence
from numbers import Integral, Real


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


class Stopped(KeyboardInterrupt):
    """A signal ended the work at a point from which it can go on."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
