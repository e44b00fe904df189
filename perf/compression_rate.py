"""Compare the rates and sizes of compression at the default effort with those of an older checkout."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole
from perf.compression import FIELDS, SHARES, STACKS
from perf.harness import ROOT, Results

MAPS = FIELDS | {"cmb": "healpix/planck_smica_nside128.fits", "co2": STACKS["co2"]}


def start(checkout: Path) -> "subprocess.Popen[str]":
    command = [sys.executable, "-P", str(ROOT / "perf/round_trip.py")]
    settings = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=settings)


def ask(worker: "subprocess.Popen[str]", path: Path, bound: float) -> dict[str, float]:
    assert worker.stdout is not None
    print(json.dumps([str(path), bound]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older", type=Path, help="its folder, such as `git archive` of a release gives")
    parser.add_argument("--fields", nargs="*", choices=MAPS, default=MAPS, help="real maps in $FASTHP_DATA")
    parser.add_argument("--maps", nargs="+", type=Path, default=[], metavar="MAP", help="further files of one field")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts; the first also imports the readers")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = Results(arguments.output, torch.device("cpu"))
    paths = {name: Path(os.environ["FASTHP_DATA"], MAPS[name]) for name in arguments.fields}
    with start(arguments.older) as older, start(ROOT) as newer:
        for name, path in (paths | {path.name: path for path in arguments.maps}).items():
            values = np.stack([read_whole(step) for step in open_map(path).steps()])
            for share in SHARES:
                bound = share * float(np.nanmax(values) - np.nanmin(values))
                rounds = [[ask(worker, path, bound) for worker in (older, newer)] for _ in range(arguments.rounds)]
                old, new = (
                    {key: min(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
                )
                rates = {key.replace("seconds", "rate"): old[key] / new[key] for key in old if key != "bytes"}
                results.add(name, f"bound {share:.1%}", None, 0, size=new["bytes"] / old["bytes"], **rates, **new)


if __name__ == "__main__":
    main()
