"""Tensors and one JSON record in a safetensors file: the form of models and checkpoints."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.outputs import atomic_output

RECORD_KEY = "fasthp"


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
    except (SafetensorError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a fasthp {kind}, or is damaged ({error})") from None
