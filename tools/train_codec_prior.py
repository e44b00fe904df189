"""Make the weights and tables that the compressor starts from, on random synthetic fields alone.

The result is part of the .fhz format: files decode only with the prior that they were written with.
"""

import argparse
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from fasthp.codec.entropy import TOKENS, blank_tape, tokens_of
from fasthp.codec.joint import JOINT_INPUTS, JOINT_USED
from fasthp.codec.network import FIRST, INPUTS, OUTPUTS, SECOND, USED, WIDTHS, ContextNetwork, new_network
from fasthp.codec.planes import Goal, Scheme, code_pyramid, targets_of
from fasthp.codec.pretrained import load_prior, prices_of
from fasthp.codec.references import ALONE, Earlier, Learner, Trace
from fasthp.codec.scan import CLASSES, ROUNDED, TRELLIS
from fasthp.codec.transforms import analyse, fill_gaps

SIDE, CROP = 192, 96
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
    networks = [new_network(first_weights(random)) for _ in range(3)]
    counts = np.zeros((CLASSES, TOKENS))
    for done in range(rounds):
        field = np.rot90(fields[random.integers(len(fields))], int(random.integers(4)))[:: random.choice([-1, 1])]
        values = np.roll(field, random.integers(SIDE, size=2), (0, 1))[
            None, : random.choice([64, 128])
        ] * random.choice([-1.0, 1.0])
        step = float(np.abs(analyse(values)[1][:, 1::2]).mean() + 1e-4) * 2 ** random.uniform(
            -3.5 if random.random() < 0.9 else -10, 3.5
        )
        counts *= 1 - 5 / rounds
        scheme, rate = Scheme(quantiser, tightening=int(random.integers(3))), 8e-4 * (1 - done / rounds) ** 2 + 1e-5
        teach(networks, counts, scheme, rate, values / step, ALONE)
    return np.stack([network.weights for network in networks]), counts


def teach(
    networks: list[ContextNetwork],
    counts: np.ndarray,
    scheme: Scheme,
    rate: float,
    values: np.ndarray,
    earlier: Earlier,
) -> Trace:
    """Code planes, which are in steps and NaN in gaps, with these networks, and count the tokens."""
    learner, tape, valid = Learner(scheme.quantiser, earlier), blank_tape(values.size), ~np.isnan(values)
    learner.predictors = [own._replace(network=net) for own, net in zip(learner.predictors, networks, strict=True)]
    goal = Goal(targets_of(fill_gaps(values, valid), scheme.quantiser), prices_of(counts), rate)
    planes = code_pyramid(scheme, valid, learner, tape, goal)
    np.add.at(counts, (tape.classes[: tape.cursors[0]], tokens_of(tape.symbols[: tape.cursors[0]])), 1)
    return Trace(valid, planes, learner.memory(planes, tape) if earlier.continued else None)


def crop(fields: list[np.ndarray], random: Random) -> np.ndarray:
    field = np.rot90(fields[random.integers(len(fields))], int(random.integers(4)))
    top, left = random.integers(SIDE - CROP, size=2)
    field = field[top : top + CROP, left : left + CROP]
    return random.choice([-1, 1]) * field / (np.abs(np.diff(field[::2, ::2])).mean() + 1e-2 * field.std() + 1e-9)


def evolving(fields: list[np.ndarray], count: int, random: Random) -> np.ndarray:
    """Return levels or steps [count, CROP, CROP]: features that move and are renewed, some that stay, and noise."""
    places = np.indices((CROP, CROP), float)
    flow = np.stack([_slow(random) + random.normal() for _ in places]) * random.choice([0, 0, 0.2, 0.7, 2])
    renewal = np.minimum(10 ** random.uniform(-1.5, 0.2) * np.exp(random.uniform(0, 1) * _slow(random)), 1)
    amplitude = np.exp(random.uniform(0, 1) * _slow(random))
    planes = [crop(fields, random)]
    for _ in range(count + 1):
        moved = ndimage.map_coordinates(planes[-1], places + flow, mode="mirror") if flow.any() else planes[-1]
        planes.append(moved * np.sqrt(1 - renewal**2) + renewal * crop(fields, random))
    stack = np.array(planes)
    side = random.choice([0, 0.5, 1]) * random.random()  # levels are smooth along their axis
    stack = amplitude * (stack[1:-1] + side * (stack[:-2] + stack[2:]))
    if random.random() < 0.5:
        land = _slow(random) + 0.3 * crop(fields, random) > random.normal()
        strengths = 1 + random.uniform(0, 0.5) * random.standard_normal((count, 1, 1))
        stack += land * crop(fields, random) * random.lognormal(0, 1) * strengths
    if random.random() < 0.4:
        spread = np.exp(0.7 * _slow(random) + random.uniform(0, 1) * random.standard_normal((CROP, CROP)))
        stack += random.lognormal(-2, 1) * spread * random.standard_normal(stack.shape)
    return stack


