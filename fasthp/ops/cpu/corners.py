"""The twins of kernels/corners.py."""

import numpy as np
import torch
from numba import uint64
from torch import Tensor

from fasthp.kernels import operands
from fasthp.kernels.operands import PAGE_BITS, VALUE, AdamState, Corners, Gradients, Samples, Stencils
from fasthp.ops.cpu.grid import ONE, RUN, ZERO, Array, Located, locate, runs, stencil
from fasthp.ops.cpu.jit import constant, parallel, run, serial, threads

LATENT_GAIN, STIFFEST = map(np.float32, (operands.LATENT_GAIN, operands.STIFFEST))
SMALLEST_SQUARE, FOUR = np.float32(operands.SMALLEST_SQUARE), np.float32(4)


def gather_corners(table: Tensor, stencils: Stencils, samples: Samples, fields: int) -> Corners:
    n, features = samples.size, table.shape[1] // fields
    sums, scales = table.new_empty((2, fields, n))
    corners = Corners(
        table.new_empty((4 * features + 4, fields * n)), sums, scales, torch.empty((4, n), dtype=torch.int32)
    )
    places = locate(stencils.edges, samples)
    grid = table.view(-1), stencils.entries[0].view(-1), stencils.edges
    run(_gather, runs(samples), *grid, *places, *corners, constant(features))
    return corners


