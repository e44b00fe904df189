"""Compress and decompress maps with whichever fasthp is on the path. perf/compression_rate.py runs this.

Each line of the input is the JSON of a map's path and a bound. Each line of the output holds the figures.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fasthp


def timed(name: str, work: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return {f"{name}_seconds": time.perf_counter() - wall, f"{name}_cpu_seconds": time.process_time() - cpu}


def round_trip(data: object, **options: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        packed = Path(folder, "map.fhz")
        figures = timed("compress", lambda: fasthp.compress_map(data, packed, **options))
        return figures | timed("decompress", lambda: fasthp.decompress_map(packed)) | {"bytes": packed.stat().st_size}


def main() -> None:
    waves = np.sin(np.arange(3072) / 9)
    round_trip(np.where(waves > 0.9, np.nan, [waves, 2 * waves]), nest=True, max_error=0.01)  # start-up is not timed
    for line in sys.stdin:
        path, bound = json.loads(line)
        print(json.dumps(round_trip(path, max_error=bound)), flush=True)


if __name__ == "__main__":
    main()
