"""Errors of guided fits beside those of local regression, and of fits with no guide or with noise as their guide.

Local regression adds to a cubic spline the detail that the spline loses of each guide, times slopes that are fitted
nearby. It works on plain arrays: the tropics of a forecast, and the faces of a HEALPix map. Their rims are not scored.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import healpy
import numpy as np
import xarray
from scipy.ndimage import gaussian_filter, map_coordinates

from fasthp import fit_field
from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole
from perf.harness import Results

FACTOR = 4
RIM = 12  # fine pixels
REACHES = 3.0, 1.5, 0.7  # of local regression, in coarse pixels: its usual one, then others of which the truth picks
WEATHER = {"2 m temperature": "t2m", "surface pressure": "sp"}
SKIES = {"WMAP_K": ("HASLAM408", "P857"), "DIRBE240": ("P857",)}
NSIDE = 128
STATIONS = 1500

Fitter = Callable[[list[np.ndarray]], np.ndarray]  # from guides to the result, each laid out as the truth is


@dataclass(frozen=True)
class Case:
    title: str
    truth: np.ndarray  # [patches, rows, columns]
    guides: list[np.ndarray]
    fit: Fitter
    means: bool = False

    def coarse(self, patch: np.ndarray) -> np.ndarray:
        if self.means:
            return patch.reshape(len(patch) // FACTOR, FACTOR, -1, FACTOR).mean((1, 3))
        return patch[::FACTOR, ::FACTOR]

    def cubic(self, coarse: np.ndarray) -> np.ndarray:
        places = np.indices(self.truth.shape[1:]) - self.means * (FACTOR - 1) / 2
        return map_coordinates(coarse, places / FACTOR, order=3, mode="nearest")

    def local_regression(self, patch: int, reach: float) -> np.ndarray:
        def small_scales(field: np.ndarray) -> np.ndarray:
            return field - gaussian_filter(field, 0.8, mode="nearest")

        def nearby(array: np.ndarray) -> np.ndarray:
            return gaussian_filter(array, reach, mode="nearest", axes=(0, 1))

        coarse, guides = self.coarse(self.truth[patch]), [guide[patch] for guide in self.guides]
        x = np.stack([small_scales(self.coarse(guide)) for guide in guides], -1)
        gram, moment = nearby(x[..., None] * x[..., None, :]), nearby(x * small_scales(coarse)[..., None])
        overall = np.linalg.solve(gram.mean((0, 1)), moment.mean((0, 1)))
        ridge = 0.02 * np.diag(np.diag(gram.mean((0, 1))))
        slopes = np.linalg.solve(gram + ridge, (moment + ridge @ overall)[..., None])[..., 0]
        details = (guide - self.cubic(self.coarse(guide)) for guide in guides)
        return self.cubic(coarse) + sum(self.cubic(slopes[..., i]) * detail for i, detail in enumerate(details))

    def rmse(self, values: Any) -> float:
        return float(np.sqrt(np.mean((np.asarray(values) - self.truth)[:, RIM:-RIM, RIM:-RIM] ** 2)))


def on_lattice(values: np.ndarray) -> xarray.DataArray:
    """Lay patches [patches, rows, columns] side by side around the equator, in square cells."""
    image = np.concatenate(values, 1)
    step, (rows, columns) = 360 / image.shape[1], image.shape
    return xarray.DataArray(image, {"lat": (rows / 2 - 0.5 - np.arange(rows)) * step, "lon": np.arange(columns) * step})


def from_points(truth: np.ndarray, device: str | None) -> Fitter:
    def fit(guides: list[np.ndarray]) -> np.ndarray:
        fine = on_lattice(truth)
        given = fine[::FACTOR, ::FACTOR].rename("given")
        field = fit_field(given, upsample=FACTOR, guide=[on_lattice(g).rename("g") for g in guides], device=device)
        values = field.sample(lon=fine.lon.values, lat=fine.lat.values[:, None], fill_gaps=True)
        return np.stack(np.split(values, len(truth), 1))

    return fit


def face_pixels() -> np.ndarray:
    """Return the NESTED pixels of each face, [12, NSIDE, NSIDE]."""
    face, x, y = np.indices((12, NSIDE, NSIDE))
    return healpy.xyf2pix(NSIDE, x, y, face, nest=True)


def from_means(truth: np.ndarray, device: str | None) -> Fitter:
    pixels = face_pixels()
    order = pixels.ravel().argsort()

    def fit(guides: list[np.ndarray]) -> np.ndarray:
        given, maps = truth.ravel()[order].reshape(-1, FACTOR**2).mean(1), [guide.ravel()[order] for guide in guides]
        return fit_field(given, nest=True, upsample=FACTOR, guide=maps, device=device).render(NSIDE)[pixels]

    return fit


def tropics(folder: Path, name: str) -> np.ndarray:
    """Return the forecast's rings that have all 800 points, [1, 90, 800]."""
    source = open_map(folder / "latlon/ecmwf_tigge_reduced_gaussian.grib", fields=name)
    theta, _ = source.info.grid.centres(np.arange(source.info.npix))
    return read_whole(source.at(0))[0, np.abs(np.degrees(theta) - 90) < 20.1].reshape(1, -1, 800).astype(np.float64)


