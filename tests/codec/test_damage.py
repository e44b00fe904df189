"""A damaged or forged .fhz file gives an InputError: never a crash, a hang or a great allocation."""

import copy
import io
import tracemalloc
import zlib

import numpy as np
import pytest
import xarray as xr

from fasthp import InputError, compress_map, decompress, decompress_map
from fasthp.codec import envelope
from fasthp.codec.chunks import decode_chunk, encode_chunk
from fasthp.codec.envelope import Container, Writer
from fasthp.codec.reader import describe, open_compressed

ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 40,
    1 << 70,
    0.5,
    1e308,
    float("nan"),
    "",
    "x",
    "int8",
    [],
    [[]],
    {},
    [1 << 40],
]


@pytest.fixture(scope="module", params=[{}, {"bpp": 5}])
def whole(request, tmp_path_factory):
    """A series with a field of each kind of coding."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("damage") / "whole.fhz"
    waves = np.sin(np.arange(2 * 18 * 24).reshape(2, 18, 24) / 5)
    waves[:, 3:6, 4:9], waves[0, 9, 9] = np.nan, 1e25
    fields = {"a": waves, "b": random.integers(9, size=waves.shape), "c": waves > 0, "d": np.full(waves.shape, 7.0)}
    coords = {"time": [0, 1], "lat": np.linspace(-80, 80, 18), "lon": np.arange(24) * 15}
    compress_map(xr.Dataset({name: (list(coords), v) for name, v in fields.items()}, coords), path, **request.param)
    return path.read_bytes()


def parts(data):
    container = Container(lambda offset, count: data[offset : offset + count], len(data))
    return container.metadata, container.index, [container.blob(entry) for entry in range(len(container))]


def forge(metadata, index, blobs):
    """Write a file with the right checksums, whatever it says."""
    writer = Writer(stream := io.BytesIO())
    for blob in blobs:
        writer.add(bytes(blob))
    writer.finish(metadata, index)
    return stream.getvalue()


def scramble(blob, random):
    blob = bytearray(blob)
    start = random.integers(min(len(blob), random.choice([16, 1000])) + 1)
    length = random.choice([1, 1, 4, 10_000])
    blob[start : start + length] = random.bytes(random.choice([0, 1, 1, 4, 64]))
    return blob


def spoil(record, random):
    """Return `record` with one entry, at any depth, changed or gone."""
    record = inner = copy.deepcopy(record)
    while True:
        key = random.choice(list(inner)) if isinstance(inner, dict) else random.integers(len(inner))
        if not (isinstance(inner[key], dict | list) and inner[key] and random.random() < 0.8):
            break
        inner = inner[key]
    inner[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
    if random.random() < 0.1:
        del inner[key]
    return record


def refusals(files, read):
    count = 0
    for data in files:
        try:
            read(data)
        except InputError as error:
            count += 1
            assert "\n" not in str(error)
    return count


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "map.fhz").write_bytes(data)
        return describe(tmp_path / "map.fhz"), decompress_map(tmp_path / "map.fhz")

    return read


def test_a_flipped_bit_or_a_cut_is_refused(whole, read):
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(0, len(whole), 3)]
    files = [*flipped, *(whole[:length] for length in range(0, len(whole), 7)), whole + b"\0", whole + whole]
    assert refusals(files, read) == len(files)


def test_forged_pieces_are_refused_or_decode(whole, read):
    random, (metadata, index, blobs) = np.random.default_rng(1), parts(whole)
    places = random.integers(len(blobs), size=80)
    files = (forge(metadata, index, [*blobs[:at], scramble(blobs[at], random), *blobs[at + 1 :]]) for at in places)
    assert refusals(files, read) > 25


def test_forged_headers_are_refused_or_decode(whole, read):
    random, (metadata, index, blobs) = np.random.default_rng(2), parts(whole)
    files = [forge(spoil(metadata, random), index, blobs) for _ in range(120)]
    files += [forge(metadata, spoil(index, random), blobs) for _ in range(40)]
    assert refusals(files, read) > 80


def test_forged_chunks_are_refused_or_decode():
    random = np.random.default_rng(3)
    metadata, index, blobs = parts(encode_chunk(random.standard_normal((20, 20)).cumsum(1), 0.01, nested=False))
    files = [forge(spoil(metadata, random), index, blobs) for _ in range(100)]
    files += [forge(metadata, index, [blobs[0], scramble(blobs[1], random), blobs[2]]) for _ in range(200)]
    assert refusals(files, decode_chunk) > 150


@pytest.mark.parametrize(
    ("nside", "fields", "steps", "message"),
    [
        (1 << 20, 1, 1, "impossible"),
        (8192, 1, 1, "more or less than the file holds"),
        (8192, 900, 1, "past the limit"),
        (8192, 1, 1000, "past the limit"),
        (1, 900, 100_000, "past the limit"),
    ],
)
def test_an_absurd_size_is_refused_in_little_memory(nside, fields, steps, message, tmp_path):
    columns = [{"name": "T", "unit": "", "dtype": "float64"}] * fields
    metadata = {"nside": nside, "nest": True, "columns": columns, "partial": False, "cards": {}}
    metadata |= {"times": {"values": list(range(steps)), "units": "", "calendar": "standard"}}
    index = {"bounds": [0.0] * fields, "tiles": [0, -(-12 * nside**2 // 256)]}
    (tmp_path / "map.fhz").write_bytes(forge(metadata, index, [b"", b"C" + bytes(8)]))
    tracemalloc.start()
    with pytest.raises(InputError, match=message):
        open_compressed(tmp_path / "map.fhz")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6


def test_deflated_bombs_and_later_versions_are_refused(whole, read, monkeypatch):
    metadata, index, blobs = parts(whole)
    with pytest.raises(InputError, match="wrong length"):
        read(forge(metadata, index, [blobs[0], b"D" + zlib.compress(bytes(20_000_000)), *blobs[2:]]))
    with pytest.raises(InputError, match="not 3: upgrade"):
        read(whole[:4] + b"\3" + whole[5:])
    long_winded = forge(metadata | {"cards": {"A": " " * 100_000}}, index, blobs)
    monkeypatch.setattr(envelope, "MAX_TEXT", 50_000)
    with pytest.raises(InputError, match="past the limit"):
        read(long_winded)


def test_a_damaged_file_leaves_no_output(whole, tmp_path, capsys):
    (tmp_path / "map.fhz").write_bytes(whole[:-20])
    with pytest.raises(SystemExit, match="2"):
        decompress.main([str(tmp_path / "map.fhz"), "-o", str(tmp_path / "out.nc")])
    assert "cut short" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1
