"""Networks of any shape in torch's matrix products, on pieces of a batch that stay in the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from fasthp.kernels.operands import Gradients, Loss, Network

VALUES_A_THREAD = 1 << 19  # in one layer of one piece
# Training only, and only where the processor multiplies bfloat16 itself: elsewhere it is emulated, and slow.
TRAINING_DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def apply_layers(layers: list[Tensor], values: Tensor, activation: Callable[[Tensor], Tensor] = torch.relu_) -> Tensor:
    """Return the outputs [n, outputs] for `values` [n, inputs], on any device and differentiably."""
    for layer in layers[:-1]:
        values = activation(torch.addmm(layer[-1], values, layer[:-1]))
    return torch.addmm(layers[-1][-1], values, layers[-1][:-1])


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    pieces = features.split(_piece_size(network), 1)
    outputs = torch.cat([apply_layers(network.layers(weights), piece.T).T for piece in pieces], 1)
    return outputs if sums is None else outputs.add_(sums)


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    layers, n = network.layers(weights.to(TRAINING_DTYPE)), features.shape[1]
    gradients = Gradients(torch.empty_like(loss.targets), torch.empty_like(features), torch.zeros_like(weights))
    wanted, size = loss.targets if sums is None else loss.targets - sums, min(_piece_size(network), n)
    # Each layer's input ends in a row of ones, which makes the bias a weight.
    inputs = [layer.new_ones((len(layer), size)) for layer in layers]
    for start in range(0, n, size):
        piece = slice(start, start + size)
        if n - start < size:
            inputs = [given[:, : n - start].contiguous() for given in inputs]
        inputs[0][:-1] = features[:, piece]
        for layer, given, made in zip(layers, inputs, inputs[1:], strict=False):
            _bits(torch.mm(layer.T, given, out=made[:-1])).clamp_(min=0)
        errors = (layers[-1].T @ inputs[-1] - wanted[:, piece]).mul_(loss.scale)
        if loss.weights is not None:
            errors *= loss.weights[piece]
        gradients.outputs[:, piece] = errors.nan_to_num_(0.0)
        delta = errors.to(TRAINING_DTYPE)
        for index, layer_gradient in reversed(list(enumerate(network.layers(gradients.weights)))):
            layer_gradient += inputs[index] @ delta.T
            delta = layers[index][:-1] * delta if len(delta) == 1 else layers[index][:-1] @ delta
            if index:
                _bits(delta).mul_(_bits(inputs[index][:-1]).clamp_(max=1))
        gradients.features[:, piece] = delta
    return gradients


def _piece_size(network: Network) -> int:
    return VALUES_A_THREAD // max(network.width, 64) // 64 * 64 * torch.get_num_threads()


def _bits(values: Tensor) -> Tensor:
    """A float has the sign of its bits as an integer, and ReLU on those spares converting bfloat16."""
    return values.view(torch.int16 if values.itemsize == 2 else torch.int32)
