"""The model file: safetensors, with one JSON record in its metadata. See docs/formats.md."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fasthp.errors import InputError, require_choice
from fasthp.io.map_info import MapInfo
from fasthp.models.architecture import PRECISIONS, Architecture, cells, levels_from_json, levels_to_json
from fasthp.models.container import read_tensors, write_tensors
from fasthp.models.coverage import Coverage, are_toggles
from fasthp.models.direct import DirectGrid
from fasthp.models.network_architecture import ENCODINGS, AnyArchitecture, NetworkArchitecture, count_parameters
from fasthp.models.network_model import build_model
from fasthp.models.normalisation import Normalisation
from fasthp.models.pairs import KINDS, Pair
from fasthp.models.precision import pack, stored_layout, unpack
from fasthp.models.predictor import Key, Motion, Predictor
from fasthp.sphere.levels import Levels, one_level_of

FORMAT_VERSION = 2
_VERSION_1_KEYS = {
    "architecture": {"nside", "levels", "features", "width", "depth", "outputs", "skip", "region"},
    "map": {"nside", "nest", "columns", "partial", "cards"},
}
RECORD_BYTES = 2000  # at most, for the settings, the training curve and the list of tensors

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Contents:
    info: MapInfo
    predictor: Predictor
    coverages: Sequence[Coverage]  # for each step
    precision: str
    training: dict[str, Any]  # the settings and the course of the fit, for the record

    @property
    def architecture(self) -> AnyArchitecture:
        return self.predictor.keys[0].model.architecture

    @property
    def parameters(self) -> int:
        keys, motion = self.predictor.keys, self.predictor.motion
        grids = [*motion.steps, motion.background] if motion else []
        return len(keys) * count_parameters(self.architecture) + sum(grid.table.numel() for grid in grids)


def write_model(contents: Contents, path: str | Path) -> None:
    tensors, record = serialise(contents)
    if not _is_finite(tensors, record):
        raise InputError("the model holds values that are not finite, so it was not saved: fit with a lower --lr")
    write_tensors(tensors, record, path)


def read_model(path: str | Path, device: torch.device) -> Contents:
    tensors, record = read_tensors(path, "model")
    version = record.get("format_version")
    if version is None:
        raise InputError(f"{path} is not a fasthp model; a checkpoint becomes one with `fasthp fit --resume`")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} is not a model that this fasthp reads (format version {version}): upgrade fasthp")
    try:
        return parse(tensors, record, device)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged model: {error}") from None


def serialise(contents: Contents) -> tuple[Tensors, dict[str, Any]]:
    """Return a file's tensors and record, in the oldest version that can hold them."""
    predictor, shape = contents.predictor, contents.architecture
    packed = [pack(key.model.tensors(), shape, contents.precision) for key in predictor.keys]
    tensors = packed[0] if len(packed) == 1 else {name: torch.stack([p[name] for p in packed]) for name in packed[0]}
    toggles = [toggles for coverage in contents.coverages for toggles in coverage.toggles]
    tensors |= {f"valid.{index}": column.clone() for index, column in enumerate(toggles)}
    normalisations = [key.normalisation for key in predictor.keys]
    record: dict[str, Any] = {
        "model": shape.name,
        "architecture": shape.to_json(),
        "normalisation": {name: [x for n in normalisations for x in getattr(n, name)] for name in ("means", "scales")},
        "map": contents.info.to_json(),
        "training": contents.training,
    }
    additions: dict[str, Any] = {"precision": contents.precision != "float32" and contents.precision}
    additions |= {"pairs": list(predictor.pairs), "times": list(predictor.times)}
    if motion := predictor.motion:
        tensors |= {"motion": torch.stack([step.table for step in motion.steps]), "background": motion.background.table}
        additions["motion"] = levels_to_json(motion.steps[0].levels)
    additions = {name: value for name, value in additions.items() if value}
    first_version = not additions and all(record[name].keys() == keys for name, keys in _VERSION_1_KEYS.items())
    return tensors, {"format_version": 1 if first_version else FORMAT_VERSION} | record | additions


