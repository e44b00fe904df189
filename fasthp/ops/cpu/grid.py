"""Lookup and its transpose."""

import math

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from fasthp.kernels.operands import (
    ALONG_PHI,
    ALONG_THETA,
    COARSE_ROWS,
    FRACTION_BITS,
    LONGITUDE_BITS,
    PAGE_BITS,
    VALUE,
    Directions,
    Samples,
    Stencils,
)
from fasthp.ops.cpu.jit import constant, given, inline, parallel, run, serial, threads

RUN = 256  # samples that pass through one level together
Array = np.ndarray
Located = tuple[Array, Array, Array]  # band, position in it, longitude
ONE, ZERO = np.float32(1), np.float32(0)
FRACTION_MASK, FRACTION_UNIT = 2**FRACTION_BITS - 1, np.float32(2.0**-FRACTION_BITS)
LONGITUDE_MASK = 2**LONGITUDE_BITS - 1


def lookup(
    table: Tensor,
    stencils: Stencils,
    samples: Samples,
    features: Tensor | None,
    sums: Tensor | None = None,
    mode: int = VALUE,
) -> None:
    places = locate(stencils.edges, samples)
    buffers = given(features), given(sums)
    run(_lookup, runs(samples), table, *stencils[:2], *places, *buffers, mode, constant(table.shape[1]))


