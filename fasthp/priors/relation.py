"""How a field follows its guides, learnt by predicting each of its values from the nearest others.

A small network turns the guides' values at a place into features. The field is the sum of those features, each times a
coefficient that varies from place to place, and kriging on the nearest samples gives the coefficients. The network,
and how quickly each coefficient varies, are trained together.

Here every guide comes twice, as `with_details` gives them: all of their values, and then their small scales. The
coefficient of a small scale may change from one sample to the next, so that each bright source has its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from fasthp.kernels.operands import Directions
from fasthp.ops.backend import backend_for
from fasthp.ops.direct_grid import DirectGrid
from fasthp.priors.smoothness import Tick
from fasthp.sphere.levels import Levels, one_level_of
from fasthp.sphere.pixels import unit_vectors

NEIGHBOURS, INNER = 25, 9  # in a neighbourhood, its own sample included; and those of them that are predicted
BLURS, BLUR_SPACING = 3, 0.6  # trips to a grid of this spacing, in that of the samples, which take the small scales
HIDDEN = 16
WIDEST = 4.0  # the logarithm of the most by which the network may scale what no guide explains
SMALL_LENGTH, SMALL_POWER = 0.5, 1.0  # of the small scales' coefficients; learnt, they suit the faint samples alone
STEPS, BATCH = 60, 96
RATE, NETWORK_RATE, DECAY = 0.12, 0.3, 0.06  # the second as a share of the first
LIKELIHOOD = 0.3  # its share of the loss, beside the size of the misses
FREE_MEAN = 100.0  # the variance of a neighbourhood's mean, in its largest other variance
JITTER = 1e-9  # of that, which keeps a covariance positive
SURE = 2.0, 4.0  # in standard errors: a gain from which a guide counts at all, and in full
MOST_COMPARED = 1024  # neighbourhoods on which each guide must show its worth


def with_details(level: Levels, guides: Tensor, spacing: float) -> Tensor:
    """Return `guides` [guides, cells], and after them what samples with this `spacing` cannot resolve of each."""
    rings, coarseness = level.rings[0], max(BLUR_SPACING * spacing / level.spacing, 1.3)
    grid = DirectGrid(one_level_of(level, coarseness), len(guides), guides.device)
    weights = grid.spread_cells(rings, torch.ones_like(guides[:1])).clamp(min=1e-9)
    blurred = guides
    for _ in range(BLURS):  # one trip to a coarser grid would leave its pattern
        grid.table.copy_((grid.spread_cells(rings, blurred) / weights).T)
        blurred = grid.at_cells(rings)
    return torch.cat([guides, guides - blurred])


class Neighbourhoods(NamedTuple):
    """Each holds the nearest samples of one sample, which comes last."""

    places: Tensor  # [n, neighbours, 3] float64, from that sample
    values: Tensor  # [n, neighbours] float64
    guides: Tensor  # [n, neighbours, guides] float64
    hidden: Tensor  # [n, neighbours]: the samples that training may not try to predict

    def at(self, chosen: Tensor | slice) -> "Neighbourhoods":
        return Neighbourhoods(*(part[chosen] for part in self))

    @staticmethod
    def joined(parts: Sequence["Neighbourhoods"]) -> "Neighbourhoods":
        return Neighbourhoods(*map(torch.cat, zip(*parts, strict=True)))


class Samples:
    """At least NEIGHBOURS places, with a field's finite `values` [n] and its `guides` [guides, n] there."""

    def __init__(self, points: Directions, values: Tensor, guides: Tensor, hidden: Tensor | None = None) -> None:
        self._places, self._values, self._guides = unit_vectors(*points), values, guides
        self._hidden = torch.zeros_like(values, dtype=torch.bool) if hidden is None else hidden
        self._on_host = self._places.cpu().numpy()
        self._tree = KDTree(self._on_host, balanced_tree=False, compact_nodes=False)

    def __len__(self) -> int:
        return len(self._values)

    def around(self, chosen: np.ndarray) -> Neighbourhoods:
        _, found = self._tree.query(self._on_host[chosen], NEIGHBOURS, workers=torch.get_num_threads())
        nearest = torch.from_numpy(found[:, ::-1].copy()).to(self._values.device)
        places, values, guides = self._places[nearest], self._values[nearest], self._guides.T[nearest]
        return Neighbourhoods(places - places[:, -1:], values.double(), guides.double(), self._hidden[nearest])


class _System(NamedTuple):
    """Kriging in n neighbourhoods. Its terms are a constant and the features."""

    terms: Tensor  # [n, neighbours, terms], each times the usual size of its coefficient
    correlations: Tensor  # [n, terms, neighbours, neighbours], of each coefficient
    sloped: Tensor  # [n, neighbours, guides]: centred, and times the usual size of a neighbourhood's own slope
    factor: Tensor  # [n, neighbours, neighbours]: Cholesky's, of the covariance
    targets: Tensor  # [n, neighbours]: what the usual slopes leave


