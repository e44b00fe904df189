"""Between directions and the fractional rows and columns of a curvilinear grid.

A cubic through the nodes' unit vectors gives the direction at any row and column. Newton's method inverts it, from the
nearest node. That node is found on the host; the rest runs on the device, and autograd can follow it.
"""

import math
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.sphere.grids import Curvilinear
from fasthp.sphere.mesh import PAD

FIRST_STEPS, FURTHER_STEPS = 2, 8  # of Newton's; only points in strongly bent cells take the further ones
SETTLED = 0.02  # cells: after a step this short, the next would be a thousandth of a cell or less
SNAP = 2e-3  # cells: a point this near a node is at it, so that rounded coordinates get the node's own value
REACH = 0.52  # cells from an outer node to the domain's edge: a little over half, so that edges which meet leave no gap
FOLD_ROWS = 4  # more than any grid repeats at its fold
VOXELS = 32  # in the radius of the sphere
CPU_PIECE = 1 << 13  # points whose stencils stay in the cache
PIECE = 1 << 19


class Located(NamedTuple):
    indices: Tensor  # [2, n] float64: row and column, at most one beyond the grid's
    pixels: Tensor  # [n] int64, and -1 outside the domain


class Chart:
    def __init__(self, grid: Curvilinear, device: torch.device) -> None:
        self.grid, self.device, self._mesh = grid, device, grid.mesh
        self._nodes = torch.tensor(self._mesh.nodes.reshape(-1, 3).T.copy(), device=device)
        self._placed, self._rim = (
            torch.tensor(flags.ravel(), device=device) for flags in (self._mesh.placed, self._mesh.rim)
        )
        self._sides = torch.tensor(grid.shape, dtype=torch.float64, device=device)[:, None]
        self._stencil = torch.arange(4, device=device)[:, None, None] * self._mesh.nodes.shape[1]
        self._stencil = self._stencil + torch.arange(4, device=device)[:, None]
        self._piece = CPU_PIECE if device.type == "cpu" else PIECE
        self._last: tuple[np.ndarray, Located] | None = None  # a field, its mask and its classes ask for the same

    def surface(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the vectors [3, n] at `indices` [2, n], and the area of a cell there in steradians."""
        parts = (self._cubic(self._kept(piece)) for piece in indices.split(self._piece, 1))
        vectors, down, across = (torch.cat(part, 1) for part in zip(*parts, strict=True))
        return vectors, torch.cross(down, across, 0).square().sum(0).sqrt()

    def locate(self, vectors: Tensor) -> Located:
        """Return where unit `vectors` [3, n] lie. One far from the domain gets the indices of a node on its rim."""
        on_host, last = vectors.detach().T.contiguous().cpu().numpy(), self._last
        if last is not None and not vectors.requires_grad and np.array_equal(last[0], on_host):
            return last[1]
        nearest, near = (torch.from_numpy(part).to(self.device) for part in self._nearest(on_host))
        nodes = torch.stack([nearest // self.grid.shape[1], nearest % self.grid.shape[1]]).double()
        found, unsettled = self._newton(vectors[:, near], nodes[:, near], FIRST_STEPS)
        again = unsettled.nonzero()[:, 0]
        further, unsettled[again] = self._newton(vectors[:, near[again]], found[:, again], FURTHER_STEPS)
        found = _snapped(found.index_copy(1, again, further))
        whole = torch.minimum(found.detach().round().clamp(min=0), self._sides - 1)
        own = (whole[0] * self.grid.shape[1] + whole[1]).long()
        own = own.where(((found - whole).abs() <= REACH).all(0) & self._placed[own], -1)
        # Where a grid jumps or pinches there may be no solution, and the nearest node stands in.
        stranded = unsettled & ((own >= 0) | ~self._rim[nearest[near]])
        found, own = found.where(~stranded, nodes[:, near]), own.where(~stranded, nearest[near])
        pixels = torch.full_like(nearest, -1).index_copy(0, near, own)
        located = Located(nodes.index_copy(1, near, found), pixels)
        self._last = None if vectors.requires_grad else (on_host.copy(), located)
        return located

    def across_fold(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """For `indices` beyond the first or last row: where they lie if that row faces itself, and which of them do.

        A tripolar grid's last row does so.
        """
        last = self.grid.shape[0] - 1
        edge = indices[0].clamp(0, last)
        outward = (indices[0] - edge).sign()
        (row, column), pixels = self.locate(self.surface(torch.stack([edge + outward, indices[1]]))[0])
        folded = (pixels >= 0) & ((row - edge).abs() < FOLD_ROWS)
        return torch.stack([row - (indices[0] - edge - outward), column]), folded

    @cached_property
    def _trees(self) -> list[tuple[Any, np.ndarray]]:
        """Of all nodes, and for far points, of those on the rim: a tree is slow far from its points."""
        from scipy.spatial import KDTree

        mesh = self._mesh
        # Where a grid overlaps itself, as a tripolar one does at its fold, the node on the rim must lose the tie.
        vectors = (mesh.nodes[PAD:-PAD, PAD:-PAD] * (1 + 1e-4 * self.grid.spacing * mesh.rim[..., None])).reshape(-1, 3)
        sets = np.flatnonzero(mesh.distinct), np.flatnonzero(mesh.rim & mesh.placed)
        return [(KDTree(vectors[pixels], balanced_tree=False), pixels) for pixels in sets]

    def _nearest(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's nearest node, and the places of the points that are within a cell or so of theirs."""
        (tree, pixels), workers, vectors = self._trees[0], torch.get_num_threads(), np.nan_to_num(vectors)
        distances, found = tree.query(vectors, distance_upper_bound=1.5 * self._mesh.longest_step, workers=workers)
        nearest, far = pixels.take(found, mode="clip"), np.isinf(distances)
        nearest[far] = self._nearest_on_rim(vectors[far], workers)
        return nearest, np.flatnonzero(~far)

    def _nearest_on_rim(self, vectors: np.ndarray, workers: int) -> np.ndarray:
        """From afar a search is slow, as all nodes are about as near. There, the points in one voxel share one."""
        (tree, rim), shape = self._trees[1], (2 * VOXELS + 1,) * 3
        keys = np.ravel_multi_index(np.rint((vectors.T + 1) * VOXELS).astype(np.int64), shape, mode="clip")
        voxels, own = np.unique(keys, return_inverse=True)
        distances, found = tree.query(np.transpose(np.unravel_index(voxels, shape)) / VOXELS - 1, workers=workers)
        found, close = found[own], distances[own] < 2 / VOXELS
        found[close] = tree.query(vectors[close], workers=workers)[1]
        return rim[found]

    def _newton(self, vectors: Tensor, starts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Return the indices, and which of them have not settled."""
        found, unsettled = [], []
        for goals, indices in zip(vectors.split(self._piece, 1), starts.split(self._piece, 1), strict=True):
            for _ in range(steps):
                at, down, across = self._cubic(indices)
                a, b, c = (down * down).sum(0), (down * across).sum(0), (across * across).sum(0)
                damping, miss = 1e-12 * (a + c) + 1e-40, goals - at  # a row at a pole has no length
                a, c, p, q = a + damping, c + damping, (down * miss).sum(0), (across * miss).sum(0)
                step = torch.stack([c * p - b * q, a * q - b * p]) / (a * c - b * b)
                indices = self._kept(indices + step.clamp(-1, 1))
            found.append(indices)
            unsettled.append(~(step.abs() < SETTLED).all(0))
        return torch.cat(found, 1), torch.cat(unsettled)

    def _kept(self, indices: Tensor) -> Tensor:
        """Bring indices to where the cubic has nodes: columns that go round into one turn."""
        if period := self._mesh.period:
            start = self._mesh.first - 0.5
            indices = torch.stack([indices[0], (indices[1] - start).remainder(period) + start])
        return torch.minimum(indices.nan_to_num(0.0).clamp(min=-1), self._sides)

    def _cubic(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return Catmull and Rom's surface [3, n], and its slopes down the columns and along the rows."""
        cells = torch.minimum(indices.detach().floor(), self._sides - 1)
        corner = ((cells[0] + PAD - 1) * self._mesh.nodes.shape[1] + cells[1] + PAD - 1).long()
        around = self._nodes.index_select(1, (corner + self._stencil).flatten()).view(3, 4, 4, len(corner))
        t = indices - cells
        u = 1 - t
        weights = torch.stack([-t * u * u, 2 + t * t * (3 * t - 5), 2 + u * u * (3 * u - 5), -t * t * u], 1) / 2
        slopes = torch.stack([u * (3 * t - 1), t * (9 * t - 10), u * (10 - 9 * u), t * (3 * t - 2)], 1) / 2
        rows, along = (around * weights[1]).sum(2), (around * slopes[1]).sum(2)
        return (rows * weights[0]).sum(1), (rows * slopes[0]).sum(1), (along * weights[0]).sum(1)

    def on_lattice(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the colatitude and longitude of these indices on the grid's `lattice`."""
        north, row_step, column_step = self._lattice
        return north + indices[0] * row_step, indices[1] * column_step

    def from_lattice(self, theta: Tensor, phi: Tensor) -> Tensor:
        north, row_step, column_step = self._lattice
        return torch.stack([(theta - north) / row_step, phi / column_step])

    @property
    def _lattice(self) -> tuple[float, float, float]:
        theta = self.grid.lattice.theta
        return float(theta[0]), float(theta[-1] - theta[0]) / (len(theta) - 1), math.radians(self.grid.lattice.step)


def _snapped(indices: Tensor) -> Tensor:
    """Move those that are near a node onto it, with no jump, and with their slopes as they were."""
    off = (indices - indices.round()).detach()
    return indices - off.sign() * torch.minimum(off.abs(), 2 * SNAP - off.abs()).clamp(min=0)


@lru_cache(maxsize=4)
def chart_of(grid: Curvilinear, device: torch.device) -> Chart:
    return Chart(grid, device)
