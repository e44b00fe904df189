"""Storing a model in fewer bits. Rounding twice changes nothing, so a rounded model is saved exactly."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fasthp.models.network_architecture import AnyArchitecture
from fasthp.sphere.levels import Levels


def stored_layout(architecture: AnyArchitecture, precision: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and the type of each tensor that `pack` gives."""
    layout, floats = {}, torch.float32 if precision == "float32" else torch.float16
    for name, shape in architecture.shapes.items():
        levels = architecture.pyramids.get(name) if precision == "int8" else None
        layout[name] = shape, floats if levels is None else torch.int8
        if levels is not None:
            layout[f"{name}.units"] = (len(levels), shape[1]), torch.float32
    return layout


def stored_bytes(architecture: AnyArchitecture, precision: str) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in stored_layout(architecture, precision).values())


def pack(tensors: Mapping[str, Tensor], architecture: AnyArchitecture, precision: str) -> dict[str, Tensor]:
    """With int8, each feature of each level is a whole number of its own unit, and the network is float16."""
    packed = {}
    for name, tensor in tensors.items():
        if precision == "int8" and name in architecture.pyramids:
            levels = tensor.split(_sizes(architecture.pyramids[name]))
            packed[f"{name}.units"] = units = torch.stack([_unit(level) for level in levels])
            packed[name] = torch.cat([(a / b).round().to(torch.int8) for a, b in zip(levels, units, strict=True)])
        else:
            packed[name] = tensor if precision == "float32" else tensor.half()
    return packed


def unpack(packed: Mapping[str, Tensor], architecture: AnyArchitecture) -> dict[str, Tensor]:
    tensors = {name: packed[name].float() for name in architecture.shapes}
    for name, levels in architecture.pyramids.items():
        if f"{name}.units" in packed:
            for level, unit in zip(tensors[name].split(_sizes(levels)), packed[f"{name}.units"], strict=True):
                level *= unit
    return tensors


def _sizes(levels: Levels) -> list[int]:
    return [rings.cells for rings in levels.rings]


def _unit(level: Tensor) -> Tensor:
    """Ten bits long, so that its multiples up to 127 are exact, and the largest gives the same unit again."""
    mantissa, exponent = torch.frexp(level.abs().amax(0).clamp(min=1e-30).double() / 127)
    return torch.ldexp((mantissa * 1024).ceil(), exponent - 10).float()
