"""The envelope of a .fhz file: checked blobs, then the metadata, then the index. docs/fhz.md describes it."""

import hashlib
import json
import struct
import zlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.files import FHZ_MAGIC

WORDS = (
    b'"COORDSYS":"GALACTIC","POLCCONV":"COSMO","EXTNAME":"xtension","OBJECT":"DATE":"CREATOR":"INSTRUME":"VERSION":'
    b'{"name":"Q_STOKES","unit":"K_CMB","dtype":"float32"},{"name":"U_STOKES"I_STOKES"TMASK"PROB"uint8"'
    b'"title":"source":"references":"comment":"cell_methods":"time: mean","bounds":"time_bnds","axis":"X"}},'
    b'"number":{"attributes":{"long_name":"ensemble member numerical id","units":"1","standard_name":"realization"}},'
    b'"attributes":{"long_name":"initial time of forecast","standard_name":"forecast_reference_time",'
    b'"units":"seconds since 1970-01-01","calendar":"proleptic_gregorian"}},"step":{'
    b'"attributes":{"long_name":"time since forecast_reference_time","standard_name":"forecast_period",'
    b'"dtype":"timedelta64[ns]","units":"hours"}},"isobaricInhPa":{"attributes":{"long_name":"pressure","units":"hPa",'
    b'"positive":"down","stored_direction":"decreasing","standard_name":"air_pressure"}},"valid_time":{'
    b'"attributes":{"standard_name":"time","long_name":"time","units":"hours since 1900-01-01 00:00:00.0",'
    b'"GRIB_paramId":,"GRIB_dataType":"an","GRIB_numberOfPoints":,"GRIB_typeOfLevel":"surface","GRIB_stepUnits":1,'
    b'"GRIB_stepType":"instant","GRIB_gridType":"regular_ll","GRIB_uvRelativeToGrid":0,"GRIB_NV":0,"GRIB_Nx":,"GRIB_Ny":'
    b',"GRIB_cfName":"air_temperature","GRIB_cfVarName":"t","GRIB_gridDefinitionDescription":"Latitude/Longitude Grid",'
    b'"GRIB_iDirectionIncrementInDegrees":0.25,"GRIB_iScansNegatively":0,"GRIB_jDirectionIncrementInDegrees":0.25,'
    b'"GRIB_jPointsAreConsecutive":0,"GRIB_jScansPositively":0,"GRIB_latitudeOfFirstGridPointInDegrees":90.0,'
    b'"GRIB_latitudeOfLastGridPointInDegrees":-90.0,"GRIB_longitudeOfFirstGridPointInDegrees":0.0,'
    b'"GRIB_longitudeOfLastGridPointInDegrees":359.75,"GRIB_missingValue":3.4028234663852886e+38,'
    b'"GRIB_name":"Temperature","GRIB_shortName":"t","GRIB_totalNumber":0,"GRIB_units":"m s**-1",'
    b'"attributes":{"GRIB_edition":1,"GRIB_centre":"ecmf","GRIB_centreDescription":'
    b'"European Centre for Medium-Range Weather Forecasts","GRIB_subCentre":0,"Conventions":"CF-1.7","institution":"'
    b'"history":"times":{"values":{"first":,"units":"days since ","calendar":"standard"}"level":"int32"'
    b'"attributes":{"units":"degrees_north","standard_name":"latitude","long_name":"latitude"}},"longitude":{"dims":['
    b'"attributes":{"units":"degrees_east","standard_name":"longitude","long_name":"longitude"}}},"variables":{"'
    b'"dataset":{"dims":["time","latitude","longitude"],"space":["lat","lon"],"axes":{"lat":"latitude",'
    b'"lon":"longitude"},"time":null,"healpix":null,"coordinates":{"dims":[],"values":{"dtype":"int64","shape":[],'
    b'"data":"eJxjYIAAAAAIAAE="},"attributes":{}},"lacks":{},"attributes":{"dims":[],"values":{"dtype":"float64",'
    b'{"latlon":{"lats":{"first":90.0,"last":-90.0,"count":},"west":0.0,"step":0.25,"count":,"means":false},"columns":['
    b'{"nside":,"nest":true,"columns":[{"name":"T","unit":"K","dtype":"float32"}],"partial":false,"cards":{},'
    b'{"bounds":[null],"tiles":[0,],"sizes":[0,],"entries":[0,1]}'
)


VERSION = 2
MAX_TEXT = 1 << 25  # bytes of JSON, in the metadata and in the index
_START = FHZ_MAGIC + bytes([VERSION])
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
        if not start.startswith(FHZ_MAGIC):
            raise InputError("this is not a .fhz file")
        if size < len(_START) + _TAIL:
            raise InputError("the file is cut short")
        self.version = start[-1]
        if not 1 <= self.version <= VERSION:
            raise InputError(f"this fasthp reads .fhz up to version {VERSION}, not {self.version}: upgrade it")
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
