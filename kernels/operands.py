"""What the kernels and their CPU twins take. This file imports neither torch nor Triton.

Per-sample buffers are feature-major, [features, n], so that neighbouring samples are neighbours in memory.
"""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

LONGITUDE_BITS = 47  # a longitude is a fraction of a turn; times a 16-bit ring count it fits int64
FRACTION_BITS = 24  # of a position between two cells or two band edges: all that float32 holds
PAGE_BITS = 3  # the scatter marks the grid rows that it touches in pages of 8
COARSE_ROWS = 1 << 16  # nearly every batch touches the first rows, so their pages count as marked
FIXED_POINT_UNIT = 2.0**-24  # of an int64 gradient table, whose sums do not depend on their order
MAX_FEATURES = 16
MAX_OUTPUTS = 16
MAX_WIDTH = 256

COEFFICIENT, PIXEL, BLURRED, MARGIN = range(4)  # the columns of a spline's table
EASING = 0.125  # the share of a cell, at each end, over which a spline's corner weights lose their slope
# A spline's correction is taken whole, and not at all, where its square is these shares of the square of its room.
TRUSTED, REJECTED = 0.5, 3.0
LATENT_GAIN = 4.0  # how much faster a decoder's other features move than its first, which the output feels more
STIFFEST = 3.0  # a sample whose output follows the features more strongly than this takes a shorter step
SMALLEST_SQUARE = 1e-36  # keeps a flat region's divisions finite

VALUE, ALONG_THETA, ALONG_PHI = range(3)  # what a lookup returns: the value, or one of its slopes


class Stencils(NamedTuple):
    """A pyramid of ring grids, ready for interpolation.

    The rings of all levels cut the sphere into bands. In one band, each level interpolates between the
    same two rings, and the southern one's weight is `a + b * (position in the band)`. An entry describes
    one of those rings: its first row in the table; `count + (stored << 16)`; the longitude of its first
    stored cell in half cells, negated for the stand-in ring at a pole; the bits of `a` (north) or `b` (south).
    """

    entries: Tensor  # [levels, bands, 2, 4] int32
    edges: Tensor  # [bands + 1] float64: colatitudes, from 0 to pi
    level_cells: tuple[int, ...]  # on the whole sphere
    windowed: bool  # whether any ring stores only some of its cells

    def levels(self, start: int, stop: int) -> Stencils:
        return self._replace(entries=self.entries[start:stop], level_cells=self.level_cells[start:stop])


class RingPixels(NamedTuple):
    """The centres of the pixels `tiles[i] * tile_size + j` of a map."""

    tiles: Tensor  # [tiles] int64
    tile_size: int  # a power of two
    # [4, rings] int64: 2 * first pixel - shifted; (band << FRACTION_BITS) + position; half a cell in 2^-62 turns;
    # a longitude that is added to the whole ring's
    rings: Tensor
    nested_order: int  # log2(Nside) if the pixel numbers are NESTED, -1 if they run along the rings
    coverage: float = 1.0  # a hint for speed: the share of the sphere that one sample adds to a run of samples

    @property
    def size(self) -> int:
        return len(self.tiles) * self.tile_size


class Directions(NamedTuple):
    theta: Tensor  # [n] float64, contiguous
    phi: Tensor

    @property
    def size(self) -> int:
        return len(self.theta)


Samples = RingPixels | Directions


class SplineRings(NamedTuple):
    """One grid from pole to pole, with one more ring at each end: the one across the pole."""

    rings: Tensor  # [rings + 2, 4] int32: the first row; count; stored; the first cell's longitude in half cells
    edges: Tensor  # [rings] float64: colatitudes, from 0 to pi


class Corners(NamedTuple):
    """A decoder's view of the four cells around each sample, for C fields with F features each.

    A field is `sums + scales * network(inputs)`. The inputs are each corner's features in turn, the first less
    `sums` and all over `scales`, and then 4 w - 1 for each corner's weight w. The fields share one network.
    """

    inputs: Tensor  # [4 F + 4, C * n]
    sums: Tensor  # [C, n] float32: the first feature, interpolated
    scales: Tensor  # [C, n] float32: the root mean square of what it divides
    rows: Tensor  # [4, n] int32


class RingGraph(NamedTuple):
    """One grid as a graph, with an empty ring added at each end.

    A cell is joined to the two beside it, and to each cell of the next rings that shares some of its longitudes,
    by that share of a turn times the weight between the two rings.
    """

    rings: Tensor  # [rings + 2, 5] int64: the first stored cell's index; count; shifted; first; stored
    weights: Tensor  # [rings + 2, 2] float32: along the ring; between it and the next to the south
    widest: int  # the most cells that a ring stores


class Network(NamedTuple):
    """A ReLU network whose weights lie in one vector: a row-major [inputs + 1, outputs] a layer, bias last."""

    inputs: int
    width: int
    depth: int  # hidden layers
    outputs: int

    @property
    def narrow(self) -> bool:
        """Whether its whole training step fits a GPU's registers, or a CPU's first-level cache."""
        return self.depth == 2 and self.width <= 64 and self.inputs < 64

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(a + 1, b) for a, b in pairwise([self.inputs, *[self.width] * self.depth, self.outputs])]

    @property
    def offsets(self) -> list[int]:
        """Where each layer starts in the vector, and lastly its length."""
        return [0, *accumulate(rows * columns for rows, columns in self.shapes)]

    def layers(self, weights: Tensor) -> list[Tensor]:
        return [weights[a:b].view(shape) for (a, b), shape in zip(pairwise(self.offsets), self.shapes, strict=True)]


class Loss(NamedTuple):
    """`scale / 2` times the sum, over samples and outputs, of `weight * error^2`. A NaN target adds nothing."""

    targets: Tensor  # [outputs, n] float32
    weights: Tensor | None = None  # [n] float32
    scale: float = 1.0  # about 1 / (typical error), so that gradients suit float16


class Gradients(NamedTuple):
    """The gradients of a `Loss`."""

    outputs: Tensor  # [outputs, n] float32
    features: Tensor  # [inputs, n]
    weights: Tensor  # [weights] float32


class Adam(NamedTuple):
    """AdamW's settings. With `beta1` at 0 no mean is kept."""

    rate: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    decay: float = 0.0


class AdamState(NamedTuple):
    """Tensors of one shape, [rows] or [rows, features]: float32, except gradients in fixed point."""

    values: Tensor
    gradients: Tensor
    squares: Tensor
    means: Tensor | None
    touched: Tensor | None  # [pages] int8, non-zero where a page may hold a gradient; None stands for all
