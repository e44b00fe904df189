"""Errors of many channels under a size limit: fasthp beside principal components in fixed-rate ZFP, and in SPERR.

An error is the root mean square over all valid values, each in its channel's standard deviations, weighted by area.
fasthp's whole file counts. A rival pays for its basis, its scales and the same masks, and for no other record.
"""

import argparse
import io
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import healpy
import numpy as np
import torch
from scipy import ndimage

from fasthp import load_field
from fasthp.errors import InputError
from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import open_data
from fasthp.io.source import Source
from fasthp.models.file import read_tensors
from fasthp.models.shared import SharedModel
from fasthp.sphere.grids import Healpix, LatLon
from perf.harness import Results

BITS = (0.3, 0.9, 2.0)  # a valid value
RATES = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 11)  # of ZFP
COARSENESSES = (1, 1.5, 2, 3, 4, 8)
ZONES = (1 / 6, 5 / 6)  # of the rows, at which a latitude-longitude map is cut
REFILLS = 10


class Channels:
    """A map's `values` [channels, pixels], in storage order."""

    def __init__(self, source: Source) -> None:
        self.grid, self.values = source.info.grid, values_of(source)
        self.valid, self.areas = np.isfinite(self.values), self.grid.areas(np.arange(self.grid.size))
        self.means, self.deviations = np.nanmean(self.values, 1)[:, None], np.nanstd(self.values, 1)[:, None]

    def errors(self, found: np.ndarray) -> dict[str, float]:
        squares = np.square((found - self.values) / self.deviations, where=self.valid, out=np.zeros(found.shape))
        totals, areas = squares @ self.areas, self.valid @ self.areas
        means = totals.sum() / areas.sum(), squares.sum() / self.valid.sum(), (totals / areas).max()
        return dict(zip(("error", "unweighted", "worst_channel"), np.sqrt(means).tolist(), strict=True))

    @cached_property
    def images(self) -> list[np.ndarray]:
        """The pixels of each face of a HEALPix map, or of each zone of latitude."""
        if isinstance(self.grid, Healpix):
            x, y = np.indices((self.grid.nside, self.grid.nside))
            return [healpy.xyf2pix(self.grid.nside, x, y, face, self.grid.stored_nest) for face in range(12)]
        assert isinstance(self.grid, LatLon)
        rows = [4 * round(share * len(self.grid.lats) / 4) for share in ZONES]
        return np.split(np.arange(self.grid.size).reshape(self.grid.shape), rows)

    @cached_property
    def principal(self) -> tuple[np.ndarray, np.ndarray]:
        """The axes as columns, from differences between neighbours, and the components. Gaps are filled smoothly."""
        values = np.nan_to_num((self.values - self.means) / self.deviations)
        for pixels in () if self.valid.all() else self.images:
            image, valid = values[:, pixels], self.valid[:, pixels]
            for width in np.geomspace(16, 1, REFILLS):
                image = np.where(valid, image, ndimage.gaussian_filter(image, width, axes=(1, 2)))
            values[:, pixels] = image
        differences = np.diff(values) * np.sqrt(self.areas[1:])
        axes = np.linalg.eigh(differences @ differences.T)[1][:, ::-1].astype(np.float16).astype(np.float64)
        return axes, np.linalg.solve(axes, values)

    def restored(self, components: np.ndarray) -> np.ndarray:
        return self.principal[0] @ components * self.deviations + self.means

    @cached_property
    def choices(self) -> list[tuple[list[Any], np.ndarray, np.ndarray]]:
        """For each image: the ways to store it, their bytes [ways], and their squared errors [ways, components]."""
        choices = []
        for pixels in self.images:
            images, areas = self.principal[1][:, pixels], self.areas[pixels]
            ways: list[Any] = [None]
            sizes, errors = [0.0], [(images**2 * areas).sum((1, 2))]
            for shape in _shapes(pixels.shape, areas.mean()):
                for rate, (found, size) in zip(RATES, _through_zfp(images, shape, RATES), strict=True):
                    ways.append((shape, rate))
                    sizes.append(size / len(images))
                    errors.append(((found - images) ** 2 * areas).sum((1, 2)))
            choices.append((ways, np.array(sizes), np.array(errors)))
        return choices


def values_of(source: Source) -> np.ndarray:
    tiles = np.concatenate([source.read(*block) for block in source.blocks()], 1)
    return tiles.reshape(len(tiles), -1)[:, : source.info.npix].astype(np.float64)


