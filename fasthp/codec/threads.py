"""Coding pieces side by side. One thread codes each, so the bytes do not depend on how many there are."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import numba

Result = TypeVar("Result")
THREADS: int = min(numba.config.NUMBA_NUM_THREADS, 8)  # each holds a piece's working arrays


def in_threads(jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the jobs' results in order. Only a few jobs are made ahead."""
    pool, waiting = ThreadPoolExecutor(THREADS), iter(jobs)
    try:
        running = [pool.submit(job) for job in islice(waiting, THREADS + 1)]
        while running:
            yield running.pop(0).result()
            running += map(pool.submit, islice(waiting, 1))
    finally:
        pool.shutdown(cancel_futures=True)
