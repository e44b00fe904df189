"""From channels on a grid to the codes of a shared model. Algebra does nearly all of it, on the host.

The channels' wavelet coefficients are turned to their principal components, and all are rounded with one step: the
smallest whose stream fits. That gives each component, scale and place the bits that it is worth. A network then learns
what is left, and is kept if it gains more than its bytes would.
"""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.fitting.observers import Monitor
from fasthp.fitting.settings import Settings
from fasthp.kernels.operands import Adam, AdamState
from fasthp.models.coded import Codes, encode
from fasthp.models.model import Tensors
from fasthp.models.shared import (
    CODES_A_KNEE,
    CODES_AN_OCTAVE,
    KNEE_OCTAVES,
    SharedArchitecture,
    companded,
    gains_of,
    knees_of,
    network_inputs,
    norms,
    values_of,
)
from fasthp.ops.cpu.adam import adam
from fasthp.ops.cpu.wide import apply_layers
from fasthp.ops.geometry import pyramid_of
from fasthp.ops.wavelets import wavelets_of

FIRST_STEP, SMALLEST_STEP = 0.1, 1e-6  # standard deviations
LARGEST_CODE = 1 << 28
ROUNDING = 0.42  # less than a half, because a smaller number takes fewer bits
FILLED, TRIALS = 0.997, 10  # the share of the stream, or the number of streams, that ends the search for a step
MOST_SAMPLES = 1 << 16  # cells from which the principal axes are found
# A channel's step follows its detail to this power, within so many octaves. At 0 the mean square error would be least,
# but a smooth channel would lose all its detail.
FAIRNESS, GAIN_OCTAVES = 0.5, 2
# All places have one step, so a channel is companded until its deviation is at most so many median ones.
# Otherwise its bright sources would set the step, and that would erase its faint regions.
BRIGHT = 4.0
FEWEST_BITS = 0.04  # a value, times the share of its deviation that is left: with fewer, blurred peaks lose their sum
SAME = 1e-5  # standard deviations: values so close may differ only by rounding
FEWEST_GAPS = 0.01  # of the values: so many are worth refilling
REFILLS = (4.0, 4.0, 2.0, 2.0, 2.0, 1.0, 1.0, 1.0)  # steps, as multiples of the one that fits
MOMENTUM = 0.7
STEPS, BATCH, RATE = 600, 1024, 1e-2  # of the network's training
WEIGHT_UNITS, WEIGHTS_A_WORD = 2.0, 9  # units in the root mean square of a layer, and what the weights then take
MOST_RESERVED = 0.03  # of the stream: a network seldom gains so much


class Rounded(NamedTuple):
    codes: Codes
    units: list[float]  # the step, and then the network's
    stream: np.ndarray


