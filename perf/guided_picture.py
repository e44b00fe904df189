"""Draw docs/guided.png: a simulated temperature, upsampled four times with and without its orography as a guide."""

import healpy
import numpy as np
import xarray

from fasthp import fit_field
from perf.harness import ROOT
from perf.scattered import waves

FACTOR = 4


def island(rows: int, columns: int) -> xarray.Dataset:
    """Return `orography` and a temperature `t` on a regional grid. The lapse rate changes from south to north."""
    lat, lon = np.linspace(50, 40, rows), np.linspace(0, 10 * columns / rows, columns)
    places = healpy.ang2vec(*(axis.ravel() for axis in np.meshgrid(lon, lat)), lonlat=True)
    relief, weather = (waves(highest)(scale * places).reshape(rows, -1) for highest, scale in ((rows, 12), (4, 9)))
    height = 900 * np.maximum(relief - np.quantile(relief, 0.25), 0)
    t = 290 + weather - height * np.linspace(5e-3, 8e-3, rows)[:, None]
    axes = "lat", "lon"
    return xarray.Dataset({"t": (axes, t), "orography": (axes, height)}, {"lat": lat, "lon": lon})


def main() -> None:
    from matplotlib.figure import Figure

    fine = island(81, 97)
    coarse, panels = fine.t[::FACTOR, ::FACTOR], {}
    for title, guide in ("no guide", None), ("guided by orography", fine.orography):
        field = fit_field(coarse, upsample=FACTOR, guide=guide)
        values = field.sample(lon=fine.lon.values, lat=fine.lat.values[:, None])
        panels[f"{title}: error {np.sqrt(np.mean((values - fine.t.values) ** 2)):.2f} K"] = values
    panels = {"input": coarse.values, **panels, "truth (simulated)": fine.t.values}
    figure = Figure((10, 2.3), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        image = axes.imshow(values, cmap="RdYlBu_r", vmin=fine.t.min(), vmax=fine.t.max(), interpolation="none")
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
    figure.colorbar(image, label="K")
    figure.savefig(ROOT / "docs/guided.png", dpi=80)


if __name__ == "__main__":
    main()
