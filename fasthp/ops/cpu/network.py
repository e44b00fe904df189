"""The network in torch's matrix products, on pieces of a batch that stay in the cache."""

import torch
from torch import Tensor

from fasthp.kernels.operands import Gradients, Loss, Network

VALUES_A_THREAD = 1 << 18  # in one layer of one piece
# Training only, and only where the processor multiplies bfloat16 itself: elsewhere it is emulated, and slow.
TRAINING_DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    layers = network.layers(weights)
    outputs = weights.new_empty((network.outputs, features.shape[1]))
    for piece in _pieces(network, features.shape[1]):
        outputs[:, piece] = activations(layers, features[:, piece].T)[-1].T
    return outputs if sums is None else outputs.add_(sums)


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    layers = network.layers(weights.to(TRAINING_DTYPE))
    gradients = Gradients(torch.empty_like(loss.targets), torch.empty_like(features), torch.zeros_like(weights))
    layer_gradients = network.layers(gradients.weights)
    wanted = loss.targets if sums is None else loss.targets - sums
    for piece in _pieces(network, features.shape[1]):
        *inputs, outputs = activations(layers, features[:, piece].T.to(TRAINING_DTYPE))
        errors = _group_mean(outputs.T - wanted[:, piece], loss.group).mul_(loss.scale)
        if loss.weights is not None:
            errors *= _group_mean(loss.weights[None, piece], loss.group)
        gradients.outputs[:, piece] = errors.nan_to_num_(0.0)
        delta = errors.T.to(TRAINING_DTYPE)
        for index in reversed(range(len(layers))):
            layer_gradients[index][:-1] += inputs[index].T @ delta
            layer_gradients[index][-1] += delta.sum(0)
            if index:
                delta = torch.ops.aten.threshold_backward(delta @ layers[index][:-1].T, inputs[index], 0)
        gradients.features[:, piece] = layers[0][:-1] @ delta.T
    return gradients


def _pieces(network: Network, n: int) -> list[slice]:
    size = VALUES_A_THREAD // max(network.width, 64) // 64 * 64 * torch.get_num_threads()  # whole groups
    return [slice(start, start + size) for start in range(0, n, size)]


def activations(layers: list[Tensor], inputs: Tensor) -> list[Tensor]:
    """Return the input of every layer, then the outputs: each [samples, units]."""
    values = [inputs]
    for layer in layers[:-1]:
        values.append(torch.addmm(layer[-1], values[-1], layer[:-1]).relu_())
    return [*values, torch.addmm(layers[-1][-1], values[-1], layers[-1][:-1])]


def _group_mean(values: Tensor, group: int) -> Tensor:
    if group == 1:
        return values
    return values.unflatten(1, (-1, group)).mean(2).repeat_interleave(group, 1)
