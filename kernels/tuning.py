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

    def options(self) -> dict[str, int]:
        # Triton 3.9 warns unless fused multiply-adds are asked for by name.
        return {"BLOCK": self.block, "num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


# Small enough for the 99 KB of shared memory of sm_86 and sm_89.
PORTABLE = {
    "lookup": Launch(128, 4),
    "scatter": Launch(128, 1),
    "narrow_forward": Launch(128, 4, waves=4),
    "narrow_step": Launch(64, 4, waves=2),
    "wide_forward": Launch(64, 4),
    "wide_backward": Launch(64, 4),
    "wide_weights": Launch(32, 8, stages=2),
    "adam_touched": Launch(512, 4),
    "adam_dense": Launch(512, 4),
}
# Chosen with `python -m perf.gpu_suite`.
HOPPER = PORTABLE | {
    "narrow_step": Launch(64, 4, stages=2, waves=2),
    "wide_forward": Launch(128, 8, stages=2),
    "wide_backward": Launch(128, 8, stages=2),
    "wide_weights": Launch(64, 8, stages=4),
}

# The scatter sums a level inside each program, before any atomic, if the program's samples span at most
# this many of its cells, or if the level is so small that every sample contends for the same addresses.
MERGE_LIMITS = {"spanned": 2.0, "cells": 256.0}


@cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 2)  # Triton's interpreter
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launches(device: torch.device) -> dict[str, Launch]:
    return HOPPER if card(device).capability == 90 else PORTABLE
