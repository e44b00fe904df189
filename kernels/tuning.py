"""Launch settings for each kind of card."""

from functools import cache
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int


class Launch(NamedTuple):
    block: int  # samples, or pages, that a program takes at a time
    warps: int
    stages: int = 1
    waves: int = 1  # persistent programs for each multiprocessor
    chunk: int = 0  # units of a wide layer taken at a time; samples in a group of the scatter
    by_units: bool = False  # whether a narrow network's warps share out its units, and not the samples

    def options(self) -> dict[str, int]:
        # Triton 3.9 warns unless fused multiply-adds are asked for by name.
        return {"BLOCK": self.block, "num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


# Small enough for the 99 KB of shared memory of sm_86, sm_89 and sm_120.
PORTABLE = {
    "lookup": Launch(128, 4),
    "scatter": Launch(128, 1, chunk=4),
    "narrow_forward": Launch(128, 4, waves=3),
    "narrow_step": Launch(16, 4, waves=2, by_units=True),  # only sm_90 multiplies straight from shared memory
    "wide_forward_first": Launch(32, 4, stages=2, chunk=64),
    "wide_forward": Launch(32, 4, stages=3, chunk=64),
    "wide_head": Launch(64, 4, stages=3, chunk=32),
    "wide_backward": Launch(32, 8, stages=2, chunk=64),
    "wide_backward_first": Launch(16, 8, stages=2, chunk=64),
    "adam_touched": Launch(512, 4),
    "adam_dense": Launch(512, 4),
    "laplacian": Launch(256, 4),
    "spline": Launch(128, 4),
    "gather_corners": Launch(128, 4),
    "scatter_corners": Launch(128, 4),
}
# Chosen with `python -m perf.sweep`.
HOPPER = PORTABLE | {
    "narrow_step": Launch(64, 4, waves=2),
    "wide_forward_first": Launch(64, 8, stages=3, chunk=256),
    "wide_forward": Launch(64, 8, stages=4, chunk=128),
    "wide_head": Launch(128, 8, stages=4, chunk=64),
    "wide_backward": Launch(64, 8, stages=3, chunk=128),
    "wide_backward_first": Launch(64, 8, stages=3, chunk=128),
}

# The scatter sums over a whole program, or over each group, on the levels where it spans at most this many cells.
MERGE_LIMITS = {"merged": 0.6, "grouped": 4.5}


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 2)  # Triton's interpreter
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launches(device: torch.device) -> dict[str, Launch]:
    return HOPPER if card(device).capability == 90 else PORTABLE
