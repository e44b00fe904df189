"""How a field follows its guides, learnt by predicting each of its values from the nearest others.

A small network turns the guides' values at a place into features. The field is the sum of those features, each times a
coefficient that varies from place to place, and kriging on the nearest samples gives the coefficients. The network,
and how quickly each coefficient varies, are trained together.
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
from fasthp.priors.smoothness import Tick
from fasthp.sphere.pixels import unit_vectors

NEIGHBOURS = 25  # in a neighbourhood, its own sample included
TAPER = 1
HIDDEN = 16
WIDEST, SMOOTH, DECAY, ODDS = 2.0, 1.5, 0.01, 1.0
STEPS, BATCH = 160, 96
RATE, NETWORK_RATE = 0.06, 0.4  # the second as a share of the first
FREE_MEAN = 100.0  # the variance of a neighbourhood's mean, in its largest other variance
JITTER = 1e-9  # of that, which keeps a covariance positive
SURE = 2.0, 4.0  # in standard errors: a gain from which a guide counts at all, and in full
MOST_COMPARED = 2048  # neighbourhoods on which each guide must show its worth


class Neighbourhoods(NamedTuple):
    """Each holds the nearest samples of one sample, which comes last."""

    places: Tensor  # [n, neighbours, 3] float64, from that sample
    values: Tensor  # [n, neighbours] float64
    guides: Tensor  # [n, neighbours, guides] float64

    def at(self, chosen: Tensor | slice) -> "Neighbourhoods":
        return Neighbourhoods(*(part[chosen] for part in self))

    @staticmethod
    def joined(parts: Sequence["Neighbourhoods"]) -> "Neighbourhoods":
        return Neighbourhoods(*map(torch.cat, zip(*parts, strict=True)))


class Samples:
    """At least NEIGHBOURS places, with a field's finite `values` [n] and its `guides` [guides, n] there."""

    def __init__(self, points: Directions, values: Tensor, guides: Tensor) -> None:
        self._places, self._values, self._guides = unit_vectors(*points), values, guides
        self._on_host = self._places.cpu().numpy()
        self._tree = KDTree(self._on_host, balanced_tree=False, compact_nodes=False)

    def around(self, chosen: np.ndarray) -> Neighbourhoods:
        _, nearest = self._tree.query(self._on_host[chosen], NEIGHBOURS, workers=torch.get_num_threads())
        nearest = torch.from_numpy(nearest[:, ::-1].copy()).to(self._values.device)
        places = self._places[nearest]
        return Neighbourhoods(places - places[:, -1:], self._values[nearest].double(), self._guides.T[nearest].double())


