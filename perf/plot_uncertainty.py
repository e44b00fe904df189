"""Draw the pictures of noise and gaps, from simulated fields and the results of `perf.accuracy uncertainty`."""

import argparse
import json
from pathlib import Path
from typing import Any

import healpy
import numpy as np
import xarray
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from fasthp import fit_field
from perf import skies
from perf.uncertainty import NSIDE, fit_masked, noisy_sky

COLOURS = {"zero fill": "C7", "diffusive fill": "C1", "smooth fill": "C0", "realisation": "C2"}


def show(axes: Axes, title: str, image: np.ndarray, **style: Any) -> Any:
    axes.set(title=title, xticks=[], yticks=[], facecolor="0.75")
    return axes.imshow(image, interpolation="nearest", **style)


def save(figure: Figure, path: Path) -> None:
    """With a palette, which takes a third of the bytes."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(128).save(path, optimize=True)


def plot_shares(axes: Axes, rows: list[dict[str, Any]], benchmark: str, title: str) -> None:
    cases = {row["case"]: row for row in rows if row["benchmark"] == benchmark}
    for case, colour in COLOURS.items():
        if case in cases:
            axes.stairs(cases[case]["shares"], cases["bands"]["edges"], baseline=None, color=colour, label=case)
    axes.set(title=title, xlabel="multipole")


def cosmology(rows: list[dict[str, Any]]) -> Figure:
    sky, noisy, variances = noisy_sky(NSIDE, 17.0)
    kept = skies.galactic_mask(NSIDE)
    field = fit_masked(sky, kept, None)
    draw, errors = field.render(fill_gaps=True, realisation=0, errors=True)
    patch = healpy.ang2pix(NSIDE, *np.meshgrid(np.arange(130, 60, -0.5), np.arange(42, -18, -0.5)), lonlat=True)
    maps = {
        "masked sky": np.where(kept, sky, np.nan),
        "--fill-gaps": field.render(fill_gaps=True),
        "--realisation": draw,
        "--errors": errors,
        "noisy sky": noisy,
        "--variance": fit_field(noisy, nest=False, variance=variances).render(),
    }
    figure = Figure(figsize=(10, 4.8), dpi=90, layout="constrained")
    panels = figure.subplots(2, 4).ravel()
    for axes, (title, values) in zip(panels, maps.items(), strict=False):
        style = {"cmap": "magma"} if values is errors else {"cmap": "RdBu_r", "vmin": -300, "vmax": 300}
        show(axes, title, values[patch], **style)
    plot_shares(panels[6], rows, "power in the gaps", "TT over the true one")
    plot_shares(panels[7], rows, "B from pure E", "BB of a pure-E sky")
    panels[7].set(yscale="log", ylabel="over the best rival's")
    figure.legend(*panels[7].get_legend_handles_labels(), loc="outside lower right", ncols=4, frameon=False)
    return figure


def climate() -> Figure:
    """Sea temperatures with eddies along a front, under clouds."""
    lat, lon = np.arange(60, 10, -0.5), np.arange(0, 70, 0.5)
    places, degrees = np.meshgrid(lon, lat), np.arange(300.0)
    eddies, clouds = (
        healpy.get_interp_val(skies.temperature((degrees + 25) ** -power, 256, seed), *places, lonlat=True)
        for seed, power in ((0, 3.5), (1, 4.5))
    )
    front = (lat[:, None] - 40) / 8
    truth = 16 - 8 * np.tanh(front / 2) + (0.3 + 1.7 * np.exp(-(front**2))) * eddies / eddies.std()
    given = np.where(clouds > np.quantile(clouds, 0.7), np.nan, truth)
    field = fit_field(xarray.DataArray(given, {"lat": lat, "lon": lon}, name="sst"))
    draw, errors = field.render(fill_gaps=True, realisation=0, errors=True)
    figure = Figure(figsize=(10, 2.3), dpi=90, layout="constrained")
    panels = figure.subplots(1, 4)
    maps = {"under clouds": given, "--fill-gaps": field.render(fill_gaps=True), "--realisation": draw}
    for axes, (title, values) in zip(panels, maps.items(), strict=False):
        shown = show(axes, title, values, cmap="turbo", vmin=7, vmax=25)
    figure.colorbar(shown, ax=panels[:3], label="deg C", shrink=0.7)
    figure.colorbar(show(panels[3], "--errors", errors, cmap="magma"), shrink=0.7)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("perf/results/cpu/uncertainty.json"))
    parser.add_argument("--folder", type=Path, default=Path("docs"))
    arguments = parser.parse_args()
    save(cosmology(json.loads(arguments.results.read_text())["rows"]), arguments.folder / "sky_gaps.png")
    save(climate(), arguments.folder / "sea_gaps.png")


if __name__ == "__main__":
    main()
