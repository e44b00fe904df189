"""A field's values for the pixels of another grid: at their centres, as their means, or as their shares of a total."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import require_choice
from fasthp.kernels.operands import Directions
from fasthp.ops.geometry import Pixels, Points, directions
from fasthp.sphere.grids import Grid, Healpix, LatLon, Scattered, same_pixels
from fasthp.sphere.pixels import containing, within_pixels

Reader = Callable[[Points], Tensor]  # gives [columns, n], NaN where the field has no value


def are_means(own: Grid, target: Grid, pixels: str | None) -> bool:
    """Whether a rendering holds means: by default, where the target is coarser than the field's own grid."""
    if pixels is not None:
        require_choice("pixels", pixels, ("points", "means"))
    if isinstance(target, Scattered) or same_pixels(own, target):
        return False
    if pixels is not None:
        return pixels == "means"
    if isinstance(own, LatLon) and isinstance(target, LatLon):  # by angles: a window's cells may lie nearer the equator
        return math.prod(_sides(target)) > 1.01 * math.prod(_sides(own))
    return _mean_area(target) > 1.01 * _mean_area(own)


def pixel_means(read: Reader, own: Grid, pixels: Pixels, batch_size: int) -> Tensor:
    """Return the mean of the field over each pixel, or over the part of it that has values."""
    rows, columns = _subdivisions(own, pixels.grid)
    side = min(rows, max(batch_size // columns, 1))  # rows of parts that are read together
    means = []
    for numbers in pixels.numbers().split(max(batch_size // (side * columns), 1)):
        some, sums = pixels._replace(tiles=numbers, tile_size=1), []
        for first in range(0, rows, side):
            parts, weights = _parts(own, some, range(first, min(first + side, rows)), rows, columns)
            values = read(parts).double().unflatten(1, (len(numbers), -1))
            sums.append(torch.stack([(values * weights).nansum(2), (values.isfinite() * weights).sum(2)]))
        total, weight = torch.stack(sums).sum(0)
        means.append(total / weight)
    return torch.cat(means, 1)


def solid_angles(grid: Grid, points: Points) -> Tensor | float:
    """Return the area of the grid's pixels at these points. Between rows it changes as smoothly as their totals do."""
    if not isinstance(grid, LatLon):
        return _mean_area(grid)
    theta = directions(points).theta.contiguous()
    rows, areas = (torch.from_numpy(part).to(theta.device) for part in (grid.theta, grid.row_areas * _mean_area(grid)))
    north = torch.searchsorted(rows[1:-1], theta)
    return torch.lerp(areas[north], areas[north + 1], ((theta - rows[north]) / rows.diff()[north]).clamp(0, 1))


def covers(target: Grid, own: Grid) -> bool:
    """Whether every pixel of `own` has its centre in a pixel of `target`."""
    if not isinstance(target, LatLon):
        return isinstance(target, Healpix)
    if not isinstance(own, LatLon):
        return target.whole_sphere
    rim = np.concatenate([np.arange(own.count), np.arange(0, own.size, own.count)])
    return bool((containing(target, *map(torch.from_numpy, own.centres(rim))) >= 0).all())


def _mean_area(grid: Grid) -> float:
    if isinstance(grid, LatLon):
        return math.radians(grid.step) * float(-np.diff(np.cos(grid.row_edges)).mean())
    return 4 * math.pi / grid.size


def _sides(grid: Grid) -> tuple[float, float]:
    if isinstance(grid, LatLon):
        return float(np.median(np.diff(grid.theta))), math.radians(grid.step)
    return (math.sqrt(_mean_area(grid)),) * 2


def _subdivisions(own: Grid, target: Grid) -> tuple[int, int]:
    """Return the parts of a target pixel, each way: the field's own pixels if it holds a whole number, else finer."""
    ratios = [coarse / fine for coarse, fine in zip(_sides(target), _sides(own), strict=True)]
    if type(own) is type(target) and all(ratio > 1.5 and abs(ratio - round(ratio)) < 1e-3 for ratio in ratios):
        return round(ratios[0]), round(ratios[1])
    rows, columns = (max(math.ceil(2 * ratio), 2) for ratio in ratios)
    return (max(rows, columns),) * 2 if isinstance(target, Healpix) else (rows, columns)


def _parts(own: Grid, pixels: Pixels, chosen: range, rows: int, columns: int) -> tuple[Points, Tensor]:
    """Return the centres of the `chosen` rows of each pixel's parts, pixel by pixel, and their weights."""
    grid, device = pixels.grid, pixels.tiles.device
    down = (torch.arange(chosen.start, chosen.stop, dtype=torch.float64, device=device)[:, None] + 0.5) / rows
    across = (torch.arange(columns, dtype=torch.float64, device=device) + 0.5) / columns
    if isinstance(grid, LatLon):
        edges, row = torch.from_numpy(grid.row_edges).to(device), (pixels.tiles // grid.count)[:, None, None]
        theta = torch.lerp(edges[row], edges[row + 1], down)
        phi = directions(pixels).phi[:, None, None] + (across - 0.5) * math.radians(grid.step)
        theta, phi = torch.broadcast_tensors(theta, phi)
        return Directions(theta.flatten(), phi.flatten()), theta.sin().flatten(1)
    assert isinstance(grid, Healpix)
    centres, equal = directions(pixels), across.new_ones(())
    theta, phi = (angle.flatten() for angle in within_pixels(grid.nside, *centres, down, across))
    if isinstance(own, Healpix) and own.nside == grid.nside * rows:  # so the means are those of the input's pixels
        return Pixels(own, containing(own, theta, phi), 1), equal
    return Directions(theta, phi), equal
