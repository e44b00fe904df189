"""The converter's store, read a block at a time as a fit does: our shard reader beside zarr-python and zarrs."""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from zarr.buffer.cpu import NDBuffer

from fasthp.io.zarr.shards import CHUNK_LENGTH, ShardReader, create_array
from perf.harness import Results, measure

Fill = Callable[[int, np.ndarray], object]  # reads from an offset into an array
PIPELINES = {"zarr-python": "zarr.core.codec_pipeline.BatchedCodecPipeline", "zarrs": "zarrs.ZarrsCodecPipeline"}
ROUNDS = 5


def through_zarr(folder: Path, pipeline: str) -> Fill:
    with zarr.config.set({"codec_pipeline.path": pipeline}):
        array = zarr.open_array(folder, mode="r")

    def fill(start: int, out: Any) -> None:
        array.get_basic_selection(slice(start, start + len(out)), out=NDBuffer(out))

    return fill


def read_all(fill: Fill, out: np.ndarray, length: int, pool: ThreadPoolExecutor) -> None:
    list(pool.map(lambda start: fill(start, out[start : start + length]), range(0, len(out), length)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048, help="a power of two, from 512")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    host = torch.device("cpu")
    results = Results(arguments.output, host)
    values = np.random.default_rng(0).standard_normal(12 * arguments.nside**2, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        array = create_array(Path(folder), len(values), values.dtype, {})
        array[:] = values
        readers: dict[str, Fill] = {"fasthp": ShardReader(array, folder).fill}
        readers |= {name: through_zarr(Path(folder), pipeline) for name, pipeline in PIPELINES.items()}
        cases = [(f"by blocks, {threads} threads", CHUNK_LENGTH, threads) for threads in arguments.threads]
        for case, length, threads in [*cases, ("in one call", len(values), 1)]:
            for name, fill in readers.items():
                out = np.zeros_like(values)
                with ThreadPoolExecutor(threads) as pool:
                    work = partial(read_all, fill, out, length, pool)
                    timing, began = measure(work, host, rounds=ROUNDS, warmups=1), time.process_time()
                    for _ in range(ROUNDS):
                        work()
                cpu_ms = 1e3 * (time.process_time() - began) / ROUNDS
                np.testing.assert_array_equal(out, values)
                results.add(case, name, timing, len(values), cpu_ms=cpu_ms)


if __name__ == "__main__":
    main()
