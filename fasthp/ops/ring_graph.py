"""The table through which the Laplacian kernels see one grid."""

import math

import numpy as np
import torch

from fasthp.kernels.operands import RingGraph
from fasthp.sphere.rings import Rings


def ring_graph(rings: Rings, device: torch.device, zonal: float = 0.0) -> RingGraph:
    """Weights are of the order of 1 at any resolution. `zonal` adds to those along the rings, at the others' cost."""
    along, between = _lattice_weights(rings) if rings.count[0] == 1 else _healpix_weights(rings)
    layout = np.stack([rings.start, rings.count, rings.shifted, rings.first, rings.stored], 1)
    nothing = [[0, 1, 0, 0, 0]]
    weights = np.pad(np.stack([along + zonal, np.append(between, 0)], 1) / (1 + zonal / 2), ((1, 1), (0, 0)))
    return RingGraph(
        torch.tensor(np.concatenate([nothing, layout, nothing]), dtype=torch.int64, device=device),
        torch.tensor(weights, dtype=torch.float32, device=device),
        int(rings.stored.max()),
    )


def _lattice_weights(rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns count as equally far apart.

    True distances were no more accurate on weather and relief, and the solver then needs several times the steps.
    """
    return np.ones(len(rings.count)), np.minimum(rings.count[1:], rings.count[:-1])


def _healpix_weights(rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Finite volumes. The flow to a staggered ring also carries part of that along the ring, which is taken off."""
    edges = np.concatenate([[0], (rings.theta[1:] + rings.theta[:-1]) / 2, [math.pi]])
    between = 2 * math.pi * np.sin(edges[1:-1]) / np.diff(rings.theta)
    carried = np.pad(between * np.where(np.diff(rings.count) == 0, 1 / 8, 1 / 12), 1)
    along = np.diff(edges) * rings.count / (2 * math.pi * np.sin(rings.theta))
    return np.maximum(along - (carried[1:] + carried[:-1]) / rings.count, 0), between
