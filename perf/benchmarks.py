"""Run benchmarks and their baselines on one device. A failure is reported, and the others go on."""

import argparse
import gc
import sys

import torch

from perf import bench_files, bench_model, bench_paths
from perf.bench_convergence import accuracy, convergence, tiny_cuda_nn
from perf.workbench import Workbench, add_common_arguments

ON_REQUEST = bench_files.batch, bench_paths.gaps, bench_paths.paths, tiny_cuda_nn  # they are about a GPU
BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        bench_model.machine,
        bench_model.lookup,
        bench_model.training,
        bench_model.deterministic,
        bench_model.plain_torch,
        bench_model.mlp,
        bench_model.paper_recipe,
        bench_model.inference,
        bench_files.files,
        bench_files.fits,
        bench_files.main_command,
        bench_files.commands,
        convergence,
        accuracy,
        *ON_REQUEST,
    )
}
AT_EVERY_SIZE = "lookup", "training", "inference", "files", "fits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name, benchmark in BENCHMARKS.items() if benchmark not in ON_REQUEST]
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=usual)
    sizes = f"the largest runs every benchmark, the others {', '.join(AT_EVERY_SIZE)}"
    parser.add_argument("--nside", type=int, nargs="+", default=[64, 512, 2048], help=sizes)
    add_common_arguments(parser)
    arguments, failed = parser.parse_args(), False
    for bench in Workbench.from_arguments(arguments, arguments.nside):
        for name in arguments.only:
            if bench.nside < max(arguments.nside) and name not in AT_EVERY_SIZE:
                continue
            gc.collect()
            torch.cuda.empty_cache()
            with bench.attempt(name, "failed"):
                BENCHMARKS[name](bench)
        failed |= bench.failed
    sys.exit(failed)


if __name__ == "__main__":
    main()
