"""Values between levels and frequencies beside what users do today, and how cost grows with steps and levels."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import healpy
import numpy as np
import xarray as xr

from fasthp import fit_field
from fasthp.ops.backend import resolve_device
from perf.harness import Results

BANDS = {"WMAP_K": 23, "WMAP_Ka": 33, "WMAP_Q": 41, "WMAP_V": 61, "WMAP_W": 94}


def hidden_levels(
    folder: Path, device: str | None, names: Sequence[str] = ("t", "u", "v"), thinning: int = 1
) -> dict[str, dict[str, Any]]:
    """With every other level hidden: the error as a share of `xarray.interp`'s, overall and in the mean of levels."""
    whole = xr.load_dataset(folder / "latlon/ecmwf_tuv_37levels.nc")[list(names)].squeeze()
    whole = whole.thin(latitude=thinning, longitude=thinning)
    kept, hidden = whole.isel(level=slice(0, None, 2)), whole.isel(level=slice(1, None, 2))
    found = fit_field(kept, field="all", device=device).to_xarray(select={"level": hidden.level.values})
    ours, theirs = (
        ((guess - hidden) ** 2).mean(["latitude", "longitude"]) for guess in (found, kept.interp(level=hidden.level))
    )
    return {
        name: {
            "share": round(float(ours[name].sum() / theirs[name].sum()) ** 0.5, 3),
            "mean_share_of_a_level": round(float(((ours[name] / theirs[name]) ** 0.5).mean()), 3),
        }
        for name in names
    }


def hidden_band(folder: Path, device: str | None) -> dict[str, Any]:
    """With WMAP's Ka hidden: the RMSE in mK, beside a power law between K and Q where both are positive."""
    path, kept = folder / "healpix/sky_10bands_nside128.fits", [name for name in BANDS if name != "WMAP_Ka"]
    field = fit_field(path, field=kept, axis={"frequency": [BANDS[name] for name in kept]}, device=device)
    below, truth, above = healpy.read_map(path, field=list(BANDS)[:3], dtype=np.float64)
    positive = (below > 0) & (above > 0)
    below, truth, above = below[positive], truth[positive], above[positive]
    guesses = (
        field.render(select={"frequency": 33})[positive],
        below * (above / below) ** (np.log(33 / 23) / np.log(41 / 23)),
    )
    ours, theirs = (float(np.sqrt(np.mean((guess - truth) ** 2))) for guess in guesses)
    return {"fasthp": round(ours, 5), "power_law": round(theirs, 5), "share": round(ours / theirs, 3)}


def cost(dim: str, count: int, rows: int, flags: Sequence[str]) -> dict[str, Any]:
    """Return the seconds and the peak memory of `fasthp fit` on so many drifting waves."""
    lat, lon, places = np.linspace(90, -90, rows), np.linspace(0, 360, 2 * rows, endpoint=False), np.arange(count)
    phases = (7 * np.radians(lon) + places[:, None, None] / 9).astype("f4")
    waves = np.sin(phases) * np.sin(5 * np.radians(90 - lat), dtype="f4")[:, None]
    with tempfile.TemporaryDirectory() as folder:
        xr.DataArray(waves, {dim: places, "lat": lat, "lon": lon}, (dim, "lat", "lon"), "a").to_netcdf(f"{folder}/a.nc")
        size, began = waves.nbytes, time.perf_counter()
        command = [sys.executable, "-c", _MEASURED, f"{folder}/a.nc", "-o", f"{folder}/model", *flags]
        said = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    seconds, peak = time.perf_counter() - began, int(said.split()[-2]) / 1000
    return {"data_mb": round(size / 1e6, 1), "seconds": round(seconds, 1), "peak_mb": round(peak)}


_MEASURED = """
from fasthp.cli.fit import main
main()
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", type=int, metavar="ROWS", help="only fit 10 to 1000 steps and levels of this size")
    parser.add_argument("--max-memory", help="for those fits")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    results = Results(arguments.output, device)
    if arguments.growth:
        flags = [f"--device={device}", *([f"--max-memory={arguments.max_memory}"] if arguments.max_memory else [])]
        for dim, count in ((dim, count) for dim in ("time", "depth") for count in (10, 100, 1000)):
            results.add(dim, str(count), **cost(dim, count, arguments.growth, flags))
        return
    folder = Path(os.environ["FASTHP_DATA"])
    for name, figures in hidden_levels(folder, arguments.device).items():
        results.add("every other level hidden", name, **figures)
    results.add("Ka hidden", "WMAP", **hidden_band(folder, arguments.device))


if __name__ == "__main__":
    main()
