"""Fitting the maps that a command names, each to its own model file.

Under torchrun, one map is shared among the ranks, and several are dealt out to them.
"""

import argparse
import gc
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from fasthp.cli.parser import map_choices
from fasthp.errors import InputError, explaining_memory_errors
from fasthp.fitting.settings import Settings
from fasthp.io.files import atomic_output, check_output
from fasthp.io.inputs import open_map, open_variance, split_field
from fasthp.io.source import Source

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
PATIENCE = timedelta(days=7)  # a rank that has fitted its own maps waits for the others
MAP_SUFFIXES = re.compile(r"(\.(fits?|fts|zarr|nc4?|cdf|gri?b2?|csv))*(\.gz)?$", re.IGNORECASE)


class World(NamedTuple):
    rank: int
    size: int

    @staticmethod
    def from_environment() -> "World":
        if "LOCAL_RANK" not in os.environ:  # RANK and WORLD_SIZE alone may be a scheduler's
            return World(0, 1)
        return World(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def device_name(self, asked: str | None) -> str | None:
        """Give each rank a GPU of its own, unless the user named one."""
        import torch

        if self.size > 1 and (asked == "cuda" or (asked is None and torch.cuda.is_available())):
            return f"cuda:{os.environ['LOCAL_RANK']}"
        return asked

    @contextmanager
    def joined(self, device: "torch.device") -> Iterator[None]:
        if self.size == 1:
            yield
            return
        import torch
        import torch.distributed as dist

        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def gather(self, items: list[Item]) -> list[Item]:
        """Return the items of all ranks."""
        if self.size == 1:
            return items
        import torch.distributed as dist

        lists: list[list[Item]] = [[] for _ in range(self.size)]
        dist.all_gather_object(lists, items)
        return [item for part in lists for item in part]


def fit_settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name) for field in fields(Settings)}
    return Settings(**{name: value for name, value in given.items() if value is not None})


def write_json(record: object, path: str | Path) -> None:
    with atomic_output(path) as temporary:
        finite = json.loads(json.dumps(record), parse_constant=lambda _: None)  # an exact fit's PSNR is infinite
        temporary.write_text(json.dumps(finite, indent=2) + "\n", encoding="utf-8")


class Task(NamedTuple):
    input: str
    output: Path

    @property
    def checkpoint(self) -> Path:
        return Path(f"{self.output}.checkpoint")


def fit_files(arguments: argparse.Namespace) -> None:
    settings = fit_settings(arguments)
    tasks, world = _tasks(arguments), World.from_environment()
    if len(tasks) == 1:  # a bad file is refused before torch is imported
        source = _open(tasks[0], arguments)
        settings.resolved(source.info.grid)

    from fasthp.ops.backend import resolve_device

    settings = replace(settings, device=resolve_device(world.device_name(arguments.device)))
    with world.joined(settings.device):
        if len(tasks) == 1:
            record: Any = _fit(tasks[0], source, settings, arguments, shared=world.size > 1, progress=world.rank == 0)
            failures = []
        else:
            tasks[0].output.parent.mkdir(exist_ok=True)
            own = tasks[world.rank :: world.size]
            record = dict(world.gather([_try(task, settings, arguments, progress=world.size == 1) for task in own]))
            failures = [name for name, outcome in record.items() if "error" in outcome]
    if arguments.json and world.rank == 0:
        write_json(record, arguments.json)
    if failures and world.rank == 0:
        raise InputError(f"{len(failures)} of {len(tasks)} maps were not fitted: {', '.join(failures)}")


