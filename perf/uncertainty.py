"""Denoising, realisations, standard errors and polarised fills on simulated skies, each beside its rivals."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import healpy
import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular

from fasthp.field import Field
from fasthp.fitting.fit import fit_field, fit_source
from fasthp.fitting.settings import Settings
from fasthp.ops.backend import resolve_device
from perf import skies
from perf.bench_files import run_command
from perf.harness import Results

NSIDE, SKIES, EXACT_NSIDE = 128, 20, 32
FIRST_MULTIPOLE, BAND = 30, 20  # at Nside 128
QUIETEST = {"5 to 50 uK": 5.0, "17 to 170 uK": 17.0, "50 to 500 uK": 50.0}  # the noise of a pixel
BEAMS = (0.0, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 9.0)  # in pixels: the truth picks the best for the smoothed map
INTERVALS = {"within_68": 0.9945, "within_95": 1.96}  # in standard errors
WHITE = 5.0  # uK: without noise, a band-limited sky's covariance is singular and its exact draw is not defined
DRAWS = 4


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.3g}") if value < 0.1 else round(float(value), 3) for value in values]


def coverage(misses: np.ndarray) -> dict[str, Any]:
    """Return the percentages of `misses`, in standard errors, that lie in each interval."""
    return {name: round(100 * float(np.mean(np.abs(misses) < width)), 1) for name, width in INTERVALS.items()}


def band_edges(nside: int, count: int, first: int) -> np.ndarray:
    """The last band takes what is left of the `count` multipoles."""
    width = max(BAND * nside // NSIDE, 4)
    return np.append(np.arange(first, count - width + 1, width), count)


def fit_masked(values: np.ndarray, kept: np.ndarray, device: str | None) -> Field:
    names = ("T",) if values.ndim == 1 else ("Q", "U")
    return fit_source(skies.as_map(np.where(kept, values, np.nan), *names), Settings(device=device))


def noisy_sky(nside: int, quietest: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sky, a noisy map of it, and the variances: as in a scan, the noise is least around two poles."""
    sky = skies.temperature(skies.planck_spectra(nside)[0], nside, 0)
    heights = np.array([0.5, 0.0, 0.75**0.5]) @ healpy.pix2vec(nside, np.arange(len(sky)))
    deviations = quietest * 10 ** (1 - np.abs(heights))
    return sky, sky + deviations * np.random.default_rng(0).standard_normal(len(sky)), deviations**2


def denoising(results: Results, device: str | None, nside: int) -> None:
    for name, quietest in QUIETEST.items():
        sky, noisy, variances = noisy_sky(nside, quietest)
        estimate, errors = fit_field(noisy, nest=False, variance=variances, device=device).render(errors=True)
        beams = (width * healpy.nside2resol(nside) for width in BEAMS)
        rivals = {
            "Wiener filter": rms(skies.wiener_filter(noisy, variances, skies.planck_spectra(nside)[0]) - sky),
            "the noisy map": rms(noisy - sky),
            "smoothed, best beam": min(rms(healpy.smoothing(noisy, beam, iter=0) - sky) for beam in beams),
            "fasthp": rms(estimate - sky),
        }
        for case, rmse in rivals.items():
            covered = coverage((estimate - sky) / errors) if case == "fasthp" else {}
            ratio = round(rmse / rivals["Wiener filter"], 3)
            results.add(f"noise of {name}", case, rmse=round(rmse, 2), ratio=ratio, **covered)


