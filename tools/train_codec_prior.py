"""Make the weights and tables that the compressor starts from, on random synthetic fields alone.

The result is part of the .fhz format: files decode only with the prior that they were written with.
"""

import argparse
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from fasthp.codec.entropy import TOKENS, blank_tape, tokens_of
from fasthp.codec.network import WIDTHS
from fasthp.codec.phases import new_predictor
from fasthp.codec.planes import Goal, Scheme, code_pyramid, targets_of
from fasthp.codec.pretrained import prices_of
from fasthp.codec.scan import CLASSES, ROUNDED, TRELLIS
from fasthp.codec.transforms import analyse

SIDE = 192
Random = np.random.Generator


def gaussian(random: Random, slope: float, cut: float = np.inf, stretch: float = 1) -> np.ndarray:
    """Return a field of unit variance with a power-law spectrum, which falls away past `cut` cycles a pixel."""
    down, right = fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE)
    angle = random.choice([0, np.pi / 4, -np.pi / 4, np.pi / 2, random.uniform(0, np.pi)])
    along, across = down * np.cos(angle) + right * np.sin(angle), right * np.cos(angle) - down * np.sin(angle)
    wave = np.hypot(along * stretch, across / stretch)
    amplitude = (wave + 1 / SIDE) ** (-slope / 2) * np.exp(-((wave / cut) ** random.choice([1, 2, 2, 8])))
    field = fft.irfft2(amplitude * fft.rfft2(random.standard_normal((SIDE, SIDE))))
    return (field - field.mean()) / field.std()


def component(random: Random) -> np.ndarray:
    """Return a field with fronts, ridges, patches or sources."""
    field = gaussian(random, random.uniform(2, 5), stretch=np.exp(random.normal(0, 0.25)))
    match random.integers(8):
        case 0:
            field = np.tanh(field * random.uniform(1, 8)) + random.uniform(0, 1) * field
        case 1:
            field = np.abs(field)
        case 2:
            field = np.exp(field * random.uniform(0.5, 2))
        case 3:
            rough = gaussian(random, random.uniform(1, 3.5))
            field = field + random.uniform(0.05, 1) * rough * np.maximum(gaussian(random, 4) - random.normal(), 0)
        case 4:
            field = gaussian(random, random.uniform(1, 3)) * np.exp(field * random.uniform(0.3, 1.3))
        case 5:
            field += (random.random(field.shape) < 10 ** random.uniform(-3.5, -2)) * random.lognormal(0, 1, field.shape)
    if random.random() < 0.5:  # stirring draws features out into filaments
        down, right = np.gradient(gaussian(random, random.uniform(6, 8)))
        flow = np.stack([right, -down]) * random.uniform(1, 6) / np.hypot(down, right).mean()
        for _ in range(random.integers(1, 4)):
            field = ndimage.map_coordinates(field, np.indices(field.shape) + flow, order=1, mode="grid-wrap")
    return field / field.std()


def random_field(random: Random) -> np.ndarray:
    if random.random() < 0.15:
        return gaussian(random, random.uniform(0, 4), random.uniform(0.1, 0.6), np.exp(random.normal(0, 0.25)))
    field = sum((component(random) * random.lognormal(0, 1) for _ in range(random.integers(1, 4))), np.zeros(()))
    if random.random() < 0.7:
        field = ndimage.gaussian_filter(field, random.lognormal(-0.3, 0.5) * random.lognormal(0, 0.3, 2), mode="wrap")
    return np.maximum(field, np.quantile(field, random.uniform(0.1, 0.8))) if random.random() < 0.08 else field


def first_weights(random: Random) -> np.ndarray:
    gains = (0.7, 1.2, 0.05)
    return np.concatenate(
        [random.normal(0, g / a**0.5, a * b) for g, (a, b) in zip(gains, pairwise(WIDTHS), strict=True)]
    )


def train(quantiser: int, fields: list[np.ndarray], rounds: int, random: Random) -> tuple[np.ndarray, np.ndarray]:
    """Code random crops one after another, and return the networks [3, weights] and tables that this leaves."""
    networks = [new_predictor(first_weights(random)).network for _ in range(3)]
    counts = np.zeros((CLASSES, TOKENS))
    for done in range(rounds):
        field = np.rot90(fields[random.integers(len(fields))], int(random.integers(4)))[:: random.choice([-1, 1])]
        values = np.roll(field, random.integers(SIDE, size=2), (0, 1))[
            None, : random.choice([64, 128])
        ] * random.choice([-1.0, 1.0])
        step = float(np.abs(analyse(values)[1][:, 1::2]).mean() + 1e-4) * 2 ** random.uniform(
            -3.5 if random.random() < 0.9 else -10, 3.5
        )
        scheme = Scheme(quantiser, tightening=int(random.integers(3)))
        predictors = [new_predictor(network.weights)._replace(network=network) for network in networks]
        tape = blank_tape(values.size)
        goal = Goal(
            targets_of(values / step, quantiser),
            prices_of(counts),
            teaching_rate=8e-4 * (1 - done / rounds) ** 2 + 1e-5,
        )
        code_pyramid(scheme, np.ones(values.shape, bool), predictors, tape, goal)
        counts *= 1 - 5 / rounds
        counts += np.bincount(
            tape.classes.astype(int) * TOKENS + tokens_of(tape.symbols), minlength=counts.size
        ).reshape(counts.shape)
    return np.stack([network.weights for network in networks]), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", metavar="OUT.npz")
    parser.add_argument("--rounds", type=int, default=24_000, help="crops for each of the two models")
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    fields = [random_field(random) for _ in range(arguments.rounds // 6)]
    weights, counts = zip(*(train(kind, fields, arguments.rounds, random) for kind in (ROUNDED, TRELLIS)), strict=True)
    np.savez_compressed(arguments.output, weights=np.array(weights, "<f2"), counts=np.rint(counts).astype("<u4"))


if __name__ == "__main__":
    main()
