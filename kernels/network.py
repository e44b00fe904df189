"""The network's two operations, on the kernels that suit its shape."""

from torch import Tensor

from fasthp.kernels import narrow, wide
from fasthp.kernels.operands import Gradients, Loss, Network


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    """Return the outputs [outputs, n] for float16 `features` [inputs, n], with `sums` [outputs, n] added."""
    return (narrow if network.narrow else wide).forward(network, weights, features, sums)


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    """Return the gradients of `loss` at the outputs that `forward` gives."""
    return (narrow if network.narrow else wide).step(network, weights, features, sums, loss)
