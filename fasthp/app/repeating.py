"""The command line and the Python that repeat a run, from the folder in which the app was started."""

import shlex
from pathlib import Path
from typing import Any

from fasthp.app.runs import Run
from fasthp.fitting.settings import flag


def result_name(run: Run) -> str:
    stem = Path(run.opened.name).name.partition(".")[0].lstrip("-") or "map"
    return f"{stem}-{run.number}{'.fhz' if run.kind == 'compression' else '.safetensors'}"


def command_line(run: Run) -> str:
    name = run.opened.name
    words = ["fasthp", "fit" if run.kind == "fit" else "compress", f"./{name}" if name[:1] == "-" else name]
    for key, value in _keywords(run).items():
        if key == "nest":
            words += ["--ordering", "nested" if value else "ring"]
        elif key == "field":
            words += ["--field", *map(str, value)]
        else:
            for text in map("=".join, value.items()) if key == "select" else [str(value)]:
                words += [f"{flag(key)}={text}"] if text[:1] == "-" else [flag(key), text]
    return shlex.join([*words, "-o", result_name(run)])


def python_lines(run: Run) -> str:
    arguments, output = [f"{key}={value!r}" for key, value in _keywords(run).items()], repr(result_name(run))
    if run.stopped_at:
        arguments.append(f"callback=lambda e: e.stage == 'training' and (e.step, e.done) >= {run.stopped_at}")
    if run.kind != "fit":
        return f"import fasthp\n\nfasthp.compress_map{_call([repr(run.opened.name), output, *arguments])}\n"
    return (
        f"import fasthp\n\nfield = fasthp.fit_field{_call([repr(run.opened.name), *arguments])}\nfield.save({output})\n"
    )


def _call(arguments: list[str]) -> str:
    return "(\n" + "".join(f"    {argument},\n" for argument in arguments) + ")"


def _keywords(run: Run) -> dict[str, Any]:
    keywords = run.opened.keywords | run.options
    if run.opened.choice.mask_file:
        keywords["mask"] = run.opened.choice.mask_file
    return {key: value for key, value in keywords.items() if key != "mask" or run.kind == "fit"}
