"""What `fasthp info` and `repr` say of a model."""

from pathlib import Path

import numpy as np
import torch

from fasthp.io.files import format_size, size_on_disk
from fasthp.io.source import MapInfo, ordering_name
from fasthp.models.file import Contents, read_model, read_tensors
from fasthp.sphere.grids import Healpix


def describe(path: str | Path) -> list[str]:
    contents, size = read_model(path, torch.device("cpu")), size_on_disk(path)
    version = read_tensors(path, "model", prefix=None)[1]["format_version"]
    return [f"{path}: fasthp model, format version {version}, {format_size(size)}", *model_lines(contents, size)]


def model_lines(contents: Contents, size: int | None = None) -> list[str]:
    """`size` is that of its file, if it has one."""
    info, predictor = contents.info, contents.predictor
    counts = np.sum([coverage.counts for coverage in contents.coverages], axis=0).tolist()
    return [
        *contents.architecture.lines(),
        *([f"key times: {len(predictor.keyframes)}, with the motion between them"] if predictor.motion else []),
        *contents.value_lines(),
        f"parameters: {contents.parameters:,} in {contents.precision}",
        *([] if size is None else [_size_line(contents, counts, size)]),
        f"map: {_map_facts(info)}",
        *(
            f"  {name}: {sum(counts[place] for place in columns):,} of {info.steps * info.npix * len(columns):,}"
            f" pixels, unit {info.columns[columns[0]].unit or 'not stated'}"
            for name, columns, _ in info.variables
        ),
    ]


def _size_line(contents: Contents, counts: list[int], size: int) -> str:
    values, source = (contents.training.get(name) for name in ("source_values", "source_bytes"))
    if not all(isinstance(number, int) and 0 < number < 2**63 for number in (values, source)):
        sizes = [np.dtype(column.dtype).itemsize for column in contents.info.columns]
        values, source = sum(counts), int(np.dot(counts, sizes))
    assert values and source
    verdict = ", so the model is larger than its data" if size > source else ""
    ratio = f"{size / source:.3g} times the map's values"
    return f"size: {size:,} bytes, {8 * size / values:.3g} bits a value, {ratio}{verdict}"


def _map_facts(info: MapInfo) -> str:
    facts = [str(info.grid)]
    if isinstance(info.grid, Healpix):
        facts += [ordering_name(info.nest), f"frame {info.cards.get('COORDSYS', 'not stated')}"]
    if info.times is not None:
        from fasthp.io.times import format_time

        first, last = (format_time(info.times.values[end], info.times) for end in (0, -1))
        facts.append(f"{info.steps:,} steps from {first} to {last}")
    return ", ".join(facts)
