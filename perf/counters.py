"""Read the GPU's hardware counters for each kernel of one training step, with Nsight Compute."""

import argparse
import csv
import subprocess
import sys
from collections import defaultdict

import torch

from perf.harness import ROOT
from perf.workbench import PRESETS, Workbench, add_common_arguments

PERCENT = "avg.pct_of_peak_sustained_elapsed"
METRICS = {
    "gpu__time_duration.sum": "nanoseconds",
    f"dram__throughput.{PERCENT}": "memory_percent",
    f"lts__throughput.{PERCENT}": "l2_percent",
    f"sm__throughput.{PERCENT}": "compute_percent",
    f"sm__pipe_tensor_cycles_active.{PERCENT}": "tensor_percent",
    "lts__t_sectors_op_red.sum": "atomic_sectors",
    "dram__bytes.sum": "memory_bytes",
}


def take_steps(bench: Workbench) -> None:
    for preset in PRESETS:
        step = bench.step(preset)
        step(1.0)
        with torch.cuda.profiler.profile():
            step.differentiate()
            step.update()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    add_common_arguments(parser)
    arguments = parser.parse_args()
    (bench,) = Workbench.from_arguments(arguments, [arguments.nside])
    if arguments.profiled:
        return take_steps(bench)
    ncu = ["ncu", "--csv", "--print-units=base", "--clock-control=none", "--profile-from-start=off"]
    ncu += ["--kernel-name=regex:^(spline|.*_corners|lookup|scatter|narrow|forward|head|backward|touched)_kernel$"]
    ncu += [f"--metrics={','.join(METRICS)}", sys.executable, "-m", "perf.counters", *sys.argv[1:], "--profiled"]
    table = [line for line in subprocess.check_output(ncu, cwd=ROOT, text=True).splitlines() if line.startswith('"')]
    kernels: dict[str, dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(table):
        value = float(row["Metric Value"].replace(",", "").replace("n/a", "nan"))
        kernels[f"{row['ID']} {row['Kernel Name']}"][METRICS[row["Metric Name"]]] = value
    for kernel, figures in kernels.items():
        bench.record("counters", kernel, **figures)


if __name__ == "__main__":
    main()
