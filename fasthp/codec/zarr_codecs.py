"""The codecs named "fhz" for numcodecs and for Zarr version 3. Entry points register both."""

import asyncio
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numcodecs.abc
import numpy as np
from numcodecs.compat import ensure_bytes, ndarray_copy
from zarr.abc.buffer import Buffer, NDBuffer
from zarr.abc.codec import ArrayBytesCodec
from zarr.core.array_spec import ArraySpec

from fasthp.codec.chunks import decode_chunk, encode_chunk
from fasthp.codec.request import RELATIVE, Request
from fasthp.errors import InputError

NAME = "fhz"


@dataclass(frozen=True)
class _Settings:
    max_error: float | None = None
    nested: bool = False  # whether the last axis holds HEALPix pixels in NESTED order; it changes only the size
    exact: Sequence[float] = ()  # values that mark gaps and lie among the data
    max_relative_error: float | None = None
    write_once: bool = False  # a promise that no chunk is written in parts, which makes chunks smaller

    def __post_init__(self) -> None:
        bound, kind = self._bound()
        exact = tuple(float(value) for value in self.exact if np.isfinite(value))
        given = "max_relative_error" if kind == RELATIVE else "max_error"
        settings = {given: bound, "nested": bool(self.nested), "exact": exact, "write_once": bool(self.write_once)}
        for name, value in settings.items():
            object.__setattr__(self, name, value)

    def _bound(self) -> tuple[float, str]:
        request = Request(self.max_error, max_relative_error=self.max_relative_error)
        if len(request.listed_bounds) != 1:
            raise InputError("the codec needs a bound on the error: give one max_error or max_relative_error")
        return float(request.listed_bounds[0]), request.kind

    def _compress(self, array: np.ndarray, *fills: float) -> bytes:
        bound, kind = self._bound()
        exact = (*self.exact, *fills)
        return encode_chunk(array, bound, nested=self.nested, exact=exact, kind=kind, write_once=self.write_once)


class FhzCompressor(_Settings, numcodecs.abc.Codec):
    """For numcodecs, and as the compressor of a Zarr version 2 array."""

    codec_id = NAME

    def encode(self, buf: Any) -> bytes:
        array = np.asarray(buf) if isinstance(buf, np.ndarray) else np.frombuffer(ensure_bytes(buf), np.uint8)
        return self._compress(array.T if np.isfortran(array) else array)  # numcodecs keeps the order in memory

    def decode(self, buf: Any, out: Any = None) -> Any:
        return ndarray_copy(decode_chunk(ensure_bytes(buf)), out)


@dataclass(frozen=True)
class FhzCodec(_Settings, ArrayBytesCodec):
    """The serializer of a Zarr version 3 array."""

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": NAME, "configuration": {key: value for key, value in asdict(self).items() if value is not None}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError  # how Zarr's codecs say that the size depends on the data

    async def _encode_single(self, chunk_data: NDBuffer, chunk_spec: ArraySpec) -> Buffer:
        fills = [float(chunk_spec.fill_value)] if chunk_spec.fill_value else []
        data = await asyncio.to_thread(self._compress, chunk_data.as_numpy_array(), *fills)
        return chunk_spec.prototype.buffer.from_bytes(data)

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> NDBuffer:
        array = await asyncio.to_thread(decode_chunk, chunk_data.to_bytes(), tuple(chunk_spec.shape))
        return chunk_spec.prototype.nd_buffer.from_numpy_array(array)
