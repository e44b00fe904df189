"""Overlapping the making of pieces with their use."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Piece = TypeVar("Piece")


def consume_in_threads(consume: Callable[[Piece], None], pieces: Iterable[Piece], *, most_threads: int) -> None:
    """Call `consume` on each piece in other threads, while this one makes the next. Few pieces wait at a time."""
    threads = min(most_threads, os.cpu_count() or 1)
    running: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            if len(running) == threads:
                running.popleft().result()
            running.append(pool.submit(consume, piece))
        for future in running:
            future.result()
