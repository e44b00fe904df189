"""Activations, with the range of starting weights that suits each."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

SINE_FREQUENCY = 30.0
GABOR_FREQUENCY, GABOR_SHARPNESS = 10.0, 5.0


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    first_bound: Callable[[int], float] = lambda inputs: math.sqrt(6 / inputs)  # of the first layer's weights
    bound: Callable[[int], float] = lambda inputs: math.sqrt(6 / inputs)
    periodic: bool = False  # then 16-bit products would scramble its phase


def _gabor(values: Tensor) -> Tensor:
    return (GABOR_FREQUENCY * values).cos() * (GABOR_SHARPNESS * values).square().clamp(max=50).neg().exp()


ACTIVATIONS = {
    "relu": Activation(torch.relu_),
    "gelu": Activation(functional.gelu),
    "silu": Activation(functional.silu),
    "tanh": Activation(torch.tanh),
    "sine": Activation(
        lambda values: (SINE_FREQUENCY * values).sin(),
        lambda inputs: 1 / inputs,
        lambda inputs: math.sqrt(6 / inputs) / SINE_FREQUENCY,
        periodic=True,
    ),
    "gabor": Activation(_gabor, lambda inputs: inputs**-0.5, lambda inputs: 0.5 * inputs**-0.5, periodic=True),
}
