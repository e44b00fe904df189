"""Pairs of fields whose axes turn with longitude at the poles: winds, and Stokes Q and U.

A model holds such a pair as a vector in space, whose three components are smooth at the poles. Q and U turn twice
as fast as a wind does, so their axes are taken at twice the longitude. An angle is a pair with itself: a model
holds its cosine, and its sine in the place of z.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.io.meaning import Meaning
from fasthp.io.source import Column, MapInfo, Series, Source
from fasthp.kernels.operands import Directions
from fasthp.ops.geometry import Pixels, directions
from fasthp.sphere.grids import TILE, LatLon, tile_count

RADIANS = {"degrees": math.pi / 180, "radians": 1.0}  # in one unit of an angle
PAIR_KINDS = ("wind", "cosmo", "iau", *RADIANS)  # east and north; Q and U in HEALPix's convention; in the IAU's
# From the name of a first member to that of its second, in lower case.
_STOKES = [(r"q", "u"), (r"q([_ -].+)", r"u\1"), (r"(.+[_ -])q", r"\1u"), (r"(stokes)q", r"\1u")]
_WINDS = [
    (r"u(\d*[a-z]?|as|wnd|grd|wind|vel|[_ -].+)", r"v\1"),
    (r"(\d+|.+[_ -])u", r"\1v"),
    (r"(.*)_u_(.*)", r"\1_v_\2"),
    (r"(.*)eastward(.*)", r"\1northward\2"),
]


class Pair(NamedTuple):
    """The vector's x and y take the outputs of its two columns; its z follows all columns, in the pairs' order."""

    first: int
    second: int
    kind: str

    def axes(self, points: Directions) -> tuple[Tensor, Tensor]:
        """Return the unit vectors [3, n] along which the two members lie."""
        theta, phi = points.theta, points.phi * (1 if self.kind == "wind" else 2)
        south = torch.stack([theta.cos() * phi.cos(), theta.cos() * phi.sin(), -theta.sin()])
        east = torch.stack([-phi.sin(), phi.cos(), torch.zeros_like(phi)])
        return (east, -south) if self.kind == "wind" else (south, east if self.kind == "cosmo" else -east)


def _axes_by_kind(pairs: Sequence[Pair], points: Directions) -> dict[str, tuple[Tensor, Tensor]]:
    one_of_each = {pair.kind: pair for pair in pairs if pair.kind not in RADIANS}
    return {kind: pair.axes(points) for kind, pair in one_of_each.items()}


def find_pairs(info: MapInfo) -> list[Pair]:
    """Return the pairs that the variables' names show, level by level. The members of one have the same unit."""
    variables = info.variables
    names = [variable.name.strip().lower() for variable in variables]
    forms = [(info.columns[variable.columns[0]].unit, variable.axes) for variable in variables]
    stokes = "iau" if str(info.cards.get("POLCCONV", "")).strip().upper() == "IAU" else "cosmo"
    pairs: list[Pair] = []
    taken: set[int] = set()
    for kind, (pattern, partner) in [*((stokes, rule) for rule in _STOKES), *(("wind", rule) for rule in _WINDS)]:
        for first, name in enumerate(names):
            if (match := re.fullmatch(pattern, name)) and match.expand(partner) in names:
                second = names.index(match.expand(partner))
                if not {first, second} & taken and forms[first] == forms[second]:
                    taken |= {first, second}
                    members = zip(variables[first].columns, variables[second].columns, strict=True)
                    pairs += [Pair(one, other, kind) for one, other in members]
    return pairs


def embed(pairs: Sequence[Pair], values: Tensor, points: Directions) -> Tensor:
    """From the columns [columns, n] to a model's outputs [columns + pairs, n]."""
    rows, axes = list(values), _axes_by_kind(pairs, points)
    for pair in pairs:
        if pair.kind in RADIANS:
            angle = values[pair.first] * RADIANS[pair.kind]
            rows[pair.first] = angle.cos()
            rows.append(angle.sin())
            continue
        one, other = axes[pair.kind]
        rows[pair.first], rows[pair.second], z = values[pair.first] * one + values[pair.second] * other
        rows.append(z)
    return torch.stack(rows)


