"""Errors at a HEALPix map's pixels and between them: of both default models, and of rivals that take as many bytes.

The truth is the map's own spherical harmonics, evaluated on a grid whose pixels lie anywhere among the map's.
So it suits a map that has no power beyond `--lmax`.
"""

import argparse
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import healpy
import numpy as np
import torch

from fasthp import fit_field
from fasthp.field import Field
from fasthp.kernels.operands import Directions
from fasthp.models.interpolant import InterpolantArchitecture
from fasthp.ops.backend import resolve_device
from fasthp.sphere.levels import HealpixLevels
from perf.harness import Results

POINTS = 500_000
SWEEPS = 12  # of least squares
Surface = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from colatitudes and longitudes


class Sky:
    def __init__(self, path: Path, lmax: float, results: Results) -> None:
        self.path, self.results, self.values = path, results, healpy.read_map(path, dtype=np.float64)
        self.nside, random = healpy.get_nside(self.values), np.random.default_rng(0)
        other = round(0.9 * self.nside) | 1
        harmonics = healpy.map2alm(self.values, lmax=round(lmax * self.nside) - 1, iter=3)
        between, pixels = (random.integers(12 * nside**2, size=POINTS) for nside in (other, self.nside))
        self.truths = {
            "at_pixels": (healpy.pix2ang(self.nside, pixels), self.values[pixels]),
            "between": (healpy.pix2ang(other, between), healpy.alm2map(harmonics, other)[between]),
        }

    def record(self, case: str, surface: Surface, size: float) -> None:
        errors = {
            name: float(np.sqrt(np.mean((surface(*at) - truth) ** 2))) for name, (at, truth) in self.truths.items()
        }
        self.results.add(self.path.name, case, None, 0, share_of_float32=size / (4 * len(self.values)), **errors)

    def record_field(self, case: str, field: Field) -> int:
        with tempfile.TemporaryDirectory() as folder:
            field.save(Path(folder, "model"))
            size = Path(folder, "model").stat().st_size
        self.record(case, lambda theta, phi: field.sample(theta=theta, phi=phi), size)
        return size


def single_grid(sky: Sky, size: int, *, smooth: bool) -> tuple[Surface, int]:
    """Return the least-squares grid of one feature, in int8 as fasthp stores it, that takes at most `size` bytes."""
    shapes = (InterpolantArchitecture(level=HealpixLevels((nside,)), outputs=1) for nside in range(sky.nside, 0, -1))
    shape = next(shape for shape in shapes if shape.stored_bytes("int8") <= size)
    model, scale = shape.build(torch.device("cpu")), sky.values.std()
    grid, targets = model.grids["grid"], torch.tensor(sky.values / scale).float()[None]
    pixels = Directions(*map(torch.from_numpy, healpy.pix2ang(sky.nside, np.arange(len(sky.values)))))
    read: Callable[[Directions], torch.Tensor] = model.predict if smooth else grid
    weights = grid.spread(pixels, torch.ones_like(targets))
    for _ in range(SWEEPS):
        model.load({"grid": grid.table + 1.2 * (grid.spread(pixels, targets - read(pixels)) / weights).T})
    model.unpack(model.pack("int8"), "int8")
    return lambda *angles: scale * read(Directions(*map(torch.from_numpy, angles)))[0].numpy(), shape.stored_bytes(
        "int8"
    )


def zfp(sky: Sky, size: int) -> tuple[np.ndarray, int]:
    """Return the map after ZFP at a fixed rate, which can be read at random, on the 12 faces as images."""
    x, y = np.indices((sky.nside, sky.nside))
    order = healpy.xyf2pix(sky.nside, x, y, np.arange(12)[:, None, None]).reshape(-1, sky.nside)
    rate = np.floor(16 * 8 * size / len(sky.values)) / 16  # a block of 16 values has whole bits
    with h5py.File(io.BytesIO(), "w", rdcc_nbytes=0) as file:
        stored = file.create_dataset(
            "map", data=sky.values[order].astype("f4"), chunks=order.shape, **hdf5plugin.Zfp(rate=rate)
        )
        decoded = np.empty_like(sky.values)
        decoded[order] = stored[:]
        return decoded, stored.id.get_storage_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="+", type=Path)
    parser.add_argument("--lmax", type=float, default=3, help="in Nside (default: %(default)s)")
    parser.add_argument("--no-rivals", action="store_true", help="only the default models and healpy")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = Results(arguments.output, resolve_device(None))
    for path in arguments.maps:
        sky = Sky(path, arguments.lmax, results)
        sky.record("the map, by healpy.get_interp_val", partial(healpy.get_interp_val, sky.values), 4 * len(sky.values))
        sky.record_field("own grid", fit_field(path))
        field = fit_field(path, nside_grid=sky.nside // 2)
        size = sky.record_field("half as fine", field)
        field.model.tensors()["network"].zero_()
        sky.record_field("half as fine, network zeroed", field)
        if not arguments.no_rivals:
            _rivals(sky, size)


def _rivals(sky: Sky, size: int) -> None:
    variants: list[dict[str, Any]] = [{"epochs": 150}, {"precision": "float32"}, {"precision": "int4"}]
    for settings in variants:
        sky.record_field(f"half as fine, {settings}", fit_field(sky.path, nside_grid=sky.nside // 2, **settings))
    sky.record("one feature and no network", *single_grid(sky, size, smooth=False))
    sky.record("the smooth basis", *single_grid(sky, size, smooth=True))
    decoded, zfp_size = zfp(sky, size)
    sky.record("fixed-rate ZFP, by healpy", partial(healpy.get_interp_val, decoded), zfp_size)
    coarser = healpy.ud_grade(sky.values, sky.nside // 2)
    halved = (coarser / coarser.std()).astype("f2") * coarser.std()
    sky.record("ud_grade in float16, by healpy", partial(healpy.get_interp_val, halved), 2 * len(coarser))


if __name__ == "__main__":
    main()
