"""The models of a series that is too large for memory: they lie in a file, and a few are loaded at a time."""

import json
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.models.model import Architecture, Model, Tensors
from fasthp.ops.geometry import Points
from fasthp.sphere.levels import Levels

LOADED = 3  # models at a time: a value between two steps needs both


class Shelf:
    """An open file of tensors: a model file, or else a temporary one, which nothing outlives."""

    def __init__(self, path: str | Path | None = None) -> None:
        self.file = tempfile.TemporaryFile() if path is None else Path(path).open("rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def put(self, tensor: Tensor) -> "Shelved":
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        self.file.flush()
        return Shelved(self, offset, tuple(tensor.shape), tensor.dtype)

    def stacks(self, tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, "Stack"]:
        """Return some of a safetensors file's tensors, without reading them."""
        length = int.from_bytes(self.file.read(8), "little")
        header, stacks = json.loads(self.file.read(length)), {}
        for name in names:
            (count, *shape), start = tensors[name].shape, 8 + length + header[name]["data_offsets"][0]
            offsets = (start + step * tensors[name][0].nbytes for step in range(count))
            stacks[name] = Stack([Shelved(self, offset, tuple(shape), tensors[name].dtype) for offset in offsets])
        return stacks


class Shelved(NamedTuple):
    shelf: Shelf
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def cpu(self) -> Tensor:
        data = torch.empty(math.prod(self.shape) * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        left = data.numpy().data
        while len(left):
            count = os.preadv(self.shelf.file.fileno(), [left], self.offset + len(data) - len(left))
            if not count:
                raise InputError("the model's file was cut short while it was open: load it again")
            left = left[count:]
        return data.view(self.dtype).view(self.shape)


class Stack:
    """What `torch.stack` would make of these."""

    def __init__(self, parts: Sequence[Shelved]) -> None:
        self.parts, self.shape, self.dtype = parts, (len(parts), *parts[0].shape), parts[0].dtype

    def __getitem__(self, step: int) -> Shelved:
        return self.parts[step]


class Loader:
    """Builds the models of one series, and keeps the latest."""

    def __init__(self, architecture: Architecture, precision: str, device: torch.device) -> None:
        self.architecture, self.device = architecture, device

        @lru_cache(maxsize=LOADED)
        def load(parts: tuple[tuple[str, Shelved], ...]) -> Model:
            return architecture.build(device).unpack({name: part.cpu() for name, part in parts}, precision)

        self.load = load


class ShelvedModel(Model):
    """Stands in for a finished model, which never changes."""

    def __init__(self, loader: Loader, parts: Mapping[str, Any]) -> None:
        super().__init__(loader.architecture, loader.device)
        self.packed, self._loader = dict(parts), loader

    def loaded(self) -> Model:
        assert self.packed is not None
        return self._loader.load(tuple(self.packed.items()))

    def tensors(self) -> Tensors:
        return self.loaded().tensors()

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        return self.loaded().predict(points, time, detail=detail)

    def cell_values(self, levels: Levels | None = None) -> Tensor:
        return self.loaded().cell_values(levels)


def shelving(architecture: Architecture, precision: str, device: torch.device) -> Callable[[Model], Model]:
    """Return a function that moves a finished model to a temporary file."""
    shelf, loader = Shelf(), Loader(architecture, precision, device)
    return lambda model: ShelvedModel(loader, {name: shelf.put(part) for name, part in model.pack(precision).items()})
