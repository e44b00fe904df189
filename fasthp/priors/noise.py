"""The best estimate of a field whose values have noise of known variances: a Wiener filter, block by block."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.ops.backend import add_at
from fasthp.priors.covariance import Covariance, Spectrum
from fasthp.priors.kriging import Amplitude, Data, krige
from fasthp.priors.sites import DEEPEST, Sites, order_of
from fasthp.priors.smoothness import Tick
from fasthp.priors.spectrum import estimate_amplitude, estimate_spectrum

FAINT = 0.1  # signal over noise, in variance: data are pooled over the scales that have less
SOURCE = 50.0  # a chi-square within one pool, beyond its own, that noise does not explain
FEWEST_POOLS = 200


class Filtered(NamedTuple):
    values: Tensor  # [sites, components]
    freedom: Tensor  # [components]: how many numbers the estimate has taken from the data
    spectrum: Spectrum
    amplitude: Amplitude | None
    pooling: int  # the order of the quads in which the data were pooled


def wiener_filter(data: Data, spin: int, spacing: float, tick: Tick) -> Filtered:
    """For one map whose values are of the order of 1."""
    pooling = _pooling(data, order_of(spacing))
    pools = pooled(data, pooling)
    spectrum = estimate_spectrum(pools, spin, spacing, tick)
    covariance = Covariance.of(spectrum, spacing, data.values.device)
    amplitude = estimate_amplitude(covariance, pools, len(pools.sites), tick)
    means, variances = krige(covariance, pools, data.sites, amplitude, tick, dense=True)
    if amplitude is not None:
        variances *= torch.from_numpy(amplitude(data.sites.vectors) ** 2).to(variances.device)[:, None]
    noisy = data.noise > 0
    freedom = (variances / data.noise).clamp_(max=1).where(noisy, 0.0).sum(0)
    return Filtered(means[..., 0].where(noisy, data.values[..., 0]), freedom, spectrum, amplitude, pooling)


def pooled(data: Data, order: int) -> Data:
    """Return the weighted mean of each quad. In deep noise, a block's neighbours then reach as far as they must."""
    if order >= DEEPEST:
        return data
    firsts, pool = _pools(data, order)
    weights = 1 / data.noise
    totals, sums = (_sums(pool, len(firsts), part) for part in (weights, weights[..., None] * data.values))
    vectors = np.add.reduceat(data.sites.vectors * weights[:, :1].cpu().numpy(), firsts)
    sites = Sites(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), data.sites.keys[firsts])
    return Data(sites, sums / totals[..., None], 1 / totals)


def _pools(data: Data, order: int) -> tuple[np.ndarray, Tensor]:
    """Return each quad's first site, and each site's quad."""
    first = data.sites.ranks <= order
    return np.flatnonzero(first), torch.from_numpy(np.cumsum(first) - 1).to(data.values.device)


def _sums(pool: Tensor, count: int, values: Tensor) -> Tensor:
    sums = values.new_zeros((count, *values.shape[1:]))
    add_at(sums, pool, values)
    return sums


def _pooling(data: Data, finest: int) -> int:
    """Return the coarsest order within whose quads the values differ by little more than their noise."""
    pooling = DEEPEST
    for order in range(finest - 1, 0, -1) if data.noise.min() > 0 else ():
        coarser, (firsts, pool) = pooled(data, order), _pools(data, order)
        squares = ((data.values - coarser.values[pool])[..., 0].square() / data.noise).mean(1)
        excess = _sums(pool, len(firsts), squares - 1) + 1
        if len(firsts) < FEWEST_POOLS or excess.sum() > FAINT * (len(pool) - len(firsts)) or excess.max() > SOURCE:
            break
        data, pooling = coarser, order
    return pooling
