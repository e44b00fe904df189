"""Lookup and its transpose. They share one file because Numba's cache watches only a function's own."""

import math

import numpy as np
import torch
from numba import prange, uint32, uint64
from torch import Tensor

from fasthp.kernels.operands import (
    ALONG_PHI,
    ALONG_THETA,
    FRACTION_BITS,
    LONGITUDE_BITS,
    PAGE_BITS,
    VALUE,
    Directions,
    Points,
    Stencils,
)
from fasthp.ops.cpu.jit import constant, inline, parallel, run, serial, threads

RUN = 256  # samples that pass through one level together
Array = np.ndarray
Places = tuple[Array, Array, Array]  # band, position in it, longitude
ONE, ZERO = np.float32(1), np.float32(0)
FRACTION_MASK, FRACTION_UNIT = 2**FRACTION_BITS - 1, np.float32(2.0**-FRACTION_BITS)
LONGITUDE_MASK = 2**LONGITUDE_BITS - 1


def lookup(
    table: Tensor,
    stencils: Stencils,
    points: Points,
    features: Tensor | None,
    sums: Tensor | None = None,
    mode: int = VALUE,
) -> None:
    places = _locate(stencils, points)
    run(_lookup, table, *stencils[:2], *places, _given(features), _given(sums), mode, constant(table.shape[1]))


def scatter(
    table: Tensor,
    stencils: Stencils,
    points: Points,
    features: Tensor | None,
    sums: Tensor | None = None,
    touched: Tensor | None = None,
) -> None:
    # A task owns a range of one level's rings, so none needs an atomic and the sums have one order.
    zones = 1 if threads() == 1 else -(-2 * threads() // len(stencils.entries))
    touched = torch.empty(0, dtype=torch.int8) if touched is None else touched
    given = _given(features), _given(sums)
    run(_scatter, table, *stencils[:2], *_locate(stencils, points), *given, touched, zones, constant(table.shape[1]))


def corners(stencils: Stencils, points: Directions) -> tuple[Tensor, Tensor]:
    rows, weights = torch.empty(4, points.size, dtype=torch.int64), torch.empty(4, points.size, dtype=torch.float32)
    run(_corners, rows, weights, *stencils[:2], *_locate(stencils, points))
    return rows, weights


def _given(buffer: Tensor | None) -> Tensor:
    """Stand an empty buffer in for None, which would cost another compilation."""
    return torch.empty(0, 0, dtype=torch.float32) if buffer is None else buffer


def _locate(stencils: Stencils, points: Points) -> Places:
    places = np.empty(points.size, np.uint32), np.empty(points.size, np.float32), np.empty(points.size, np.int64)
    if isinstance(points, Directions):
        run(_locate_directions, *places, stencils.edges, *points)
    else:
        run(_locate_pixels, *places, points.tiles, points.tile_size.bit_length() - 1, points.rings, points.nested_order)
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
def _locate_directions(band: Array, position: Array, longitude: Array, edges: Array, theta: Array, phi: Array) -> None:
    for i in prange(len(band)):
        found = _last_not_above(edges, len(edges) - 1, theta[i])
        turns = phi[i] * (0.5 / math.pi)
        band[i] = found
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
    band: Array, position: Array, longitude: Array, tiles: Array, tile_bits: int, rings: Array, nested_order: int
) -> None:
    for i in prange(len(band)):
        tile = np.int64(i) >> tile_bits
        pixel = ((tiles[uint64(tile)] - tile) << tile_bits) + np.int64(i)
        if nested_order >= 0:
            ring, half_cells = _nested_to_ring(pixel, nested_order)
        else:
            ring = _last_not_above(rings[0], rings.shape[1], 2 * pixel)
            half_cells = 2 * pixel - rings[0, ring]
        at = uint64(min(max(ring, 0), rings.shape[1] - 1))  # a tile may reach past the end of a map
        band[i] = rings[1, at] >> FRACTION_BITS
        position[i] = np.float32(rings[1, at] & FRACTION_MASK) * FRACTION_UNIT
        longitude[i] = (((half_cells * rings[2, at]) >> (62 - LONGITUDE_BITS)) + 1) & LONGITUDE_MASK


@inline
def _ring_cells(offset: int, sizes: int, phase: int, longitude: int, mode: int) -> tuple:
    count = sizes & 0xFFFF
    cells = ((longitude * count) >> (LONGITUDE_BITS - FRACTION_BITS)) - (abs(phase) << (FRACTION_BITS - 1))
    west = cells >> FRACTION_BITS
    west = west + count if west < 0 else west
    east = 0 if west + 1 == count else west + 1
    stored = max(west, east) < (sizes >> 16) & 0xFFFF
    fraction = np.float32(np.int32(cells & FRACTION_MASK)) * FRACTION_UNIT
    slope = np.float32(np.int32(count)) * np.float32(0.5 / math.pi)
    return (
        offset + west if stored else 0,
        offset + east if stored else 0,
        -slope if mode == ALONG_PHI else ONE - fraction,
        slope if mode == ALONG_PHI else fraction,
        ONE if stored else ZERO,
    )


