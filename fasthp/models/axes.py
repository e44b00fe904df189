"""Values along a map's axes: between its levels or frequencies, and at its members."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.meaning import Meaning, widest
from fasthp.io.source import Axis, Column, MapInfo, along_axes

SLACK = 1e-6  # of a coordinate, which files often store in float32
AKIMA_SHARE = 0.3  # of a slope. The rest is a cubic spline's, which is better on smooth profiles and worse at kinks
LEEWAY = 1.5  # from Akima's slope, in units of the calmer side's slopes, so that a bad level spoils no others
LARGEST_INDEX = 5.0  # of a power law with an offset
TINY = 1e-300
_BLENDS = {
    "linear": "continuous",
    "log": "continuous in its logarithm",
    "power": "continuous, as a power law",
    "none": "never blended",
}

Choice = dict[int, Tensor]  # by axis, [k, n] or [k, 1] in float64: coordinates, or places where it does not blend


def axis_line(axis: Axis) -> str:
    return f"{axis.name}: {len(axis.values):,} values, {span_of(axis)}, {_BLENDS[axis.spacing]}"


def span_of(axis: Axis) -> str:
    if isinstance(axis.values[0], str):
        return f"from {axis.values[0]} to {axis.values[-1]}"
    return f"from {min(axis.values):g} to {max(axis.values):g} {axis.unit}".rstrip()


def read_choice(info: MapInfo, given: Mapping[str, Any] | None) -> dict[int, np.ndarray]:
    """Return what the user chose by name as the numbers of a `Choice`, in the shapes that were given."""
    names, choice = [axis.name.casefold() for axis in info.axes], {}
    for name, values in (given or {}).items():
        if str(name).casefold() not in names:
            listed = ", ".join(axis.name for axis in info.axes) or "none"
            raise InputError(f"this field has no axis {name!r}; beside space and time it has {listed}")
        number = names.index(name.casefold())
        values = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
        choice[number] = _coordinates(info.axes[number], values)
    return choice


def _coordinates(axis: Axis, values: np.ndarray) -> np.ndarray:
    if isinstance(axis.values[0], str):
        known, wanted = np.array(axis.values), np.char.strip(values.astype(str))
    else:
        try:
            known, wanted = np.array(axis.values), values.astype(np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{axis.name} takes numbers, such as {axis.values[0]:g}") from None
        in_order = np.sort(known)
        nearest = in_order[np.searchsorted((in_order[1:] + in_order[:-1]) / 2, wanted)]
        wanted = np.where(np.abs(wanted - nearest) <= SLACK * np.abs(nearest), nearest, wanted)
    if axis.spacing != "none":
        return wanted
    order = np.argsort(known)
    places = order.take(np.searchsorted(known, wanted, sorter=order), mode="clip")
    if (unknown := wanted[known[places] != wanted]).size:
        listed = ", ".join(axis.label(place) for place in range(min(len(known), 6)))
        raise InputError(f"there is no {axis.name} {unknown[0]}, and that axis is never blended: it has {listed}")
    return places.astype(np.float64)


def outside(axis: Axis, wanted: np.ndarray) -> np.ndarray:
    """Return which coordinates of a choice lie beyond the axis's ends."""
    if axis.spacing == "none":
        return np.zeros(wanted.shape, bool)
    return (wanted < min(axis.values)) | (wanted > max(axis.values))


def info_at(info: MapInfo, choice: Mapping[int, np.ndarray]) -> MapInfo:
    """Describe the map that has only the chosen values of those axes."""
    axes = list(info.axes)
    for number, wanted in choice.items():
        axis, values = axes[number], wanted.ravel().tolist()
        if not (values and np.isfinite(wanted).all() and len(set(values)) == len(values)):
            raise InputError(f"the values of {axis.name} must be finite and distinct")
        if axis.spacing in ("log", "power") and min(values) <= 0:
            raise InputError(f"{axis.name} must be above zero")
        kept: Any = [axis.values[int(place)] for place in values] if axis.spacing == "none" else values
        axes[number] = replace(axis, values=tuple(kept))
    columns: list[Column] = []
    for variable in info.variables:
        own = [info.columns[place] for place in variable.columns]
        changed = choice.keys() & set(variable.axes)
        columns += along_axes(replace(own[0], title=""), axes, variable.axes) if changed else own
    return replace(info, axes=tuple(axes), columns=tuple(columns))


