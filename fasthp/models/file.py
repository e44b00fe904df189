"""The model file: safetensors, with one JSON record in its metadata. See docs/formats.md."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fasthp.errors import InputError, require_choice
from fasthp.io.files import atomic_output, refuse_compressed
from fasthp.io.meaning import Meaning, accumulations, stated_meanings, widest
from fasthp.io.source import MapInfo
from fasthp.models.axes import axis_line
from fasthp.models.coordinate import ENCODINGS, CoordinateArchitecture
from fasthp.models.coverage import Coverage, Verbatim, are_runs
from fasthp.models.decoder import DecoderArchitecture
from fasthp.models.interpolant import InterpolantArchitecture
from fasthp.models.model import Architecture, Keyframe, Motion, Normalisation, Predictor, add_mean_pattern
from fasthp.models.noise import PREFIX as NOISE
from fasthp.models.noise import Noise, noise_tensors, parse_noise
from fasthp.models.pairs import PAIR_KINDS, RADIANS, Pair
from fasthp.models.pyramid import PyramidArchitecture
from fasthp.models.shared import SharedArchitecture
from fasthp.models.shelf import Loader, Shelf, Shelved, ShelvedModel, Stack
from fasthp.models.tuned import CHANGES, TunedArchitecture
from fasthp.ops.direct_grid import DirectGrid
from fasthp.sphere.levels import Levels, count_cells, levels_from_json, levels_to_json, one_level_of, with_chart

FORMAT_VERSION = 3
GRID_KINDS: dict[str | None, Callable[[dict[str, Any]], Architecture]] = {
    None: PyramidArchitecture.from_json,
    InterpolantArchitecture.kind: InterpolantArchitecture.from_json,
    DecoderArchitecture.kind: DecoderArchitecture.from_json,
    SharedArchitecture.kind: SharedArchitecture.from_json,
}
RECORD_BYTES = 2000  # at most, for the settings, the training curve and the list of tensors
NAME_BYTES = 90  # for a tensor in that list
NUMBER_BYTES = 25  # in the record
RECORD_KEY = "fasthp"
LARGE_SERIES = 1 << 28  # bytes, unpacked: the steps of a larger file are read when they are needed
_UNSTACKED = ("valid.", "verbatim.", "motion", "background", "standing", NOISE)  # the tensors that have no axis of keys
_TYPE_NAMES = {torch.bool: "BOOL", torch.uint8: "U8"}
_TYPE_NAMES |= {getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)}
_TYPE_NAMES |= {getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)}

Stored = dict[str, Any]  # tensors by name, which may be `Shelved` or a `Stack`


@dataclass(frozen=True)
class Contents:
    info: MapInfo
    predictor: Predictor
    coverages: Sequence[Coverage]  # for each step
    precision: str
    training: dict[str, Any]  # the settings and the course of the fit, for the record
    meanings: Sequence[Meaning]  # for each column
    verbatim: Mapping[int, Verbatim]  # by column
    noise: Sequence[Noise] = ()  # for each step of a fit with variances

    @property
    def architecture(self) -> Architecture:
        return self.predictor.keyframes[0].model.architecture

    @property
    def parameters(self) -> int:
        keyframes, motion = self.predictor.keyframes, self.predictor.motion
        grids = [*motion.steps, motion.background] if motion else []
        return len(keyframes) * self.architecture.parameters + sum(grid.table.numel() for grid in grids)

    def value_lines(self) -> list[str]:
        """Say what the values were taken for."""
        names = [column.name for column in self.info.columns]
        pairs = (pair for pair in self.predictor.pairs if pair.first != pair.second)
        lines = list(dict.fromkeys(f"{names[one]} and {names[other]}: a vector ({kind})" for one, other, kind in pairs))
        for name, columns, _ in self.info.variables:
            meaning = widest([self.meanings[column] for column in columns])
            runs = [self.verbatim[column] for column in columns if column in self.verbatim]
            count = sum(int((kept.stops - kept.starts).sum()) for kept in runs if kept.everywhere)
            told = count > 0 and meaning.kind != "class"
            lines.append(f"{name}: {meaning}" + f"; {count:,} zeros or outliers are kept as they are" * told)
        return lines + [axis_line(axis) for axis in self.info.axes]


def write_model(contents: Contents, path: str | Path) -> None:
    tensors, record = serialise(contents)
    if not _is_finite(tensors, record):
        raise InputError("the model holds values that are not finite, so it was not saved: fit with a lower --lr")
    tensors = {name: part if isinstance(part, Stack) else part.cpu() for name, part in tensors.items()}
    write_tensors(tensors, record | {"checksum": checksum(tensors, record)}, path)


def checksum(tensors: Stored, record: dict[str, Any]) -> int:
    """Return the CRC-32 of the rest of the record, and then of the tensors in the order of their names."""
    crc = zlib.crc32(json.dumps({name: value for name, value in record.items() if name != "checksum"}).encode())
    for name in sorted(tensors):
        for piece in _pieces(tensors[name]):
            crc = zlib.crc32(_as_bytes(piece), crc)
    return crc


def read_model(path: str | Path, device: torch.device) -> Contents:
    tensors, record = read_tensors(path, "model")
    version = record.get("format_version")
    if version is None:
        raise InputError(f"{path} is not a fasthp model; a checkpoint becomes one with `fasthp fit --resume`")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} is not a model that this fasthp reads (format version {version}): upgrade fasthp")
    try:
        if "motion" in record and _series_bytes(record) > LARGE_SERIES:
            stacked = [name for name in tensors if not name.startswith(_UNSTACKED)]
            tensors |= Shelf(path).stacks(tensors, stacked)
        if (version > 2 or "checksum" in record) and record.get("checksum") != checksum(tensors, record):
            raise ValueError("its checksum is wrong: get the file again")
        return parse(tensors, record, device)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged model: {error}") from None


def _series_bytes(record: dict[str, Any]) -> int:
    """Of all its steps in memory."""
    levels = with_chart(record["architecture"], MapInfo.from_json(record["map"]).grid)
    return 4 * _architecture(record["model"], levels).parameters * len(record["times"])


def serialise(contents: Contents) -> tuple[Stored, dict[str, Any]]:
    """Return a file's tensors and record."""
    predictor, shape = contents.predictor, contents.architecture
    packed = [keyframe.model.pack(contents.precision) for keyframe in predictor.keyframes]
    tensors = {name: _stacked([parts[name] for parts in packed]) for name in packed[0]}
    runs = [runs.cpu() for coverage in contents.coverages for runs in coverage.runs]
    for place, mask in enumerate(runs):
        if not (contents.info.axes and place and torch.equal(mask, runs[place - 1])):
            tensors[f"valid.{place}"] = mask
    if contents.noise:
        tensors |= noise_tensors(contents.noise)
    normalisations = [keyframe.normalisation for keyframe in predictor.keyframes]
    record: dict[str, Any] = {
        "model": shape.name,
        "architecture": shape.to_json(),
        "normalisation": {name: [x for n in normalisations for x in getattr(n, name)] for name in ("means", "scales")},
        "map": contents.info.to_json(),
        "meanings": [meaning.to_json() for meaning in contents.meanings],
        "training": contents.training,
    }
    additions: dict[str, Any] = {"precision": contents.precision != "float32" and contents.precision}
    additions |= {"pairs": list(predictor.pairs), "times": list(predictor.times)}
    additions["everywhere"] = [column for column, kept in contents.verbatim.items() if kept.everywhere]
    dtype, index = getattr(torch, contents.info.read_dtype.name), _index_dtype(contents.info)
    for column, kept in contents.verbatim.items():
        tensors[f"verbatim.{column}"] = torch.stack([kept.starts, kept.stops], 1).to(index)
        tensors[f"verbatim.{column}.values"] = kept.values.to(dtype)
    if motion := predictor.motion:
        tensors["motion"] = torch.stack([step.table for step in motion.steps])
        tensors |= {"background": motion.background.table} if shape.stores_background else {"standing": motion.standing}
        additions["motion"] = levels_to_json(motion.steps[0].levels)
    additions = {name: value for name, value in additions.items() if value}
    return tensors, {"format_version": FORMAT_VERSION} | record | additions


