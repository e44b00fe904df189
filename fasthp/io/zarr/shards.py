"""The encoding of the converter's Zarr arrays, and a direct reader for it.

A chunk costs one read, one checksum and one Blosc call, which is less than through zarr-python or zarrs: see
perf/zarr_readers.py. The layout is that of Zarr's `sharding_indexed` codec: chunks, then an index of
little-endian (offset, size) pairs, each part followed by its CRC-32C.
"""

import io
import os
import struct
import threading
from collections.abc import Collection
from itertools import groupby
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import zarr
from numcodecs import blosc
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec

from fasthp.errors import InputError
from fasthp.io.files import open_binary
from fasthp.io.source import BLOCK_TILES
from fasthp.sphere.grids import TILE

CHUNK_LENGTH = BLOCK_TILES * TILE
CHUNKS_A_SHARD = 4
_INDEX_ENTRY = struct.Struct("<QQ")
_ABSENT = 2**64 - 1  # the offset of a chunk that holds only the fill value
_CHECKSUM_BYTES = 4
_per_thread = threading.local()


def shard_length(length: int) -> int:
    """Return the length of one shard of an array of `length` entries."""
    return length if length <= CHUNK_LENGTH else CHUNK_LENGTH * CHUNKS_A_SHARD


def create_array(folder: Path, length: int, dtype: np.dtype, attributes: dict[str, Any]) -> zarr.Array:
    return zarr.create_array(
        folder,
        shape=(length,),
        dtype=dtype,
        chunks=(min(length, CHUNK_LENGTH),),
        shards=(shard_length(length),),
        compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="shuffle", typesize=dtype.itemsize), Crc32cCodec()],
        fill_value=np.nan if dtype.kind == "f" else 0,
        dimension_names=["cell"],
        attributes=attributes,
        config={"write_empty_chunks": True},  # so that a shard which is not there is known to be lost
    )


def has_our_encoding(array: zarr.Array) -> bool:
    """Whether the array is as `create_array` makes it. Another program may have saved the store again."""
    match getattr(array.metadata, "codecs", None):
        case [
            ShardingCodec(
                codecs=[BytesCodec() as values, BloscCodec(), Crc32cCodec()],
                index_codecs=[BytesCodec() as index, Crc32cCodec()],
            ) as sharding
        ]:
            index_at_end = sharding.index_location == ShardingCodec(chunk_shape=(1,)).index_location
            return index_at_end and BytesCodec(endian="big") not in (values, index)
    return False


class ShardReader:
    """Reads spans of a 1-D array that has our encoding, from any thread.

    Only the `empty` shards may be absent, as they are once another program has copied the store.
    """

    def __init__(self, array: zarr.Array, folder: str, empty: Collection[int] = ()) -> None:
        assert array.shards is not None
        self._empty = empty
        self._folder, self._key, self._fill = folder, array.metadata.encode_chunk_key, array.fill_value
        self._dtype = np.dtype(array.dtype).newbyteorder("<")
        self._chunk_length, self._chunks_a_shard = array.chunks[0], array.shards[0] // array.chunks[0]

    def __call__(self, start: int, stop: int) -> np.ndarray:
        first, skipped = divmod(start, self._chunk_length)
        chunks = np.empty((-(-stop // self._chunk_length) - first, self._chunk_length), self._dtype)
        self._decode_chunks(first, chunks)
        return chunks.ravel()[skipped : skipped + stop - start]

    def fill(self, start: int, out: np.ndarray) -> bool:
        """Decode straight into `out`, and say whether that was possible: it takes whole chunks of the stored type."""
        if start % self._chunk_length or len(out) % self._chunk_length or out.dtype != self._dtype:
            return False
        self._decode_chunks(start // self._chunk_length, out.reshape(-1, self._chunk_length))
        return True

    def _decode_chunks(self, first: int, chunks: np.ndarray) -> None:
        for shard, numbers in groupby(range(first, first + len(chunks)), lambda number: number // self._chunks_a_shard):
            path = f"{self._folder}/{self._key((shard,))}"
            wanted = {number % self._chunks_a_shard: chunks[number - first] for number in numbers}
            try:
                self._decode(path, wanted)
            except FileNotFoundError as error:
                if shard not in self._empty:
                    raise InputError(f"the shard {path} is missing: convert or copy the store again") from error
                for chunk in wanted.values():
                    chunk[:] = self._fill
            except InputError:
                raise
            except (ValueError, RuntimeError) as error:
                raise InputError(f"the shard {path} is corrupt ({error}): convert or copy the store again") from error

    def _decode(self, path: str, chunks: dict[int, np.ndarray]) -> None:
        """Fill `chunks`, whose keys are their places in the shard."""
        index_bytes = self._chunks_a_shard * _INDEX_ENTRY.size + _CHECKSUM_BYTES
        with open_binary(path) as shard:
            index = _read_checked(shard, max(shard.seek(0, os.SEEK_END) - index_bytes, 0), index_bytes).tobytes()
            for place, chunk in chunks.items():
                offset, size = _INDEX_ENTRY.unpack_from(index, place * _INDEX_ENTRY.size)
                if offset == _ABSENT:
                    chunk[:] = self._fill
                else:
                    blosc.decompress(_read_checked(shard, offset, size), chunk)


def _read_checked(shard: io.RawIOBase | io.BytesIO, offset: int, size: int) -> np.ndarray:
    """Return `size` bytes, of which the last four are the checksum of the others, in a reused buffer."""
    if len(getattr(_per_thread, "buffer", ())) < size:
        _per_thread.buffer = np.empty(2 * size, np.uint8)
    data = _per_thread.buffer[:size]
    shard.seek(offset)
    # The CRC-32C of any message followed by its own CRC is this constant, which spares a copy of the message.
    if shard.readinto(data) != size or google_crc32c.value(data) != 0x48674BC7:
        raise ValueError("a checksum does not match")
    return data
