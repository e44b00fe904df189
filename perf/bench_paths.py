"""Every kind of fit, and of use of its field, on the device beside the CPU. tests/standin runs the same jobs."""

import pickle
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import healpy
import numpy as np
import torch
import xarray as xr

from fasthp import fit_field, load_field
from fasthp.cli.demo import simulate_sky
from fasthp.field import Field
from fasthp.fitting.fit import fit_source
from fasthp.fitting.observers import Event
from fasthp.fitting.settings import Settings
from fasthp.io.arrays import array_map
from fasthp.io.source import Column, Source, read_whole
from fasthp.sphere.grids import Curvilinear, Reduced
from perf.harness import clock, spread
from perf.workbench import Workbench

LON, LAT = np.random.default_rng(0).uniform((0, -10), (40, 30), (200, 2)).T  # in every map, and in and beside its gap
HOURS = 4.0  # between two steps of a series
SAME_MODEL = (
    0.005  # of the answers' deviation, or the fit's error if that is larger: a GPU's networks multiply in float16
)
SAME_FIT = 0.05  # likewise, beside twice the fit's own error: devices draw other random numbers
NSIDE = 64  # each job also runs on the CPU, within the suite's few minutes
SMALLEST_STREAMED = 256  # Nside: a smaller map is one window


def answers(field: Field, **asked: Any) -> np.ndarray:
    asked |= {"fill_gaps": True} | ({"time": HOURS} if field.info.times else {})
    return np.append(field.sample(lon=LON, lat=LAT, **asked), field.render(nside=4, **asked))


def between_levels(field: Field) -> np.ndarray:
    sampled = field.sample(lon=LON, lat=LAT, at={"level": np.linspace(500, 850, len(LON))})
    return np.append(sampled, field.render(select={"level": 725}))


def draw_and_errors(field: Field) -> np.ndarray:
    return field.render(fill_gaps=True, realisation=0, errors=True).ravel()


def after_pickling(field: Field) -> np.ndarray:
    copy = pickle.loads(pickle.dumps(field))
    assert copy.device == field.device
    return answers(copy)


def after_a_step_as_a_module(field: Field) -> np.ndarray:
    module, angles = field.as_module(), torch.tensor(np.radians([90 - LAT, LON]), device=field.device)
    module(*angles, fill_gaps=True).square().mean().backward()
    with torch.no_grad():
        for parameter in module.parameters():
            assert parameter.grad is not None
            parameter.sub_(0.1 * parameter.grad)
    return answers(module.to_field())


class Job:
    def __init__(self, data: Any, use: Callable[[Field], np.ndarray] = answers, **settings: Any) -> None:
        self.data, self.use = data, use
        ordering = {"nest": True} if isinstance(data, np.ndarray) else {}
        self.settings: dict[str, Any] = {"deterministic": True} | ordering | settings

    def fit(self, device: str | torch.device) -> Field:
        if isinstance(self.data, Source):
            return fit_source(self.data, Settings(device=device, **self.settings))
        return fit_field(self.data, device=device, **self.settings)

    def compare(self, field: Field, found: np.ndarray) -> dict[str, Any]:
        """Return how far `found` is from what the CPU makes of the same model, and of a fit of its own."""
        with tempfile.TemporaryDirectory() as folder:
            field.save(Path(folder, "model"))
            expected = self.use(load_field(Path(folder, "model"), "cpu"))
        own = self.fit("cpu")
        errors, own_errors = _errors(field), _errors(own)
        unit = max(np.std(expected), own_errors.max())
        same_model, same_fit = (float(_rms(found - other) / unit) for other in (expected, self.use(own)))
        agrees = same_model <= SAME_MODEL and same_fit <= SAME_FIT + 2 * own_errors.max() / unit
        agrees = agrees and np.allclose(errors, own_errors, rtol=0.3, atol=1e-3 * unit)
        figures = {"rmse": float(errors.max()), "cpu_rmse": float(own_errors.max())}
        return {"agrees": bool(agrees), "same_model": same_model, "same_fit": same_fit} | figures


def _rms(values: np.ndarray) -> float:
    return np.sqrt(np.mean(np.square(values)))


def _errors(field: Field) -> np.ndarray:
    assert field.summary is not None
    return np.array([score.rmse for score in field.summary.fields.values()])


@cache
def sky(nside: int, seed: int = 0) -> np.ndarray:
    return simulate_sky(nside, seed) / 100


