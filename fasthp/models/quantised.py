"""Grids that are stored as whole numbers. docs/formats.md describes the bytes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fasthp.models.model import Packing, StoredForms, Tensors
from fasthp.ops.direct_grid import DirectGrid
from fasthp.sphere.grids import Rings
from fasthp.sphere.levels import Levels, count_cells

RUN = 32  # cells that share a step
STEPS_AN_OCTAVE, SMALLEST_OCTAVE = 4, -49  # of the steps that one byte can name
BASE_BITS = 8
FARTHEST = 1e4  # times the median size: an outlier beyond it is kept out of the coarser levels
BASE_SWEEPS = (1.0, 1.5, 2.2)  # Jacobi's factors, as for the start of a fit


@dataclass(frozen=True)
class LevelScales(Packing):
    """int8, in which each feature of each level is a whole number of its own unit."""

    levels: Levels
    features: int

    @property
    def layout(self) -> StoredForms:
        cells = count_cells(self.levels)
        return {"": ((cells, self.features), torch.int8), ".units": ((len(self.levels), self.features), torch.float32)}

    def pack(self, values: Tensor) -> Tensors:
        levels = values.split([rings.cells for rings in self.levels.rings])
        units = torch.stack([_unit(level) for level in levels])
        whole = [(level / unit).round().to(torch.int8) for level, unit in zip(levels, units, strict=True)]
        return {"": torch.cat(whole), ".units": units}

    def unpack(self, parts: Tensors, device: torch.device) -> Tensor:
        levels = parts[""].split([rings.cells for rings in self.levels.rings])
        return torch.cat([level * unit for level, unit in zip(levels, parts[".units"], strict=True)])


@dataclass(frozen=True)
class LocalScales(Packing):
    """One grid, the finest of `levels`, in which each run of cells has a step of its own for each feature.

    A field's first feature is stored as what the next coarser level leaves, and so is that level.
    """

    levels: Levels
    fields: int
    features: int  # a field
    bits: int

    @property
    def layout(self) -> StoredForms:
        forms = self._forms()
        scales = sum(runs * columns for runs, columns, _ in forms)
        codes = sum(runs * columns * RUN * bits // 8 for runs, columns, bits in forms)
        return {".codes": ((codes,), torch.uint8), ".steps": ((scales,), torch.uint8)}

    def pack(self, values: Tensor) -> Tensors:
        return self.lattice(values).pack(values)

    def lattice(self, values: Tensor) -> "Lattice":
        """Return the values that can be stored, chosen to suit these."""
        firsts = values[:, :: self.features].T
        sizes = firsts[:, :: len(values) // 100_000 + 1].abs()
        reach = FARTHEST * sizes.where(sizes > 0, math.nan).nanmedian(1, keepdim=True).values.nan_to_num(0.0)
        targets = [firsts.clamp(-reach, reach).contiguous()]
        for level in reversed(range(len(self.levels) - 1)):
            targets.insert(
                0, _least_squares(self._grid(level, values.device), self.levels.rings[level + 1], targets[0])
            )
        prediction, coarser = torch.zeros_like(targets[0].T), []
        for level, target in enumerate(targets[:-1]):
            lattice = Lattice(prediction, _best_steps(target.T - prediction, BASE_BITS), BASE_BITS, [])
            coarser.append(lattice.pack(target.T))
            prediction = self._predicted(level, lattice.nearest(target.T))
        prediction = self._widened(prediction)
        return Lattice(prediction, _best_steps(values - prediction, self.bits), self.bits, coarser)

    def unpack(self, parts: Tensors, device: torch.device) -> Tensor:
        forms = self._forms()
        codes = parts[".codes"].to(device).split([runs * columns * RUN * bits // 8 for runs, columns, bits in forms])
        steps = parts[".steps"].to(device).split([runs * columns for runs, columns, _ in forms])
        values = torch.zeros((self.levels.rings[0].cells, self.fields), dtype=torch.float32, device=device)
        for level, (runs, columns, bits) in enumerate(forms):
            prediction = self._predicted(level - 1, values) if level else values
            prediction = self._widened(prediction) if level + 1 == len(forms) else prediction
            lattice = Lattice(prediction, steps[level].view(runs, columns), bits, [])
            values = lattice.values(_from_bits(codes[level], bits).view(runs, RUN, columns))
        return values

    def _forms(self) -> list[tuple[int, int, int]]:
        """Return each level's runs, columns and bits."""
        *coarser, finest = (-(-rings.cells // RUN) for rings in self.levels.rings)
        return [*((runs, self.fields, BASE_BITS) for runs in coarser), (finest, self.fields * self.features, self.bits)]

    def _grid(self, level: int, device: torch.device) -> DirectGrid:
        return DirectGrid(self.levels.only(slice(level, level + 1)), self.fields, device)

    def _predicted(self, level: int, values: Tensor) -> Tensor:
        """From one level's values to the next finer one's."""
        grid = self._grid(level, values.device)
        grid.table.copy_(values)
        return grid.at_cells(self.levels.rings[level + 1]).T

    def _widened(self, prediction: Tensor) -> Tensor:
        return functional.pad(prediction[:, :, None], (0, self.features - 1)).flatten(1)


class Lattice(NamedTuple):
    """The values `prediction + step * (code - middle)`, for the codes that `bits` hold."""

    prediction: Tensor  # [cells, columns]
    steps: Tensor  # [runs, columns] uint8, on a logarithmic scale
    bits: int
    coarser: list[Tensors]  # the packed levels that give the prediction

    def nearest(self, values: Tensor) -> Tensor:
        return self.values(self._codes(values))

    def values(self, codes: Tensor) -> Tensor:
        return self.prediction + _decoded(codes, self.steps, self.bits).flatten(0, 1)[: len(self.prediction)]

    def pack(self, values: Tensor) -> Tensors:
        own = {".codes": _to_bits(self._codes(values).to(torch.uint8), self.bits), ".steps": self.steps.flatten()}
        return {part: torch.cat([*(level[part] for level in self.coarser), own[part]]) for part in own}

    def _codes(self, values: Tensor) -> Tensor:
        return _encoded(_in_runs(values - self.prediction), self.steps, self.bits)


def _in_runs(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 0, 0, -len(values) % RUN)).unflatten(0, (-1, RUN))


def _step_sizes(steps: Tensor) -> Tensor:
    return (steps[:, None].float() / STEPS_AN_OCTAVE + SMALLEST_OCTAVE).exp2()


def _middle(bits: int) -> float:
    """With enough codes, one of them is zero: a flat run stays flat beside a bright cell."""
    return (1 << bits - 1) - 0.5 * (bits < 5)


def _encoded(runs: Tensor, steps: Tensor, bits: int) -> Tensor:
    return (runs / _step_sizes(steps)).add_(_middle(bits) + 0.5).floor_().clamp_(0, (1 << bits) - 1)


def _decoded(codes: Tensor, steps: Tensor, bits: int) -> Tensor:
    return (codes - _middle(bits)).mul_(_step_sizes(steps))


def _best_steps(values: Tensor, bits: int) -> Tensor:
    """Start from the step that reaches the largest value. With few bits, a smaller one that clips it can be better."""
    runs = _in_runs(values)
    octaves = (runs.abs().amax(1) / ((1 << bits) - 0.5 - _middle(bits))).log2() - SMALLEST_OCTAVE
    best = reaching = (octaves * STEPS_AN_OCTAVE).ceil().nan_to_num(0).clamp(0, 255)
    least = torch.full_like(best, math.inf)
    for smaller in range(max(6 - bits, 0)):
        steps = (reaching - smaller).clamp(min=0)
        error = _decoded(_encoded(runs, steps, bits), steps, bits).sub_(runs).square_().sum(1)
        best, least = steps.where(error < least, best), torch.minimum(error, least)
    return best.to(torch.uint8)


def _least_squares(grid: DirectGrid, rings: Rings, values: Tensor) -> Tensor:
    """Return the values of `grid`, [fields, cells], whose interpolation is nearest to those on the finer `rings`."""
    weights = grid.spread_cells(rings, torch.ones_like(values[:1])).clamp_(min=1e-3)
    for factor in BASE_SWEEPS:
        grid.table += factor * (grid.spread_cells(rings, values - grid.at_cells(rings)) / weights).T
    return grid.table.T.contiguous()


def _to_bits(codes: Tensor, bits: int) -> Tensor:
    """Each 8 codes make one little-endian number of `bits` bytes."""
    return _regrouped(codes.reshape(-1, 8), bits, 8)


def _from_bits(packed: Tensor, bits: int) -> Tensor:
    return _regrouped(packed.view(-1, bits), 8, bits)


def _regrouped(digits: Tensor, given: int, wanted: int) -> Tensor:
    """Cut each row of digits of `given` bits into digits of `wanted` bits."""
    if given == wanted:
        return digits.flatten()
    number = digits[:, 0].long()
    for place in range(1, digits.shape[1]):
        number |= digits[:, place].long() << given * place
    places = range(digits.shape[1] * given // wanted)
    return torch.stack(
        [(number >> wanted * place & (1 << wanted) - 1).to(torch.uint8) for place in places], 1
    ).flatten()


def _unit(level: Tensor) -> Tensor:
    """Ten bits long, so that its multiples up to 127 are exact, and the largest gives the same unit again."""
    mantissa, exponent = torch.frexp(level.abs().amax(0).clamp(min=1e-30).double() / 127)
    return torch.ldexp((mantissa * 1024).ceil(), exponent - 10).float()
