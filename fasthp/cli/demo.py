"""The demo: simulate a small sky, fit it and draw the result."""

import argparse
from dataclasses import asdict, replace

import healpy
import numpy as np

from fasthp.cli.batch import fit_settings, write_json
from fasthp.errors import InputError
from fasthp.fitting.fit import fit_source
from fasthp.io.arrays import array_map
from fasthp.io.files import check_output
from fasthp.io.picture import write_panels
from fasthp.io.source import Column, Source
from fasthp.sphere.grids import Healpix

NSIDE = 128
PICTURE = "fasthp_demo.png"


def simulate_sky(nside: int, seed: int) -> np.ndarray:
    """Return a NESTED float32 Gaussian sky of 100 uK, with power on all scales and a beam of two pixels."""
    lmax = 2 * nside
    degree, order = healpy.Alm.getlm(lmax)
    real, imaginary = np.random.default_rng(seed).standard_normal((2, len(degree)))
    beam = healpy.gauss_beam(2 * healpy.nside2resol(nside), lmax)
    sky = healpy.alm2map((real + 1j * imaginary * (order > 0)) * (degree > 1) * beam[degree] / (degree + 5), nside)
    return healpy.reorder(100 * sky / sky.std(), r2n=True).astype(np.float32)


def run_demo(arguments: argparse.Namespace) -> None:
    picture, settings = arguments.output or PICTURE, fit_settings(arguments)
    if settings.resolved(Healpix(NSIDE)).model == "healpix" and settings.upsample == 1 and not settings.max_size:
        settings = replace(settings, nside_grid=settings.nside_grid or NSIDE // 2)
    if not picture.lower().endswith(".png"):
        raise InputError(f"the demo writes a picture, so its output must end in .png, unlike {picture}")
    for path in filter(None, (picture, arguments.json)):
        check_output(path, overwrite=arguments.overwrite)
    print(f"fitting a simulated sky (Nside {NSIDE})", flush=True)
    sky = simulate_sky(NSIDE, settings.seed)
    field = fit_source(_in_microkelvin(sky), settings, progress=True)
    fitted = field.render()
    panels = {"simulated sky": sky, "fitted field": fitted, "difference": fitted - sky}
    write_panels([(title, _in_microkelvin(values)) for title, values in panels.items()], picture)
    assert field.summary is not None
    if arguments.json:
        write_json(asdict(field.summary), arguments.json)
    print(*field.summary.lines(), f"wrote {picture}", sep="\n")


def _in_microkelvin(values: np.ndarray) -> Source:
    source = array_map(values, nest=True)
    source.info = replace(source.info, columns=(Column("temperature", "uK"),))
    return source