def scatter_corners(state: AdamState, corners: Corners, outputs: Tensor, gradients: Gradients, gains: Tensor) -> None:
    table, features = state.gradients, constant(gains.shape[1] // len(corners.scales))
    sources = (
        corners.inputs,
        corners.scales,
        corners.rows,
        outputs.view(-1),
        gradients.outputs.view(-1),
        gradients.features,
    )
    zones = threads()
    run(_scatter, zones, table.view(-1), state.touched, gains.view(-1), *sources, zones, features)


@parallel
def _gather(
    tasks: range,
    cells: Array,
    words: Array,
    edges: Array,
    band: Array,
    position: Array,
    longitude: Array,
    inputs: Array,
    sums: Array,
    scales: Array,
    rows: Array,
    features: tuple,
) -> None:
    for run_index in tasks:
        start = run_index * RUN
        places = band[start : start + RUN], position[start : start + RUN], longitude[start : start + RUN]
        scratch = np.empty((4 * len(features) + 4, RUN), np.float32)
        _gather_run(cells, words, edges, places, (inputs, sums, scales, rows), scratch, start, features)


@serial
def _gather_run(
    cells: Array,
    words: Array,
    edges: Array,
    places: Located,
    corners: tuple,
    scratch: Array,
    start: int,
    features: tuple,
) -> None:
    (band, position, longitude), (inputs, all_sums, all_scales, rows) = places, corners
    count, width, (fields, n) = len(band), len(features), all_sums.shape
    weights, line = scratch[4 * width :], words.view(np.float32)
    for i in range(count):
        found, shares = stencil(words, line, edges, band[i], position[i], longitude[i], VALUE)
        for corner in range(4):
            rows[corner, uint64(start + i)], weights[corner, i] = found[corner], shares[corner]
    for field in range(fields):
        sums, scales = all_sums[field, start : start + count], all_scales[field, start : start + count]
        for corner in range(4):
            own = rows[corner, start : start + count]
            for i in range(count):
                for feature in range(width):
                    scratch[corner * width + feature, i] = cells[uint64((own[i] * fields + field) * width + feature)]
        for i in range(count):
            total = squares = ZERO
            for corner in range(4):
                total += weights[corner, i] * scratch[corner * width, i]
            for corner in range(4):
                scratch[corner * width, i] -= total
            for row in range(4 * width):
                squares += scratch[row, i] * scratch[row, i]
            sums[i], scales[i] = total, np.sqrt(squares / np.float32(4 * width) + SMALLEST_SQUARE)
        for row in range(4 * width + 4):
            out, given = inputs[row, field * n + start : field * n + start + count], scratch[row]
            for i in range(count):
                out[i] = given[i] / scales[i] if row < 4 * width else FOUR * given[i] - ONE


@parallel
def _scatter(
    tasks: range,
    cells: Array,
    touched: Array,
    gains: Array,
    inputs: Array,
    scales: Array,
    rows: Array,
    outputs: Array,
    errors: Array,
    gradients: Array,
    zones: int,
    features: tuple,
) -> None:
    """A task owns a range of rows, so none needs an atomic and the sums have one order."""
    fields, n = scales.shape
    for zone in tasks:
        low, high = (len(touched) * zone // zones) << PAGE_BITS, (len(touched) * (zone + 1) // zones) << PAGE_BITS
        changes = np.empty((4 * len(features) + 4, RUN), np.float32)
        for start in range(0, n, RUN):
            own = rows[:, start : start + RUN]
            if _reaches(own, low, high):
                for field in range(fields):
                    _changes(changes, inputs, outputs, errors, gradients, field * n + start, own.shape[1], features)
                    _add(
                        (cells, touched, gains),
                        changes,
                        own,
                        scales[field, start:],
                        (field, fields),
                        low,
                        high,
                        features,
                    )


@serial
def _reaches(rows: Array, low: int, high: int) -> bool:
    found = False
    for corner in range(4):
        for i in range(rows.shape[1]):
            found |= (low <= rows[corner, i]) & (rows[corner, i] < high)
    return found


@serial
def _changes(
    changes: Array,
    inputs: Array,
    outputs: Array,
    errors: Array,
    gradients: Array,
    start: int,
    count: int,
    features: tuple,
) -> None:
    """Each loop over the samples is innermost, so that it becomes SIMD code."""
    width, part = len(features), slice(start, start + count)
    error, through_scale, through_sums, stiffness, reach = (
        errors[part],
        changes[-1],
        changes[-2],
        changes[-3],
        changes[-4],
    )
    for i in range(count):
        through_scale[i], through_sums[i], stiffness[i] = error[i] * outputs[part][i], error[i], ZERO
    for row in range(4 * width):
        x, gradient = inputs[row, part], gradients[row, part]
        for i in range(count):
            through_scale[i] -= x[i] * gradient[i]
    for row in range(4 * width):
        x, gradient, change = inputs[row, part], gradients[row, part], changes[row]
        for i in range(count):
            change[i] = gradient[i] + through_scale[i] * x[i] / np.float32(4 * width)
            through_sums[i] -= change[i] if row % width == 0 else ZERO
    for feature in range(width):
        reach[:] = 0
        for corner in range(4):
            change, weight = changes[corner * width + feature], inputs[4 * width + corner, part]
            for i in range(count):
                change[i] += (weight[i] + ONE) / FOUR * through_sums[i] if feature == 0 else ZERO
                reach[i] += abs(change[i])
        for i in range(count):
            stiffness[i] += reach[i] * reach[i] * (LATENT_GAIN if feature else ONE)
    for row in range(4 * width):
        change = changes[row]
        for i in range(count):
            stable = STIFFEST * error[i] * error[i]
            damping = stable / max(stiffness[i], stable) * (LATENT_GAIN if row % width else ONE)
            change[i] = change[i] * damping if stable > 0 else ZERO


@serial
def _add(
    state: tuple, changes: Array, rows: Array, scales: Array, fields: tuple, low: int, high: int, features: tuple
) -> None:
    (cells, touched, gains), (field, count), width = state, fields, len(features)
    for corner in range(4):
        for i in range(rows.shape[1]):
            row = rows[corner, i]
            if low <= row < high:
                touched[uint64(row >> PAGE_BITS)] = 1
                for feature in range(width):
                    at = uint64((row * count + field) * width + feature)
                    cells[at] += scales[i] * gains[at] * changes[corner * width + feature, i]