class Relation:
    """Its features are two sizes of what no guide explains, each guide times a size, and each guide, bent.

    The coefficients of all but the last kind vary within a neighbourhood, with a powered exponential covariance.
    """

    def __init__(self, examples: Neighbourhoods, seed: int) -> None:
        device, count, own = examples.values.device, examples.guides.shape[2], examples.guides[:, -1]
        steps, guide_steps = (part[:, -1] - part[:, -5:-1].mean(1) for part in examples[1:])
        self._unit, self._guide_units = _size(steps), _size(guide_steps)
        self._spacing = _size(examples.places[:, -3].norm(dim=1).median()[None])
        self._centres = own.median(0).values
        self._spreads = _size((own - self._centres).abs().mean(0, keepdim=True))
        self._range = self._tamed(own).aminmax(dim=0)
        self._random = np.random.default_rng(seed)
        self._used = own.new_ones(count)
        starts = {
            "inner": self._random.uniform(-1, 1, (HIDDEN, count + 1)) / np.sqrt(count),
            "outer": np.zeros((count + 1, HIDDEN + 1)),
            "lengths": np.array([2.0, 0.5, *[1.5] * count]),  # logarithms, in spacings
            "sizes": np.concatenate([[0, 0], -np.log((self._spreads / self._guide_units).clamp(min=1).cpu().numpy())]),
            "powers": np.ones(count + 2),  # logits of half the power
            "slopes": np.zeros(count),  # the usual ones
            "doubts": np.zeros(count),  # logarithms of how far a neighbourhood's slopes are from those
            "noise": np.array([-3.0]),
        }
        self._weights = {name: torch.from_numpy(start).to(device) for name, start in starts.items()}

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self._used) + 1

    def train(self, examples: Neighbourhoods, tick: Tick) -> None:
        """Adam, on batches that favour the neighbourhoods with the most to explain."""
        spreads = examples.values.std(1).cpu().numpy()
        odds = (spreads / (spreads.mean() or 1)).clip(max=20) ** ODDS + 0.3
        batches = self._random.choice(len(odds), (STEPS, BATCH), p=odds / odds.sum())
        weights = self._weights
        means, squares = ({name: torch.zeros_like(part) for name, part in weights.items()} for _ in range(2))
        for step, batch in enumerate(torch.from_numpy(batches).to(self._used.device)):
            tick()
            with torch.enable_grad():
                self._weights = {name: part.detach().requires_grad_() for name, part in weights.items()}
                misses, variances = self._misses(examples.at(batch))
                loss = LOSS(misses, variances).mean() + DECAY * self._weights["outer"][:, 1:].square().sum()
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
        unseen = unseen.at(slice(MOST_COMPARED))
        for guide in range(len(self._used)):
            with_it = self._misses(unseen)[0].abs()
            self._used[guide] = 0
            self._used[guide] = certainty(self._misses(unseen)[0].abs().sqrt() - with_it.sqrt()) > 0

    def features(self, guides: Tensor) -> Tensor:
        """From [..., guides] to [..., features], in the same precision."""
        inner, outer = (self._weights[name].to(guides.dtype) for name in ("inner", "outer"))
        used, centres, spreads, units, low, high = (
            part.to(guides.dtype)
            for part in (self._used, self._centres, self._spreads, self._guide_units, *self._range)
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
        size = backend_for(self._used.device).batch_size // 512
        found = self._used.new_empty((2, self.size, len(chosen)), dtype=torch.float32)
        for start in range(0, len(chosen), size):
            tick()
            some = samples.around(chosen[start : start + size])
            features = self.features(some.guides)
            varying, bent, correlations, factor, targets = self._system(
                some._replace(values=some.values * scale), features
            )
            duals = torch.cholesky_solve(targets[..., None], factor)
            local = ((varying * correlations[:, :, -1].mT * duals).sum(1) * self._weights["sizes"].exp())[:, 1:]
            slopes = self._weights["slopes"] + self._weights["doubts"].exp() * (bent * duals).sum(1)
            found[0, :, start : start + size] = ((local + functional.pad(slopes, (1, 0))) * (self._unit / scale)).T
            found[1, :, start : start + size] = (features * _taper(some.places)[..., None]).sum(1).T
        return found.nan_to_num_(0, 0, 0)

    def _misses(self, examples: Neighbourhoods) -> tuple[Tensor, Tensor]:
        """Return by how much the others miss each neighbourhood's own sample, and the variance that they expect."""
        *_, factor, targets = self._system(examples, self.features(examples.guides))
        white = torch.linalg.solve_triangular(factor, targets[..., None], upper=False)[..., 0]
        deviation = factor[:, -1, -1]
        return white[:, -1] * deviation, white[:, :-1].square().mean(1) * deviation.square() + 1e-12

    def _system(self, some: Neighbourhoods, features: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return both kinds of feature, the first's correlations, the covariance's factor, and what it must explain."""
        weights = self._weights
        varying = functional.pad(features, (1, 0), value=1.0) * weights["sizes"].exp()
        bent = features[..., 1:]
        bent, places = bent - bent.mean(1, keepdim=True), some.places / self._spacing
        targets = (some.values - some.values.mean(1, keepdim=True)) / self._unit - bent @ weights["slopes"]
        bent = bent * weights["doubts"].exp()
        distances = torch.cdist(places, places, compute_mode="donot_use_mm_for_euclid_dist").add_(1e-30).log_()[:, None]
        lengths, powers = weights["lengths"][:, None, None], 2 * weights["powers"].sigmoid()[:, None, None]
        powers = torch.cat([powers[:2], SMOOTH + (1 - SMOOTH / 2) * powers[2:]])
        correlations = torch.addcmul(-lengths * powers, distances, powers).exp().neg().exp()
        covariance = (correlations * varying.mT[..., None] * varying.mT[:, :, None]).sum(1) + bent @ bent.mT
        largest = covariance.detach().diagonal(dim1=1, dim2=2).amax(1, keepdim=True)
        noise = (weights["noise"].exp() * varying[..., 1]).square() + JITTER * largest
        factor, _ = torch.linalg.cholesky_ex(covariance + torch.diag_embed(noise) + FREE_MEAN * largest[..., None])
        return varying, bent, correlations, factor, targets

    def _tamed(self, guides: Tensor) -> Tensor:
        return ((guides - self._centres) / self._spreads).asinh()


def LOSS(misses, variances):
    import os

    t = variances.log() / 2 + 3 * torch.log1p(misses.square() / variances / 5)
    l1 = (misses.square() / variances.detach() + 0.3).sqrt()
    w = float(os.environ.get("T", 0.3))
    return w * t + (1 - w) * l1


def certainty(gains: Tensor) -> Tensor:
    """Return from 0, where the mean of the `gains` [n] could be chance, to 1, where it is surely above zero."""
    errors = gains.mean() * len(gains) ** 0.5 / gains.std()
    return ((errors - SURE[0]) / (SURE[1] - SURE[0])).clamp(0, 1).nan_to_num(0.0)


def _size(values: Tensor) -> Tensor:
    """Return the root mean square along the first axis, or 1 where that is 0."""
    largest = values.abs().amax(0)
    return ((values / largest).square().mean(0).sqrt() * largest).nan_to_num(1.0)


def _taper(places: Tensor) -> Tensor:
    """Return weights [n, neighbours] that fall to nothing at the farthest, so that their means are smooth."""
    squares = places.square().sum(2)
    return functional.normalize((1 - squares / squares[:, :1]).nan_to_num(0.0).clamp(min=1e-6) ** TAPER, 1, 1)
