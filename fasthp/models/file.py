"""The model file: safetensors, with one JSON record in its metadata. See docs/formats.md."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.map_info import MapInfo
from fasthp.io.outputs import atomic_output
from fasthp.models.architecture import Architecture
from fasthp.models.coverage import Coverage
from fasthp.models.normalisation import Normalisation
from fasthp.sphere.rings import Region

FORMAT_VERSION = 1
RECORD_KEY = "fasthp"


@dataclass(frozen=True)
class Contents:
    architecture: Architecture
    normalisation: Normalisation
    coverage: Coverage
    training: dict[str, Any]  # the settings of the fit, for the record
    grid: Tensor
    weights: Tensor


def write_model(contents: Contents, path: str | Path) -> None:
    if not _is_finite(contents):
        raise InputError("the model holds values that are not finite, so it was not saved: fit with a lower --lr")
    record = {
        "format_version": FORMAT_VERSION,
        "model": "healpix",
        "architecture": asdict(contents.architecture),
        "normalisation": asdict(contents.normalisation),
        "map": contents.coverage.info.to_json(),
        "training": contents.training,
    }
    tensors = {"grid": contents.grid, "network": contents.weights}
    tensors |= {f"valid.{column}": toggles for column, toggles in enumerate(contents.coverage.toggles)}
    write_tensors(tensors, record, path)


def read_model(path: str | Path) -> Contents:
    tensors, record = read_tensors(path, "model")
    version = record.get("format_version")
    if version is None:
        raise InputError(f"{path} is not a fasthp model; a checkpoint becomes one with `fasthp fit --resume`")
    if version != FORMAT_VERSION or record.get("model") != "healpix":
        raise InputError(f"{path} is not a model that this fasthp reads (format version {version}): upgrade fasthp")
    try:
        return _parse(tensors, record)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged model: {error}") from None


def write_tensors(tensors: dict[str, Tensor], record: dict[str, Any], path: str | Path) -> None:
    with atomic_output(path) as temporary:
        temporary.touch()
        permissions = temporary.stat().st_mode  # safetensors would make the file private
        try:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(on_host, temporary, {RECORD_KEY: json.dumps(record)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        temporary.chmod(permissions)


def read_tensors(path: str | Path, kind: str, *, record_only: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise InputError(f"{path}: no such {kind} file")
    try:
        with safe_open(path, "pt") as file:
            record = dict(json.loads((file.metadata() or {})[RECORD_KEY]))
            return {name: file.get_tensor(name) for name in (() if record_only else file.keys())}, record
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a fasthp {kind}, or is damaged ({error})") from None


def _parse(tensors: dict[str, Tensor], record: dict[str, Any]) -> Contents:
    info, region = MapInfo.from_json(record["map"]), record["architecture"]["region"]
    architecture = Architecture(**record["architecture"] | {"region": region and Region(*region)})
    normalisation = Normalisation(*(tuple(map(float, record["normalisation"][key])) for key in ("means", "scales")))
    coverage = Coverage(info, tuple(tensors[f"valid.{column}"] for column in range(len(info.columns))))
    grid, weights = tensors["grid"], tensors["network"]
    contents = Contents(architecture, normalisation, coverage, dict(record["training"]), grid, weights)
    if {len(info.columns), len(normalisation.means), len(normalisation.scales)} != {architecture.outputs}:
        raise ValueError("its parts disagree on the number of fields")
    if (grid.shape, weights.shape) != ((architecture.rows, architecture.features), (architecture.network.offsets[-1],)):
        raise ValueError("its tensors do not have the shapes that its settings give")
    if {grid.dtype, weights.dtype} != {torch.float32} or not _is_finite(contents):
        raise ValueError("its values are not finite float32 numbers")
    if not all(_are_toggles(toggles, info.npix) for toggles in coverage.toggles):
        raise ValueError("its mask is malformed")
    return contents


def _is_finite(contents: Contents) -> bool:
    extremes = (float(bound) for tensor in (contents.grid, contents.weights) for bound in tensor.aminmax())
    return all(map(math.isfinite, (*extremes, *contents.normalisation.means, *contents.normalisation.scales)))


def _are_toggles(toggles: Tensor, npix: int) -> bool:
    if toggles.dtype != torch.int32 or toggles.ndim != 1 or len(toggles) % 2 or not len(toggles):
        return False
    return bool(toggles[0] >= 0 and toggles[-1] <= npix and (toggles[1:] > toggles[:-1]).all())