def values_at(info: MapInfo, meanings: Sequence[Meaning], values: Tensor, choice: Choice, *, extend: bool) -> Tensor:
    """From the map's columns [columns, n] to those of `info_at`. With `extend`, an axis's ends hold beyond it."""
    if not choice:
        return values
    parts = []
    for variable in info.variables:
        own = slice(variable.columns.start, variable.columns.stop)
        cube = values[own].unflatten(0, [len(info.axes[number].values) for number in variable.axes] or [1])
        for dim, number in enumerate(variable.axes):
            if number in choice:
                levels, axis = cube.movedim(dim, -2), info.axes[number]
                rows = [_at(axis, widest(meanings[own]), levels, wanted, extend) for wanted in choice[number]]
                cube = torch.stack(rows, dim)
        parts.append(cube.flatten(0, -2))
    return torch.cat(parts)


def as_cubes(info: MapInfo, values: Tensor, lengths: Mapping[int, int]) -> Tensor:
    """From [columns, ...] to [variables, *axes, ...], where some axes have other `lengths`.

    A variable is repeated along an axis that it lacks.
    """
    if not info.axes:
        return values
    sizes = [lengths.get(number, len(axis.values)) for number, axis in enumerate(info.axes)]
    shapes = [[size if number in v.axes else 1 for number, size in enumerate(sizes)] for v in info.variables]
    parts = values.split([math.prod(shape) for shape in shapes])
    cubes = (part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True))
    return torch.stack([cube.expand(*sizes, *values.shape[1:]) for cube in cubes])


def _at(axis: Axis, meaning: Meaning, levels: Tensor, wanted: Tensor, extend: bool) -> Tensor:
    """From `levels` [..., levels, n] to [..., n]."""

    def take(places: Tensor) -> Tensor:
        return levels.gather(-2, places.expand(*levels.shape[:-2], len(places), levels.shape[-1]))

    if axis.spacing == "none":
        return take(wanted.long()[None])[..., 0, :]
    knots, order = wanted.new_tensor(axis.values).sort()
    inside = wanted == wanted if extend else (wanted >= knots[0]) & (wanted <= knots[-1])
    wanted = wanted.nan_to_num(0.0).clamp(knots[0], knots[-1])
    # The six nearest levels: the wanted value lies between the middle two.
    near = torch.searchsorted(knots[1:-1], wanted, right=True) + torch.arange(-2, 4, device=knots.device)[:, None]
    listed, beyond = near.clamp(0, len(knots) - 1), near - near.clamp(0, len(knots) - 1)
    if axis.spacing != "linear":
        knots, wanted = knots.log(), wanted.log()
    x = knots[listed] + beyond * (knots[listed[3]] - knots[listed[2]])
    y = take(order[listed]).double().movedim(-2, 0)
    y = y.where((beyond == 0).view(6, *[1] * (y.ndim - 2), -1), math.nan)
    share = ((wanted - x[2]) / (x[3] - x[2])).nan_to_num(0.0)

    ends = y[2:4].isfinite().all(0)
    middle = _blend(axis, meaning, x, torch.cat([y[:2], y[2:4].where(ends, 0.0), y[4:]]), share)
    middle = middle.where(ends, math.nan)
    return torch.where(share == 0, y[2], torch.where(share == 1, y[3], middle)).where(inside, math.nan).to(levels.dtype)


def _blend(axis: Axis, meaning: Meaning, x: Tensor, y: Tensor, share: Tensor) -> Tensor:
    """Return the values at `share` of the way from `y[2]` to `y[3]`. The other four may be NaN."""
    low, high, turn = meaning.low, meaning.high, meaning.turn
    if meaning.kind == "class":
        return torch.where(share < 0.5, y[2], y[3])
    if meaning.kind == "angle":
        change = (y[3] - y[2] + turn / 2).remainder(turn) - turn / 2
        return (y[2] + share * change - low).remainder(turn) + low
    if meaning.kind == "accumulation":
        return y[2] + share * (y[3] - y[2])
    if axis.spacing == "power":
        return _power_law(x, y, share)
    return _cubic(x, y, share).clamp(low, high).where((y[2] != 0) | (y[3] != 0), 0.0)


