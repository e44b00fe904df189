"""Pairs of fields whose axes turn with longitude at the poles: winds, and Stokes Q and U.

A model holds such a pair as a vector in space, whose three components are smooth at the poles. Q and U turn twice
as fast as a wind does, so their axes are taken at twice the longitude.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasthp.io.map_info import MapInfo
from fasthp.kernels.operands import Directions

KINDS = ("wind", "cosmo", "iau")  # east and north; Q and U in HEALPix's convention; in the IAU's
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


def find_pairs(info: MapInfo) -> list[Pair]:
    """Return the pairs that the columns' names show. The members of one have the same unit."""
    names = [column.name.strip().lower() for column in info.columns]
    stokes = "iau" if str(info.cards.get("POLCCONV", "")).strip().upper() == "IAU" else "cosmo"
    pairs: list[Pair] = []
    for kind, (pattern, partner) in [*((stokes, rule) for rule in _STOKES), *(("wind", rule) for rule in _WINDS)]:
        for first, name in enumerate(names):
            if (match := re.fullmatch(pattern, name)) and match.expand(partner) in names:
                second, taken = names.index(match.expand(partner)), {place for pair in pairs for place in pair[:2]}
                if not {first, second} & taken and info.columns[first].unit == info.columns[second].unit:
                    pairs.append(Pair(first, second, kind))
    return pairs


def embed(pairs: Sequence[Pair], values: Tensor, points: Directions) -> Tensor:
    """From the columns [columns, n] to a model's outputs [columns + pairs, n]."""
    rows = list(values)
    for pair in pairs:
        one, other = pair.axes(points)
        rows[pair.first], rows[pair.second], z = values[pair.first] * one + values[pair.second] * other
        rows.append(z)
    return torch.stack(rows)


def project(pairs: Sequence[Pair], outputs: Tensor, points: Directions) -> Tensor:
    """Undo `embed`."""
    rows = list(outputs[: len(outputs) - len(pairs)])
    for pair, z in zip(pairs, outputs[len(rows) :], strict=True):
        vector = torch.stack([rows[pair.first], rows[pair.second], z])
        rows[pair.first], rows[pair.second] = ((vector * axis).sum(0) for axis in pair.axes(points))
    return torch.stack(rows)