class Rounding:
    """Takes a map's `values` [cells, outputs], of which some are `known`, and the codes of its `poles` and `knees`."""

    def __init__(
        self,
        shape: SharedArchitecture,
        values: np.ndarray,
        known: np.ndarray,
        poles: np.ndarray,
        knees: np.ndarray,
        monitor: Monitor,
    ) -> None:
        self._shape, self._wavelets, self._monitor = shape, wavelets_of(shape.level), monitor
        self._known, self._poles, self._knees = np.ascontiguousarray(known), poles, knees
        self._gains = _gains(values, self._wavelets.analyse(values), self._known, knees[0] > 0)
        self._values = np.multiply(values, gains_of(self._gains), order="C")
        self._coefficients = self._wavelets.analyse(self._values)
        self._samples = np.random.default_rng(0).permutation(len(values))[:MOST_SAMPLES]

    def best(self, settings: Settings) -> Rounded:
        shape = self._shape
        step = self._fitting(self._coefficients @ self._axes(FIRST_STEP), FIRST_STEP, shape.words, trials=2).units[0]
        if self._known.mean() < 1 - FEWEST_GAPS:
            self._refill(step)
        components = self._coefficients @ self._axes(step)
        plain = self._fitting(components, step, shape.words)
        reserved = shape.network.offsets[-1] // WEIGHTS_A_WORD
        if reserved > MOST_RESERVED * shape.words:
            return plain
        helped = self._with_network(self._fitting(components, plain.units[0], shape.words - reserved), settings)
        return min(plain, helped, key=self._error) if len(helped.stream) <= shape.words else plain

    def _axes(self, step: float) -> np.ndarray:
        """Return the principal axes as columns. Each coefficient above the step counts alike, as it does in bits."""
        rows = self._coefficients[self._samples].astype(np.float64)
        rows /= np.sqrt(np.square(rows).mean(1, keepdims=True) + step**2)
        return np.linalg.eigh(rows.T @ rows)[1][:, ::-1].astype(np.float32)

    def _refill(self, step: float) -> None:
        """Give the gaps the values that rounding gives them, again and again: those cost the fewest bits."""
        before = self._values.copy()
        for multiple in REFILLS:
            self._monitor.advance()
            axes = self._axes(multiple * step)
            components = self._coefficients @ axes
            components *= np.abs(components) > (1 - ROUNDING) * multiple * step
            now = self._wavelets.synthesise(components @ axes.T)
            np.copyto(self._values, now + MOMENTUM * (now - before), where=~self._known)
            self._coefficients, before = self._wavelets.analyse(self._values), now

    def _fitting(self, components: np.ndarray, step: float, words: int, trials: int = TRIALS) -> Rounded:
        """Search from this `step` for the smallest whose stream fits, along secants of the logarithms of both."""
        least = max(SMALLEST_STEP, float(np.linalg.norm(self._coefficients)) / LARGEST_CODE)
        slope, too_small = -0.7, 0.0
        best, last = None, None
        while best is None or trials > 0:
            self._monitor.advance()
            step, trials = max(step, least), trials - 1
            rounded = self._rounded(components, step)
            length = len(rounded.stream)
            if length > words:
                too_small = step
            elif length >= FILLED * words or step == least:
                return rounded
            else:
                best = rounded
            if last is not None and last[0] != step:
                slope = min(max(math.log(length / last[1]) / math.log(step / last[0]), -2.0), -0.05)
            last = step, length
            step *= min(max(((1 + FILLED) / 2 * words / length) ** (1 / slope), 1e-2), 1e2)
            if best is not None and not too_small < step < best.units[0]:
                step = math.sqrt(too_small * best.units[0])
        return best

    def _rounded(self, components: np.ndarray, step: float) -> Rounded:
        """Round the components, and then the basis that best decodes what they have become."""
        whole = np.abs(components) / step + ROUNDING
        np.copysign(np.floor(whole, out=whole), components, out=whole)
        features = whole.astype(np.int32)
        whole /= norms(features)
        # In float64, because the step may be a very small part of a component.
        pieces = [slice(start, start + MOST_SAMPLES) for start in range(0, len(whole), MOST_SAMPLES)]
        gram, products = np.zeros((2, whole.shape[1], whole.shape[1]))
        for piece in pieces:
            rows = whole[piece].astype(np.float64)
            gram += rows.T @ rows
            products += rows.T @ self._coefficients[piece]
        basis = np.rint(np.linalg.lstsq(gram, products, rcond=1e-10)[0] / step).astype(np.int32)
        network = np.zeros(self._shape.shapes["network"], np.int32)
        codes = Codes(features, basis, self._poles, self._knees, network, self._gains)
        return self._encoded(codes, [step] + [1.0] * (self._shape.depth + 1))

    def _encoded(self, codes: Codes, units: list[float]) -> Rounded:
        return Rounded(codes, np.array(units, np.float32).tolist(), encode(codes, self._wavelets))

    def _inputs(self, tensors: Tensors) -> Tensor:
        features = tensors["grid"][:, : self._shape.read]
        place = pyramid_of(self._shape.level, features.device).centres(0, torch.arange(len(features)))
        return network_inputs(features, place)

    def _residuals(self, tensors: Tensors) -> np.ndarray:
        """Return what a model with these tensors leaves of the known values."""
        decoded = apply_layers(self._shape.network.layers(tensors["network"]), self._inputs(tensors))
        decoded.addmm_(tensors["grid"], tensors["basis"])
        return (self._values - decoded.numpy() * gains_of(self._gains)) * self._known

    def _error(self, rounded: Rounded) -> float:
        residuals = self._residuals(values_of(rounded.codes, rounded.units, self._shape))
        return float((self._wavelets.areas @ np.square(residuals)).sum())

    def _with_network(self, plain: Rounded, settings: Settings) -> Rounded:
        """Add a network that has learnt what the basis leaves. It sees its weights rounded, as they will be."""
        self._monitor.advance(note="training the network")
        tensors = values_of(plain.codes, plain.units, self._shape)
        inputs, targets = self._inputs(tensors), torch.from_numpy(self._residuals(tensors))
        scale = float(targets.square().mean().sqrt()) or 1.0
        areas = torch.from_numpy(self._known * self._wavelets.areas[:, None])
        generator = torch.Generator().manual_seed(settings.seed)
        network = self._shape.network
        weights, gradients, squares, means = torch.zeros((4, network.offsets[-1]), dtype=torch.float32)
        layers, state = network.layers(weights), AdamState(weights, gradients, squares, means, None)
        for layer in layers[:-1]:
            layer.uniform_(-1, 1, generator=generator).div_(math.sqrt(len(layer)))
        steps = min(STEPS, len(inputs) // 32 + 1)
        for step in range(steps):
            cells = torch.randint(len(inputs), (BATCH,), generator=generator)
            rounded = [(layer / unit).round() * unit for layer, unit in zip(layers, _units(layers), strict=True)]
            with torch.enable_grad():
                errors = apply_layers([layer.requires_grad_() for layer in rounded], inputs[cells])
                loss = (areas[cells] * (errors - targets[cells] / scale).square()).mean()
            torch.cat([part.flatten() for part in torch.autograd.grad(loss, rounded)], out=gradients)
            adam(state, Adam(settings.lr or RATE), torch.tensor([min(1, 2 - 2 * step / steps), step + 1.0]))
        units = _units(layers)
        codes = torch.cat([(layer / unit).round().flatten() for layer, unit in zip(layers, units, strict=True)])
        helped = plain.codes._replace(network=codes.nan_to_num(0.0).int().numpy())
        return self._encoded(helped, [plain.units[0], *units[:-1], units[-1] * scale])


def _units(layers: list[Tensor]) -> list[float]:
    return [float(layer.square().mean().sqrt()) / WEIGHT_UNITS or 1.0 for layer in layers]


def choose_knee(values: np.ndarray, bits: float) -> np.ndarray:
    """Return the codes [3, 1] of the highest knee that tames the bright sources among one channel's `values`.

    The file has so many `bits` for each value of the map.
    """
    centre = np.median(values) if len(values) else 0.0
    # The many equal values of a dry region have no detail to keep.
    distances = np.abs(values[values > values.min(initial=math.inf) + SAME] - centre)
    distances = distances[distances > SAME]
    most = max(BRIGHT * np.median(distances), FEWEST_BITS / bits) if len(distances) else math.inf

    def codes(knee: int) -> np.ndarray:
        height = float(knees_of(np.array([knee, 0, 0]))[0])
        middle = round(CODES_A_KNEE * centre / height)
        reach = np.arcsinh(np.abs(values / height - middle / CODES_A_KNEE).max(initial=0))
        return np.array([[knee], [middle], [int(CODES_A_KNEE * reach)]], np.int32)

    def is_tame(knee: int) -> bool:
        return float(companded(torch.from_numpy(values[None]), knees_of(codes(knee))).std(correction=0)) <= most

    return codes(0 if most >= 1 else bisect_left(range(CODES_AN_OCTAVE * KNEE_OCTAVES), True, key=is_tame))


def _gains(values: np.ndarray, coefficients: np.ndarray, known: np.ndarray, shrunk: np.ndarray) -> np.ndarray:
    """Return the code of each channel's gain, from the mean size of its coefficients. A constant channel has none.

    The gain also restores the deviation of a channel that companding has `shrunk`.
    """
    details = np.abs(coefficients).sum(0, where=known, dtype=np.float64) / known.sum(0).clip(min=1)
    octaves, varies = np.zeros(len(details)), details > 0
    octaves[shrunk] = -np.log2(values[:, shrunk].std(0, where=known[:, shrunk]))
    if varies.any():
        details = (details * np.exp2(octaves))[varies]
        octaves[varies] += (FAIRNESS * np.log2(np.median(details) / details)).clip(-GAIN_OCTAVES, GAIN_OCTAVES)
    return np.rint(CODES_AN_OCTAVE * octaves).astype(np.int32)
