"""Everything to run on a GPU, in one command: the tests, the sweep of launch settings, benchmarks and traces.

Each stage is a process of its own and saves as it goes, so a failure loses only that stage.
With --toy it runs at a tiny size on any machine, which checks the suite itself.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STAGES = "tests", "sanitizer", "sweep", "benchmarks", "baselines", "commands", "trace", "counters"
STAGE_SECONDS = 300
KERNEL_TESTS = (
    "tests/kernels/test_grid.py",
    "tests/kernels/test_latlon.py",
    "tests/kernels/test_network.py",
    "tests/kernels/test_spline.py",
    "tests/kernels/test_corners.py",
)
FIT_TESTS = (
    "tests/kernels/test_step.py",
    "tests/models/test_grid_modules.py",
    "tests/test_field.py",
    "tests/fitting/test_streaming.py",
)
MODEL_TESTS = (
    "tests/priors/test_accuracy.py",
    "tests/fitting/test_latlon.py",
    "tests/models/test_networks.py",
    "tests/models/test_interpolant.py",
    "tests/models/test_decoder.py",
    "tests/kernels/test_main_job.py",
)
GPU_TESTS = *KERNEL_TESTS, *FIT_TESTS, *MODEL_TESTS, "-k", "triton or cuda or test_step"
SANITIZER = "compute-sanitizer", "--error-exitcode=1", "--kernel-name=regex=^[a-z_]+_kernel$"
SANITIZED_TESTS = *KERNEL_TESTS, "-k", "triton and not healpys_values and not groups and not 32_bits"


class Suite:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.folder, self.stages, self.toy = arguments.output.resolve(), arguments.only, arguments.toy
        self.map_flags = [
            f"--nside={16 if self.toy else 2048}",
            *([f"--map={arguments.map.resolve()}"] if arguments.map else []),
        ]
        self.failed: list[str] = []
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, *command: str, **environment: str) -> None:
        began, log = time.monotonic(), self.folder / f"{name}.log"
        if self.toy:  # torch.compile would take most of the time
            environment |= {"TORCHDYNAMO_DISABLE": "1", "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        with log.open("w") as stream:
            try:
                variables = os.environ | environment
                passed = not subprocess.call(
                    command, cwd=ROOT, stdout=stream, stderr=stream, env=variables, timeout=STAGE_SECONDS
                )
            except subprocess.TimeoutExpired:
                passed = False
        self.failed += [] if passed else [name]
        print(f"{name}: {'done' if passed else f'FAILED, see {log}'} in {time.monotonic() - began:.0f} s", flush=True)

    def perf(self, name: str, module: str, *flags: str) -> None:
        self.run(name, sys.executable, "-m", f"perf.{module}", *self.map_flags, *flags)

    def check_and_compile(self) -> None:
        """Nothing here is timed, so it all runs at once. It also makes the map and compiles the sweep's kernels."""
        pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            if "tests" in self.stages:
                chosen = ("tests/kernels/test_step.py", "-k", "sweeps") if self.toy else GPU_TESTS
                workers = ("-n6",) if find_spec("xdist") and not self.toy else ()
                pool.submit(self.run, "tests", *pytest, *workers, *chosen, OMP_NUM_THREADS="2")
            if "sanitizer" in self.stages and shutil.which("compute-sanitizer") and not self.toy:
                for tool in "memcheck", "racecheck":
                    command = *SANITIZER, f"--tool={tool}", *pytest, *SANITIZED_TESTS
                    # Without the cache, each tensor is an allocation of its own, whose bounds are checked.
                    pool.submit(self.run, tool, *command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
            if "sweep" in self.stages and not self.toy:
                pool.submit(self.perf, "compile-sweep", "sweep")

    def time(self) -> None:
        sizes = () if self.toy else ("--nside", "64", "512", "2048")
        benchmarks = {
            "benchmarks": ("machine", "lookup", "training", "inference", "files", "fits", *sizes),
            "baselines": ("training", "plain_torch", "mlp", "paper_recipe", "convergence"),
            "commands": ("commands", "accuracy"),
        }
        for stage in self.stages:
            output = f"--output={self.folder / stage}.json"
            if stage == "sweep":
                self.perf(stage, "sweep", output, *(["--most=1", "--nside=2"] if self.toy else []))
            elif stage == "trace":
                self.perf(
                    stage, "trace", output, f"--traces={self.folder}", *(["--cases=streamed"] if self.toy else [])
                )
            elif stage == "counters" and shutil.which("ncu") and not self.toy:
                self.perf(stage, "counters", output)
            elif stage in benchmarks:
                self.perf(stage, "benchmarks", output, "--only", *benchmarks[stage])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=ROOT / "build" / "gpu_suite", help="a folder for results and logs"
    )
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--map", type=Path, help="a FITS map of Nside 2048, in place of a simulated one")
    parser.add_argument("--toy", action="store_true")
    suite = Suite(parser.parse_args())
    suite.check_and_compile()
    suite.time()
    sys.exit(f"failed: {', '.join(suite.failed)}" if suite.failed else 0)


if __name__ == "__main__":
    main()
