"""Everything to run on a GPU, most important first, in a fixed time. It ends with each target beside its figure.

Each stage is a process of its own and saves as it goes, so a failure or a lack of time loses only the rest of it.
With --toy it runs at a tiny size on the stand-in GPU, which checks the suite itself and measures nothing.
"""

import argparse
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 470
OVERRUN = 1.5  # a stage may take so many times its share, at the cost of the last ones
CHECKS = "tests", "memcheck", "racecheck", "batch"  # these are not timed, so they run at once
CHECKS_SHARE = 0.26
PYTEST = "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"
GPU_TESTS = "-n8", "--dist=worksteal", "-k", "triton or cuda or test_step or test_main_job"
SANITIZER = "compute-sanitizer", "--error-exitcode=1", "--kernel-name=regex=^[a-z_]+_kernel$"
SANITIZED_TESTS = "tests/kernels", "-k", "triton and not healpys_values and not 32_bits"
NEEDS = {"memcheck": "compute-sanitizer", "racecheck": "compute-sanitizer", "counters": "ncu", "peer": "tinycudann"}


class Stage(NamedTuple):
    share: float  # of the time
    module: str
    flags: tuple[str, ...] = ()


def benchmarks(share: float, names: str) -> Stage:
    return Stage(share, "benchmarks", ("--only", *names.split()))


TIMED = {
    "main": benchmarks(0.09, "main_command"),
    "steps": benchmarks(0.15, "training plain_torch"),
    "streaming": Stage(0.04, "trace", ("--cases=streamed",)),
    "sampling": benchmarks(0.08, "inference gaps"),
    "paths": benchmarks(0.12, "paths lookup"),
    "peer": benchmarks(0.06, "tiny_cuda_nn"),
    "sweep": Stage(0.06, "sweep"),
    "trace": Stage(0.04, "trace", ("--cases", "default", "paper")),
    "counters": Stage(0.05, "counters"),
    "others": benchmarks(1.0, "machine deterministic fits accuracy convergence files commands mlp paper_recipe"),
}

Figure = Callable[..., float]  # of a case, by its name; by default its rate


class Target(NamedTuple):
    name: str
    figure: Callable[[Figure], float]
    least: float = -math.inf
    most: float = math.inf


def lead(model: str, other: str) -> Callable[[Figure], float]:
    return lambda of: of(f"training: {model}: fasthp") / of(f"training: {model}: {other}")


# On an H100. Version 0.1.0 took 80 ms to read a streamed map and 56 ms to score it.
TARGETS = (
    Target("main command, RMSE in uK on the given map", lambda of: of("command: fit", "given_map_uk"), most=3.5),
    Target("main command, s", lambda of: of("command: fit", "median"), most=6),
    Target("main command, GB on the GPU", lambda of: of("command: fit", "gpu_gb"), most=4),
    Target("default step, samples a second", lambda of: of("training: default: fasthp"), 1.5e9),
    Target("default step, times plain PyTorch", lead("default", "plain PyTorch"), 5),
    Target("pyramid step, samples a second", lambda of: of("training: pyramid: fasthp"), 2.35e9),
    Target("paper step, samples a second", lambda of: of("training: paper: fasthp"), 3e8),
    Target("paper step, times plain PyTorch", lead("paper", "plain PyTorch"), 3),
    Target("streaming, GPU busy in training", lambda of: of("trace: streamed: training", "gpu_busy"), 0.9),
    Target("streaming, reading in ms", lambda of: of("trace: streamed: reading", "milliseconds"), most=40),
    Target("streaming, scoring in ms", lambda of: of("trace: streamed: scoring", "milliseconds"), most=28),
    Target("sample on the map's own grid, points a second", lambda of: of("sample: own grid"), 1e9),
    Target("sample on a coarser grid, points a second", lambda of: of("sample: half as fine"), 1e9),
    Target("filling the Galactic cut, s", lambda of: of("gaps: Galactic cut", "median"), most=2),
    Target("other paths that fail or differ from the CPU", lambda of: of("paths: all", "wrong"), most=0),
    Target("pyramid step, times tiny-cuda-nn", lead("pyramid", "tiny-cuda-nn"), 2),
    Target("pyramid step, times tiny-cuda-nn with JIT", lead("pyramid", "tiny-cuda-nn with JIT"), 2),
)


def verdicts(files: Iterable[Path]) -> Iterator[str]:
    rows = {f"{row['benchmark']}: {row['case']}": row for file in files for row in json.loads(file.read_text())["rows"]}
    for target in TARGETS:
        wanted = f"at least {target.least:g}" if target.most == math.inf else f"at most {target.most:g}"
        try:
            found = target.figure(lambda case, figure="per_second": rows[case][figure])
        except KeyError:
            yield f"{target.name} ({wanted}): not measured"
        else:
            verdict = "met" if target.least <= found <= target.most else "MISSED"
            yield f"{target.name} ({wanted}): {found:.3g}, {verdict}"


