"""One training step of a coordinate network, by autograd."""

import torch
from torch import Tensor

from fasthp.models.network_model import NetworkModel
from fasthp.ops.cpu.wide import TRAINING_DTYPE
from fasthp.training.recipe import Recipe
from fasthp.training.sampler import Sampler
from fasthp.training.step import BaseStep


class NetworkStep(BaseStep):
    model: NetworkModel

    def __init__(self, model: NetworkModel, recipe: Recipe, sampler: Sampler) -> None:
        super().__init__(model, recipe, sampler)
        quick = torch.bfloat16 if model.device.type == "cuda" else TRAINING_DTYPE
        # Bare coordinates, unlike waves of them, need more digits than bfloat16 has.
        self._dtype = torch.float32 if model.activation.periodic or model.architecture.name != "fourier" else quick

    def _run(self) -> None:
        model = self.model
        places, time, targets = self.sampler.batch()
        if model.context is not None:
            targets = targets - model.context(places)
        areas = places.areas()
        weights = (targets == targets) * (1.0 if areas is None else areas)
        pieces = (tensor.split(model.piece_size, 1) for tensor in (targets.nan_to_num(), weights))
        leaf = model.weights.detach().requires_grad_()
        for (points, moments), wanted, weight in zip(model.pieces(places, time), *pieces, strict=True):
            with torch.enable_grad():
                loss = (weight * (model.apply(leaf, points, moments, self._dtype) - wanted).square()).sum()
                self.network.gradients.add_(torch.autograd.grad(loss, leaf)[0])
            self._squared_error += loss.detach()
        self.update()

    def grid_tensors(self) -> dict[str, Tensor]:
        return {} if self.model.context is None else {"grid.values": self.model.context.table}