def _secants(x: Tensor, y: Tensor) -> list[Tensor]:
    """Return the five slopes between six levels. Beyond a missing level, the last known one goes on."""
    known, y = y.isfinite(), y.nan_to_num(0.0)
    secants = [(y[place + 1] - y[place]) / (x[place + 1] - x[place]).clamp(min=TINY) for place in range(5)]
    for outer, inner, needed in (1, 2, known[1:2]), (0, 1, known[:2]), (3, 2, known[4:5]), (4, 3, known[4:]):
        secants[outer] = secants[outer].where(needed.all(0), secants[inner])
    return secants


def _cubic(x: Tensor, y: Tensor, share: Tensor) -> Tensor:
    secants, widths = _secants(x, y), list(x.diff(dim=0))
    first, second = (_slope(secants[start : start + 4], widths[start : start + 4]) for start in (0, 1))
    bend = (1 - share) * (first - secants[2]) - share * (second - secants[2])
    return y[2] + share * widths[2] * (secants[2] + (1 - share) * bend)


def _slope(secants: Sequence[Tensor], widths: Sequence[Tensor]) -> Tensor:
    """Return the slope at the middle one of five levels."""
    # On each side, a natural spline pulls the slope towards some value, with some stiffness.
    pulls, stiffnesses = [], []
    for near, far in (1, 0), (2, 3):
        near_share = 3 * widths[near] / (3 * widths[near] + 4 * widths[far])
        pulls.append(secants[near] + 2 * near_share / (3 + near_share) * (secants[near] - secants[far]))
        stiffnesses.append((3 + near_share) / widths[near])
    spline = (stiffnesses[0] * pulls[0] + stiffnesses[1] * pulls[1]) / (stiffnesses[0] + stiffnesses[1])
    # Akima's slope leans towards the side that is straighter.
    before, after = ((one - other).abs() + (one + other).abs() / 2 + TINY for one, other in (secants[:2], secants[2:]))
    akima = torch.lerp(secants[1], secants[2], before / (before + after))
    limit = LEEWAY * torch.minimum(before, after)
    return akima + ((1 - AKIMA_SHARE) * (spline - akima)).clamp(-limit, limit)


def _power_law(x: Tensor, y: Tensor, share: Tensor) -> Tensor:
    """Average the power law through the two neighbours, and those with an offset that also meet a third level.

    The offset takes up a component that does not vary, such as the CMB, and lets values be negative.
    """
    secants, widths = _secants(x, y), x.diff(dim=0)
    indices = [_index(secants[place], secants[place + 1], widths[place], widths[place + 1]) for place in (1, 2)]
    before, after = (
        y[2] + (y[3] - y[2]) * share * _growth(index * widths[2] * share) / _growth(index * widths[2])
        for index in indices
    )
    has_before, has_after = y[1].isfinite(), y[4].isfinite()
    offset = torch.lerp(before, after, torch.where(has_before & has_after, share, has_after.double()))

    positive = (y[2] > 0) & (y[3] > 0)
    first, second = y[2].where(positive, 1.0), y[3].where(positive, 1.0)
    plain = first * (second / first) ** share
    # It fades out as a neighbour nears zero, so that the map has no edge there.
    weight = (10 * torch.minimum(first / second, second / first)).clamp(max=0.5).where(has_before | has_after, 1.0)
    return torch.lerp(offset, plain, weight * positive)


def _index(first: Tensor, second: Tensor, first_width: Tensor, second_width: Tensor) -> Tensor:
    """Return the k for which c + exp(k x) has two successive secants in this ratio, or the nearest to that."""
    monotone = first.sign() * second.sign() > 0
    ratio = second.where(monotone, 1.0).abs().log() - first.where(monotone, 1.0).abs().log()
    index = torch.zeros_like(ratio)
    for _ in range(8):
        found = (_growth(index * second_width) / _growth(-index * first_width)).log()
        index = (index + 2 * (ratio - found) / (first_width + second_width)).clamp(-LARGEST_INDEX, LARGEST_INDEX)
    return index.where(monotone, LARGEST_INDEX * (second.abs() - first.abs()).sign())


def _growth(exponent: Tensor) -> Tensor:
    """Return (exp(z) - 1) / z."""
    exponent = exponent.where(exponent.abs() > 1e-9, 1e-9)
    return exponent.expm1() / exponent