def components_in_zfp(channels: Channels, size: int) -> np.ndarray:
    """Each image of each component takes the resolution and the rate that give the least error in all."""
    components, count = channels.principal[1], len(channels.values)
    low, high = 1e-12, 1e6  # the price of a byte
    for _ in range(50):
        price = np.sqrt(low * high)
        chosen = [(errors + price * sizes[:, None]).argmin(0) for _, sizes, errors in channels.choices]
        streams = sum(sizes[ways].sum() for (_, sizes, _), ways in zip(channels.choices, chosen, strict=True))
        if streams + 2 * count * np.any(chosen, 0).sum() + 8 * count > size:
            low = price
        else:
            high, best = price, chosen
    found = np.zeros_like(components)
    for pixels, (ways, _, _), taken in zip(channels.images, channels.choices, best, strict=True):
        for way in set(taken) - {0}:
            where = np.flatnonzero(taken == way)[:, None, None], pixels
            found[where] = next(_through_zfp(components[where], ways[way][0], [ways[way][1]]))[0]
    return channels.restored(found)


def components_in_sperr(channels: Channels, size: int) -> np.ndarray:
    """All components are one tall image, so that SPERR shares out the bits. It cannot be read at random."""
    pixels, components = np.concatenate(channels.images), channels.principal[1]
    weights, best = np.sqrt(channels.areas[pixels].clip(min=0.05)), []
    for kept in {len(components), len(components) // 2}:
        images = components[:kept, pixels] * weights
        rate = 8 * (size - 2 * len(components) * (kept + 4)) / images.size
        found = np.zeros_like(components)
        found[:kept, pixels] = _through(images, hdf5plugin.Sperr(rate=rate, swap=True))[0] / weights
        best.append(channels.restored(found))
    return min(best, key=lambda found: channels.errors(found)["error"])


def _shapes(shape: tuple[int, ...], area: float) -> list[tuple[int, ...]]:
    """Whole blocks of 4 x 4. Where pixels are small, near the poles, rows may also be thinned."""
    factors = [(factor, factor * thinning) for factor in COARSENESSES for thinning in (1, 2.5)[: 1 + (area < 0.6)]]
    shapes = (tuple(4 * max(round(side / 4 / f), 1) for side, f in zip(shape, pair, strict=True)) for pair in factors)
    return sorted(set(shapes))


def _through_zfp(images: np.ndarray, shape: tuple[int, ...], rates: Any) -> Iterator[tuple[np.ndarray, int]]:
    """The images are shrunk to this shape by least squares, and come back by cubic splines."""
    sides = zip(images.shape[1:], shape, strict=True)
    rows, columns = (ndimage.zoom(np.eye(few), (many / few, 1), mode="reflect", grid_mode=True) for many, few in sides)
    shrunk = np.linalg.pinv(rows) @ images @ np.linalg.pinv(columns).T
    for rate in rates:
        found, size = _through(shrunk, hdf5plugin.Zfp(rate=rate))
        yield rows @ found @ columns.T, size


def _through(images: np.ndarray, codec: Any) -> tuple[np.ndarray, int]:
    tall = images.reshape(-1, images.shape[2]).astype(np.float32)
    with h5py.File(io.BytesIO(), "w", rdcc_nbytes=0) as file:
        stored = file.create_dataset("images", data=tall, chunks=tall.shape, **codec)
        return stored[:].reshape(images.shape), stored.id.get_storage_size()


def compare(path: Path, bits: list[float], results: Results) -> None:
    source = open_data(path, field="all")
    channels = Channels(source)
    for size in (int(rate / 8 * channels.valid.sum()) for rate in bits):
        case, began = f"{8 * size / channels.valid.sum():.2g} bits a value", time.perf_counter()
        try:
            field = fit_source(source, Settings(max_size=size, device="cpu"))
        except InputError as error:
            print(f"{path.name}: {case}: {error}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            fitted, model = time.perf_counter(), Path(folder, "model")
            field.save(model)
            field = load_field(model, "cpu")
            seconds = {"fit_seconds": fitted - began, "load_seconds": time.perf_counter() - fitted}
            stored, masks = model.stat().st_size, read_tensors(model, "model", prefix="valid.")[0]
        errors = channels.errors(values_of(field.as_source()))
        kind = type(field.model).__name__
        results.add(path.name, f"{case}, fasthp", None, 0, **errors, bytes=stored, model=kind, **seconds)
        if isinstance(field.model, SharedModel):
            field.model.weights.zero_()
            results.add(path.name, f"{case}, network zeroed", None, 0, **channels.errors(values_of(field.as_source())))
        left = size - sum(mask.nbytes for mask in masks.values())
        for name, rival in ("ZFP", components_in_zfp), ("SPERR", components_in_sperr):
            theirs = channels.errors(rival(channels, left))
            results.add(path.name, f"{case}, {name}", None, 0, **theirs, ratio=errors["error"] / theirs["error"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="+", type=Path, help="HEALPix or latitude-longitude, at one time")
    parser.add_argument("--bits", nargs="+", type=float, default=BITS, help="a valid value (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = Results(arguments.output, torch.device("cpu"))
    for path in arguments.maps:
        compare(path, arguments.bits, results)


if __name__ == "__main__":
    main()