def galactic_cut(values: np.ndarray) -> np.ndarray:
    """Return a NESTED map without the fifth of the sky that is nearest the equator."""
    nside = healpy.npix2nside(values.shape[-1])
    z = healpy.pix2vec(nside, np.arange(values.shape[-1]), nest=True)[2]
    return np.where(abs(z) < 0.2, np.float32("nan"), values)


def sky_at(nside: int, lon: Any, lat: Any, seed: int = 0) -> np.ndarray:
    return healpy.get_interp_val(sky(nside, seed), *np.broadcast_arrays(lon, lat), nest=True, lonlat=True).astype("f4")


def latlon(nside: int, seed: int = 0, turned: float = 0) -> xr.DataArray:
    lat, lon = np.linspace(90, -90, 3 * nside + 1), np.arange(6 * nside) * 60 / nside
    return xr.DataArray(sky_at(nside, lon - turned, lat[:, None], seed), {"lat": lat, "lon": lon}, name="t")


def series(nside: int, steps: int = 2) -> xr.DataArray:
    return xr.concat(
        [latlon(nside, 0, 30 * step / nside).expand_dims(time=[6.0 * step]) for step in range(steps)], "time"
    )


def levels(nside: int) -> xr.DataArray:
    maps = [latlon(nside, seed).expand_dims(level=[level]) for seed, level in enumerate((500.0, 700.0, 850.0))]
    return xr.concat(maps, "level")


def variables(nside: int, *names: str) -> xr.Dataset:
    return xr.Dataset({name: latlon(nside) + latlon(nside, 1 + seed) / 3 for seed, name in enumerate(names)})


def stations(nside: int) -> xr.DataArray:
    lon, lat = np.random.default_rng(1).uniform((0, -10), (40, 30), (6 * nside**2, 2)).T
    return xr.DataArray(sky_at(nside, lon, lat), {"lon": ("n", lon), "lat": ("n", lat)}, "n", "t")


def showers(nside: int) -> np.ndarray:
    rain = np.maximum(sky(nside), 0)
    rain[100] = 1e9
    return rain


def native(nside: int, grid: Reduced | Curvilinear) -> xr.DataArray:
    theta, phi = (np.degrees(angle) for angle in grid.centres(np.arange(grid.size)))
    shape, axes = ((-1,), ("values",)) if isinstance(grid, Reduced) else (grid.shape, ("y", "x"))
    lon, lat = phi.reshape(shape), 90 - theta.reshape(shape)
    return xr.DataArray(sky_at(nside, lon, lat), {"lon": (axes, lon), "lat": (axes, lat)}, axes, "t")


def reduced(nside: int) -> xr.DataArray:
    """ECMWF's octahedral grid."""
    counts = [20 + 4 * ring for ring in range(nside)]
    lats = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(2 * nside)[0][::-1]))
    return native(nside, Reduced(tuple(lats.tolist()), (*counts, *counts[::-1])))


def curvilinear(nside: int) -> xr.DataArray:
    y, x = np.meshgrid(*[np.linspace(-40, 40, 2 * nside)] * 2, indexing="ij")
    return native(nside, Curvilinear(10 + y + x**2 / 200, 20 + x + y / 4))


def polarised(nside: int) -> Source:
    source = array_map(galactic_cut(np.stack([sky(nside, 1), sky(nside, 2)])), nest=True)
    source.info = replace(source.info, columns=(Column("Q"), Column("U")))
    return source


def noisy(nside: int) -> np.ndarray:
    return sky(nside) + np.random.default_rng(0).normal(0, 0.2, 12 * nside**2).astype("f4")


def coarser(nside: int, use: Callable[[Field], np.ndarray] = answers, **settings: Any) -> Job:
    return Job(sky(2 * nside), use, nside_grid=nside, epochs=1, **settings)


