"""The envelope of a .fhz file: checked blobs, then the metadata, then the index. docs/fhz.md describes it."""

import hashlib
import json
import struct
import zlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from fasthp.codec.words import WORDS
from fasthp.errors import InputError

MAGIC, VERSION = b"\x89FHZ", 1
MAX_TEXT = 1 << 25  # bytes of JSON, in the metadata and in the index
_START = MAGIC + bytes([VERSION])
_CHECKSUM, _LENGTHS = struct.Struct("<I"), struct.Struct("<II")
_TAIL = _LENGTHS.size + _CHECKSUM.size


def pack_json(record: Any) -> bytes:
    text = json.dumps(record, separators=(",", ":")).encode()
    if len(text) > MAX_TEXT:
        raise InputError(f"the metadata or the index is past the limit of {MAX_TEXT >> 20} MiB: compress fewer steps")
    deflater = zlib.compressobj(9, wbits=-15, zdict=WORDS)
    return deflater.compress(text) + deflater.flush()


def _unpack_json(data: bytes) -> dict[str, Any]:
    inflater = zlib.decompressobj(-15, zdict=WORDS)
    try:
        record = json.loads(inflater.decompress(data, MAX_TEXT))
    except (RecursionError, ValueError, zlib.error) as error:
        raise InputError(f"the header is malformed or past the limit of {MAX_TEXT >> 20} MiB") from error
    if not (inflater.eof and isinstance(record, dict)):
        raise InputError("the header is malformed")
    return record


def whole_numbers(listed: Any, below: int) -> np.ndarray:
    """Return a list from a header as an array, or raise InputError."""
    if not (isinstance(listed, list) and all(type(number) is int and 0 <= number < below for number in listed)):
        raise InputError("the index is malformed")
    return np.array(listed, np.int64)


class Writer:
    """Appends blobs to a stream. One that repeats, as a mask does from step to step, is stored once."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._numbers: dict[bytes, int] = {}
        self._sizes: list[int] = []
        self._entries: list[int] = []
        stream.write(_START)

    def add(self, blob: bytes) -> None:
        digest = hashlib.sha256(blob).digest()
        if digest not in self._numbers:
            self._numbers[digest] = len(self._sizes)
            self._sizes.append(len(blob))
            self._stream.write(blob and blob + _CHECKSUM.pack(zlib.crc32(blob)))
        self._entries.append(self._numbers[digest])

    def finish(self, metadata: dict[str, Any], index: dict[str, Any]) -> None:
        parts = pack_json(metadata), pack_json(index | {"sizes": self._sizes, "entries": self._entries})
        header = b"".join(parts) + _LENGTHS.pack(*map(len, parts))
        self._stream.write(header + _CHECKSUM.pack(zlib.crc32(header)))


class Container:
    """Checks the header of `size` bytes, of which `read(offset, count)` returns any part."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, start = read, read(0, len(_START))
        if not start.startswith(MAGIC):
            raise InputError("this is not a .fhz file")
        if size < len(_START) + _TAIL:
            raise InputError("the file is cut short")
        if start != _START:
            raise InputError(f"this fasthp reads version {VERSION} of .fhz, not {start[-1]}: upgrade it")
        self.metadata_size, index_size = _LENGTHS.unpack(read(size - _TAIL, _LENGTHS.size))
        header_at = size - _TAIL - index_size - self.metadata_size
        if header_at < len(_START) or max(self.metadata_size, index_size) > MAX_TEXT:
            raise InputError("the file is cut short or damaged: it does not end in an index")
        header = self._checked(header_at, size - _CHECKSUM.size - header_at)
        self.metadata = _unpack_json(header[: self.metadata_size])
        self.index = _unpack_json(header[self.metadata_size : -_LENGTHS.size])
        self._sizes = whole_numbers(self.index.get("sizes"), min(size, 1 << 27))
        self._entries = whole_numbers(self.index.get("entries"), len(self._sizes))
        self._offsets = np.cumsum([len(_START), *(self._sizes + _CHECKSUM.size * (self._sizes > 0))])
        if self._offsets[-1] != header_at:
            raise InputError("the file is damaged: its length is not what its index says")

    def __len__(self) -> int:
        return len(self._entries)

    def blob(self, entry: int) -> bytes:
        number = self._entries[entry]
        return self._checked(int(self._offsets[number]), int(self._sizes[number])) if self._sizes[number] else b""

    def verify(self, entries: range) -> None:
        _, firsts = np.unique(self._entries[entries.start : entries.stop], return_index=True)
        for place in firsts.tolist():
            self.blob(entries[place])

    def _checked(self, offset: int, size: int) -> bytes:
        data = self._read(offset, size + _CHECKSUM.size)
        if data[size:] != _CHECKSUM.pack(zlib.crc32(data[:size])):
            raise InputError(f"the file is cut short or damaged: the checksum of the bytes from {offset:,} is wrong")
        return data[:size]