def _stacked(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0].cpu() if isinstance(parts[0], Shelved) else parts[0]
    return Stack(parts) if isinstance(parts[0], Shelved) else torch.stack(list(parts))


def parse(tensors: Stored, record: dict[str, Any], device: torch.device) -> Contents:
    """Undo `serialise`. Nothing large is made before the tensors are known to be as large."""
    info = MapInfo.from_json(record["map"])
    record = with_chart(record, info.grid)
    shape = _architecture(record["model"], record["architecture"])
    precision, times = record.get("precision", "float32"), [float(time) for time in record.get("times", ())]
    require_choice("precision", precision, shape.precisions)
    pairs = _pairs(record.get("pairs", ()), len(info.columns))
    count = 1 if shape.timed else max(len(times), 1)
    if len(times) == 1 or (shape.timed and not times) or (times and info.times is None):
        raise ValueError("its parts disagree on its times")
    if not all(a < b and math.isfinite(b - a) for a, b in pairwise(times)):
        raise ValueError("its times do not rise")
    means, scales = (tuple(map(float, record["normalisation"][name])) for name in ("means", "scales"))
    if shape.outputs != len(info.columns) + len(pairs) or {len(means), len(scales)} != {count * shape.outputs}:
        raise ValueError("its parts disagree on the number of fields")
    layout = shape.layout(precision)
    for name, (size, dtype) in layout.items():
        _check_tensor(tensors[name], size if count == 1 else (count, *size), dtype)
    if not _is_finite(tensors, record):
        raise ValueError("its values are not all finite")
    keyframes, loader = [], None
    for index in range(count):
        own = {name: tensors[name] if count == 1 else tensors[name][index] for name in layout}
        part = slice(index * shape.outputs, (index + 1) * shape.outputs)
        if any(isinstance(stored, Shelved) for stored in own.values()):
            loader = loader or Loader(shape, precision, device)
        model = ShelvedModel(loader, own) if loader else shape.build(device).unpack(own, precision)
        keyframes.append(Keyframe(model, Normalisation(means[part], scales[part])))
    motion = _motion(tensors, keyframes, levels_from_json(record["motion"]), device) if count > 1 else None
    meanings, verbatim = _meanings(record, info), _verbatim(tensors, record, info)
    predictor = Predictor(keyframes, times, motion, pairs, accumulations(meanings))
    coverages, noise = _coverages(tensors, info, device), parse_noise(tensors, info)
    return Contents(info, predictor, coverages, precision, dict(record["training"]), meanings, verbatim, noise)


