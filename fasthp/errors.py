"""The exceptions that fasthp raises on purpose."""

from numbers import Integral


class InputError(ValueError):
    """A bad file, value or setting. The message names the cause and, where there is one, the fix."""


def require_integer(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


class Stopped(KeyboardInterrupt):
    """A signal ended the work at a point from which it can go on."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
