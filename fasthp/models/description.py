"""What `fasthp info` says of a model."""

from pathlib import Path

import numpy as np

from fasthp.io.inputs import format_size, size_on_disk
from fasthp.io.ordering import ordering_name
from fasthp.models.file import FORMAT_VERSION, read_model


def describe(path: str | Path) -> list[str]:
    contents, size = read_model(path), size_on_disk(path)
    shape, info, counts = contents.architecture, contents.coverage.info, contents.coverage.counts
    columns = list(zip(info.columns, counts, strict=True))
    source_size = sum(count * np.dtype(column.dtype).itemsize for column, count in columns)
    verdict = ", so the model is larger than its data" if size > source_size else ""
    return [
        f"{path}: fasthp model, format version {FORMAT_VERSION}, {format_size(size)}",
        f"grids: HEALPix, Nside {shape.nsides[0]} to {shape.nside}, {shape.features} features a level"
        + (", on part of the sphere" if shape.region else ""),
        f"network: {shape.depth} hidden layers of {shape.width}",
        f"parameters: {shape.parameters:,}",
        f"size: {8 * size / sum(counts):.3g} bits a value, {size / source_size:.3g} times the map's values{verdict}",
        f"map: Nside {info.nside}, {ordering_name(info.nest)}, frame {info.cards.get('COORDSYS', 'not stated')}",
        *(f"  {c.name}: {count:,} of {info.npix:,} pixels, unit {c.unit or 'not stated'}" for c, count in columns),
    ]