def _tasks(arguments: argparse.Namespace) -> list[Task]:
    """Name each output, and refuse now whatever could not be written."""
    if len(arguments.inputs) == 1:
        tasks = [Task(arguments.inputs[0], Path(arguments.output or _model_name(arguments.inputs[0])))]
    else:
        folder = Path(arguments.output or ".")
        if not (folder if folder.exists() else folder.parent).is_dir():
            raise InputError(f"for several inputs, -o names a folder, and {folder} cannot be one")
        tasks = [Task(name, folder / _model_name(name)) for name in arguments.inputs]
    outputs = [path.resolve() for task in tasks for path in (task.output, task.checkpoint)]
    output, uses = Counter([*outputs, *([Path(arguments.json).resolve()] if arguments.json else [])]).most_common()[0]
    if uses > 1:
        raise InputError(f"{uses} outputs would be written to {output}: rename one")
    beside = filter(None, [arguments.mask, arguments.variance, arguments.init, *(arguments.guide or ())])
    inputs = [*arguments.inputs, *(split_field(name)[0] for name in beside)]
    if arguments.json:
        check_output(arguments.json, overwrite=arguments.overwrite, inputs=inputs)
    for task in tasks:
        if len(tasks) > 1 and (not task.output.parent.exists() or _is_done(task, arguments)):
            continue
        check_output(task.output, overwrite=arguments.overwrite, inputs=inputs)
        check_output(task.checkpoint, overwrite=True, inputs=inputs)
        if task.checkpoint.exists() and not (arguments.resume or arguments.overwrite):
            raise InputError(f"{task.checkpoint} holds an unfinished fit: pass --resume, or --overwrite to start anew")
    return tasks


def _is_done(task: Task, arguments: argparse.Namespace) -> bool:
    """Whether the run that is being resumed finished this one of its maps."""
    return arguments.resume and not arguments.overwrite and task.output.is_file()


def _model_name(input_name: str) -> str:
    return MAP_SUFFIXES.sub("", Path(input_name).name, count=1) + ".safetensors"


def _open(task: Task, arguments: argparse.Namespace) -> Source:
    return open_map(task.input, mask=arguments.mask, **map_choices(arguments))


def _try(
    task: Task, settings: Settings, arguments: argparse.Namespace, *, progress: bool
) -> tuple[str, dict[str, Any]]:
    """Fit one map of several: its failure must not lose the others."""
    if _is_done(task, arguments):
        print(f"kept {task.output}", flush=True)
        return task.input, {"model": str(task.output)}
    try:
        with explaining_memory_errors():
            return task.input, _fit(task, _open(task, arguments), settings, arguments, shared=False, progress=progress)
    except (InputError, OSError) as error:
        print(f"fasthp fit: skipped {task.input}: {error}", file=sys.stderr, flush=True)
        return task.input, {"error": str(error)}
    finally:
        gc.collect()  # an exception's frames hold the fit's tensors in a cycle


def _fit(
    task: Task, source: Source, settings: Settings, arguments: argparse.Namespace, *, shared: bool, progress: bool
) -> dict[str, Any]:
    from fasthp.fitting.fit import Fit
    from fasthp.fitting.observers import Checkpoint, Checkpoints
    from fasthp.ops.backend import backend_for, describe_device

    if settings.variance is not None:
        choices = {name: map_choices(arguments)[name] for name in ("hdu", "select", "multiorder_nside")}
        nest = arguments.ordering and arguments.ordering == "nested"
        settings = replace(
            settings, variance=open_variance(settings.variance, source, task.input, nest=nest, **choices)
        )
    checkpoint = Checkpoint.read(task.checkpoint) if arguments.resume and task.checkpoint.exists() else None
    if progress:
        verb = "resuming" if checkpoint else "no checkpoint yet; fitting" if arguments.resume else "fitting"
        names = ", ".join(variable.name for variable in source.info.variables)
        steps = f", {source.info.steps} steps" * (source.info.steps > 1)
        steps += "".join(f", {len(axis.values)} of {axis.name}" for axis in source.info.axes)
        place = f"{describe_device(settings.device)}, {backend_for(settings.device).name} back end"
        print(
            f"{verb} {names} of {task.input} ({source.info.grid}{steps}) on {place}",
            *source.notes,
            sep="\n",
            flush=True,
        )
    fit = Fit(source, settings, shared=shared, checkpoint=checkpoint)
    with Checkpoints(fit, task.checkpoint, arguments.checkpoint_every) as checkpoints:
        field = fit.run([checkpoints], progress=progress)
    if field is None or field.summary is None:  # only the first rank reports and writes
        return {}
    field.save(task.output)
    task.checkpoint.unlink(missing_ok=True)
    summary = replace(field.summary, model_bytes=task.output.stat().st_size)
    print("\n".join([*summary.lines(), f"wrote {task.output}"]), flush=True)
    return {"model": str(task.output), **asdict(summary)}
