"""Upsampling the points of a latitude-longitude grid by kriging that follows the local grain of the field.

Fronts and ridges are smoother along their length than across it. Each square of four points gets the filter
whose distances are stretched to suit the gradients around it.
"""

import itertools
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fasthp.smoothing.prior import Prior

SIDE = 8  # points that a filter reads each way
ANGLES, STRENGTHS = 16, 8  # of the grain, for which filters are made
STRETCH = 0.7  # the share of the measured anisotropy that is believed
EXPONENTS = {1: 1.3, 2: 2.2, 3: 3.0, 4: 5.0}  # of the distance in the covariance, for each order of prior
VALUES_A_PIECE = 1 << 22


def steered(values: Tensor, factor: int, prior: Prior, *, poles: tuple[bool, bool]) -> Tensor:
    """Return [(rows - 1) * factor + 1, columns * factor] for `values` [rows, columns], which wrap in longitude.

    `poles` tells whether the first and the last row lie at a pole.
    """
    filters = torch.from_numpy(_filters(factor, EXPONENTS[prior.order])).to(values.device)
    padded = _padded(values, poles)
    kinds, patches = _grain(padded), padded.unfold(0, SIDE, 1).unfold(1, SIDE, 1)[1:-1, 1:-1]
    rows, columns = values.shape
    fine = values.new_empty((rows - 1, columns, factor * factor))
    step = max(VALUES_A_PIECE // (columns * filters[0].numel()), 1)
    for start in range(0, rows - 1, step):
        part = slice(start, min(start + step, rows - 1))
        centre = values[part, :, None]  # taken out, so that float32 keeps the differences
        around = patches[part, :columns].flatten(2) - centre
        fine[part] = centre + (filters[kinds[part]] * around[:, :, None]).sum(3)
    fine = fine.view(rows - 1, columns, factor, factor).permute(0, 2, 1, 3).reshape(-1, columns * factor)
    last = (filters[0, :factor] * patches[-1, :columns].flatten(1)[:, None]).sum(2)
    return torch.cat([fine, last.view(1, -1)])


def _padded(values: Tensor, poles: tuple[bool, bool]) -> Tensor:
    """Add SIDE / 2 points on the north and west, and one more on the south and east."""
    rows, columns = values.shape
    ends = []
    for inward, at_pole in zip((values, values.flip(0)), poles, strict=True):
        mirrored = inward[torch.arange(1, SIDE // 2 + 2).clamp(max=rows - 1)]
        across = at_pole and columns % 2 == 0
        ends.append(mirrored.roll(columns // 2, 1) if across else 2 * inward[0] - mirrored)
    tall = torch.cat([ends[0][:-1].flip(0), values, ends[1]])
    return tall[:, torch.arange(-SIDE // 2, columns + SIDE // 2 + 1) % columns]


def _grain(padded: Tensor) -> Tensor:
    """Return each square's filter, [rows, columns], from the structure tensor of the smallest scales."""
    small = padded - _blurred(padded)
    down, right = small.diff(dim=0), small.diff(dim=1)
    down, right = down[:, 1:] + down[:, :-1], right[1:] + right[:-1]
    inner = slice(SIDE // 2, -SIDE // 2)
    xx, yy, xy = (_blurred(product)[inner, inner] for product in (right * right, down * down, right * down))
    angle = (torch.atan2(2 * xy, xx - yy) * (ANGLES / 2 / torch.pi)).round().long() % ANGLES
    strength = torch.hypot(xx - yy, 2 * xy) / (xx + yy).clamp(min=1e-30)
    return angle * STRENGTHS + (strength * STRENGTHS).long().clamp(0, STRENGTHS - 1)


def _blurred(image: Tensor) -> Tensor:
    """By a binomial filter whose deviation is 1.6 points."""
    image = functional.pad(image[None], (5, 5, 5, 5), "replicate")[0]
    for _ in range(10):
        image = (image[1:] + image[:-1]) / 2
        image = (image[:, 1:] + image[:, :-1]) / 2
    return image


@lru_cache(maxsize=4)
def _filters(factor: int, exponent: float) -> np.ndarray:
    """Return [ANGLES * STRENGTHS, factor^2, SIDE^2]. Each passes through the data, and is exact for cubics."""
    points = np.array(list(itertools.product(range(1 - SIDE // 2, 1 + SIDE // 2), repeat=2)), np.float64)
    wanted = np.array(list(itertools.product(range(factor), repeat=2))) / factor
    both = np.concatenate([points, wanted])
    drift = np.stack([both[:, 0] ** a * both[:, 1] ** b for a in range(4) for b in range(4 - a)])
    filters = []
    for angle, strength in itertools.product(np.arange(ANGLES) * np.pi / ANGLES, np.arange(0.5, STRENGTHS) / STRENGTHS):
        ratio = ((1 + strength) / (1 - strength)) ** (STRETCH / 4)
        metric = np.array([[np.sin(angle), np.cos(angle)], [np.cos(angle), -np.sin(angle)]]) * [[ratio], [1 / ratio]]
        rows = np.concatenate([np.linalg.norm((points[:, None] - both) @ metric.T, axis=2) ** exponent, drift])
        system = np.concatenate([rows[:, : SIDE**2], np.pad(drift[:, : SIDE**2].T, ((0, len(drift)), (0, 0)))], 1)
        filters.append(np.linalg.solve(system, rows[:, SIDE**2 :])[: SIDE**2].T)
    return np.array(filters, np.float32)
