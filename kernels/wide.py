"""Networks of any depth and of width up to 256, a hidden layer at a time.

One such layer's weights fill most of a multiprocessor's shared memory, and their gradients all its registers,
so activations pass between layers through memory, and that traffic sets the speed. To cut it, the first
layer's activations and the last's are never stored, and each gradient is read once.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from fasthp.kernels import tuning
from fasthp.kernels.layers import loss_arguments, padded
from fasthp.kernels.operands import Gradients, Loss, Network
from fasthp.kernels.wide_backward import backward_kernel
from fasthp.kernels.wide_forward import forward_kernel
from fasthp.kernels.wide_head import head_kernel

ALIGNMENT = 128  # samples: every block size divides it
FUSED_INPUTS = 31  # the most features whose layer is fused into the next


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    return _Pass(network, weights, features).forward(sums, None)


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    work = _Pass(network, weights, features)
    outputs = work.forward(sums, loss)
    return Gradients(outputs, work.backward(), work.weight_gradients)


class _Pass:
    def __init__(self, network: Network, weights: Tensor, features: Tensor) -> None:
        self.network, self.weights, self.rounded = network, weights, weights.half()
        self.n, self.launches = features.shape[1], tuning.launches(features.device)
        self.multiprocessors = tuning.card(features.device).multiprocessors
        self.rows = triton.cdiv(self.n, ALIGNMENT) * ALIGNMENT  # so that the stored activations need no masks
        self.fused = network.depth > 2 and network.inputs <= FUSED_INPUTS
        self.layers = range(self.fused, network.depth)
        if not self.fused:
            features = pad(features.T, (0, padded(network.inputs) - network.inputs, 0, self.rows - self.n)).contiguous()
        self.stored = [features]  # each layer's input, and lastly a gradient
        self.weight_gradients = torch.empty_like(weights)

    def forward(self, sums: Tensor | None, loss: Loss | None) -> Tensor:
        for layer in self.layers[:-1]:
            hidden = self.rounded.new_empty((self.rows, padded(self.network.width)))
            grid, arguments = self._persistent("wide_forward", layer, hidden.shape[1])
            inputs = self.stored[-1] if loss else self.stored.pop()
            forward_kernel[grid](self.rounded, self.weights, inputs, hidden, **arguments)
            self.stored.append(hidden)
        return self._head(sums, loss)

    def backward(self) -> Tensor:
        """Return the features' gradient."""
        offsets, deltas = self.network.offsets, self.stored.pop()
        for layer in reversed(self.layers):
            inputs, fused = self.stored.pop(), self.fused and layer == 1
            (parts, splits), arguments = self._persistent("wide_backward", layer, self._shape(layer)["INPUT_LANES"])
            below = inputs.new_empty((parts, *inputs.shape) if fused else inputs.shape)
            gradients = self.weight_gradients[0 if fused else offsets[layer] : offsets[layer + 1]]
            partials = gradients.new_empty((splits, len(gradients)))
            backward_kernel[parts, splits](self.rounded, inputs, deltas, below, partials, **arguments)
            torch.sum(partials, 0, out=gradients)
            deltas = below
        if self.fused:
            return sum(deltas[1:], deltas[0])
        return deltas[: self.n, : self.network.inputs].T.contiguous()

    def _head(self, sums: Tensor | None, loss: Loss | None) -> Tensor:
        network, launch, shape = self.network, self.launches["wide_head"], self._shape(self.layers[-1])
        blocks, out = self.rows // launch.block, self.weights.new_empty((network.outputs, self.n))
        deltas = self.rounded.new_empty((self.rows, shape["LANES"])) if loss else None
        partials = self.weights.new_empty((blocks, network.width, network.outputs)) if loss else None
        head_kernel[(blocks,)](
            self.rounded,
            self.weights,
            self.stored[-1],
            deltas,
            sums,
            out,
            partials,
            self.n,
            **loss_arguments(loss),
            **shape,
            OUTPUTS=network.outputs,
            CHUNK=min(launch.chunk, shape["INPUT_LANES"]),
            **launch.options(),
        )
        if deltas is not None and partials is not None:
            self.stored.append(deltas)
            gradients = network.layers(self.weight_gradients)[-1]
            torch.sum(partials, 0, out=gradients[:-1])
            torch.sum(out, 1, out=gradients[-1])
        return out

    def _persistent(self, name: str, layer: int, lanes: int) -> tuple[tuple[int, int], dict[str, Any]]:
        """Return the grid and arguments of a kernel whose programs share out `lanes` units and the samples."""
        fused = self.fused and layer == 1
        launch = self.launches[f"{name}_first" if fused else name]
        units, blocks = min(launch.chunk, lanes), self.rows // launch.block
        grid = lanes // units, min(blocks, max(1, launch.waves * self.multiprocessors * units // lanes))
        sizes = {"n": self.n, "blocks": blocks, "FEATURES": self.network.inputs * fused, "UNITS": units}
        return grid, sizes | self._shape(layer) | launch.options()

    def _shape(self, layer: int) -> dict[str, Any]:
        inputs, width = self.network.shapes[layer][0] - 1, self.network.width
        lanes = {"INPUT_LANES": padded(inputs), "LANES": padded(width)}
        return {"OFFSET": self.network.offsets[layer], "INPUTS": inputs, "WIDTH": width} | lanes
