"""Symbols to bytes and back, with constriction's range coder.

Each class's symbols are coded together, under a table that starts from a prior and learns from them. So the decoder has
all of them before it predicts anything, and its loop over the pixels never calls back into Python.
"""

from collections.abc import Iterator
from functools import cache

import constriction
import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.scan import Tape
from fasthp.errors import InputError

_models = constriction.stream.model
# A token stands for the magnitudes from one edge to the next: one each up to 16, then four and at last one an octave.
_EDGES = np.array(
    [
        *range(16),
        *((4 + part) << power for power in range(2, 10) for part in range(4)),
        *(1 << n for n in range(12, 42)),
    ]
)
_WIDTHS = np.diff(_EDGES)
TOKENS = len(_WIDTHS)
_PART_BITS = 21  # of the widest uniform number that is coded at once


def blank_tape(room: int) -> Tape:
    return Tape(np.empty(room, np.int64), np.empty(room, np.uint8), np.zeros(1, np.int64), np.zeros(0, np.int64))


def tokens_of(symbols: Array) -> Array:
    tokens = np.abs(symbols)
    large = np.flatnonzero(tokens > 16)
    tokens[large] = np.searchsorted(_EDGES, tokens[large], side="right") - 1
    return tokens.astype(np.int32)


def _table(counts: Array) -> object:
    """Share out the coder's 2^24 in whole numbers, less the 1 that it gives each token, so that it rounds nothing."""
    spare = (1 << 24) - len(counts)
    shares = np.floor(counts * (spare / counts.cumsum()[-1]))
    shares[0] += spare - shares.sum()
    return _models.Categorical(shares, perfect=False)


def _runs(tokens: Array, prior: Array) -> Iterator[tuple[Array, object]]:
    """Yield growing runs of `tokens`, each with a model that has counted those before it."""
    counts, start = prior, 0
    while start < len(tokens):
        run = tokens[start : start + 32 + min(start // 2, 8192)]
        yield run, _table(counts)
        counts = counts + np.bincount(run, minlength=len(counts))
        start += len(run)


def _count_ranges(lengths: Array) -> Array:
    return (1 << np.maximum(lengths - 1, 0)).astype(np.int64)


def _uniform_parts(ranges: Array) -> Iterator[tuple[int, Array | slice, Array]]:
    """Yield for the low and the high part of numbers: its shift, the numbers that have one, and its ranges."""
    for shift, sizes in ((0, np.minimum(ranges, 1 << _PART_BITS)), (_PART_BITS, ranges >> _PART_BITS)):
        if (wide := sizes > 1).any():
            chosen = slice(None) if wide.all() else wide
            yield shift, chosen, sizes[chosen].astype(np.int32)


def _write_uniform(encoder: constriction.stream.queue.RangeEncoder, numbers: Array, ranges: Array) -> None:
    """`ranges` are powers of two."""
    for shift, chosen, sizes in _uniform_parts(ranges):
        encoder.encode((numbers[chosen] >> shift).astype(np.int32) & (sizes - 1), _models.Uniform(), sizes)


def _read_uniform(decoder: constriction.stream.queue.RangeDecoder, ranges: Array) -> Array:
    numbers = np.zeros(len(ranges), np.int64)
    for shift, chosen, sizes in _uniform_parts(ranges):
        numbers[chosen] += decoder.decode(_models.Uniform(), sizes).astype(np.int64) << shift
    return numbers


@cache
def _length_model(previous: int) -> object:
    """The bits in a class's count are near those of the class two before."""
    distance = np.abs(np.arange(26) - previous)
    return _table(1 / (0.25 + distance * distance) + (np.arange(26) == 0) * (0.3 + 8 * (previous == 0)))


def _queues(tape: Tape, count: int) -> list[Array]:
    """Return each class's symbols, less the zeros at their end, which are not stored."""
    if len(tape.ends):
        return np.split(tape.symbols, tape.ends[:-1])
    classes = tape.classes[: tape.cursors[0]]
    ends = np.cumsum(np.bincount(classes, minlength=count))
    queues = np.split(tape.symbols[np.argsort(classes, kind="stable")], ends[:-1])
    return [queue[: len(queue) - np.argmax(queue[::-1] != 0)] if queue.any() else queue[:0] for queue in queues]


def count_tokens(tape: Tape, classes: int) -> Array:
    """Return how often each is stored, [classes, TOKENS]."""
    queues = _queues(tape, classes)
    starts = np.repeat(np.arange(classes) * TOKENS, [len(queue) for queue in queues])
    return np.bincount(starts + tokens_of(np.concatenate(queues)), minlength=classes * TOKENS).reshape(classes, TOKENS)


def pack(tape: Tape, priors: Array) -> bytes:
    """`priors` are the counts that the tables start from: [classes, TOKENS], or [classes, 2] for a tape of bits."""
    queues, encoder = _queues(tape, len(priors)), constriction.stream.queue.RangeEncoder()
    lengths = [0, 0]
    for queue in queues:
        lengths.append(len(queue).bit_length())
        encoder.encode(lengths[-1], _length_model(lengths[-3]))
    ranges = _count_ranges(np.array(lengths[2:]))
    _write_uniform(encoder, np.array([len(queue) for queue in queues]) % ranges, ranges)
    for queue, prior in zip(queues, priors, strict=True):
        for run, model in _runs(tokens_of(queue), prior):
            encoder.encode(run, model)
    if priors.shape[1] == TOKENS:
        symbols = np.concatenate([queue[queue != 0] for queue in queues])
        tokens = tokens_of(symbols)
        _write_uniform(encoder, 2 * (np.abs(symbols) - _EDGES[tokens]) + (symbols < 0), 2 * _WIDTHS[tokens])
    return encoder.get_compressed().astype("<u4").tobytes()


def unpack(data: bytes, priors: Array, most: int) -> Tape:
    """Undo `pack`, for a tape of at most `most` symbols."""
    if len(data) % 4:
        raise InputError("a stream has a wrong length")
    try:
        return _unpack(
            constriction.stream.queue.RangeDecoder(np.frombuffer(data, "<u4").astype(np.uint32)), priors, most
        )
    except AssertionError as error:  # how constriction reports words that no encoder could have written
        raise InputError("a stream cannot be decoded") from error


def _unpack(decoder: constriction.stream.queue.RangeDecoder, priors: Array, most: int) -> Tape:
    lengths = [0, 0]
    for _ in priors:
        lengths.append(decoder.decode(_length_model(lengths[-2])))
    ranges = _count_ranges(np.array(lengths[2:]))
    counts = (ranges + _read_uniform(decoder, ranges)) * (np.array(lengths[2:]) > 0)
    if counts.sum() > most:
        raise InputError("a stream declares more symbols than there are pixels")
    ends, tokens = np.cumsum(counts), np.zeros(counts.sum(), np.int32)
    for queue, prior in zip(np.split(tokens, ends[:-1]), priors, strict=True):
        for run, model in _runs(queue, prior):
            run[:] = decoder.decode(model, len(run))
    symbols, nonzero = _EDGES[tokens], np.flatnonzero(tokens)
    if priors.shape[1] == TOKENS:
        extra = _read_uniform(decoder, 2 * _WIDTHS[tokens[nonzero]])
        symbols[nonzero] = (symbols[nonzero] + (extra >> 1)) * (1 - 2 * (extra & 1))
    return Tape(symbols, np.zeros(0, np.uint8), ends - counts, ends)
