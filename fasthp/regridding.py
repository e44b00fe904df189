"""A field's values for the pixels of another grid: at their centres, as their means, or as their shares of a total."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import require_choice
from fasthp.io.targets import bounding_window
from fasthp.kernels.operands import Directions
from fasthp.ops.geometry import Pixels, Points, directions
from fasthp.sphere.chart import chart_of
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Healpix, LatLon, Reduced, Scattered, same_pixels
from fasthp.sphere.pixels import angles_of, containing, ring2nest, unit_vectors, within_pixels

Reader = Callable[[Points], Tensor]  # gives [columns, n], NaN where the field has no value
SAME_AREA = 1e-6  # the share by which two grids' areas with values may differ, if they are to have one total


class Means(NamedTuple):
    values: Tensor  # [columns, n]
    room: Tensor  # how far each can move either way, and stay within the range that the field has in its pixel


def are_means(own: Grid, target: Grid, pixels: str | None) -> bool:
    """Whether a rendering holds means: by default, where the target is coarser than the field's own grid."""
    if pixels is not None:
        require_choice("pixels", pixels, ("points", "means"))
    if isinstance(target, Scattered) or same_pixels(own, target):
        return False
    return is_coarser(target, own) if pixels is None else pixels == "means"


def is_coarser(target: Grid, own: Grid) -> bool:
    if isinstance(own, LatLon) and isinstance(target, LatLon):  # by angles: a window's cells may lie nearer the equator
        return math.prod(_sides(target)) > 1.01 * math.prod(_sides(own))
    return target.mean_area > 1.01 * own.mean_area


