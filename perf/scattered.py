"""Scattered points, fitted with the defaults and sampled, beside SciPy's RBFInterpolator with 30 neighbours.

Each is asked for as many places as it was given, drawn as those were. A ratio is fasthp's figure over SciPy's.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import healpy
import numpy as np
import xarray
from scipy.interpolate import RBFInterpolator

from fasthp import fit_field
from fasthp.ops.backend import resolve_device
from perf.harness import Results

COUNTS = 2_000, 100_000
NEIGHBOURS = 30
WAVES = 300
CLUSTERS, CLUSTERED_SHARE = 40, 0.8
# The wavenumbers run from 2 to so many radians for each usual distance between points; then the noise.
FIELDS = {"smooth": (0.5, 0.0), "rough": (10.0, 0.0), "noisy": (0.5, 0.3)}
SMOOTHINGS = 10.0, 100.0, 1000.0  # for a noisy field, of which the truth picks SciPy's best

Places = Callable[[int, np.random.Generator], np.ndarray]  # unit vectors [count, 3]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def uniform(count: int, random: np.random.Generator) -> np.ndarray:
    return unit(random.standard_normal((count, 3)))


def clustered(count: int, random: np.random.Generator) -> np.ndarray:
    """As stations are: most in clusters from 1 to 10 degrees wide, and the rest anywhere."""
    centres, widths = uniform(CLUSTERS, np.random.default_rng(0)), np.radians(np.geomspace(1, 10, CLUSTERS))
    own = random.integers(CLUSTERS, size=count)
    near = unit(centres[own] + widths[own, None] * random.standard_normal((count, 3)))
    return np.where(random.random((count, 1)) < CLUSTERED_SHARE, near, uniform(count, random))


def regional(count: int, random: np.random.Generator) -> np.ndarray:
    return healpy.ang2vec(random.uniform(-10, 40, count), random.uniform(35, 70, count), lonlat=True)


LAYOUTS: dict[str, tuple[Places, float]] = {  # and the area, in steradians
    "uniform": (uniform, 4 * np.pi),
    "clustered": (clustered, 4 * np.pi),
    "regional": (regional, 0.32),
}


def waves(highest: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a field of deviation 1, whose power falls as the cube of the wavenumber."""
    random, numbers = np.random.default_rng(1), np.geomspace(2, highest, WAVES)
    vectors, phases = uniform(WAVES, random) * numbers[:, None], random.uniform(0, 2 * np.pi, WAVES)
    sizes = np.sqrt(2 / numbers / (1 / numbers).sum())
    return lambda places: np.concatenate(
        [np.cos(part @ vectors.T + phases) @ sizes for part in np.array_split(places, 99)]
    )


def stations(lon: np.ndarray, lat: np.ndarray, values: np.ndarray) -> xarray.DataArray:
    return xarray.DataArray(values, {"lon": ("point", lon), "lat": ("point", lat)}, ["point"], "value")


def compare(results: Results, count: int, layout: str, kind: str, device: str | None) -> None:
    (places, area), (highest, noise), random = LAYOUTS[layout], FIELDS[kind], np.random.default_rng(2)
    spacing = np.sqrt(area / count)
    given, asked, truth = places(count, random), places(count, random), waves(highest / spacing)
    values, wanted = truth(given) + noise * random.standard_normal(count), truth(asked)
    (lon, lat), (asked_lon, asked_lat) = (healpy.vec2ang(vectors, lonlat=True) for vectors in (given, asked))

    def scored(work: Callable[[], np.ndarray]) -> tuple[float, float]:
        began = time.perf_counter()
        found = work()
        return float(np.sqrt(np.mean((found - wanted) ** 2))), time.perf_counter() - began

    def scipy(smoothing: float) -> tuple[float, float]:
        return scored(lambda: RBFInterpolator(given, values, NEIGHBOURS, smoothing * spacing**2)(asked))

    table = stations(lon, lat, values)
    rmse, seconds = scored(lambda: fit_field(table, device=device).sample(lon=asked_lon, lat=asked_lat))
    rival_rmse, rival_seconds = min(map(scipy, SMOOTHINGS if noise else [0.0]))
    ratios: dict[str, Any] = {"rmse_ratio": rmse / rival_rmse, "seconds_ratio": seconds / rival_seconds}
    results.add("scattered", f"{count:,} {layout}, {kind}", rmse=rmse, seconds=seconds, **ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=COUNTS)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--fields", nargs="+", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("--device")
    parser.add_argument("--output", type=Path)
    flags = parser.parse_args()
    line = np.arange(80.0)
    fit_field(stations(line, line, np.sin(line)), device=flags.device).sample(lon=0, lat=0)  # loads the kernels
    results = Results(flags.output, resolve_device(flags.device))
    for case in itertools.product(flags.counts, flags.layouts, flags.fields):
        compare(results, *case, flags.device)


if __name__ == "__main__":
    main()
