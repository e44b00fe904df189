"""The pyramids for users' own PyTorch models."""

from functools import lru_cache

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fasthp.errors import InputError, require_integer
from fasthp.io.source import check_nside
from fasthp.kernels.operands import MAX_FEATURES, Directions, Stencils
from fasthp.models.pyramid import INITIAL_SPREAD
from fasthp.ops.autograd import interpolate
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import Pyramid, as_angles, check_colatitude
from fasthp.ops.smooth import SmoothTables, interpolate_smoothly, smooth_tables
from fasthp.sphere.grids import MAX_NSIDE, MAX_SIDE, healpix_rings, is_power_of_two
from fasthp.sphere.levels import (
    EquirectLevels,
    HealpixLevels,
    Levels,
    check_growth,
    keep_finest,
    nside_ladder,
    shape_ladder,
)
from fasthp.sphere.pixels import ring2nest


class _GridModule(nn.Module):
    def __init__(self, levels: Levels, features: int, smooth: bool, sparse: bool) -> None:
        super().__init__()
        require_integer("the number of features", features, 1, MAX_FEATURES)
        self.levels, self.features, self.smooth, self.sparse = levels, features, smooth, sparse
        pyramid = Pyramid(levels.rings, torch.get_default_device())
        table = large_zeros((pyramid.rows, features), torch.float32, pyramid.device)
        self.table = nn.Parameter(table.uniform_(-INITIAL_SPREAD, INITIAL_SPREAD))
        self._level_cells = pyramid.stencils.level_cells
        stencils = {"entries": pyramid.stencils.entries, "edges": pyramid.stencils.edges}
        geometry = smooth_tables(levels.rings)._asdict() if smooth else stencils
        self._dtypes = {name: tensor.dtype for name, tensor in geometry.items()}
        for name, tensor in geometry.items():  # held as integers, which `.half()` and `.float()` leave alone
            self.register_buffer(name, tensor.view(torch.int64) if tensor.is_floating_point() else tensor, False)

    @property
    def out_features(self) -> int:
        """The length of the result's last axis: levels times features."""
        return len(self._level_cells) * self.features

    def forward(self, theta: Tensor, phi: Tensor) -> Tensor:
        """Return [..., levels * features], coarse to fine, in the table's dtype and on its device.

        `theta` is the colatitude, from 0 to pi, and `phi` any longitude. Both are in radians, and broadcast to [...].
        The result is NaN for a NaN angle.
        """
        theta, phi = as_angles(theta, phi, self.table.device)
        points = Directions(theta.flatten(), phi.flatten())
        geometry = [getattr(self, name).view(dtype) for name, dtype in self._dtypes.items()]
        if self.smooth:
            features = interpolate_smoothly(self.table, SmoothTables(*geometry), points, self.sparse)
        else:
            stencils = Stencils(geometry[0], geometry[1], self._level_cells, False)
            features = interpolate(self.table, stencils, *points, sparse=self.sparse)
        return features.T.contiguous().to(self.table.dtype).view(*theta.shape, self.out_features)

    def extra_repr(self) -> str:
        options = ", smooth=True" * self.smooth + ", sparse=True" * self.sparse
        return f"{self.levels}, features={self.features}, levels={len(self.levels)}{options}"


class HealpixGrid(_GridModule):
    """Learned features on HEALPix grids of Nside 1, 2, 4, ..., `nside`, or on the finest `levels` of them.

    It maps colatitude and longitude in radians, [...], to [..., levels * features], by healpy's 4-point interpolation.
    The one parameter, `table` [cells, features], holds the levels from coarse to fine, each in RING order.

    With `smooth` the cells are a cubic B-spline's coefficients, so first and second derivatives are continuous, at the
    poles too. With `sparse` the table gets a sparse gradient, as that of `torch.nn.Embedding` does, for SparseAdam.
    """

    def __init__(
        self, nside: int, features: int = 2, levels: int | None = None, *, smooth: bool = False, sparse: bool = False
    ) -> None:
        require_integer("the grid's Nside", nside, 1, MAX_NSIDE)
        if not is_power_of_two(nside):
            raise InputError(f"the grid's Nside must be a power of two, not {nside}")
        super().__init__(keep_finest(HealpixLevels(nside_ladder(int(nside))), levels), features, smooth, sparse)
        self.nsides = list(nside_ladder(int(nside))[-len(self.levels) :])


class EquirectGrid(_GridModule):
    """Learned features on grids of square cells, from 17 rows between the poles to `rows`, in ratios up to `growth`.

    It maps colatitude and longitude in radians, [...], to [..., levels * features]. In `table` [cells, features], a
    level is the north pole, its other rows going east from longitude 0, and the south pole. The other arguments are
    those of `HealpixGrid`.
    """

    def __init__(
        self,
        rows: int,
        features: int = 2,
        levels: int | None = None,
        growth: float = 1.5,
        *,
        smooth: bool = False,
        sparse: bool = False,
    ) -> None:
        require_integer("the grid's rows", rows, 3, MAX_SIDE // 2)
        check_growth(growth)
        finest = EquirectLevels.whole_sphere(int(rows))
        ladder = finest.with_shapes(shape_ladder(finest.shapes[0], growth))
        super().__init__(keep_finest(ladder, levels), features, smooth, sparse)


def get_interp_weights(
    nside: int, theta: ArrayLike | Tensor, phi: ArrayLike | Tensor, nest: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the four pixels (int64) and weights around each direction, [4, ...], as healpy's function does.

    `theta` is the colatitude and `phi` the longitude, in radians. The weights are good to 1e-6, have the dtype of
    `theta`, and are not differentiable.
    """
    require_integer("Nside", nside, 1, MAX_NSIDE)
    check_nside(nside, nest=nest)
    devices = {angle.device for angle in (theta, phi) if isinstance(angle, Tensor)} or {torch.device("cpu")}
    if len(devices) > 1:
        raise InputError("theta and phi are on different devices")
    (device,) = devices
    dtype = theta.dtype if isinstance(theta, Tensor) and theta.is_floating_point() else torch.float64
    theta, phi = as_angles(theta, phi, device)
    check_colatitude(theta)
    with running_on(device):
        points = Directions(theta.flatten().contiguous(), phi.flatten().contiguous())
        pixels, weights = backend_for(device).corners(_single_level(int(nside), device), points)
    if nest:
        pixels = ring2nest(int(nside), pixels)
    return pixels.view(4, *theta.shape), weights.to(dtype).view(4, *theta.shape)


@lru_cache(maxsize=16)
def _single_level(nside: int, device: torch.device) -> Stencils:
    return Pyramid([healpix_rings(nside)], device).stencils