def pixel_means(read: Reader, own: Grid, pixels: Pixels, batch_size: int) -> Means:
    """Return the mean of the field over each pixel, or over the part of it that has values."""
    grid = pixels.grid
    if pixels.size > grid.size:  # those past the end of a small map would be most of the work
        every = pixels._replace(tiles=torch.arange(grid.size, device=pixels.tiles.device), tile_size=1)
        return Means(*(part[:, pixels.numbers()] for part in pixel_means(read, own, every, batch_size)))
    if isinstance(own, Healpix) and isinstance(grid, Healpix) and own.stored_nest and are_nested(own, grid):
        means = _means_of_children(read, own, pixels, batch_size)
        return Means(means, means.new_zeros(()).expand(means.shape))  # they miss nothing, so they need no room
    rows, columns = _subdivisions(own, grid)
    side = min(rows, max(batch_size // columns, 1))  # rows of parts that are read together
    pieces = []
    for numbers in pixels.numbers().split(max(batch_size // (side * columns), 1)):
        some, sums, extremes = pixels._replace(tiles=numbers, tile_size=1), [], []
        for first in range(0, rows, side):
            parts, weights = _parts(own, some, range(first, min(first + side, rows)), rows, columns)
            values = read(parts).unflatten(1, (len(numbers), -1))
            extremes += [values.amin(2), values.amax(2)]
            sums.append(torch.stack([(values.double() * weights).nansum(2), (~values.isnan() * weights).sum(2)]))
        (total, weight), (low, high) = torch.stack(sums).sum(0), torch.stack(extremes).aminmax(dim=0)
        mean = total / weight
        pieces.append(torch.stack([mean, torch.minimum(high - mean, mean - low).nan_to_num(0.0).clamp(min=0)]))
    return Means(*torch.cat(pieces, 2))


def regional_means(read: Reader, own: LatLon | Curvilinear, pixels: Pixels, batch_size: int, columns: int) -> Means:
    """As `pixel_means`, for a field that has no value outside its grid. Pixels far from that are not read."""
    (west, east, south, north), (theta, phi) = np.radians(bounding_window(own)).tolist(), directions(pixels)
    reach = min(_diameter(pixels.grid) + _diameter(own), math.pi / 2)
    aside = ((phi - (west + east) / 2 + math.pi).remainder(2 * math.pi) - math.pi).abs() - (east - west) / 2
    beside = theta.sin() * aside.clamp(0, math.pi / 2).sin() <= math.sin(reach)
    near = (beside & ((theta - (math.pi - north - south) / 2).abs() <= (north - south) / 2 + reach)).nonzero()[:, 0]
    means = Means(theta.new_full((columns, pixels.size), math.nan), theta.new_zeros((columns, pixels.size)))
    if len(near):
        some = pixels._replace(tiles=pixels.numbers()[near], tile_size=1)
        means.values[:, near], means.room[:, near] = pixel_means(read, own, some, batch_size)
    return means


def _diameter(grid: Grid) -> float:
    """Return at least how far any pixel reaches from its centre, in radians."""
    if isinstance(grid, Curvilinear):
        return 2 * grid.mesh.longest_step
    if isinstance(grid, LatLon):
        return float(np.diff(grid.row_edges).max()) + math.radians(grid.step)
    if isinstance(grid, Reduced):
        return float((np.diff(grid.row_edges) + 2 * math.pi * np.sin(grid.theta) / grid.counts).max())
    return 2 * math.sqrt(grid.mean_area)


def _means_of_children(read: Reader, own: Healpix, pixels: Pixels, batch_size: int) -> Tensor:
    """In NESTED order, a coarser pixel is a run of the field's own."""
    assert isinstance(pixels.grid, Healpix)
    children = own.size // pixels.grid.size
    if pixels.nested and pixels.grid.size % pixels.tile_size == 0:
        runs, length = pixels.tiles, pixels.tile_size * children
    else:
        runs, length = pixels.numbers() if pixels.nested else ring2nest(pixels.grid.nside, pixels.numbers()), children
    size, group = min(length, TILE), min(children, TILE)
    tiles = (runs[:, None] * (length // size) + torch.arange(length // size, device=runs.device)).flatten()
    ones, sums = torch.ones(group, dtype=torch.float64, device=runs.device), []
    for some in tiles.split(batch_size // size):
        values = read(Pixels(own, some, size)).unflatten(1, (-1, group))
        sums.append(torch.stack([values.nan_to_num(0.0), ~values.isnan()]).double() @ ones)
    total, count = torch.cat(sums, 2).unflatten(2, (-1, children // group)).sum(3)
    return total / count


def integrals(values: Tensor, pixels: Pixels) -> Tensor:
    """Return [2, columns]: the sums of area times value, and of the areas that have values. No place counts twice."""
    grid, areas = pixels.grid, pixels.areas()
    counted = pixels.within()
    if isinstance(grid, LatLon) and grid.period:
        counted &= pixels.numbers() % grid.count < grid.period
    weights = (counted if areas is None else counted * areas).double() * grid.mean_area
    return torch.stack([(values * weights).nansum(1), (values.isfinite() * weights).sum(1)])


def conserve(means: Means, wanted: Tensor, integrate: Callable[[Tensor], Tensor]) -> None:
    """Move a whole map's means, in place, so that they have the `wanted` integrals. `integrate` gives a map's.

    Means of samples miss by about as much as the field varies within their pixels, which is their room. So each moves
    with the square of that: a bright source makes up for its own miss, and a pixel of one value, such as zero, stays.
    Where some pixels are only partly known, the areas differ, and there is no total to keep.
    """
    values, room = means
    for shares in room / room.amax(1, keepdim=True), 1.0:  # all alike take what the roughest have no room for
        (found, area), capacity = integrate(values), integrate(room * shares)[0]
        lacking = (wanted[0] * area / wanted[1] - found).where((wanted[1] - area).abs() <= SAME_AREA * area, 0.0)
        moves = ((lacking / capacity).to(room.dtype)[:, None] * shares).nan_to_num_(0.0).clamp_(-1, 1) * room
        values += moves
        room -= moves.abs_()


def solid_angles(grid: Grid, points: Points) -> Tensor | float:
    """Return the area of the grid's pixels at these points. Between rows it changes as smoothly as their totals do."""
    if isinstance(grid, Healpix | Scattered):
        return grid.mean_area
    if isinstance(grid, Curvilinear):
        if isinstance(points, Pixels) and points.grid == grid and (areas := points.areas()) is not None:
            return areas.double() * grid.mean_area
        vectors = unit_vectors(*directions(points)).T
        chart = chart_of(grid, vectors.device)
        return chart.surface(chart.locate(vectors).indices)[1].clamp(min=1e-6 * grid.mean_area)
    theta = directions(points).theta.contiguous()
    rows, areas = (torch.from_numpy(part).to(theta.device) for part in (grid.theta, grid.row_areas * grid.mean_area))
    north = torch.searchsorted(rows[1:-1], theta)
    return torch.lerp(areas[north], areas[north + 1], ((theta - rows[north]) / rows.diff()[north]).clamp(0, 1))


def covers(target: Grid, own: Grid) -> bool:
    """Whether every pixel of `own` has its centre in a pixel of `target`."""
    if isinstance(target, Scattered):
        return False
    if target.whole_sphere or isinstance(own, Healpix | Reduced | Scattered):
        return target.whole_sphere
    if isinstance(own, Curvilinear) or isinstance(target, Curvilinear):  # either may bulge, or have a hole
        pixels = np.flatnonzero(own.mesh.placed) if isinstance(own, Curvilinear) else np.arange(own.size)
        tried = [pixels[:: len(pixels) // 256 + 1], pixels]  # most targets fail on a few
    else:
        tried = [np.concatenate([np.arange(own.count), np.arange(0, own.size, own.count)])]
    return all(bool((containing(target, *map(torch.from_numpy, own.centres(some))) >= 0).all()) for some in tried)


def are_nested(own: Grid, target: Grid) -> bool:
    """Whether each HEALPix pixel of `target` is made of whole ones of `own`."""
    return isinstance(own, Healpix) and isinstance(target, Healpix) and own.nside % target.nside == 0


def _sides(grid: Grid) -> tuple[float, float]:
    if isinstance(grid, LatLon):
        return float(np.median(np.diff(grid.theta))), math.radians(grid.step)
    return (math.sqrt(grid.mean_area),) * 2


def _subdivisions(own: Grid, target: Grid) -> tuple[int, int]:
    """Return the parts of a target pixel, each way: the field's own pixels if it holds a whole number, else finer."""
    ratios = [coarse / fine for coarse, fine in zip(_sides(target), _sides(own), strict=True)]
    alike = type(own) is type(target) and not isinstance(own, Reduced | Curvilinear)
    if alike and all(ratio > 1.5 and abs(ratio - round(ratio)) < 1e-3 for ratio in ratios):
        return round(ratios[0]), round(ratios[1])
    rows, columns = (max(math.ceil(2 * ratio), 2) for ratio in ratios)
    return (max(rows, columns),) * 2 if isinstance(target, Healpix) else (rows, columns)


def _parts(own: Grid, pixels: Pixels, chosen: range, rows: int, columns: int) -> tuple[Points, Tensor]:
    """Return the centres of the `chosen` rows of each pixel's parts, pixel by pixel, and their weights."""
    grid, device = pixels.grid, pixels.tiles.device
    down = (torch.arange(chosen.start, chosen.stop, dtype=torch.float64, device=device)[:, None] + 0.5) / rows
    across = (torch.arange(columns, dtype=torch.float64, device=device) + 0.5) / columns
    if isinstance(grid, Curvilinear):
        numbers, count = pixels.tiles[:, None, None], grid.shape[1]
        indices = torch.stack(torch.broadcast_tensors(numbers // count + down, numbers % count + across)) - 0.5
        vectors, areas = chart_of(grid, device).surface(indices.flatten(1))
        return Directions(*angles_of(vectors)), areas.view(len(numbers), -1)
    if isinstance(grid, LatLon | Reduced):
        edges, row = torch.from_numpy(grid.row_edges).to(device), pixels.rows()[:, None, None]
        steps = (
            2 * math.pi / np.diff(grid.starts)
            if isinstance(grid, Reduced)
            else np.radians([grid.step] * len(grid.lats))
        )
        theta = torch.lerp(edges[row], edges[row + 1], down)
        phi = directions(pixels).phi[:, None, None] + (across - 0.5) * torch.from_numpy(steps).to(device)[row]
        theta, phi, weights = torch.broadcast_tensors(theta, phi, theta.sin())
        return Directions(theta.flatten(), phi.flatten()), weights.flatten(1)
    assert isinstance(grid, Healpix)
    centres, equal = directions(pixels), across.new_ones(())
    theta, phi = (angle.flatten() for angle in within_pixels(grid.nside, *centres, down, across))
    if isinstance(own, Healpix) and own.nside == grid.nside * rows:  # so the means are those of the input's pixels
        return Pixels(own, containing(own, theta, phi), 1), equal
    return Directions(theta, phi), equal
