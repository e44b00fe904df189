"""The graph Laplacian of one grid, with no indices or weights in memory."""

import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import tuning
from fasthp.kernels.operands import RingGraph


@triton.jit
def ring_layout(rings: tl.tensor, ring: tl.tensor) -> tl.tuple:
    """All but the start fit 32 bits, which a GPU divides in far fewer instructions."""
    entry = rings + 5 * ring
    count, shifted = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    return tl.load(entry), count, shifted, tl.load(entry + 3).to(tl.int32), tl.load(entry + 4).to(tl.int32)


@triton.jit
def laplacian_kernel(
    values: tl.tensor,
    out: tl.tensor,
    rings: tl.tensor,
    weights: tl.tensor,
    tension: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    ring = tl.program_id(0) + 1
    start, count, shifted, first, stored = ring_layout(rings, ring)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = place < stored
    own = tl.load(values + start + place, mask=live, other=0.0)
    total = tension * own
    for side in tl.static_range(2):
        beside = place + 2 * side - 1
        beside = tl.where(beside < 0, count - 1, tl.where(beside == count, 0, beside))
        found = live & (beside < stored)
        difference = own - tl.load(values + start + beside, mask=found, other=0.0)
        total += tl.where(found, tl.load(weights + 2 * ring) * difference, 0.0)

        # Longitudes count in units of 1 / (2 * count * other_count) turns, from a turn west of the other's cell 0.
        other_start, other_count, other_shifted, other_first, other_stored = ring_layout(rings, ring + 2 * side - 1)
        edge = (2 * (first + place + count) + shifted - 1).to(tl.int64) * other_count - (other_shifted - 1) * count
        cell = edge // (2 * count)
        west = (edge - 2 * count * cell).to(tl.int32)  # from here on, they count from the western edge of `beside`
        beside = (cell.to(tl.int32) + other_count - other_first) % other_count
        unit = tl.load(weights + 2 * (ring + side - 1) + 1) / (2.0 * count * other_count)
        left = (other_count + count - 1) // count + 1
        while left > 0:
            overlap = tl.minimum(west + 2 * other_count, 2 * count) - tl.maximum(west, 0)
            found = live & (overlap > 0) & (beside < other_stored)
            difference = own - tl.load(values + other_start + beside, mask=found, other=0.0)
            total += tl.where(found, unit * overlap.to(tl.float32) * difference, 0.0)
            beside = tl.where(beside + 1 == other_count, 0, beside + 1)
            west -= 2 * count
            left -= 1
    tl.store(out + start + place, total, mask=live)


def laplacian(graph: RingGraph, values: Tensor, out: Tensor, tension: float) -> None:
    """Set `out` to `tension * values` plus, for each cell, the weighted sum of its excesses over its neighbours."""
    launch = tuning.launches(values.device)["laplacian"]
    programs = len(graph.rings) - 2, triton.cdiv(graph.widest, launch.block)
    laplacian_kernel[programs](values, out, graph.rings, graph.weights, float(tension), **launch.options())