def project(pairs: Sequence[Pair], outputs: Tensor, points: Directions) -> Tensor:
    """Undo `embed`."""
    rows, axes = list(outputs[: len(outputs) - len(pairs)]), _axes_by_kind(pairs, points)
    for pair, z in zip(pairs, outputs[len(rows) :], strict=True):
        if pair.kind in RADIANS:
            rows[pair.first] = torch.atan2(z, rows[pair.first]) / RADIANS[pair.kind]
            continue
        vector = torch.stack([rows[pair.first], rows[pair.second], z])
        rows[pair.first], rows[pair.second] = ((vector * axis).sum(0) for axis in axes[pair.kind])
    return torch.stack(rows)


def usable_pairs(source: Source, meanings: Sequence[Meaning], most: float = math.inf) -> list[Pair]:
    """Return the angles, and up to `most` in all, the pairs whose members are continuous and have the same gaps."""
    angles = [
        Pair(place, place, "degrees" if meaning.turn == 360 else "radians")
        for place, meaning in enumerate(meanings)
        if meaning.kind == "angle"
    ]
    pairs = [p for p in find_pairs(source.info) if {meanings[member].kind for member in p[:2]} == {"continuous"}]
    pairs = [pair for count, pair in enumerate(pairs, len(angles)) if count < most]
    for step in source.steps() if pairs else ():
        for block in step.blocks():
            missing = np.isnan(step.read(*block))
            pairs = [p for p in pairs if np.array_equal(missing[p.first], missing[p.second])]
    return pairs + angles


def embedded(source: Source, pairs: Sequence[Pair]) -> Source:
    """Return the map with each pair as a vector in space."""
    if source.info.times is None:
        return _Embedded(source, pairs)
    info = replace(_Embedded(source.at(0), pairs).info, times=source.info.times)
    return Series(info, source.tiles, lambda step: _Embedded(source.at(step), pairs))


class _Embedded(Source):
    def __init__(self, source: Source, pairs: Sequence[Pair]) -> None:
        columns, dtype = source.info.columns, source.info.read_dtype.name
        added = (Column(f"{columns[p.first].name} and {columns[p.second].name}", dtype=dtype) for p in pairs)
        self.info = replace(source.info, columns=(*columns, *added))
        self.tiles, self.held_bytes, self._source, self._pairs = source.tiles, source.held_bytes, source, pairs

    def read(self, start: int, stop: int) -> np.ndarray:
        pixels = Pixels(self.info.grid, torch.tensor(self.tiles[start:stop]), TILE)
        values = torch.from_numpy(self._source.read(start, stop)).flatten(1)
        outputs = embed(self._pairs, values.double(), directions(pixels))
        if isinstance(self.info.grid, LatLon):
            self._mend_poles(outputs, pixels, self.info.grid)
        return outputs.numpy().astype(self.info.read_dtype).reshape(len(outputs), -1, TILE)

    def _mend_poles(self, outputs: torch.Tensor, pixels: Pixels, grid: LatLon) -> None:
        """ERA5 repeats one u and v along a pole's row, which is no vector. The next row's mean stands in for it."""
        for row, beside in (0, 1), (len(grid.lats) - 1, len(grid.lats) - 2):
            on_row = pixels.numbers() // grid.count == row
            if abs(grid.lats[row]) < 90 or not on_row.any():
                continue
            around = Pixels(grid, beside * grid.count + torch.arange(grid.count), 1)
            pole, vectors = self._row(row, grid), embed(self._pairs, self._row(beside, grid), directions(around))
            for z, (first, second, _) in enumerate(self._pairs, len(pole)):
                if first != second and all((pole[member] == pole[member, 0]).all() for member in (first, second)):
                    for output in first, second, z:
                        outputs[output, on_row & ~outputs[output].isnan()] = vectors[output].nanmean().nan_to_num()

    def _row(self, row: int, grid: LatLon) -> torch.Tensor:
        first, skipped = divmod(row * grid.count, TILE)
        values = self._source.read(first, tile_count((row + 1) * grid.count))
        return torch.from_numpy(values).flatten(1)[:, skipped : skipped + grid.count].double()