def scatter(
    table: Tensor,
    stencils: Stencils,
    samples: Samples,
    features: Tensor | None,
    sums: Tensor | None = None,
    touched: Tensor | None = None,
) -> None:
    # A task owns a range of one level's rings, so none needs an atomic and the sums have one order.
    zones = 1 if threads() == 1 else -(-2 * threads() // len(stencils.entries))
    touched = torch.empty(0, dtype=torch.int8) if touched is None else touched
    run(
        _scatter,
        len(stencils.entries) * zones,
        table,
        *stencils[:2],
        *locate(stencils.edges, samples),
        given(features),
        given(sums),
        touched,
        zones,
        constant(table.shape[1]),
    )


def corners(stencils: Stencils, samples: Directions, mode: int = VALUE) -> tuple[Tensor, Tensor]:
    rows, weights = torch.empty(4, samples.size, dtype=torch.int64), torch.empty(4, samples.size, dtype=torch.float32)
    places = locate(stencils.edges, samples)
    run(_corners, runs(samples), rows, weights, stencils.entries[0].view(-1), stencils.edges, *places, mode)
    return rows, weights


def runs(samples: Samples) -> int:
    return -(-samples.size // RUN)


def unset_places(count: int) -> Located:
    return np.empty(count, np.uint32), np.empty(count, np.float32), np.empty(count, np.int64)


def locate(edges: Tensor, samples: Samples) -> Located:
    places = unset_places(samples.size)
    if isinstance(samples, Directions):
        run(_locate_directions, runs(samples), *places, edges, *samples)
    else:
        run(
            _locate_pixels,
            runs(samples),
            *places,
            samples.tiles,
            samples.tile_size.bit_length() - 1,
            samples.rings,
            samples.nested_order,
        )
    return places


@inline
def _last_not_above(ascending: Array, count: int, value: float) -> int:
    low = 0
    while count > 1:
        half = count >> 1
        low += half * (ascending[uint64(low + half)] <= value)
        count -= half
    return low


@parallel
def _locate_directions(
    tasks: range, band: Array, position: Array, longitude: Array, edges: Array, theta: Array, phi: Array
) -> None:
    for run_index in tasks:
        part = slice(run_index * RUN, (run_index + 1) * RUN)
        locate_run((band[part], position[part], longitude[part]), edges, theta[part], phi[part])


@serial
def locate_run(places: Located, edges: Array, theta: Array, phi: Array) -> None:
    band, position, longitude = places
    band[:], count = 0, len(edges) - 1
    while count > 1:  # all the binary searches go in step, so that none waits for its own last load
        half = count >> 1
        for i in range(len(band)):
            band[i] += half * (edges[uint64(band[i] + half)] <= theta[i])
        count -= half
    for i in range(len(band)):
        found, turns = band[i], phi[i] * (0.5 / math.pi)
        if math.isfinite(turns) and not math.isnan(theta[i]):
            position[i] = min(max((theta[i] - edges[found]) / (edges[found + 1] - edges[found]), 0.0), 1.0)
            longitude[i] = np.int64((turns - np.floor(turns)) * (1 << LONGITUDE_BITS)) & LONGITUDE_MASK
        else:
            position[i], longitude[i] = np.nan, 0


@inline
def _even_bits(value: int) -> int:
    value &= 0x55555555
    value = (value | (value >> 1)) & 0x33333333
    value = (value | (value >> 2)) & 0x0F0F0F0F
    value = (value | (value >> 4)) & 0x00FF00FF
    return (value | (value >> 8)) & 0xFFFF


@inline
def _nested_to_ring(pixel: int, order: int) -> tuple[int, int]:
    nside, face = 1 << order, pixel >> (2 * order)
    inside = pixel - (face << (2 * order))
    x, y = _even_bits(inside), _even_bits(inside >> 1)
    ring = ((face >> 2) + 2) * nside - x - y - 1
    quarter = min(ring, 4 * nside - ring, nside)
    half_cells = (2 * (face & 3) + (face >> 2 != 1)) * quarter + x - y
    return ring - 1, half_cells + 8 * quarter * (half_cells < 0)


@parallel
def _locate_pixels(
    tasks: range,
    band: Array,
    position: Array,
    longitude: Array,
    tiles: Array,
    tile_bits: int,
    rings: Array,
    nested_order: int,
) -> None:
    ring = origin = end = 0
    for i in range(tasks.start * RUN, min(tasks.stop * RUN, len(band))):
        tile = i >> tile_bits
        pixel = ((tiles[uint64(tile)] - tile) << tile_bits) + i
        if nested_order >= 0:
            ring, half_cells = _nested_to_ring(pixel, nested_order)
        else:
            if not origin <= 2 * pixel < end:  # most are on the last one's ring
                ring = _last_not_above(rings[0], rings.shape[1], 2 * pixel)
                origin, end = rings[0, ring], rings[0, ring + 1] if ring + 1 < rings.shape[1] else 1 << 62
            half_cells = 2 * pixel - origin
        at = uint64(min(max(ring, 0), rings.shape[1] - 1))  # a tile may reach past the end of a map
        band[i] = rings[1, at] >> FRACTION_BITS
        position[i] = np.float32(rings[1, at] & FRACTION_MASK) * FRACTION_UNIT
        longitude[i] = (((half_cells * rings[2, at]) >> (62 - LONGITUDE_BITS)) + 1 + rings[3, at]) & LONGITUDE_MASK


@inline
def _cell(words: Array, at: np.uint64, longitude: int) -> tuple[int, np.float32]:
    """Return the cell to the west on one ring, before wrapping, and the fraction of the way to the next."""
    count, phase = words[at + uint64(1)] & 0xFFFF, abs(words[at + uint64(2)])
    cells = ((longitude * count) >> (LONGITUDE_BITS - FRACTION_BITS)) - (phase << (FRACTION_BITS - 1))
    return cells >> FRACTION_BITS, np.float32(np.int32(cells & FRACTION_MASK)) * FRACTION_UNIT


@inline
def _ring_cells(words: Array, at: np.uint64, longitude: int, mode: int) -> tuple:
    """Return one ring's rows and shares to the west and east, and 1 if it stores them."""
    (west, fraction), offset, sizes = _cell(words, at, longitude), words[at], words[at + uint64(1)]
    count = sizes & 0xFFFF
    west = west + count if west < 0 else west
    east = 0 if west + 1 == count else west + 1
    if max(west, east) >= (sizes >> 16) & 0xFFFF:
        return 0, 0, ZERO, ZERO, ZERO
    slope = np.float32(count * (0.5 / math.pi))
    west_share, east_share = (-slope, slope) if mode == ALONG_PHI else (ONE - fraction, fraction)
    return offset + west, offset + east, west_share, east_share, ONE


@inline
def _any_stencil(
    words: Array, line: Array, edges: Array, band: int, position: float, longitude: int, mode: int
) -> tuple:
    """Return one level's four rows and four weights. `line` is `words` as float32."""
    at = uint64(band) * uint64(8)
    row0, row1, share0, share1, north_stored = _ring_cells(words, at, longitude, mode)
    row2, row3, share2, share3, south_stored = _ring_cells(words, at + uint64(4), longitude, mode)
    if mode == ALONG_THETA:
        south = line[at + uint64(7)] / np.float32(edges[band + 1] - edges[band]) + ZERO * position
        north = -south
    else:
        south = line[at + uint64(3)] + line[at + uint64(7)] * position
        north = ONE - south
    north, south = north * north_stored, south * south_stored
    # A pole's weight goes evenly to the four cells around it, whatever the longitude.
    pole = ZERO
    if words[at + uint64(2)] < 0:
        pole, north = north, ZERO
    elif words[at + uint64(6)] < 0:
        pole, south = south, ZERO
    even = ZERO if mode == ALONG_PHI else pole * np.float32(0.25)
    weights = north * share0 + even, north * share1 + even, south * share2 + even, south * share3 + even
    return (row0, row1, row2, row3), weights


@inline
def stencil(words: Array, line: Array, edges: Array, band: int, position: float, longitude: int, mode: int) -> tuple:
    """As `_any_stencil`, with a short cut for values away from the poles, the seam and a window's edge."""
    at = uint64(band) * uint64(8)
    upper, upper_share = _cell(words, at, longitude)
    lower, lower_share = _cell(words, at + uint64(4), longitude)
    upper_room = ((words[at + uint64(1)] >> 16) & 0xFFFF) - 2 - upper
    lower_room = ((words[at + uint64(5)] >> 16) & 0xFFFF) - 2 - lower
    if (upper | lower | upper_room | lower_room | words[at + uint64(2)] | words[at + uint64(6)]) < 0 or mode != VALUE:
        return _any_stencil(words, line, edges, band, position, longitude, mode)
    upper, lower = upper + words[at], lower + words[at + uint64(4)]
    south = line[at + uint64(3)] + line[at + uint64(7)] * position
    north_east, south_east = (ONE - south) * upper_share, south * lower_share
    return (upper, upper + 1, lower, lower + 1), (ONE - south - north_east, north_east, south - south_east, south_east)


@parallel
def _lookup(
    tasks: range,
    table: Array,
    entries: Array,
    edges: Array,
    band: Array,
    position: Array,
    longitude: Array,
    features: Array,
    sums: Array,
    mode: int,
    width: tuple,
) -> None:
    for run_index in tasks:
        start = run_index * RUN
        stop = min(start + RUN, len(band))
        places = band[start:stop], position[start:stop], longitude[start:stop]
        values = np.empty((len(width), RUN), np.float32)
        _lookup_run(table.reshape(-1), entries, edges, places, features, sums, values, start, mode, width)


@serial
def _lookup_run(
    cells: Array,
    entries: Array,
    edges: Array,
    places: Located,
    features: Array,
    sums: Array,
    values: Array,
    start: int,
    mode: int,
    width: tuple,
) -> None:
    band, position, longitude = places
    stop, stride = start + len(band), uint64(len(width))
    sums[:, start:stop] = 0
    for level in range(len(entries)):
        words = entries[level].reshape(-1)
        line = words.view(np.float32)
        for i in range(len(band)):
            rows, weights = stencil(words, line, edges, band[i], position[i], longitude[i], mode)
            for feature in range(len(width)):
                value = weights[0] * cells[uint64(rows[0]) * stride + uint64(feature)]
                value += weights[1] * cells[uint64(rows[1]) * stride + uint64(feature)]
                value += weights[2] * cells[uint64(rows[2]) * stride + uint64(feature)]
                values[feature, i] = value + weights[3] * cells[uint64(rows[3]) * stride + uint64(feature)]
        for feature in range(len(width)):
            if len(features):
                _copy(features[level * len(width) + feature, start:stop], values[feature])
            if feature < len(sums):
                _add(sums[feature, start:stop], values[feature])


# Plain loops become SIMD code, unlike Numba's assignments to slices.
@inline
def _copy(target: Array, values: Array) -> None:
    for i in range(len(target)):
        target[i] = values[i]


@inline
def _add(total: Array, values: Array) -> None:
    for i in range(len(total)):
        total[i] += values[i]


@parallel
def _scatter(
    tasks: range,
    table: Array,
    entries: Array,
    edges: Array,
    band: Array,
    position: Array,
    longitude: Array,
    features: Array,
    sums: Array,
    touched: Array,
    zones: int,
    width: tuple,
) -> None:
    for task in tasks:
        zone, level = divmod(task, len(entries))
        low = entries[level, entries.shape[1] * zone // zones, 0, 0]
        high = entries[level, entries.shape[1] * (zone + 1) // zones, 0, 0] if zone + 1 < zones else len(table)
        own = features[level * len(width) : (level + 1) * len(width)]
        places, values = (band, position, longitude), np.empty((len(width), RUN), np.float32)
        _scatter_zone(table, entries[level], edges, places, own, sums, values, touched, low, high, width)


@serial
def _scatter_zone(
    table: Array,
    entries: Array,
    edges: Array,
    places: Located,
    features: Array,
    sums: Array,
    values: Array,
    touched: Array,
    low: int,
    high: int,
    width: tuple,
) -> None:
    """Add what falls on the rows from `low` to `high`, which are whole rings."""
    cells, words = table.reshape(-1), entries.reshape(-1)
    line, marking = words.view(np.float32), len(touched) > 0 and high > COARSE_ROWS
    for start in range(0, len(places[0]), RUN):
        stop = min(start + RUN, len(places[0]))
        band, position, longitude = places[0][start:stop], places[1][start:stop], places[2][start:stop]
        northmost, southmost = band[0], band[0]
        for i in range(len(band)):
            northmost, southmost = min(northmost, band[i]), max(southmost, band[i])
        if entries[northmost, 0, 0] >= high or entries[southmost, 1, 0] < low:
            continue
        values[:] = 0
        for feature in range(len(width)):
            if len(features):
                _add(values[feature, : len(band)], features[feature, start:stop])
            if feature < len(sums):
                _add(values[feature, : len(band)], sums[feature, start:stop])
        for i in range(len(band)):
            if not math.isnan(position[i]):
                rows, weights = stencil(words, line, edges, band[i], position[i], longitude[i], VALUE)
                if low <= rows[0] < high:
                    _add_pair(cells, touched, marking, rows[:2], weights[:2], values, i, width)
                if low <= rows[2] < high:
                    _add_pair(cells, touched, marking, rows[2:], weights[2:], values, i, width)


@inline
def _add_pair(
    cells: Array, touched: Array, marking: bool, rows: tuple, weights: tuple, values: Array, i: int, width: tuple
) -> None:
    west, east = uint64(rows[0]), uint64(rows[1])
    for feature in range(len(width)):
        value = values[feature, i]
        cells[west * uint64(len(width)) + uint64(feature)] += weights[0] * value
        cells[east * uint64(len(width)) + uint64(feature)] += weights[1] * value
    if marking:
        touched[west >> uint64(PAGE_BITS)] = touched[east >> uint64(PAGE_BITS)] = 1


@parallel
def _corners(
    tasks: range,
    out_rows: Array,
    out_weights: Array,
    words: Array,
    edges: Array,
    band: Array,
    position: Array,
    longitude: Array,
    mode: int,
) -> None:
    line = words.view(np.float32)
    for i in range(tasks.start * RUN, min(tasks.stop * RUN, len(band))):
        rows, weights = _any_stencil(words, line, edges, band[i], position[i], longitude[i], mode)
        for corner in range(4):
            out_rows[corner, i], out_weights[corner, i] = rows[corner], weights[corner]
