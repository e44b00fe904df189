"""How long a fit takes beside other busy processes, as a multiple of its fair share of the time.

Each fit runs in a process of its own that imports torch first, with none of OpenMP's settings but the one named.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

WAYS = {
    "fasthp": {},
    "always spinning": {"GOMP_SPINCOUNT": "300000"},  # the runtime's own default
    "never spinning": {"OMP_WAIT_POLICY": "passive"},
}
FITS = "decoder", "gaps", "siren"


def fit_seconds(name: str, nside: int) -> float:
    import healpy as hp
    import numpy as np
    import torch  # noqa: F401

    import fasthp

    def fit(nside: int) -> None:
        x, y, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=True)
        sky = np.sin(nside / 2 * x * y) + np.cos(nside / 3 * z)
        options: dict = {"decoder": {"nside_grid": nside // 2}, "siren": {"model": "siren", "steps": nside // 4}}
        values = np.where(abs(z) < 0.2, np.nan, sky) if name == "gaps" else sky
        fasthp.fit_field(values.astype(np.float32), nest=True, device="cpu", **options.get(name, {}))

    fit(16)  # loads the kernels
    start = time.perf_counter()
    fit(nside)
    return time.perf_counter() - start


def timed(name: str, nside: int, settings: dict[str, str]) -> float:
    plain = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_", "MKL_"))}
    command = [sys.executable, "-m", "perf.busy", "--alone", "--fits", name, "--nside", str(nside)]
    return float(subprocess.check_output(command, env=plain | settings))


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=128)
    parser.add_argument("--others", type=int, default=4, help="busy processes")
    parser.add_argument("--fits", nargs="+", choices=FITS, default=FITS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--alone", action="store_true", help="only print the seconds of one fit, in this process")
    arguments = parser.parse_args()
    if arguments.alone:
        print(fit_seconds(arguments.fits[0], arguments.nside))
        return
    cores = len(os.sched_getaffinity(0))
    slowdown = (cores + arguments.others) / cores  # if each thread gets an equal share
    print(f"{cores} cores, {arguments.others} other processes: a fair share is {slowdown:g} times the best idle time\n")
    print("| fit | threads | idle, s | busy, s | of the fair share |\n|---|---|--:|--:|--:|")
    for name in arguments.fits:
        idle = {way: timed(name, arguments.nside, WAYS[way]) for way in arguments.ways}
        with busy_processes(arguments.others):
            for way, seconds in idle.items():
                busy = timed(name, arguments.nside, WAYS[way])
                ratio = busy / (slowdown * min(idle.values()))
                print(f"| {name} | {way} | {seconds:.2f} | {busy:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