def bytes_beside_tensors(
    info: MapInfo, architecture: Architecture, meanings: Sequence[Meaning], masks: int, run_ends: int
) -> int:
    """Return at least what a file takes for its record, and for so many masks with so many ends of runs in all."""
    widest_meanings = [meaning.to_json() | {"low": 0, "high": 0} for meaning in meanings]
    described = [info.to_json(), architecture.to_json(), widest_meanings]
    series = [info.times.values, architecture.to_json()] if info.times else []
    numbers = 2 * (1 + info.steps) * architecture.outputs + len(meanings) // 2  # ranges, normalisations, short RMSEs
    text = len(json.dumps(json.dumps([*described, *series])))
    return RECORD_BYTES + text + NUMBER_BYTES * numbers + NAME_BYTES * masks + 4 * run_ends


def _architecture(name: str, record: dict[str, Any]) -> Architecture:
    shape: Architecture
    if name in ENCODINGS:
        shape = CoordinateArchitecture.from_json(name, record)
    else:
        shape = GRID_KINDS[record.get("kind")](record)
    require_choice("model", name, (shape.name,))
    return TunedArchitecture.of(shape) if record.get(CHANGES) else shape


def _pairs(records: Sequence[Any], columns: int) -> list[Pair]:
    pairs = [Pair(*record) for record in records]
    members = [member for pair in pairs for member in (pair[:1] if pair.kind in RADIANS else pair[:2])]
    known = all(type(member) is int and 0 <= member < columns for member in members)
    if not (known and len(set(members)) == len(members) and all(pair.kind in PAIR_KINDS for pair in pairs)):
        raise ValueError("its pairs of fields are malformed")
    return pairs


def _meanings(record: dict[str, Any], info: MapInfo) -> list[Meaning]:
    if record["format_version"] < 3:  # only totals need nothing of the model
        return [Meaning("total") if stated.kind == "total" else Meaning() for stated in stated_meanings(info)]
    return [Meaning.from_json(meaning) for meaning, _ in zip(record["meanings"], info.columns, strict=True)]


def _verbatim(tensors: Stored, record: dict[str, Any], info: MapInfo) -> dict[int, Verbatim]:
    verbatim = {}
    for column in (column for column in range(len(info.columns)) if f"verbatim.{column}" in tensors):
        runs, values = tensors[f"verbatim.{column}"], tensors[f"verbatim.{column}.values"]
        _check_tensor(runs, (max(len(values), 1), 2), _index_dtype(info))
        _check_tensor(values, (len(runs),), getattr(torch, info.read_dtype.name))
        starts, stops = runs.long().T.contiguous()
        verbatim[column] = Verbatim(starts, stops, values.double(), column in record.get("everywhere", ()))
    return verbatim


