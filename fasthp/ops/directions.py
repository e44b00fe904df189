"""Users' coordinates, checked and brought into the form that the kernels take."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fasthp.errors import InputError

TOLERANCE = 1e-5  # float32's pi is above pi


def as_angles(first: ArrayLike | Tensor, second: ArrayLike | Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return two coordinates as float64 tensors of one shape, keeping them differentiable."""
    try:
        one, other = torch.broadcast_tensors(_as_float64(first, device), _as_float64(second, device))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"coordinates must be arrays of numbers whose shapes broadcast: {error}") from None
    return one, other


def _as_float64(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        plain = np.ma.filled(np.ma.asarray(values, dtype=np.float64), np.nan)
        values = torch.from_numpy(np.require(plain, requirements=("C", "W", "E")))
    return values.to(device, torch.float64)


def check_colatitude(theta: Tensor) -> None:
    if theta.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph cannot wait for the answer; the kernels clamp
    if ((theta < -TOLERANCE) | (theta > math.pi + TOLERANCE)).any():
        raise InputError("a coordinate lies beyond a pole: theta runs from 0 to pi, and latitude from -90 to 90")