def faces(folder: Path, name: str) -> np.ndarray:
    source = open_map(folder / "healpix/sky_10bands_nside128.fits", fields=name)
    return read_whole(source)[0, face_pixels()].astype(np.float64)


def cases(folder: Path, device: str | None) -> Iterator[Case]:
    ground = [tropics(folder, name) for name in ("orog", "lsm")]
    for title, name in WEATHER.items():
        truth = tropics(folder, name)
        yield Case(f"{title}, guided x4", truth, ground, from_points(truth, device))
    for name, others in SKIES.items():
        truth, guides = faces(folder, name), [faces(folder, other) for other in others]
        yield Case(f"{name}, guided x4 from points", truth, guides, from_points(truth, device))
        yield Case(f"{name}, guided x4 from means", truth, guides, from_means(truth, device), means=True)


def noise_like(guides: list[np.ndarray]) -> list[np.ndarray]:
    return [np.random.default_rng(seed).standard_normal(guide.shape) for seed, guide in enumerate(guides)]


def run(results: Results, folder: Path | None, device: str | None) -> None:
    """A ratio is to the error of local regression with its usual reach; for gaps and stations, of no guide."""
    if folder is None:
        return

    def compare(title: str, rivals: dict[str, float], error: Callable[[list[np.ndarray]], float], guides: Any) -> None:
        errors = dict(rivals)
        seconds: dict[str, dict[str, Any]] = {}
        for name, used in {"no guide": [], "noise as the guide": noise_like(guides), "fasthp": guides}.items():
            began = time.perf_counter()
            errors[name], seconds[name] = error(used), {"seconds": round(time.perf_counter() - began, 2)}
        for name, rmse in errors.items():
            ratio = round(rmse / next(iter(errors.values())), 3)
            results.add(title, name, rmse=float(f"{rmse:.4g}"), ratio=ratio, **seconds.get(name, {}))

    for case in cases(folder, device):
        patches = range(len(case.truth))
        regressions = [case.rmse([case.local_regression(patch, reach) for patch in patches]) for reach in REACHES]
        rivals = {
            "local regression": regressions[0],
            "local regression, best reach": min(regressions),
            "cubic": case.rmse([case.cubic(case.coarse(patch)) for patch in case.truth]),
        }
        compare(case.title, rivals, lambda guides, case=case: case.rmse(case.fit(guides)), case.guides)  # type: ignore[misc]
    for title, error, guides in other_tasks(folder, device):
        compare(title, {}, error, guides)


def other_tasks(
    folder: Path, device: str | None
) -> Iterator[tuple[str, Callable[[list[np.ndarray]], float], list[np.ndarray]]]:
    """Yield the error of each as a function of its guides, and those."""
    random, sky = np.random.default_rng(0), faces(folder, "WMAP_K")
    pixels, holes = face_pixels().ravel(), np.zeros(sky.size, bool)
    for centre in random.standard_normal((300, 3)):
        holes[healpy.query_disc(NSIDE, centre, np.radians(3), nest=True)] = True

    def in_holes(guides: list[np.ndarray]) -> float:
        truth, *maps = (values.ravel()[pixels.argsort()] for values in (sky, *guides))
        field = fit_field(np.where(holes, np.nan, truth), nest=True, guide=maps, device=device)
        return float(np.sqrt(np.mean((field.render(fill_gaps=True) - truth)[holes] ** 2)))

    yield "WMAP_K, guided holes", in_holes, [faces(folder, name) for name in SKIES["WMAP_K"]]

    ground = [tropics(folder, name) for name in ("orog", "lsm")]
    land = on_lattice(tropics(folder, "t2m")).stack(n=("lat", "lon")).reset_index("n").rename("t2m")
    land = land[random.permutation(np.flatnonzero(ground[1] > 0.5))]
    given, hidden = land[:STATIONS], land[STATIONS:]

    def between_stations(guides: list[np.ndarray]) -> float:
        field = fit_field(given, guide=[on_lattice(guide).rename("g") for guide in guides], device=device)
        return float(
            np.sqrt(np.mean((field.sample(lon=hidden.lon.values, lat=hidden.lat.values) - hidden.values) ** 2))
        )

    yield "2 m temperature, guided stations", between_stations, ground