def _index_dtype(info: MapInfo) -> torch.dtype:
    return torch.int32 if info.steps * info.npix < 2**31 else torch.int64


def verbatim_bytes(verbatim: Iterable[Verbatim], info: MapInfo) -> int:
    run = 2 * _index_dtype(info).itemsize + info.read_dtype.itemsize
    return sum(2 * NAME_BYTES + run * len(kept.values) for kept in verbatim if len(kept.values))


def _motion(tensors: Stored, keyframes: Sequence[Keyframe], levels: Levels, device: torch.device) -> Motion:
    shape = keyframes[0].model.architecture
    _check_tensor(tensors["motion"], (len(keyframes) - 1, count_cells(levels), 3), torch.float32)
    steps = [DirectGrid(levels, 3, device) for _ in keyframes[1:]]
    for step, table in zip(steps, tensors["motion"], strict=True):
        step.table.copy_(table)
    finest = one_level_of(shape.pyramids["grid"], 1)
    name = "background" if shape.stores_background else "standing"
    size = (count_cells(finest), shape.outputs) if shape.stores_background else (shape.outputs,)
    _check_tensor(tensors[name], size, torch.float32)
    stored, background = tensors[name].to(device), DirectGrid(finest, shape.outputs, device)
    if shape.stores_background:
        background.table.copy_(stored)
        return Motion(steps, background)
    add_mean_pattern(background, keyframes, lambda: None)
    background.table *= stored
    return Motion(steps, background, stored)


def _coverages(tensors: Stored, info: MapInfo, device: torch.device) -> list[Coverage]:
    columns, each = len(info.columns), info.without_times()
    runs: list[Tensor] = []
    for name in map("valid.{}".format, range(info.steps * columns)):
        runs.append(runs[-1] if info.axes and name not in tensors else tensors[name])
    if not (all(are_runs(column, info.npix) for column in runs) and any(map(len, runs))):
        raise ValueError("its mask is malformed")
    return [Coverage(each, tuple(runs[at : at + columns])).to(device) for at in range(0, len(runs), columns)]


def _check_tensor(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise ValueError("its tensors do not have the shapes and types that its settings give")


def _is_finite(tensors: Stored, record: dict[str, Any]) -> bool:
    floats = (tensor for tensor in tensors.values() if tensor.dtype in (torch.float32, torch.float16))
    pieces = (piece for tensor in floats for piece in _pieces(tensor) if piece.numel())
    extremes = (float(bound) for piece in pieces for bound in piece.aminmax())
    return all(map(math.isfinite, (*extremes, *record["normalisation"]["means"], *record["normalisation"]["scales"])))


def write_tensors(tensors: Stored, record: dict[str, Any], path: str | Path) -> None:
    """Write a safetensors file piece by piece. Its own library needs all the tensors in memory at once."""
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {RECORD_KEY: json.dumps(record)}}
    end = 0
    for name in names:
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_output(path) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(_as_bytes(piece) for name in names for piece in _pieces(tensors[name]))


def as_arrays(tensors: Stored) -> dict[str, np.ndarray]:
    return {
        name: np.stack([piece.cpu().numpy() for piece in _pieces(stored)]).reshape(stored.shape)
        for name, stored in tensors.items()
    }


def _pieces(stored: Tensor | Shelved | Stack) -> Iterator[Tensor]:
    for part in stored.parts if isinstance(stored, Stack) else [stored]:
        yield part if isinstance(part, Tensor) else part.cpu()


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def read_tensors(path: str | Path, kind: str, *, prefix: str | None = "") -> tuple[Stored, dict[str, Any]]:
    """Return the record, and the tensors whose names have this `prefix`, without it. None has no tensors."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such {kind} file")
    refuse_compressed(path)
    try:
        with safe_open(path, "pt") as file:
            record = dict(json.loads((file.metadata() or {})[RECORD_KEY]))
            names = [] if prefix is None else [name for name in list(file.keys()) if name.startswith(prefix)]
            return {name.removeprefix(prefix or ""): file.get_tensor(name) for name in names}, record
    except (SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a fasthp {kind}, or is damaged ({error})") from None
