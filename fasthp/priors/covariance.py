"""The covariance between places of a Gaussian field that has a given power spectrum.

A field of spin 0 has one component. One of spin 1 (a wind) or 2 (Q and U) has two, along the southward and the eastward
axis, and two spectra: of its gradient part E, and of its curl part B.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

KNOTS_AN_E_FOLD = 1024  # of the squared distance, in a table that is read by linear interpolation
WHITE_WIDTH = 0.15  # in cells: white power is shared only by places that all but coincide
JITTER, WHITE_JITTER = 1e-6, 1e-2  # of the squared difference across a cell, and of the white power: covers the table
TERMS_AT_ONCE = 128
BATCH_ENTRIES = {"cpu": 1 << 18, "cuda": 1 << 25}  # of the matrices that are made at once


class Spectrum(NamedTuple):
    powers: np.ndarray  # [components, lmax + 1]: C_l, or that of E and of B
    white: float  # the variance that each cell has of its own, in each component
    spin: int = 0


def _squared_chords(spacing: float) -> np.ndarray:
    """Return the table's knots, which are evenly spaced in log(chord^2 + spacing^2) and go just past the antipode."""
    count = math.ceil(KNOTS_AN_E_FOLD * math.log1p(4 / spacing**2)) + 3
    return spacing**2 * np.expm1(np.arange(count) / KNOTS_AN_E_FOLD)


def _jacobi(a: int, b: int, x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the Jacobi polynomials of degree 0, 1, and so on."""
    before, current = np.ones_like(x), (a + 1) + (a + b + 2) * (x - 1) / 2
    yield before
    for n in range(2, 1 << 62):
        yield current
        total = 2 * n + a + b
        divisor = 2 * n * (n + a + b) * (total - 2)
        line = x * ((total - 1) * total * (total - 2) / divisor) + (total - 1) * (a * a - b * b) / divisor
        before, current = current, line * current - (2 * (n + a - 1) * (n + b - 1) * total / divisor) * before


def correlations(powers: np.ndarray, spin: int, spacing: float) -> np.ndarray:
    """Return tables [components, rows, knots] for the rows of `powers` [rows, lmax + 1].

    With a spin they are the sums over Wigner's d(l, s, s) and d(l, s, -s), less the factors that `Covariance` restores.
    """
    x = np.maximum(1 - _squared_chords(spacing) / 2, -1)
    weights = (powers * (2 * np.arange(powers.shape[1]) + 1) / (4 * math.pi))[:, spin:]
    tables = np.zeros((2 if spin else 1, len(powers), len(x)))
    for table, polynomials in zip(tables, (_jacobi(0, 2 * spin, x), _jacobi(2 * spin, 0, x)), strict=False):
        for start in range(0, weights.shape[1], TERMS_AT_ONCE):
            some = weights[:, start : start + TERMS_AT_ONCE]
            used = some.any(1)
            table[used] += some[used] @ np.stack([next(polynomials) for _ in some.T])
    return tables


@lru_cache(maxsize=4)
def _white_table(spacing: float) -> np.ndarray:
    return np.exp(-_squared_chords(spacing) / (WHITE_WIDTH * spacing) ** 2)


def _at(table: Tensor, knots: Tensor) -> Tensor:
    """Each device has one of the two ways whose gradients are summed in a fixed order."""
    return table[knots] if table.is_cuda else table.index_select(0, knots)


class Covariance:
    """Matrices have the first component of every place, and then the second."""

    def __init__(self, tables: Tensor, white: Tensor, spin: int, spacing: float) -> None:
        """`tables` [components, components, knots] are what `correlations` gives for the spectra."""
        self.spin, self.spacing, self.components, self.device = spin, spacing, len(tables), tables.device
        own = white * torch.from_numpy(_white_table(spacing)).to(self.device)
        # Those that go with the product of two frames, and with that of one and the other's conjugate.
        self._tables = [tables[0].mean(0) + own, *([(tables[1, 0] - tables[1, 1]) / 2] if spin else [])]
        self.variance = self._tables[0][0]
        self.across_a_cell = self.variance - self._tables[0][round(KNOTS_AN_E_FOLD * math.log(2))]
        self.jitter = (JITTER * self.across_a_cell + WHITE_JITTER * white + 1e-13 * self.variance).detach()

    @staticmethod
    def of(spectrum: Spectrum, spacing: float, device: torch.device) -> "Covariance":
        tables = torch.from_numpy(correlations(spectrum.powers, spectrum.spin, spacing)).to(device)
        return Covariance(tables, tables.new_tensor(spectrum.white), spectrum.spin, spacing)

    def batch(self, rows: int, columns: int) -> int:
        """Return how many matrices between so many places to make at once."""
        return max(BATCH_ENTRIES[self.device.type] // max(rows * columns, 1), 1)

    def __call__(self, one: Tensor, other: Tensor) -> Tensor:
        """Return [batch, components * n, components * m] for unit vectors [batch, n, 3] and [batch, m, 3]."""
        inverse = self.spacing**-2
        place = torch.baddbmm(one.new_full((), 2 * inverse + 1), one, other.mT, alpha=-2 * inverse)
        place = place.log_().mul_(KNOTS_AN_E_FOLD)
        knot, share = place.int().flatten(), place.frac_().flatten()
        found = [
            torch.addcmul(_at(table, knot), _at(table.diff(), knot), share).view_as(place) for table in self._tables
        ]
        if not self.spin:
            return found[0]
        first, second = _frames(one, self.spin), _frames(other, self.spin)
        same, crossed = (first @ frames.mT for frames in (second.conj().resolve_conj(), second))
        a, b, c, d = found[0] * same.real, found[0] * same.imag, found[1] * crossed.real, found[1] * crossed.imag
        return torch.cat([torch.cat([a + c, d - b], 2), torch.cat([d + b, a - c], 2)], 1)


def _frames(vectors: Tensor, spin: int) -> Tensor:
    """Return the tensor power [..., 3^spin] of (south + i east) / sqrt(2)."""
    x, y, z = vectors.unbind(-1)
    radius = torch.hypot(x, y)
    south = torch.stack([z * x / radius, z * y / radius, -radius], -1)
    east = torch.stack([-y / radius, x / radius, torch.zeros_like(z)], -1)
    frame = torch.complex(south, east) / math.sqrt(2)
    return frame if spin == 1 else (frame[..., None] * frame[..., None, :]).flatten(-2)


def factorise(matrices: Tensor, jitter: Tensor) -> Tensor:
    """Return the Cholesky factors, with the least of a few multiples of `jitter` that gives them. It is added."""
    for growth in (1, 1e2, 1e4, 1e6):
        matrices.diagonal(0, 1, 2).add_(growth * jitter)
        factors, failed = torch.linalg.cholesky_ex(matrices)
        if not failed.any():
            return factors
    raise ArithmeticError("a covariance matrix is not positive")