def realisations(results: Results, device: str | None, nside: int, count: int) -> None:
    """Power is as a share of that of the skies themselves, before they were masked."""
    spectrum, kept = skies.planck_spectra(nside)[0], skies.galactic_mask(nside)
    edges = band_edges(nside, len(spectrum), max(FIRST_MULTIPOLE * nside // NSIDE, 2))
    powers: dict[str, list[np.ndarray]] = {}
    misses: dict[str, list[np.ndarray]] = {}
    for seed in range(count):
        sky = skies.temperature(spectrum, nside, seed)
        field = fit_masked(sky, kept, device)
        smooth = field.render(fill_gaps=True)
        maps = {"truth": sky, "diffusive fill": skies.diffusive_fill(sky, kept), "smooth fill": smooth}
        for case, given in ("realisation", None), ("realisation with --spectrum", spectrum):
            maps[case], errors = field.render(fill_gaps=True, realisation=seed, errors=True, spectrum=given)
            misses.setdefault(case, []).append((smooth - sky)[~kept] / errors[~kept])
        for case, values in maps.items():
            powers.setdefault(case, []).append(healpy.anafast(values, lmax=len(spectrum) - 1, iter=1))
    truth = skies.band_powers(np.mean(powers.pop("truth"), 0), edges)
    results.add("power in the gaps", "bands", edges=edges.tolist(), skies=count, nside=nside)
    for case, found in powers.items():
        shares = skies.band_powers(np.mean(found, 0), edges) / truth
        covered = coverage(np.concatenate(misses[case])) if case in misses else {}
        worst = round(float(np.abs(shares - 1).max()), 3)
        results.add("power in the gaps", case, worst=worst, **covered, shares=rounded(shares))


def pure_e_spectra(nside: int, device: str | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the EE of a sky that has no B, and the BB that each way of filling its gaps makes."""
    spectrum, kept = skies.planck_spectra(nside)[1], skies.galactic_mask(nside)
    sky = skies.polarisation(spectrum, 0 * spectrum, nside, 0)
    field = fit_masked(sky, kept, device)
    maps = {
        "zero fill": sky * kept,
        "diffusive fill": np.stack([skies.diffusive_fill(row, kept) for row in sky]),
        "smooth fill": field.render(fill_gaps=True),
        "realisation": field.render(fill_gaps=True, realisation=0),
    }
    lmax = len(spectrum) - 1
    return spectrum, {case: healpy.anafast([0 * sky[0], *values], lmax=lmax)[2] for case, values in maps.items()}


def leakage(results: Results, device: str | None, nside: int) -> None:
    """BB is as a share of the lesser of zero fill's and diffusive fill's."""
    spectrum, leaked = pure_e_spectra(nside, device)
    edges = band_edges(nside, len(spectrum), 2)
    powers = {case: skies.band_powers(found, edges) for case, found in leaked.items()}
    results.add("B from pure E", "bands", edges=edges.tolist(), nside=nside)
    for case, found in powers.items():
        shares = found / np.minimum(powers["zero fill"], powers["diffusive fill"])
        results.add("B from pure E", case, worst=round(float(shares.max()), 3), shares=rounded(shares))


def exactness(results: Results, device: str | None, nside: int) -> None:
    """Compare with the exact distribution of the gaps, from dense matrices.

    `miss` is the distance from its mean, in its standard deviations. `scatter` is a variance as a share of its own,
    and `chi_square` is that of whole draws under it, for each pixel. An exact method has 0, 1 and 1.
    """
    spectrum, kept = skies.planck_spectra(nside)[0], skies.galactic_mask(nside)
    sky = skies.temperature(spectrum, nside, 0) + WHITE * np.random.default_rng(0).standard_normal(len(kept))
    known, gaps = np.flatnonzero(kept), np.flatnonzero(~kept)
    crossed = skies.covariance_matrix(spectrum, WHITE**2, nside, known, gaps)
    factor = cho_factor(skies.covariance_matrix(spectrum, WHITE**2, nside, known, known).T, overwrite_a=True)
    weights = cho_solve(factor, crossed)
    mean, left = sky[known] @ weights, skies.covariance_matrix(spectrum, WHITE**2, nside, gaps, gaps)
    left -= crossed.T @ weights
    deviations, root = np.sqrt(np.diag(left)), cholesky(left, lower=True)
    field, opposite = fit_masked(sky, kept, device), fit_masked(-sky, kept, device)
    smooth = field.render(fill_gaps=True)[gaps]
    for case, values in ("diffusive fill", skies.diffusive_fill(sky, kept)[gaps]), ("smooth fill", smooth):
        results.add("beside the exact answer", case, miss=round(rms((values - mean) / deviations), 3))
    for case, given in ("realisation", None), ("realisation with --spectrum", spectrum):
        draws = np.stack(
            [field.render(fill_gaps=True, realisation=seed, spectrum=given)[gaps] for seed in range(DRAWS)]
        )
        # With one seed, the draws for a sky and for its opposite differ by twice their mean.
        centre = (draws[0] - opposite.render(fill_gaps=True, realisation=0, spectrum=given)[gaps]) / 2
        figures = {
            "miss": rms((centre - mean) / deviations),
            "scatter": rms((draws - centre) / deviations) ** 2,
            "chi_square": rms(solve_triangular(root, (draws - mean).T, lower=True)) ** 2,
        }
        results.add("beside the exact answer", case, None, 0, **{k: round(v, 3) for k, v in figures.items()})


def cost(results: Results, device: str, nside: int) -> None:
    """Time whole commands, each in its own process, from a masked FITS file to one realisation in another."""
    spectrum, kept = skies.planck_spectra(nside)[0], skies.galactic_mask(nside)
    sky = skies.temperature(spectrum, nside, 0).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        given, model, drawn = (Path(folder, name) for name in ("sky.fits", "sky.safetensors", "drawn.fits"))
        healpy.write_map(given, np.where(kept, sky, healpy.UNSEEN), dtype=np.float32)
        for command in ("fit", given, "-o", model), ("render", model, "-o", drawn, "--fill-gaps", "--realisation=0"):
            seconds, said = run_command(None, *command, f"--device={device}")
            memory = json.loads(said.splitlines()[-1])
            results.add(f"one realisation at Nside {nside}", command[0], seconds=round(seconds, 1), **memory)
        maps = healpy.read_map(drawn), sky
    edges = band_edges(nside, len(spectrum), FIRST_MULTIPOLE)
    found, truth = (skies.band_powers(healpy.anafast(m, lmax=len(spectrum) - 1, iter=0), edges) for m in maps)
    results.add(f"one realisation at Nside {nside}", "power", shares=rounded(found / truth))


def run(results: Results, device: str | None, nside: int = NSIDE, count: int = SKIES) -> None:
    denoising(results, device, nside)
    leakage(results, device, nside)
    exactness(results, device, min(nside, EXACT_NSIDE))
    realisations(results, device, nside, count)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one realisation of a masked sky, and measure its memory.")
    parser.add_argument("--nside", type=int, default=2048)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    cost(Results(arguments.output, device), str(device), arguments.nside)


if __name__ == "__main__":
    main()
