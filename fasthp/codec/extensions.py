"""A FITS input's other HDUs in a .fhz file. Their bytes are kept exactly."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fasthp.codec.envelope import Container
from fasthp.errors import InputError
from fasthp.io.files import naming
from fasthp.io.source import Extension

MAX_BLOBS = 8192
_MOST_BYTES = 1 << 24  # of a blob, inflated


def _width(blob: int) -> int:
    """The first blob is the header. The others hold numbers, whose first bytes are much alike, and so on."""
    return 4 if blob else 1


def pack_extension(extension: Extension) -> Iterator[bytes]:
    for number, part in enumerate(extension.read()):
        yield zlib.compress(np.frombuffer(part, np.uint8).reshape(-1, _width(number)).tobytes(order="F"))


def extension_records(extensions: Sequence[Extension], counts: Sequence[int]) -> dict[str, Any]:
    """Return what the index says of extensions that have these counts of blobs."""
    if sum(counts) > MAX_BLOBS:
        raise InputError(f"the file's other extensions are past the limit of {MAX_BLOBS:,} parts: save the map alone")
    records = [[*extension[:3], count] for extension, count in zip(extensions, counts, strict=True)]
    return {"extensions": records} if records else {}


def open_extensions(path: Any, container: Container) -> tuple[tuple[Extension, ...], int]:
    """Return the extensions, and the entry at which their blobs start: they are the last."""
    records = container.index.get("extensions", [])
    if not isinstance(records, list) or not all(map(_is_record, records)):
        raise InputError("the index of extensions is malformed")
    ends = np.cumsum([0, *(record[-1] for record in records)])
    if ends[-1] > MAX_BLOBS:
        raise InputError(f"its extensions are past the limit of {MAX_BLOBS:,} parts")
    entries = (len(container) - ends[-1] + ends).tolist()
    extensions = (
        Extension(number, name, keyword, partial(_unpack, path, container, range(first, first + count)))
        for (number, name, keyword, count), first in zip(records, entries, strict=False)
    )
    return tuple(extensions), entries[0]


def _is_record(record: object) -> bool:
    match record:
        case [int(number), str(), "" | "BANDSHDU", int(count)]:
            return number >= 0 and 0 < count <= MAX_BLOBS
    return False


def _unpack(path: Any, container: Container, entries: range) -> Iterator[bytes]:
    for number, entry in enumerate(entries):
        inflater = zlib.decompressobj()
        with naming(path):
            try:
                plain = np.frombuffer(inflater.decompress(container.blob(entry), _MOST_BYTES), np.uint8)
                part = plain.reshape(_width(number), -1).tobytes(order="F")
            except (ValueError, zlib.error) as error:
                raise InputError(f"an extension is malformed ({error})") from error
            if not inflater.eof:
                raise InputError("an extension has a wrong length")
        yield part


def describe_extensions(extensions: Sequence[Extension]) -> str:
    names = ((number, name if name.isprintable() else "") for number, name, *_ in extensions)
    return ", ".join(f"HDU {number}" + f" ({name})" * bool(name) for number, name in names)