def _slow(random: Random) -> np.ndarray:
    return ndimage.zoom(random.standard_normal((knots := random.choice([2, 4, 8]), knots)), CROP / knots)


def related(stack: np.ndarray, fields: list[np.ndarray], random: Random) -> np.ndarray:
    """Return another variable: in part a multiple of this one, or of its slope, or only busy in the same places."""
    own, kind = evolving(fields, len(stack), random), random.random()
    if kind < 0.25:
        busy = ndimage.gaussian_filter(np.abs(ndimage.laplace(stack, axes=(1, 2))), (0, *[random.uniform(0.5, 3)] * 2))
        return own * (0.3 + busy / busy.mean())
    shared = np.gradient(stack, axis=random.integers(1, 3)) if kind < 0.4 else stack
    shared = ndimage.gaussian_filter(shared, (0, *[random.choice([0, 0, 0.6])] * 2))
    return shared * (
        random.choice([-1, 1]) + 10 ** random.uniform(-2, 0.3) * _slow(random)
    ) + own * 10 ** random.uniform(-1.7, 0.5)


def widened(weights: np.ndarray) -> np.ndarray:
    """Return those of a network that also reads references, and as yet makes nothing of them."""
    first, second, head = np.split(weights, [INPUTS * FIRST, len(weights) - SECOND * OUTPUTS])
    used = head.reshape(SECOND, OUTPUTS) * (np.arange(OUTPUTS) < USED)
    return np.concatenate([first, np.zeros((JOINT_INPUTS - INPUTS) * FIRST), second, used.ravel()])


def train_linked(
    quantiser: int, fields: list[np.ndarray], rounds: int, random: Random
) -> tuple[np.ndarray, np.ndarray]:
    """As `train`, on a few related variables at a time, with the links that a file would have."""
    networks = [new_network(widened(weights), JOINT_USED) for weights in load_prior(quantiser).weights]
    counts = load_prior(quantiser).tables.copy()
    for done in range(rounds):
        variables, levels = ((5, 1), (2, 4), (1, 7))[random.integers(3)]
        stacks = [evolving(fields, levels, random)]
        for _ in range(variables - 1):
            stacks.append(related(stacks[random.integers(len(stacks))], fields, random))
        gaps = (_slow(random) + 0.2 * crop(fields, random) > 0.8) & (random.random() < 0.2)
        fineness, traces = random.uniform(-4 if random.random() < 0.93 else -9, 3), dict[tuple[int, int], Trace]()
        scheme, rate = Scheme(quantiser, tightening=int(random.integers(3))), 5e-4 * (1 - done / rounds) ** 2 + 1e-5
        counts *= max(1 - 5 / rounds, 0)
        for number, stack in enumerate(stacks):
            step = np.abs(np.diff(stack)).mean() * 2 ** (fineness + random.normal(0, 0.7))
            for level, plane in enumerate(np.where(gaps & (not gaps.all()), np.nan, stack / step)):
                own = [traces.get((number, level - back)) for back in ((1, 1, 2, 3, 4) if levels > 1 else (1,))]
                others = [traces[other, level] for other in reversed(range(number))]
                earlier = Earlier((*own, *others), own[0].memory if own[0] else None, continued=True)
                traces[number, level] = teach(networks, counts, scheme, rate, plane[None], earlier)
    return np.stack([network.weights for network in networks]), counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", metavar="OUT.npz")
    parser.add_argument("--linked", action="store_true", help="the prior of planes that have references")
    parser.add_argument("--rounds", type=int, help="for each of the two models (default: 24,000, or 1,200 if linked)")
    arguments = parser.parse_args()
    random = np.random.default_rng(0)
    method, rounds = (train_linked, 1200) if arguments.linked else (train, 24_000)
    rounds = arguments.rounds or rounds
    fields = [random_field(random) for _ in range(rounds // (2 if arguments.linked else 6))]
    weights, counts = zip(*(method(kind, fields, rounds, random) for kind in (ROUNDED, TRELLIS)), strict=True)
    np.savez_compressed(arguments.output, weights=np.array(weights, "<f2"), counts=np.rint(counts).astype("<u4"))


if __name__ == "__main__":
    main()