@serial
def _stencils(rows: Array, weights: Array, entries: Array, edges: Array, places: Places, mode: int) -> None:
    """Fill `rows` and `weights`, both [4 * RUN], for one level. This loop becomes SIMD code."""
    band, position, longitude = places
    words = entries.reshape(-1)
    line = words.view(np.float32)
    for i in range(len(band)):
        at = np.int64(band[i]) * 8
        north_phase, south_phase = words[uint64(at + 2)], words[uint64(at + 6)]
        row0, row1, share0, share1, north_stored = _ring_cells(
            words[uint64(at)], words[uint64(at + 1)], north_phase, longitude[i], mode
        )
        row2, row3, share2, share3, south_stored = _ring_cells(
            words[uint64(at + 4)], words[uint64(at + 5)], south_phase, longitude[i], mode
        )
        if mode == ALONG_THETA:
            south = line[uint64(at + 7)] / np.float32(edges[band[i] + 1] - edges[band[i]]) + ZERO * position[i]
            north = -south
        else:
            south = line[uint64(at + 3)] + line[uint64(at + 7)] * position[i]
            north = ONE - south
        north, south = north * north_stored, south * south_stored
        # A pole's weight goes evenly to the four cells around it, whatever the longitude.
        pole = north if north_phase < 0 else south if south_phase < 0 else ZERO
        even = ZERO if mode == ALONG_PHI else pole * np.float32(0.25)
        north, south = ZERO if north_phase < 0 else north, ZERO if south_phase < 0 else south
        rows[i], weights[i] = row0, north * share0 + even
        rows[RUN + i], weights[RUN + i] = row1, north * share1 + even
        rows[2 * RUN + i], weights[2 * RUN + i] = row2, south * share2 + even
        rows[3 * RUN + i], weights[3 * RUN + i] = row3, south * share3 + even


@inline
def _scratch() -> tuple[Array, Array]:
    return np.empty(4 * RUN, uint32), np.empty(4 * RUN, np.float32)


@serial
def _interpolate(out: Array, cells: Array, rows: Array, weights: Array, width: tuple) -> None:
    for i in range(len(out)):
        value = ZERO
        for corner in range(4):
            value += weights[corner * RUN + i] * cells[uint64(rows[corner * RUN + i]) * uint64(len(width))]
        out[i] = value


@serial
def _add(total: Array, values: Array) -> None:
    for i in range(len(total)):
        total[i] += values[i]


@parallel
def _lookup(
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
    for run_index in prange((len(band) + RUN - 1) // RUN):
        start = np.int64(run_index) * RUN
        stop = min(start + RUN, len(band))
        places = band[start:stop], position[start:stop], longitude[start:stop]
        _lookup_run(table.reshape(-1), entries, edges, places, features, sums, start, mode, width)


@serial
def _lookup_run(
    cells: Array,
    entries: Array,
    edges: Array,
    places: Places,
    features: Array,
    sums: Array,
    start: int,
    mode: int,
    width: tuple,
) -> None:
    rows, weights = _scratch()
    stop, spare = start + len(places[0]), np.empty(len(places[0]), np.float32)
    sums[:, start:stop] = 0
    for level in range(len(entries)):
        _stencils(rows, weights, entries[level], edges, places, mode)
        for feature in range(len(width) if len(features) else len(sums)):
            out = features[level * len(width) + feature, start:stop] if len(features) else spare
            _interpolate(out, cells[feature:], rows, weights, width)
            if feature < len(sums):
                _add(sums[feature, start:stop], out)


@parallel
def _scatter(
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
    for task in prange(len(entries) * zones):
        zone, level = divmod(np.int64(task), len(entries))
        low = entries[level, entries.shape[1] * zone // zones, 0, 0]
        high = entries[level, entries.shape[1] * (zone + 1) // zones, 0, 0] if zone + 1 < zones else len(table)
        own = features[level * len(width) : (level + 1) * len(width)]
        _scatter_zone(table, entries[level], edges, (band, position, longitude), own, sums, touched, low, high, width)


@serial
def _scatter_zone(
    table: Array,
    entries: Array,
    edges: Array,
    places: Places,
    features: Array,
    sums: Array,
    touched: Array,
    low: int,
    high: int,
    width: tuple,
) -> None:
    """Add what falls on the rows from `low` to `high`."""
    band, position, longitude = places
    rows, weights = _scratch()
    cells, values = table.reshape(-1), np.empty(len(width) * RUN, np.float32)
    for start in range(0, len(band), RUN):
        stop = min(start + RUN, len(band))
        northmost, southmost = entries[band[start:stop].min(), 0], entries[band[start:stop].max(), 1]
        if northmost[0] >= high or southmost[0] < low:
            continue
        _stencils(rows, weights, entries, edges, (band[start:stop], position[start:stop], longitude[start:stop]), VALUE)
        values[:] = 0
        for feature in range(len(width)):
            if len(features):
                _add(values[feature * RUN : feature * RUN + stop - start], features[feature, start:stop])
            if feature < len(sums):
                _add(values[feature * RUN : feature * RUN + stop - start], sums[feature, start:stop])
        for i in range(stop - start):
            if math.isnan(position[start + i]):
                continue
            for corner in range(4):
                row, weight = uint64(rows[corner * RUN + i]), weights[corner * RUN + i]
                if low <= np.int64(row) < high:
                    for feature in range(len(width)):
                        cells[row * uint64(len(width)) + uint64(feature)] += weight * values[feature * RUN + i]
                    if len(touched):
                        touched[row >> uint64(PAGE_BITS)] = 1


@parallel
def _corners(
    out_rows: Array, out_weights: Array, entries: Array, edges: Array, band: Array, position: Array, longitude: Array
) -> None:
    for run_index in prange((len(band) + RUN - 1) // RUN):
        start = np.int64(run_index) * RUN
        stop = min(start + RUN, len(band))
        rows, weights = _scratch()
        _stencils(rows, weights, entries[0], edges, (band[start:stop], position[start:stop], longitude[start:stop]), 0)
        for corner in range(4):
            for i in range(stop - start):
                out_rows[corner, start + i] = rows[corner * RUN + i]
                out_weights[corner, start + i] = weights[corner * RUN + i]