class Relation:
    """Its features are the size of what no guide explains, and each guide, bent."""

    def __init__(self, examples: Neighbourhoods, seed: int) -> None:
        device, count, own = examples.values.device, examples.guides.shape[2], examples.guides[:, -1]
        steps, guide_steps = (part[:, -1] - part[:, -5:-1].mean(1) for part in (examples.values, examples.guides))
        self._unit, self._guide_units = _size(steps), _size(guide_steps)
        self._spacing = _size(examples.places[:, -3].norm(dim=1).median()[None])
        self._centres = own.median(0).values
        self._spreads = _size((own - self._centres).abs().mean(0, keepdim=True))
        self._range = ((own - self._centres) / self._spreads).asinh().aminmax(dim=0)
        self._random = np.random.default_rng(seed)
        self._used = own.new_ones((2, count // 2))
        relative_spreads = (self._spreads / self._guide_units).clamp(min=1).cpu().numpy()
        scaled = (guide_steps / self._guide_units)[:, : count // 2].cpu().numpy()
        slopes = np.linalg.lstsq(scaled, (steps / self._unit).cpu().numpy(), rcond=0.1)[0]
        starts = {
            "inner": self._random.uniform(-1, 1, (HIDDEN, count + 1)) / np.sqrt(count),
            "outer": np.zeros((count + 1, HIDDEN + 1)),
            "sizes": np.pad(-np.log(relative_spreads), (2, 0)),  # logarithms, of each term's coefficient
            "lengths": np.array([2.0, 0.5, *[1.5] * (count // 2)]),  # logarithms, in spacings
            "powers": np.ones(count // 2 + 2),  # logits of half the power of the distance in a correlation
            "slopes": np.pad(slopes, (0, count // 2)),  # the usual ones
            "doubts": np.repeat([0.0, -1.5], count // 2),  # logarithms of how far a neighbourhood's are from those
            "noise": np.array([-3.0]),
        }
        self._weights = {name: torch.from_numpy(start).to(device) for name, start in starts.items()}

    def train(self, examples: Neighbourhoods, tick: Tick) -> None:
        """Adam, written out because importing torch's takes as long as this does."""
        weights = self._weights
        means, squares = ({name: torch.zeros_like(part) for name, part in weights.items()} for _ in range(2))
        for step, batch in enumerate(self._drawn(examples, STEPS * BATCH, again=True).split(BATCH)):
            tick()
            with torch.enable_grad():
                self._weights = {name: part.detach().requires_grad_() for name, part in weights.items()}
                some = examples.at(batch)
                losses = _losses(*self._misses(some)) * ~some.hidden[:, -INNER:]
                loss = losses.mean() + DECAY * self._weights["outer"][:, 1:].square().sum()
                gradients = [part.nan_to_num(0, 0, 0) for part in torch.autograd.grad(loss, [*self._weights.values()])]
            length = torch.cat([part.flatten() for part in gradients]).norm().clamp(min=1)
            rate = RATE * (1 - step / STEPS) * (1 - 0.95 ** (step + 1)) ** 0.5 / (1 - 0.9 ** (step + 1))
            for (name, part), gradient in zip(weights.items(), gradients, strict=True):
                means[name].lerp_(gradient / length, 0.1)
                squares[name].lerp_((gradient / length).square(), 0.05)
                share = NETWORK_RATE if part.dim() == 2 else 1.0
                part.addcdiv_(means[name], squares[name].sqrt() + 1e-8, value=-rate * share)
        self._weights = weights

    def drop_idle_guides(self, unseen: Neighbourhoods) -> None:
        """Stop reading each guide without which these examples are predicted about as well."""
        unseen = unseen.at(self._drawn(unseen, min(MOST_COMPARED, len(unseen.values)), again=False))
        for guide in range(self._used.shape[1]):
            with_it = self._misses(unseen)[0][:, -1]
            self._used[:, guide] = 0
            self._used[:, guide] = certainty(self._misses(unseen)[0][:, -1], with_it) > 0

    def features(self, guides: Tensor) -> Tensor:
        """From [..., guides] to [..., features], in the same precision."""
        inner, outer = (self._weights[name].to(guides.dtype) for name in ("inner", "outer"))
        used, centres, spreads, units, low, high = (
            part.to(guides.dtype)
            for part in (self._used.flatten(), self._centres, self._spreads, self._guide_units, *self._range)
        )
        guides = (guides - centres) * used / spreads
        # Beyond the values that it has seen, the network changes no more, and the guides count in proportion.
        hidden = functional.silu(functional.linear(guides.asinh().clamp(low, high) / 2, inner[:, 1:], inner[:, 0]))
        outputs = functional.linear(hidden, outer[:, 1:], outer[:, 0])
        size = (WIDEST * (outputs[..., :1] / WIDEST).tanh()).exp()
        return torch.cat([size, (guides + outputs[..., 1:]) * used * (spreads / units)], -1)

    def coefficients(self, samples: Samples, chosen: np.ndarray, tick: Tick, scale: float) -> Tensor:
        """Return [2, features, n]: the coefficients at these samples, and the features' means around them.

        A value of the samples is `scale` in the unit of the examples.
        """
        weights, size = self._weights, backend_for(self._used.device).batch_size // 1024
        found = self._used.new_empty((2, self._used.numel() + 1, len(chosen)), dtype=torch.float32)
        for start in range(0, len(chosen), size):
            tick()
            some = samples.around(chosen[start : start + size])
            features = self.features(some.guides)
            system = self._system(some._replace(values=some.values * scale), features)
            duals = torch.cholesky_solve(system.targets[..., None], system.factor)
            local = (system.terms * system.correlations[:, :, -1].mT * duals).sum(1) * weights["sizes"].exp()
            slopes = weights["slopes"] + weights["doubts"].exp() * (system.sloped * duals).sum(1)
            coefficients = local[:, 1:] + functional.pad(slopes, (1, 0))
            found[0, :, start : start + size] = (coefficients * (self._unit / scale)).T
            found[1, :, start : start + size] = (features * _taper(some.places)[..., None]).sum(1).T
        return found.nan_to_num_(0, 0, 0)

    def _drawn(self, examples: Neighbourhoods, count: int, *, again: bool) -> Tensor:
        """Return a choice of examples that favours those with the most to explain."""
        spreads = examples.values.std(1).cpu().numpy()
        odds = (spreads / (spreads.mean() or 1)).clip(max=20) + 0.3
        return torch.from_numpy(self._random.choice(len(odds), count, again, odds / odds.sum())).to(self._used.device)

    def _misses(self, examples: Neighbourhoods) -> tuple[Tensor, Tensor]:
        """Return [n, INNER]: by how much the others miss each inner sample, and the variance that they expect."""
        *_, factor, targets = self._system(examples, self.features(examples.guides))
        inner = torch.eye(NEIGHBOURS, dtype=factor.dtype, device=factor.device)[:, -INNER:]
        sides = torch.cat([targets[..., None], inner.expand(len(targets), -1, -1)], 2)
        white, columns = torch.linalg.solve_triangular(factor, sides, upper=False).split([1, INNER], 2)
        precisions = columns.square().sum(1)
        misses = (columns * white).sum(1) / precisions
        others = (white.square().sum(1) - misses.square() * precisions).clamp(min=0) / (NEIGHBOURS - 2)
        return misses, others / precisions + 1e-12

    def _system(self, some: Neighbourhoods, features: Tensor) -> _System:
        weights, small = self._weights, (0, self._used.shape[1])
        terms = functional.pad(features, (1, 0), value=1.0) * weights["sizes"].exp()
        sloped = features[..., 1:] - features[..., 1:].mean(1, keepdim=True)
        targets = (some.values - some.values.mean(1, keepdim=True)) / self._unit - sloped @ weights["slopes"]
        sloped, places = sloped * weights["doubts"].exp(), some.places / self._spacing

        distances = torch.cdist(places, places, compute_mode="donot_use_mm_for_euclid_dist").add_(1e-30).log_()
        lengths = functional.pad(weights["lengths"], small, value=SMALL_LENGTH)[:, None, None]
        powers = 2 * functional.pad(weights["powers"], small, value=SMALL_POWER).sigmoid()[:, None, None]
        correlations = torch.addcmul(-lengths * powers, distances[:, None], powers).exp().neg().exp()
        covariance = (correlations * terms.mT[..., None] * terms.mT[:, :, None]).sum(1) + sloped @ sloped.mT
        largest = covariance.detach().diagonal(dim1=1, dim2=2).amax(1, keepdim=True)
        noise = (weights["noise"].exp() * terms[..., 1]).square() + JITTER * largest
        factor, _ = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise) + FREE_MEAN * largest[..., None])
        return _System(terms, correlations, sloped, factor, targets)


def certainty(misses: Tensor, others: Tensor) -> Tensor:
    """Return from 0, where the `others` [n] could be smaller than the `misses` by chance, to 1, where they surely are.

    Roots keep a few bright sources from deciding.
    """
    gains = misses.abs().sqrt() - others.abs().sqrt()
    errors = gains.mean() * len(gains) ** 0.5 / gains.std()
    return ((errors - SURE[0]) / (SURE[1] - SURE[0])).clamp(0, 1).nan_to_num(0.0)


def _losses(misses: Tensor, variances: Tensor) -> Tensor:
    """Student's t with 5 degrees of freedom sets the variances, and the misses' own size keeps the mean first."""
    surprise = variances.log() / 2 + 3 * torch.log1p(misses.square() / variances / 5)
    return LIKELIHOOD * surprise + (1 - LIKELIHOOD) * (misses.square() / variances.detach() + 0.3).sqrt()


def _size(values: Tensor) -> Tensor:
    """Return the root mean square along the first axis, or 1 where that is 0."""
    largest = values.abs().amax(0)
    return ((values / largest).square().mean(0).sqrt() * largest).nan_to_num(1.0)


def _taper(places: Tensor) -> Tensor:
    """Return weights [n, neighbours] that fall to nothing at the farthest, so that their means are smooth."""
    squares = places.square().sum(2)
    return functional.normalize((1 - squares / squares[:, :1]).nan_to_num(0.0).clamp(min=1e-6), 1, 1)
