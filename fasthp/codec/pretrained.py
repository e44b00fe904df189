"""What encoder and decoder know before they see a file. tools/train_codec_prior.py made it from synthetic fields."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.entropy import TOKENS
from fasthp.codec.scan import PRICED, TRELLIS

_BIT_PRICE = 0.07  # the squared error, in steps, that the trellis accepts to save a bit
_STRENGTH = 512  # of a table, in symbols; more where nearly all are zero, as those tell little


class Pretrained(NamedTuple):
    weights: Array  # [phases, weights]
    tables: Array  # [classes, TOKENS]: the counts that the entropy coder starts from
    prices: Array


def _smoothed(counts: Array) -> Array:
    counts = counts + 1 / (1 + np.arange(TOKENS))
    return counts / np.cumsum(counts, axis=1)[:, -1:]


def prices_of(counts: Array) -> Array:
    """Return what the trellis charges for each class's magnitudes, sign included."""
    return _BIT_PRICE * ((np.arange(PRICED) > 0) - np.log2(_smoothed(counts)[:, :PRICED]))


@cache
def load_prior(quantiser: int, linked: bool = False) -> Pretrained:
    """The networks of `linked` planes also read references."""
    with np.load(Path(__file__).with_name("prior_v2.npz" if linked else "prior_v1.npz")) as stored:
        weights, counts = (stored[name][int(quantiser == TRELLIS)] for name in ("weights", "counts"))
    shares = _smoothed(counts)
    return Pretrained(weights, shares * _STRENGTH / np.sqrt(1 - shares[:, :1]), prices_of(counts))
