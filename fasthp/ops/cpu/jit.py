"""How the CPU kernels are compiled and called."""

import threading
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from fasthp.compiling import cached_jit, digest_of
from fasthp.kernels import operands

_DIGEST = digest_of([*Path(__file__).parent.glob("*.py"), Path(operands.__file__)])
_FUSED = {"contract"}  # only: the kernels test for NaN, which full fast-math would assume away
parallel = cached_jit(_DIGEST, parallel=True, nogil=True, fastmath=_FUSED)
# These allocate nothing, so they can do without reference counts, which would take half of their time.
serial = cached_jit(_DIGEST, _nrt=False, fastmath=_FUSED)
inline = cached_jit(_DIGEST, _nrt=False, forceinline=True, fastmath=_FUSED)
reordering = cached_jit(_DIGEST, _nrt=False, fastmath=_FUSED | {"reassoc"})  # lets sums become SIMD code

_UNROLLED = (1, 2, 3, 4, 8)  # each costs a compilation; all other counts share one

_one_at_a_time = threading.Lock()  # Numba's fallback thread pool aborts when two threads enter it


def threads() -> int:
    """Follow torch, so that `torch.set_num_threads` and OMP_NUM_THREADS govern the whole fit."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def run(kernel: Callable[..., None], *arguments: Any) -> None:
    """Call a parallel kernel, passing tensors as arrays that share their memory."""
    with _one_at_a_time:
        count = torch.get_num_threads()
        numba.set_num_threads(threads())
        kernel(*(argument.detach().numpy() if isinstance(argument, Tensor) else argument for argument in arguments))
        if torch.get_num_threads() != count:  # the two may share one OpenMP runtime
            torch.set_num_threads(count)


def given(buffer: Tensor | None) -> Tensor:
    """Stand an empty buffer in for None, which would cost another compilation."""
    return torch.empty(0, 0, dtype=torch.float32) if buffer is None else buffer


def constant(count: int) -> Sized:
    """Carry `count` as a length: a tuple's is part of its type, so Numba unrolls loops over it."""
    return (0,) * count if count in _UNROLLED else np.empty(count, np.uint8)
