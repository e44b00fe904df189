"""The choices about a fit that do not change its model."""

from dataclasses import dataclass

import torch

from fasthp.training.checkpoint import Checkpointing


@dataclass(frozen=True)
class RunOptions:
    """Where and how a fit runs."""

    device: torch.device
    max_memory: int | None = None
    stream: bool = False
    progress: bool = False
    checkpointing: Checkpointing | None = None
    shared: bool = False  # among the ranks of torch.distributed, which must all make this call
