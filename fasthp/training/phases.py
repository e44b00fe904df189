"""Named ranges of time, which `perf.trace` and any torch profile show."""

from torch.profiler import record_function


def phase(name: str) -> record_function:
    return record_function(f"fasthp: {name}")
