"""Progress of long work: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10.0
COMPILING = "fasthp: compiling for this processor, which later runs will not have to do"

_audiences = 0  # commands and displays of progress that are under way, in any thread
_said_compiling = False


@contextmanager
def with_audience() -> Iterator[None]:
    """Inside, the user wants to hear of a long wait."""
    global _audiences
    _audiences += 1
    try:
        yield
    finally:
        _audiences -= 1


def say_compiling() -> None:
    global _said_compiling
    if _audiences and not _said_compiling:
        _said_compiling = True
        tqdm.write(COMPILING, sys.stderr)


class Progress:
    """Counts pixels done out of `total`, or out of an unknown number if that is None."""

    def __init__(self, task: str, total: int | None, *, shown: bool, unit: str = "px") -> None:
        shown = shown and sys.stderr is not None
        on_terminal = shown and sys.stderr.isatty()
        self._task, self._total, self.done = task, total, 0
        self._logged = shown and not on_terminal
        self._last_line, self._open = time.monotonic(), ExitStack()
        if shown:
            self._open.enter_context(with_audience())
        self._bar = tqdm(desc=task, total=total, unit=unit, unit_scale=True, leave=False) if on_terminal else None

    def advance(self, pixels: int) -> None:
        self.done += pixels
        if self._bar is not None:
            self._bar.update(pixels)
        elif time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self.note(f"{self.done / self._total:.0%}" if self._total else f"{self.done:,} pixels")

    def note(self, text: str) -> None:
        """Show how the work is going."""
        if self._bar is not None:
            self._bar.set_postfix_str(text)
        elif self._logged:
            print(f"{self._task}: {text}", file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._open.close()
        if self._bar is not None:
            self._bar.close()
