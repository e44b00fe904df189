"""Profile a whole fit: its phases, where a step's time goes, how busy the GPU is and how long it waits for data."""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import profile, supported_activities

from fasthp import fit_field
from perf.workbench import Workbench, add_common_arguments, zarr_store

PREFIX = "fasthp: "  # of the ranges that the library marks
LISTED = 12
CASES: dict[str, dict[str, Any]] = {
    "default": {},
    "streamed": {"stream": True},
    "streamed-12-epochs": {"stream": True, "epochs": 12},
    "paper": {"preset": "paper", "epochs": 1},
}


def busy_time(intervals: Iterable[tuple[float, float]], start: float, stop: float) -> float:
    """Return how much of the time from `start` to `stop` lies in any interval."""
    total = 0.0
    for begin, end in sorted(intervals):
        total += max(0.0, min(end, stop) - max(begin, start))
        start = max(start, end)
    return total


def report(bench: Workbench, case: str, events: list[Any]) -> None:
    marked = [event for event in events if event.name.startswith(PREFIX) and event.device_type == DeviceType.CPU]
    kernels = [
        event
        for event in events
        if event.device_type == DeviceType.CUDA and not event.name.startswith((PREFIX, "Memcpy HtoD"))
    ]
    intervals = [(event.time_range.start, event.time_range.end) for event in kernels]
    times: Counter[str] = Counter()
    busy: Counter[str] = Counter()
    for event in marked:
        times[event.name] += event.time_range.elapsed_us()
        busy[event.name] += int(busy_time(intervals, event.time_range.start, event.time_range.end))
    for name, microseconds in times.items():
        figures = {"gpu_busy": busy[name] / microseconds} if bench.on_gpu else {}
        bench.record("trace", f"{case}: {name.removeprefix(PREFIX)}", milliseconds=microseconds / 1e3, **figures)
    (training,) = (event.time_range for event in marked if event.name == f"{PREFIX}training")
    totals: Counter[str] = Counter()
    for event in kernels:
        if training.start <= event.time_range.start <= training.end:
            totals[event.name[:70]] += event.time_range.elapsed_us()
    for name, microseconds in totals.most_common(LISTED):
        bench.record("trace", f"{case}: kernel {name}", milliseconds=microseconds / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--traces", type=Path, default=Path("build"), help="a folder for the Chrome traces")
    add_common_arguments(parser)
    arguments = parser.parse_args()
    (bench,) = Workbench.from_arguments(arguments, [arguments.nside])
    arguments.traces.mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        changes: dict[str, Any] = CASES[case] | {"nside_grid": bench.nside // 2, "device": bench.device}
        fit_field(zarr_store(bench.path), **changes)  # compiles and loads the kernels
        with profile(activities=supported_activities()) as profiler:
            fit_field(zarr_store(bench.path), **changes)
        profiler.export_chrome_trace(str(arguments.traces / f"trace-{case}.json.gz"))
        report(bench, case, list(profiler.events()))


if __name__ == "__main__":
    main()