class Suite:
    def __init__(self, folder: Path, seconds: float, given_map: Path | None = None, *, toy: bool = False) -> None:
        self.folder, self.seconds, self.toy, self.end = folder.resolve(), seconds, toy, time.monotonic() + seconds
        self.map_flags = [f"--nside={16 if toy else 2048}", *([f"--map={given_map.resolve()}"] if given_map else [])]
        self.outcomes: dict[str, str] = {}
        self.folder.mkdir(parents=True, exist_ok=True)

    def run(self, name: str, share: float, *command: str, **environment: str) -> None:
        began, need = time.monotonic(), NEEDS.get(name)
        allowed = min(OVERRUN * share * self.seconds, self.end - began)
        if self.toy:  # every process starts on the stand-in, and torch.compile would take most of the time
            path = os.pathsep.join(map(str, (ROOT / "tests/standin/site", ROOT)))
            environment |= {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"}
        if need and (self.toy or not (shutil.which(need) or find_spec(need))):
            outcome = f"left out: it needs {need} on a GPU"
        elif allowed <= 0:
            outcome = "FAILED: no time was left"
        else:
            outcome = run_for(allowed, command, os.environ | environment, self.folder / f"{name}.log")
        self.outcomes[name] = outcome
        print(f"{name}: {outcome} ({time.monotonic() - began:.0f} s)", flush=True)

    def perf(self, name: str, stage: Stage) -> None:
        command = sys.executable, "-m", f"perf.{stage.module}", f"--output={self.folder / name}.json"
        traces = [f"--traces={self.folder}"] if stage.module == "trace" else []
        self.run(name, stage.share, *command, *self.map_flags, *stage.flags, *traces)

    def check(self, name: str) -> None:
        pytest = sys.executable, "-m", *PYTEST
        if name == "batch":
            stage = benchmarks(CHECKS_SHARE, "batch")
            self.perf(name, stage._replace(flags=(*stage.flags, f"--nside={16 if self.toy else 32}")))
        elif name == "tests":
            chosen = ("tests/kernels/test_jobs.py", "-k", "totals") if self.toy else GPU_TESTS
            self.run(name, CHECKS_SHARE, *pytest, *chosen, OMP_NUM_THREADS="2", NUMBA_NUM_THREADS="2")
        else:  # without torch's cache, each tensor is an allocation of its own, whose bounds are checked
            command = *SANITIZER, f"--tool={name}", *pytest, *SANITIZED_TESTS
            self.run(name, CHECKS_SHARE, *command, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    def run_stages(self, names: list[str]) -> None:
        for name in names:  # an earlier run's figures must not pass for this one's
            (self.folder / f"{name}.json").unlink(missing_ok=True)
        with ThreadPoolExecutor(1 if self.toy else len(CHECKS) + 1) as pool:
            tasks = [pool.submit(self.check, name) for name in CHECKS if name in names]
            if "sweep" in names and not self.toy:  # meanwhile, this makes the map and compiles the sweep's kernels
                tasks.append(pool.submit(self.perf, "warming", TIMED["sweep"]._replace(share=CHECKS_SHARE)))
        for task in tasks:
            task.result()
        for name, stage in TIMED.items():
            if name in names:
                self.perf(name, stage)


def run_for(seconds: float, command: tuple[str, ...], environment: dict[str, str], log: Path) -> str:
    """Return how it went. What the command started ends with it, or it would disturb the next stage's timing."""
    with log.open("w") as stream:
        process = subprocess.Popen(command, cwd=ROOT, stdout=stream, stderr=stream, env=environment, process_group=0)
    try:
        return f"FAILED: see {log}" if process.wait(seconds) else "done"
    except subprocess.TimeoutExpired:
        return "FAILED: out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu_suite", help="a folder for results and logs")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, *TIMED], default=[*CHECKS, *TIMED])
    parser.add_argument("--map", type=Path, help="a FITS map of Nside 2048, in place of a simulated one")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for the whole run")
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    suite = Suite(arguments.output, arguments.seconds, arguments.map, toy=arguments.toy)
    if len(arguments.only) < len(CHECKS) + len(TIMED):
        suite.seconds = math.inf  # the chosen stages have all of the time
    suite.run_stages(arguments.only)
    if arguments.toy:
        print("A toy run on the stand-in: no figure below is a GPU's.")
    print(*verdicts(path for name in suite.outcomes if (path := suite.folder / f"{name}.json").exists()), sep="\n")
    failed = [name for name, outcome in suite.outcomes.items() if outcome.startswith("FAILED")]
    sys.exit(f"not finished: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
