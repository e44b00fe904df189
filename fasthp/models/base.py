"""What every model offers, in normalised units."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from fasthp.models.network_architecture import AnyArchitecture
from fasthp.ops.backend import backend_for
from fasthp.ops.places import Where


class BaseModel(ABC):
    architecture: AnyArchitecture
    weights: Tensor  # laid out as `network` says

    def __init__(self, architecture: AnyArchitecture, device: torch.device) -> None:
        self.architecture, self.device = architecture, device
        self.backend, self.network = backend_for(device), architecture.network

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """Return the model's own tensors, with the names and shapes that its architecture gives."""

    @abstractmethod
    def randomise(self, seed: int) -> Self: ...

    @abstractmethod
    def predict(self, where: Where, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        """Return [outputs, n] in float32, differentiably if directions ask for it.

        A timed model takes `time` [n], from -1 to 1. Without `detail`, an upsampled model leaves out its finest grid.
        """

    def load(self, tensors: Mapping[str, Tensor]) -> Self:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])
        return self
