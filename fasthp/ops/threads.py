"""The CPU threads. They are torch's OpenMP team, on which the Numba kernels run too, so that the two never compete.

GNU's runtime has two habits that suit a shared machine badly. A forked child waits for its parent's threads, which it
does not have. And a thread with no work spins for milliseconds, while the one that it waits for has no core.
"""

import ctypes
import os
import resource
import threading
import time
from collections.abc import Callable

import torch

SECONDS_BETWEEN_LOOKS = 0.05
SECONDS_OF_SLEEPING = 1.0  # after the cores were last seen to be contended
USUAL_PREEMPTIONS, USUAL_PREEMPTIONS_A_THREAD = 100, 5  # a second; a thread that shares its core has hundreds
CROWDED = 0.6  # of its threads' time; a process that gets more, as beside a browser, does better to spin
STARVED = 0.8  # cores, for the whole process
SLICE = 0.003  # seconds: about how long a thread that is woken then waits for a core
SOFT_PAUSE = 1
_USERS_CHOICE = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ

_openmp = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in the libraries that this one uses
_openmp.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
START_TEAM = ctypes.cast(_openmp.GOMP_parallel, ctypes.c_void_p).value  # LLVM's and Intel's runtimes have it too


class _Sleepers(threading.Thread):
    """A second team that does nothing, for as long as it is needed.

    The runtime reads its settings only as it is loaded. But it also stops spinning while it has more threads than
    there are cores, as its manual says under GOMP_SPINCOUNT.
    """

    def __init__(self, count: int) -> None:
        super().__init__(name="fasthp-sleepers", daemon=True)
        self._count, self._dismissed = count, threading.Event()
        self.needed = True

    def run(self) -> None:
        _openmp.GOMP_parallel(_openmp.omp_get_thread_num, None, self._count + 1, 0)
        while self.needed and not self._dismissed.is_set():
            self.needed = False
            self._dismissed.wait(SECONDS_OF_SLEEPING)
        end_team()

    def dismiss(self) -> None:
        self._dismissed.set()
        self.join()


class _Watch:
    """Tells a busy machine from an idle one, on which spinning is quicker, by how often this process loses a core."""

    def __init__(self) -> None:
        self._looking = threading.Lock()
        self._sleepers: _Sleepers | None = None
        self._time, self._usage = time.monotonic(), _usage()
        self._contended = self.starved = False

    def look(self) -> None:
        if time.monotonic() - self._time < SECONDS_BETWEEN_LOOKS:
            return
        with self._looking:
            self._time, usage, threads = time.monotonic(), _usage(), torch.get_num_threads()
            seconds, ran, preemptions = (now - old for now, old in zip(usage, self._usage, strict=True))
            if ran >= SECONDS_BETWEEN_LOOKS * min(threads, 4):  # less would be too few preemptions to judge by
                usual = (USUAL_PREEMPTIONS + USUAL_PREEMPTIONS_A_THREAD * threads) * ran / threads
                crowded = preemptions > usual and ran < CROWDED * threads * seconds
                # Threads that sleep are seldom preempted, so they go on sleeping until the process gets its cores back.
                self._usage, self._contended = usage, crowded or (self._contended and ran < STARVED * seconds)
                self.starved = self._contended and ran < STARVED * seconds
            if self._contended and threads > 1:
                self._keep_sleepers(_openmp.omp_get_num_procs() + 1 - threads)

    def _keep_sleepers(self, count: int) -> None:
        if self._sleepers is not None and self._sleepers.is_alive():
            self._sleepers.needed = True
        elif count > 0:
            self._sleepers = _Sleepers(count)
            self._sleepers.start()

    def rest(self) -> None:
        with self._looking:
            if self._sleepers is not None:
                self._sleepers.dismiss()


def _usage() -> tuple[float, float, int]:
    """Return the clock, the seconds that this process has run, and how often a thread of it was taken off a core."""
    return time.monotonic(), time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def end_team() -> None:
    """End this thread's team. Its next parallel work starts a new one, of the same size."""
    _openmp.omp_pause_resource_all(SOFT_PAUSE)


def share_cores() -> None:
    """Let waiting threads sleep if other work wants their cores. Long work calls this often."""
    if not _USERS_CHOICE:
        _watch.look()


def with_team(kernel: object, tasks: int, launch: Callable[[int], int]) -> int:
    """Return `launch(threads)`, with all threads or one: a team of another size would end the rest.

    A starved process does a short job sooner than its other threads get a core.
    """
    share_cores()
    threads = torch.get_num_threads() if tasks > 1 else 1
    if threads == 1 or not _watch.starved:
        return launch(threads)
    if _seconds_a_task.get(kernel, 0) * tasks < SLICE:
        threads = 1
    start = time.process_time()
    status = launch(threads)
    _seconds_a_task[kernel] = (time.process_time() - start) / tasks
    return status


def _before_fork() -> None:
    _watch.rest()
    end_team()


def _in_child() -> None:
    global _watch
    _watch = _Watch()


_watch = _Watch()
_seconds_a_task: dict[object, float] = {}  # of each kernel, when it last ran in a starved process
os.register_at_fork(before=_before_fork, after_in_child=_in_child)
