"""Fitting the maps that a command names, each to its own model file.

Under torchrun, one map is shared among the ranks, and several are dealt out to them.
"""

import argparse
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fasthp.cli import map_choices
from fasthp.errors import InputError
from fasthp.io.inputs import open_map
from fasthp.io.outputs import check_output
from fasthp.io.source import Source
from fasthp.jobs.flags import fit_settings, run_options, write_json
from fasthp.jobs.world import World
from fasthp.training.resolution import matching_model

if TYPE_CHECKING:
    from fasthp.training.options import RunOptions

MAP_SUFFIXES = (
    ".gz",
    ".fits",
    ".fit",
    ".fts",
    ".zarr",
    ".nc",
    ".nc4",
    ".cdf",
    ".grib",
    ".grib2",
    ".grb",
    ".grb2",
    ".csv",
)


class Task(NamedTuple):
    input: str
    output: Path

    @property
    def checkpoint(self) -> Path:
        return Path(f"{self.output}.checkpoint")


def fit_files(arguments: argparse.Namespace) -> None:
    fit_settings(arguments)
    tasks, world = _tasks(arguments), World.from_environment()
    if len(tasks) == 1:  # a bad file is refused before torch is imported
        source = _open(tasks[0], arguments)
        fit_settings(arguments).resolved(matching_model(source.info.grid))
    options = run_options(arguments, world.device_name(arguments.device))
    with world.joined(options.device):
        if len(tasks) == 1:
            shared = replace(options, shared=world.size > 1, progress=world.rank == 0)
            record: Any = _fit(tasks[0], source, arguments, shared)
            failures = []
        else:
            tasks[0].output.parent.mkdir(exist_ok=True)
            quiet = replace(options, progress=world.size == 1)
            record = dict(world.gather([_try(task, arguments, quiet) for task in tasks[world.rank :: world.size]]))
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
    inputs = [*arguments.inputs, *([arguments.mask] if arguments.mask else [])]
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
    stem = Path(input_name).name
    for suffix in MAP_SUFFIXES:
        stem = stem[: -len(suffix)] if stem.lower().endswith(suffix) else stem
    return f"{stem}.safetensors"


def _open(task: Task, arguments: argparse.Namespace) -> Source:
    return open_map(task.input, mask=arguments.mask, **map_choices(arguments))


def _try(task: Task, arguments: argparse.Namespace, options: "RunOptions") -> tuple[str, dict[str, Any]]:
    """Fit one map of several: its failure must not lose the others."""
    if _is_done(task, arguments):
        print(f"kept {task.output}", flush=True)
        return task.input, {"model": str(task.output)}
    try:
        return task.input, _fit(task, _open(task, arguments), arguments, options)
    except (InputError, OSError) as error:
        print(f"fasthp fit: skipped {task.input}: {error}", file=sys.stderr, flush=True)
        return task.input, {"error": str(error)}


def _fit(task: Task, source: Source, arguments: argparse.Namespace, options: "RunOptions") -> dict[str, Any]:
    from fasthp.fitting import fit_source
    from fasthp.ops.backend import backend_for, describe_device
    from fasthp.training.checkpoint import Checkpointing

    checkpointing = Checkpointing(task.checkpoint, arguments.resume and task.checkpoint.exists())
    if arguments.checkpoint_every is not None:
        checkpointing = replace(checkpointing, seconds=arguments.checkpoint_every)
    if options.progress:
        verb = "resuming" if checkpointing.resume else "no checkpoint yet; fitting" if arguments.resume else "fitting"
        names, backend = ", ".join(column.name for column in source.info.columns), backend_for(options.device).name
        place = f"{describe_device(options.device)}, {backend} back end"
        steps = f", {source.info.steps} steps" * (source.info.steps > 1)
        print(
            f"{verb} {names} of {task.input} ({source.info.grid}{steps}) on {place}",
            *source.notes,
            sep="\n",
            flush=True,
        )
    field = fit_source(source, fit_settings(arguments), replace(options, checkpointing=checkpointing))
    if field.summary is None:  # only the first rank reports and writes
        return {}
    field.save(task.output)
    task.checkpoint.unlink(missing_ok=True)
    summary = replace(field.summary, model_bytes=task.output.stat().st_size)
    print("\n".join([*summary.lines(), f"wrote {task.output}"]), flush=True)
    return {"model": str(task.output), **asdict(summary)}
