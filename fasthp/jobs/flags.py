"""The flags of `fasthp fit`, as the library's settings."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from fasthp.io.outputs import atomic_output
from fasthp.training.settings import FitSettings

if TYPE_CHECKING:
    from fasthp.training.options import RunOptions


def fit_settings(arguments: argparse.Namespace) -> FitSettings:
    given = {field.name: getattr(arguments, field.name) for field in fields(FitSettings)}
    return FitSettings(**{name: value for name, value in given.items() if value is not None})


def run_options(arguments: argparse.Namespace, device: str | None) -> "RunOptions":
    from fasthp.ops.backend import resolve_device
    from fasthp.sizes import parse_size
    from fasthp.training.options import RunOptions

    limit = None if arguments.max_memory is None else parse_size(arguments.max_memory)
    return RunOptions(resolve_device(device), limit, arguments.stream, progress=True)


def write_json(record: object, path: str | Path) -> None:
    with atomic_output(path) as temporary:
        temporary.write_text(json.dumps(record, indent=2, allow_nan=False) + "\n", encoding="utf-8")