def parse(tensors: Tensors, record: dict[str, Any], device: torch.device) -> Contents:
    """Undo `serialise`. Nothing large is made before the tensors are known to be as large."""
    info, shape = MapInfo.from_json(record["map"]), _architecture(record["model"], record["architecture"])
    precision, times = record.get("precision", "float32"), [float(time) for time in record.get("times", ())]
    require_choice("precision", precision, PRECISIONS)
    pairs = _pairs(record.get("pairs", ()), len(info.columns))
    count = 1 if shape.timed else max(len(times), 1)
    if len(times) == 1 or (shape.timed and not times) or (times and info.times is None):
        raise ValueError("its parts disagree on its times")
    if not all(a < b and math.isfinite(b - a) for a, b in pairwise(times)):
        raise ValueError("its times do not rise")
    means, scales = (tuple(map(float, record["normalisation"][name])) for name in ("means", "scales"))
    if shape.outputs != len(info.columns) + len(pairs) or {len(means), len(scales)} != {count * shape.outputs}:
        raise ValueError("its parts disagree on the number of fields")
    layout = stored_layout(shape, precision)
    for name, (size, dtype) in layout.items():
        _check_tensor(tensors[name], size if count == 1 else (count, *size), dtype)
    if not _is_finite(tensors, record):
        raise ValueError("its values are not all finite")
    keys = []
    for index in range(count):
        own = {name: tensors[name] if count == 1 else tensors[name][index] for name in layout}
        part = slice(index * shape.outputs, (index + 1) * shape.outputs)
        keys.append(Key(build_model(shape, device).load(unpack(own, shape)), Normalisation(means[part], scales[part])))
    motion = _motion(tensors, shape, levels_from_json(record["motion"]), count - 1, device) if count > 1 else None
    predictor = Predictor(keys, times, motion, pairs)
    return Contents(info, predictor, _coverages(tensors, info, device), precision, dict(record["training"]))


def bytes_beside_tensors(info: MapInfo, architecture: AnyArchitecture, detail: Levels | None, toggles: int) -> int:
    """Return at least what a file takes for its record and its masks."""
    described = [info.to_json(), architecture.to_json(), detail and levels_to_json(detail)]
    series = [info.times.values, architecture.to_json()] if info.times else []
    each_step = info.steps * (50 * architecture.outputs + 85 * len(info.columns))
    return RECORD_BYTES + len(json.dumps(json.dumps([*described, *series]))) + each_step + 4 * toggles


def _architecture(name: str, record: dict[str, Any]) -> AnyArchitecture:
    shape = NetworkArchitecture.from_json(name, record) if name in ENCODINGS else Architecture.from_json(record)
    require_choice("model", name, (shape.name,))
    return shape


def _pairs(records: Sequence[Any], columns: int) -> list[Pair]:
    pairs = [Pair(*record) for record in records]
    members = [member for pair in pairs for member in pair[:2]]
    known = all(type(member) is int and 0 <= member < columns for member in members)
    if not (known and len(set(members)) == len(members) and all(pair.kind in KINDS for pair in pairs)):
        raise ValueError("its pairs of fields are malformed")
    return pairs


def _motion(tensors: Tensors, shape: AnyArchitecture, levels: Levels, count: int, device: torch.device) -> Motion:
    finest = one_level_of(shape.pyramids["grid"], 1)
    _check_tensor(tensors["motion"], (count, cells(levels), 3), torch.float32)
    _check_tensor(tensors["background"], (cells(finest), shape.outputs), torch.float32)
    motion = Motion([DirectGrid(levels, 3, device) for _ in range(count)], DirectGrid(finest, shape.outputs, device))
    for grid, table in zip(
        [*motion.steps, motion.background], [*tensors["motion"], tensors["background"]], strict=True
    ):
        grid.table.copy_(table)
    return motion


def _coverages(tensors: Tensors, info: MapInfo, device: torch.device) -> list[Coverage]:
    columns, each = len(info.columns), info.without_times()
    toggles = [tensors[f"valid.{index}"] for index in range(info.steps * columns)]
    if not (all(are_toggles(column, info.npix) for column in toggles) and any(map(len, toggles))):
        raise ValueError("its mask is malformed")
    return [Coverage(each, tuple(toggles[at : at + columns])).to(device) for at in range(0, len(toggles), columns)]


def _check_tensor(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise ValueError("its tensors do not have the shapes and types that its settings give")


def _is_finite(tensors: Tensors, record: dict[str, Any]) -> bool:
    floats = (
        tensor for tensor in tensors.values() if tensor.dtype in (torch.float32, torch.float16) and tensor.numel()
    )
    extremes = (float(bound) for tensor in floats for bound in tensor.aminmax())
    return all(map(math.isfinite, (*extremes, *record["normalisation"]["means"], *record["normalisation"]["scales"])))