def other_network(name: str, nside: int) -> Job:
    return Job(sky(nside // 2), model=name, steps=3, width=16)


ANGLE = {"standard_name": "wind_from_direction", "units": "degree"}
PAPER: dict[str, Any] = {"preset": "paper", "width": 32, "depth": 3, "epochs": 1}
# Each takes an Nside of 8 or more. The most used come first.
JOBS: dict[str, Callable[[int], Job]] = {
    "own grid, as a module": lambda n: Job(sky(n), after_a_step_as_a_module),
    "coarser grid, as a module": lambda n: coarser(n, after_a_step_as_a_module),
    "gaps": lambda n: Job(galactic_cut(sky(n)), holdout=0.1),
    "coarser grid with gaps": lambda n: Job(galactic_cut(sky(n)), nside_grid=n // 2, epochs=1),
    "streamed": lambda n: Job(sky(max(n, SMALLEST_STREAMED)), nside_grid=n, epochs=1, stream=True, deterministic=False),
    "upsampled means": lambda n: Job(np.exp(sky(n)), upsample=2),
    "upsampled points": lambda n: Job(latlon(n), upsample=2),
    "size": lambda n: Job(latlon(n), max_size=3500 + 12 * n**2),
    "float16, pickled": lambda n: Job(sky(n), after_pickling, precision="float16"),
    "init": lambda n: coarser(n, init=coarser(n).fit("cpu")),
    "shelved series": lambda n: Job(series(n, 4), stream=True),
    "coarser series": lambda n: Job(series(n), grid_rows=2 * n + 1, epochs=1),
    "levels": lambda n: Job(levels(n), between_levels),
    "winds": lambda n: Job(variables(n, "u10", "v10"), field="all"),
    "shared features": lambda n: Job(variables(n, "u10", "v10", "a", "b"), field="all", max_size=5500 + 12 * n**2),
    "reduced grid": lambda n: Job(reduced(n), grid_rows=n, epochs=1),
    "curvilinear grid": lambda n: Job(curvilinear(n)),
    "scattered points": lambda n: Job(stations(n)),
    "guide": lambda n: Job(healpy.ud_grade(sky(2 * n), n, order_in="NEST"), upsample=2, guide=noisy(2 * n)),
    "guide for gaps": lambda n: Job(galactic_cut(sky(n)), guide=noisy(n)),
    "variance": lambda n: Job(noisy(n), draw_and_errors, variance=0.04),
    "realisation": lambda n: Job(galactic_cut(sky(n)), draw_and_errors),
    "realisation of a positive map": lambda n: Job(np.exp(latlon(n).where(latlon(n) < 1.5)), draw_and_errors),
    "Q and U with gaps": lambda n: Job(polarised(n)),
    "zeros and an outlier": lambda n: Job(showers(2 * n), nside_grid=n, epochs=1),
    "totals": lambda n: Job(sky(n) ** 2, extensive=True),
    "classes": lambda n: Job(latlon(n).round().assign_attrs(flag_values=[0])),
    "angles": lambda n: Job((180 + 30 * latlon(n)).assign_attrs(ANGLE)),
    "finer grid": lambda n: Job(sky(n), nside_grid=2 * n, epochs=1),
    "HEALPix on a lattice": lambda n: Job(latlon(n), model="healpix", epochs=1),
    "paper": lambda n: Job(sky(n), **PAPER),
    "paper in time": lambda n: Job(series(n), **PAPER),
    "hashgrid in time": lambda n: Job(series(n), model="hashgrid", steps=3),
    "context": lambda n: Job(latlon(n), model="mlp", context=9, width=16, steps=3),
    **{name: partial(other_network, name) for name in ("siren", "fourier", "positional", "harmonics", "wire")},
}


def gaps(bench: Workbench) -> None:
    """From the end of reading to the start of scoring, in a fit on the map's own grid."""
    values, seconds = galactic_cut(read_whole(bench.source)[0]), []
    marks: dict[str, float] = {}

    def mark(event: Event) -> None:
        if event.stage == "reading" or (event.stage == "scoring" and "scoring" not in marks):
            marks[event.stage] = clock(bench.device)

    for _ in range(2):
        marks.clear()
        fit_field(values, nest=True, device=bench.device, callback=mark)
        seconds.append(marks["scoring"] - marks["reading"])
    bench.record("gaps", "Galactic cut", spread(seconds[1:]))


def paths(bench: Workbench) -> None:
    """A job's first run, which loads its kernels, is compared with the CPU. Its second is timed."""
    nside, right = min(bench.nside // 2, NSIDE), 0
    for name, make in JOBS.items():
        with bench.attempt("paths", name):
            job = make(nside)
            field = job.fit(bench.device)
            figures = job.compare(field, job.use(field))
            began = clock(bench.device)
            field = job.fit(bench.device)
            fitted = clock(bench.device)
            job.use(field)
            figures |= {"fit_seconds": fitted - began, "use_seconds": clock(bench.device) - fitted}
            bench.results.add("paths", name, nside=nside, **figures)
            right += figures["agrees"]
    bench.record("paths", "all", wrong=len(JOBS) - right)
    bench.failed |= right < len(JOBS)
