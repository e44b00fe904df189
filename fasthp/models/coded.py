"""The whole numbers of a shared model, and the range-coded stream that holds them. docs/channels.md has the layout.

The coder's odds come from whole numbers and from arithmetic that IEEE 754 defines, so all machines agree on them.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

import constriction
import numpy as np
from scipy.sparse import block_diag, csr_array, eye_array

from fasthp.ops.wavelets import Wavelets

_models = constriction.stream.model
# A token stands for the magnitudes from one edge to the next: one each up to 8, then two an octave.
EDGES = np.array([*range(8), *(part << power for power in range(2, 30) for part in (2, 3)), 1 << 31])
# The magnitudes, in 1 / UNIT, that a context expects: two classes an octave.
UNIT = 256
CLASSES = np.array([0, *(part << power for power in range(22) for part in (2, 3))])
LARGEST_CONTEXT = 1 << 14  # of a magnitude, as its neighbours see it
PRIOR_COUNT = 24  # tokens that a class's first guess is worth
# Weights in a coefficient's context: of its neighbours, and of the features before it at its own place. Those features
# also stand in for a neighbour that is not yet known, which counts KNOWN times less.
NEAR, DIAGONAL, EARLIER, KNOWN = 4, 2, 16, 4
PASSES = np.array([[0, 2], [3, 1]])  # by the parity of a coefficient's ring, and of its place in the ring
RAW_BITS = 16  # are coded at a time


class Codes(NamedTuple):
    """All int32."""

    features: np.ndarray  # [cells, outputs]: wavelet coefficients
    basis: np.ndarray  # [outputs, outputs]: a row for each feature
    poles: np.ndarray  # [waves, outputs]
    knees: np.ndarray  # [3, outputs]
    network: np.ndarray  # [weights]
    gains: np.ndarray  # [outputs]


def encode(codes: Codes, wavelets: Wavelets) -> np.ndarray:
    """Return the stream, in uint32."""
    writer = _Writer()
    _walk(writer, codes, wavelets)
    return writer.coder.get_compressed()


def decode(stream: np.ndarray, shapes: list[tuple[int, ...]], wavelets: Wavelets) -> Codes:
    """Undo `encode`, for codes of these shapes. Zeros may follow the stream."""
    try:
        return _walk(_Reader(stream), Codes(*(np.zeros(shape, np.int32) for shape in shapes)), wavelets)
    except AssertionError:  # how constriction reports words that no encoder could have written
        raise ValueError("its stream cannot be decoded") from None


def _walk(coder: "_Coder", codes: Codes, wavelets: Wavelets) -> Codes:
    """Go through the codes in the stream's order. Each part is given to the coder, and replaced by its answer."""
    passes, features = _passes(wavelets), np.ascontiguousarray(codes.features.T)
    odds, earlier = [_Odds() for _ in passes], np.zeros(features.shape[1], np.int32)
    # For the first feature, its mean magnitude in each band stands in for the features before it.
    means = [_magnitudes(features[0, band]).sum(dtype=np.int64) // len(band) for band in wavelets.bands]
    for band, mean in zip(wavelets.bands, coder.rows(np.array([means], np.int32), CLASSES[-1:])[0], strict=True):
        earlier[band] = np.clip(mean, 0, UNIT * LARGEST_CONTEXT)
    for feature, tokens in zip(features, coder.alphabets(features), strict=True):
        magnitudes = earlier.copy()
        for (cells, neighbours, weights), own in zip(passes, odds, strict=True) if tokens > 1 else ():
            expected = (neighbours @ magnitudes + EARLIER * earlier[cells]) // weights
            feature[cells] = numbers = coder.numbers(feature[cells], expected, own, tokens)
            magnitudes[cells] = _magnitudes(numbers)
        earlier = (2 * earlier + magnitudes) // 3
    # A feature's row of the basis is about as large as the feature.
    sizes = np.sqrt(np.einsum("kc,kc->k", *[features.clip(-LARGEST_CONTEXT, LARGEST_CONTEXT)] * 2, dtype=np.int64))
    basis = coder.rows(codes.basis, (sizes * UNIT / np.sqrt(len(sizes))).astype(np.int64))
    poles, knees = (coder.rows(part, np.full(len(part), UNIT * UNIT)) for part in (codes.poles, codes.knees))
    network, gains = (coder.rows(part[None], np.array([2 * UNIT]))[0] for part in (codes.network, codes.gains))
    return Codes(features.T, basis, poles, knees, network, gains)


class _Pass(NamedTuple):
    cells: np.ndarray
    neighbours: csr_array  # [these cells, all cells]: the weights of those in the same band
    weights: np.ndarray  # of each cell's whole context


@lru_cache(maxsize=1)
def _passes(wavelets: Wavelets) -> list[_Pass]:
    blocks, turns = [], np.zeros(len(wavelets.ring), np.int8)
    for band in wavelets.bands:
        rank, place = wavelets.ranks(band)
        turns[band] = PASSES[rank % 2, place % 2]
        across = (wavelets.across(band, band) * (2 * NEAR)).rint().astype(np.int32)
        along = eye_array(len(band), k=1, dtype=np.int32) + eye_array(len(band), k=-1, dtype=np.int32)
        diagonal = across @ along
        diagonal.data = diagonal.data * DIAGONAL // NEAR
        blocks.append(across + NEAR * along + diagonal)
    near, order = block_diag(blocks, "coo"), np.concatenate(wavelets.bands).astype(np.int32)
    rows, columns = order[near.row], order[near.col]
    weights = np.where(turns[columns] < turns[rows], KNOWN * near.data, near.data)
    neighbours = csr_array((weights, (rows, columns)), shape=near.shape)
    groups = (np.flatnonzero(turns == turn) for turn in range(PASSES.size))
    return [_Pass(cells, neighbours[cells], neighbours[cells].sum(1) + EARLIER) for cells in groups if len(cells)]


class _Odds:
    """How often each class has had each token. It starts from a law with the class's mean and a long tail."""

    def __init__(self) -> None:
        means = (CLASSES[:, None] + 4) / UNIT
        beyond = 1 / np.square(1 + EDGES / (2 * means))
        self._counts = PRIOR_COUNT * -np.diff(beyond * beyond)

    def shares(self, tokens: int) -> np.ndarray:
        """Return [classes, tokens]: whole parts of the coder's 2^24, less the 1 that it gives each token itself."""
        counts, spare = self._counts[:, :tokens], (1 << 24) - tokens
        shares = np.floor(counts * (spare / counts.cumsum(1)[:, -1:]))
        shares[:, 0] += spare - shares.sum(1)
        return shares.astype(np.float32)

    def count(self, classes: np.ndarray, tokens: np.ndarray) -> None:
        counts = self._counts.reshape(-1)
        counts += np.bincount(classes * self._counts.shape[1] + tokens, minlength=len(counts))


class _Coder(ABC):
    """What writing and reading share. A reader ignores the numbers that it is given, and answers with the stream's."""

    @abstractmethod
    def _code(self, symbols: np.ndarray, family: object, parameters: np.ndarray) -> np.ndarray: ...

    def alphabets(self, rows: np.ndarray) -> list[int]:
        """Code how many tokens each row needs. A row of zeros needs one, and takes no more room."""
        largest = np.maximum(rows.max(1), -rows.min(1))
        return (1 + self._uniform(_tokens(largest), np.full(len(rows), len(EDGES) - 1))).tolist()

    def rows(self, rows: np.ndarray, expected: np.ndarray) -> np.ndarray:
        odds, coded = _Odds(), np.zeros_like(rows)
        for row, numbers, size, tokens in zip(coded, rows, expected, self.alphabets(rows), strict=True):
            if tokens > 1:
                row[:] = self.numbers(numbers, np.full(len(numbers), size), odds, tokens)
        return coded

    def numbers(self, numbers: np.ndarray, expected: np.ndarray, odds: _Odds, alphabet: int) -> np.ndarray:
        """Code each number's token, and then for those that are not zero, their place in the token and their sign."""
        classes, magnitudes = np.searchsorted(CLASSES, expected, "right") - 1, np.abs(numbers)
        family = _models.Categorical(perfect=False)
        tokens = self._code(_tokens(magnitudes), family, odds.shares(alphabet).take(classes, 0))
        odds.count(classes, tokens)
        some, coded = np.flatnonzero(tokens), np.zeros_like(numbers)
        edges, widths = EDGES[tokens[some]], np.diff(EDGES)[tokens[some]]
        rest = self._uniform(2 * (magnitudes[some] - edges) + (numbers[some] < 0), 2 * widths)
        coded[some] = (edges + (rest >> 1)) * (1 - 2 * (rest & 1))
        return coded

    def _uniform(self, numbers: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        low, sizes = numbers.astype(np.int32) % (1 << RAW_BITS), np.minimum(ranges, 1 << RAW_BITS).astype(np.int32)
        coded, wide = self._code(low, _models.Uniform(), sizes), ranges > sizes
        if wide.any():
            coded[wide] += self._uniform(numbers[wide] >> RAW_BITS, ranges[wide] >> RAW_BITS) << RAW_BITS
        return coded


class _Writer(_Coder):
    def __init__(self) -> None:
        self.coder = constriction.stream.queue.RangeEncoder()

    def _code(self, symbols: np.ndarray, family: object, parameters: np.ndarray) -> np.ndarray:
        self.coder.encode(symbols, family, parameters)
        return symbols


class _Reader(_Coder):
    def __init__(self, stream: np.ndarray) -> None:
        self.coder = constriction.stream.queue.RangeDecoder(stream)

    def _code(self, symbols: np.ndarray, family: object, parameters: np.ndarray) -> np.ndarray:
        return self.coder.decode(family, parameters)


def _magnitudes(numbers: np.ndarray) -> np.ndarray:
    return UNIT * np.minimum(np.abs(numbers), LARGEST_CONTEXT)


def _tokens(magnitudes: np.ndarray) -> np.ndarray:
    tokens, large = magnitudes.astype(np.int32), np.flatnonzero(magnitudes > 8)
    tokens[large] = np.searchsorted(EDGES, magnitudes[large], "right") - 1
    return tokens
