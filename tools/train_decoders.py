#!/usr/bin/env python3
"""Train the networks that a decoder's fit starts from, on synthetic fields. It takes about 3 minutes on 2 cores.

A model file holds its own network, so new ones change no stored model.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import healpy
import numpy as np

from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from fasthp.io.source import Column, HeldMap, MapInfo
from fasthp.models import decoder
from fasthp.sphere.grids import Healpix, LatLon

NSIDE, ROWS = 32, 81
SEEDS = 0, 1  # a start from nothing sometimes settles on a poor second feature
SPECTRA = (2.0, 2.0), (3.0, 2.0), (4.0, 2.5), (3.0, 3.0)  # the slope of C_l, and its limit in Nside


def synthetic_map(grid: Healpix | LatLon) -> HeldMap:
    """Return Gaussian fields, from smooth to rough at the scale of the pixels."""
    np.random.seed(0)
    fields = []
    for slope, limit in SPECTRA:
        degrees = np.arange(int(limit * NSIDE) + 1)
        fine = healpy.synfast((degrees + 5.0) ** -slope, 16 * NSIDE)
        fields.append(healpy.get_interp_val(fine, *grid.centres(np.arange(grid.size))))
    return HeldMap(MapInfo(grid, tuple(Column(f"F{place}") for place in range(len(fields)))), np.stack(fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--output", type=Path, default=decoder.PRETRAINED)
    arguments = parser.parse_args()
    lattice = synthetic_map(LatLon(tuple(np.linspace(90, -90, ROWS)), 0.0, 180 / (ROWS - 1), 2 * (ROWS - 1)))
    common = Settings(epochs=arguments.epochs, lr=3e-3, batch_size=1024, precision="float32", deterministic=True)
    families = {
        "healpix": (synthetic_map(Healpix(NSIDE)), replace(common, nside_grid=NSIDE // 2)),
        "equirect": (lattice, replace(common, grid_rows=ROWS // 2 + 1)),
        "thinned": (lattice, common),
    }
    networks: dict[str, Any] = {}
    for family, (source, settings) in families.items():
        for width in decoder.PRETRAINED_WIDTHS:
            with mock.patch.object(decoder, "PRETRAINED_WIDTHS", ()):
                # Only a size limit thins the rows. This one leaves them half as fine as the map's.
                size = 70_000 + 4 * width * (width + 15) if family == "thinned" else None
                trials = [
                    fit_source(source, replace(settings, width=width, max_size=size, seed=seed)) for seed in SEEDS
                ]
            field = min(trials, key=lambda field: field.training["pass_errors"][-1])
            print(family, width, field.training["pass_errors"][-1], flush=True)
            networks[f"{family}{width}"] = field.model.tensors()["network"].half().cpu().numpy()
    np.savez(arguments.output, **networks)


if __name__ == "__main__":
    main()
