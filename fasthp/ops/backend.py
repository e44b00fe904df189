"""The choice between the Triton kernels and their CPU twins. It follows the device and never falls back."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.kernels.operands import (
    Adam,
    AdamState,
    Corners,
    Gradients,
    Loss,
    Network,
    RingGraph,
    Samples,
    SplineRings,
    Stencils,
)
from fasthp.ops.threads import share_cores

OLDEST_CAPABILITY = (8, 0)
CPU_MODULES = "adam", "corners", "grid", "laplacian", "narrow", "spline", "wide"


@dataclass(frozen=True)
class Backend:
    """The grid's operations and the optimiser are documented at their Triton launchers."""

    name: str
    feature_dtype: torch.dtype  # of the buffers between the grid and the network
    ordered_dtype: torch.dtype  # of a table in which the scatter gives the same bits in every run
    batch_size: int  # samples a call that keep the device busy
    lookup: Callable[..., None]
    scatter: Callable[..., None]
    corners: Callable[..., tuple[Tensor, Tensor]]
    adam: Callable[[AdamState, Adam, Tensor], None]
    laplacian: Callable[[RingGraph, Tensor, Tensor, float], None]
    spline: Callable[[Tensor, SplineRings, Samples, int | None], Tensor]
    gather_corners: Callable[[Tensor, Stencils, Samples, int], Corners]
    scatter_corners: Callable[[AdamState, Corners, Tensor, Gradients, Tensor], None]
    narrow: ModuleType
    wide: ModuleType

    def forward(self, network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
        """Return the outputs [outputs, n] for `features` [inputs, n], with `sums` [outputs, n] added."""
        return (self.narrow if network.narrow else self.wide).forward(network, weights, features, sums)

    def step(self, network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
        """Return the gradients of `loss` at the outputs that `forward` gives."""
        return (self.narrow if network.narrow else self.wide).step(network, weights, features, sums, loss)


@cache
def triton_backend() -> Backend:
    from fasthp.kernels import adam, corners, laplacian, lookup, narrow, scatter, spline, wide

    operations = lookup.lookup, scatter.scatter, lookup.corners, adam.adam, laplacian.laplacian
    smooth = spline.spline, corners.gather_corners, corners.scatter_corners
    return Backend("triton", torch.float16, torch.int64, 1 << 23, *operations, *smooth, narrow, wide)


class _Unimported(ModuleType):
    """A module of CPU kernels, until one is called: Numba is slow to import, and a map's own pixels need none."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = cache(lambda: getattr(import_module(f"fasthp.ops.cpu.{self.__name__}"), name))
        return vars(self).setdefault(name, lambda *arguments, **options: function()(*arguments, **options))


@cache
def cpu_backend() -> Backend:
    adam, corners, grid, laplacian, narrow, spline, wide = map(_Unimported, CPU_MODULES)
    operations = grid.lookup, grid.scatter, grid.corners, adam.adam, laplacian.laplacian
    smooth = spline.spline, corners.gather_corners, corners.scatter_corners
    return Backend("numba", torch.float32, torch.float32, 1 << 17, *operations, *smooth, narrow, wide)


def backend_for(device: torch.device) -> Backend:
    return cpu_backend() if resolve_device(device).type == "cpu" else triton_backend()


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device named, or by default the GPU if there is one. Refuse one that the kernels cannot use."""
    try:
        device = torch.device(name if name is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"fasthp has no kernels for {device}: use cpu, cuda or cuda:N")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {device}: torch sees {torch.cuda.device_count()} CUDA GPUs")
    return _checked_gpu(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _checked_gpu(index: int) -> torch.device:
    if find_spec("triton") is None:
        raise InputError("the GPU kernels need Triton: install it, or choose the device cpu")
    if torch.cuda.get_device_capability(index) < OLDEST_CAPABILITY:
        raise InputError(f"{torch.cuda.get_device_name(index)} is older than Ampere (sm_80): choose the device cpu")
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> str:
    return f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else torch.cuda.get_device_name(device)


def running_on(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current, because Triton launches there wherever its tensors are."""
    share_cores()
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def large_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, NumPy asks for huge pages and torch does not. They make scattered reads of a table much quicker."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype, device=device).numpy().dtype)).zero_()


def phase(name: str) -> torch.profiler.record_function:
    """Name a range of time, which `perf.trace` and any torch profile show."""
    return torch.profiler.record_function(f"fasthp: {name}")


def add_at(sums: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Add `values` to these rows of `sums`. Each device has one of the two ways that adds in a fixed order."""
    return sums.index_put_((rows,), values, accumulate=True) if sums.is_cuda else sums.index_add_(0, rows, values)
