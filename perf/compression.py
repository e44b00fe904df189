"""Measure fasthp's compression beside SZ3, SPERR and ZFP: sizes, errors and times, as JSON and as a plot."""

import argparse
import io
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import hdf5plugin
import numpy as np
import torch
from matplotlib.figure import Figure

from fasthp.codec.placement import place_on_grid
from fasthp.codec.reader import open_compressed
from fasthp.codec.request import Request
from fasthp.codec.transforms import fill_gaps
from fasthp.codec.writer import compress_source
from fasthp.evaluation.metrics import measure_on
from fasthp.io.arrays import array_map
from fasthp.io.inputs import open_map
from fasthp.io.source import Source, read_whole
from fasthp.sphere.grids import LatLon
from perf.harness import Results
from perf.workbench import map_file

FIELDS = {
    "t850": "latlon/era5_t850_0p25.nc",
    "z500": "latlon/ecmwf_z500_0p5.nc",
    "relief": "latlon/etopo5_to_1080x2160.nc",
    "dust": "healpix/planck_857ghz_nside128.fits",
}
STACKS = {  # cubes and series
    "levels": "latlon/ecmwf_tuv_37levels.nc",
    "ocean": "latlon/levitus_ocean_20depths.nc",
    "co2": "latlon/ecmwf_total_column_co2_31steps.nc",
    "sst": "latlon/cmip3_sst_landmask_360day.nc",
    "surface": "latlon/era5_surface_24steps_1deg.zarr",
    "marine": "latlon/coads_monthly.nc",
}
NAMES = [*FIELDS, "sky", *STACKS]
SHARES = (0.01, 0.001)  # of the range
RATES = {"t850": (0.114, 0.5), "z500": (0.057, 0.114), "relief": (0.114, 0.5), "sky": (0.114, 0.5)}
BOUNDED: dict[str, Callable[[float], Any]] = {
    "SZ3": lambda bound: hdf5plugin.SZ3(absolute=bound),
    "SPERR": lambda bound: hdf5plugin.Sperr(absolute=bound, swap=True),
    "ZFP": lambda bound: hdf5plugin.Zfp(accuracy=bound),
}


class Run(NamedTuple):
    bytes: int  # without the source's metadata
    bpp: float
    rmse: float  # weighted by area
    max_error: float
    encode_seconds_per_megapixel: float
    decode_seconds_per_megapixel: float


def in_hdf5(image: np.ndarray, options: Any) -> io.BytesIO:
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.create_dataset("map", data=image, chunks=image.shape, **options)
    return stream


class Field:
    def __init__(self, source: Source) -> None:
        self.source, self.values = source, read_whole(source)[0]
        self.range = float(np.ptp(self.values))

    def ours(self, request: Request) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            result = compress_source(self.source, Path(folder, "map.fhz"), request)
            middle = time.perf_counter()
            decoded = read_whole(open_compressed(Path(folder, "map.fhz")))[0]
            return self._run(result.size - result.metadata_size, decoded, start, middle)

    def ours_as_good(self, peer: Run, first: Run, rate: float, effort: int) -> Run:
        """Return the smallest of a few files whose error is at most the peer's. `first` is our run at `rate`."""
        runs, power = [first], 1.5
        while len(runs) < 7 and not 0.99 * peer.rmse <= runs[-1].rmse <= peer.rmse:
            factor = (runs[-1].rmse / (0.995 * peer.rmse)) ** power
            rate += (factor - 1) * runs[-1].bpp  # the rate that is asked for counts the metadata too
            runs.append(self.ours(Request(bpp=rate, effort=effort)))
            if abs(change := np.log(runs[-2].rmse / runs[-1].rmse)) > 0.05:
                power = np.log(runs[-1].bpp / runs[-2].bpp) / change
        return min(runs, key=lambda run: (run.rmse > peer.rmse, run.bytes))

    def peer(self, options: Any) -> list[Run]:
        """Return a run for each arrangement of the pixels."""
        return [self._peer(options, order) for order in self._orders()]

    def _orders(self) -> list[np.ndarray]:
        """HEALPix is offered as a stack of its faces, and of the strips of three faces that fasthp uses."""
        grid, pixels = self.source.info.grid, np.arange(len(self.values))
        if isinstance(grid, LatLon):
            return [pixels.reshape(grid.shape), pixels.reshape(grid.shape)[::-1]]
        strips = place_on_grid(grid, self.source.tiles).spread(pixels)
        side = strips.shape[1]
        return [np.concatenate(np.split(strips, 3, axis=2)).reshape(-1, side), strips.reshape(-1, 3 * side)]

    def _peer(self, options: Any, order: np.ndarray) -> Run:
        image, decoded = self.values[order].astype(np.float32), np.empty_like(self.values)
        start = time.perf_counter()
        stream = in_hdf5(image, options)
        middle = time.perf_counter()
        with h5py.File(stream, "r") as file:
            decoded[order], size = file["map"][:], file["map"].id.get_storage_size()
        return self._run(size, decoded, start, middle)

    def _run(self, size: int, decoded: np.ndarray, start: float, middle: float) -> Run:
        end, megapixels = time.perf_counter(), len(decoded) / 1e6
        errors = measure_on(self.source.info.grid, self.values, decoded)
        times = (middle - start) / megapixels, (end - middle) / megapixels
        return Run(size, 8 * size / len(decoded), errors.rmse, errors.max_error, *times)


def compare(name: str, field: Field, results: Results, effort: int, *, quick: bool) -> None:
    def add(aim: str, codec: str, run: Run, peer: Run | None = None) -> None:
        share: dict[str, Any] = {} if peer is None else {"share_of_peer": run.bytes / peer.bytes}
        results.add(name, f"{aim}, {codec}", **share, **run._asdict())

    for share in SHARES:
        aim, bound = f"bound {share:.1%}", share * field.range
        peers = {codec: min(field.peer(options(bound))) for codec, options in BOUNDED.items()}
        for codec, run in peers.items():
            add(aim, codec, run)
        add(aim, "fasthp", field.ours(Request(bound, effort=effort)), min(peers.values()))
    for rate in RATES.get(name, ()):
        peer = min(field.peer(hdf5plugin.Sperr(rate=rate, swap=True)), key=lambda run: run.rmse)
        add(f"rate {rate}", "SPERR", peer)
        add(f"rate {rate}", "fasthp", first := field.ours(Request(bpp=rate, effort=effort)))
        if not quick:
            add("rate for SPERR's error", "fasthp", field.ours_as_good(peer, first, rate, effort), peer)


def read_stacks(source: Source) -> list[np.ndarray]:
    """Return each variable as [steps and levels, rows, columns]."""
    grid = source.info.grid
    assert isinstance(grid, LatLon)
    values = np.stack([read_whole(step) for step in source.steps()])
    return [values[:, variable.columns].reshape(-1, *grid.shape) for variable in source.info.variables]


def peer_bytes(stack: np.ndarray, options: Any) -> int:
    """Peers know no gaps, so these are filled smoothly, and the mask is not counted. The best arrangement counts."""
    fills = [fill_gaps(stack, ~np.isnan(stack)).astype(np.float32)]
    if np.isnan(stack).any():  # under the sea floor, the level above is the better guess
        fills.append(fills[0].copy())
        for above, level, own in zip(fills[1], fills[1][1:], stack[1:], strict=False):
            level[:] = above + fill_gaps((own - above)[None], ~np.isnan(own)[None])[0]
    sizes = []
    for filled in fills:
        for image in (filled, filled[:, ::-1], filled.transpose(1, 2, 0)):
            with h5py.File(in_hdf5(np.ascontiguousarray(image), options), "r") as file:
                sizes.append(file["map"].id.get_storage_size())
    return min(sizes)


def compare_stacks(name: str, source: Source, results: Results, effort: int) -> None:
    """The whole file, with a bound for each variable. Each variable gets the better of the 3-D peers."""
    stacks = read_stacks(source)
    for share in SHARES:
        bounds = [share * float(np.nanmax(stack) - np.nanmin(stack)) for stack in stacks]
        cases = list(zip(stacks, bounds, strict=True))
        peers = {
            codec: [peer_bytes(stack, BOUNDED[codec](bound)) for stack, bound in cases] for codec in ("SZ3", "SPERR")
        }
        with tempfile.TemporaryDirectory() as folder:
            result = compress_source(source, Path(folder, "map.fhz"), Request(bounds, effort=effort))
            decoded = read_stacks(open_compressed(Path(folder, "map.fhz")))
        used = max(
            float(np.nanmax(np.abs(back - stack))) / bound for back, (stack, bound) in zip(decoded, cases, strict=True)
        )
        size, totals = result.size - result.metadata_size, {codec: sum(sizes) for codec, sizes in peers.items()}
        figures: dict[str, Any] = {"bytes": size, "share_of_peer": size / sum(map(min, *peers.values()))}
        results.add(name, f"bound {share:.1%}", None, 0, **totals, **figures, share_of_bound=used)


def plot(path: Path, output: Path) -> None:
    rows = [row for row in json.loads(path.read_text())["rows"] if row["benchmark"] in (*FIELDS, "sky")]
    if not rows:
        return
    names = list(dict.fromkeys(row["benchmark"] for row in rows))
    figure = Figure(figsize=(2.6 * len(names), 5), layout="constrained")
    for name, panels in zip(names, figure.subplots(2, len(names), squeeze=False).T, strict=True):
        for panel, aim, error in zip(panels, ("bound", ""), ("max_error", "rmse"), strict=True):
            for codec in ("fasthp", *BOUNDED):
                shown = "rate" if codec in ("fasthp", "SPERR") and not aim and name in RATES else "bound"
                cases = (r for r in rows if r["benchmark"] == name and r["case"].startswith(shown))
                points = sorted((r["bpp"], r[error]) for r in cases if r["case"].endswith(f", {codec}"))
                panel.loglog(*np.transpose(points), ".-", label=codec)
            panel.tick_params(which="minor", labelbottom=False, labelleft=False)
            panel.grid(alpha=0.3, which="both")
        panels[0].set(title=name, ylabel="largest error" * (name == names[0]))
        panels[1].set(xlabel="bits a pixel", ylabel="weighted RMSE" * (name == names[0]))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(output, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("FASTHP_DATA"), help="default: $FASTHP_DATA")
    parser.add_argument("--sky", type=Path, help="a FITS map of Nside 512, in place of a simulated one")
    parser.add_argument("--fields", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--effort", type=int, default=Request.effort)
    parser.add_argument("--quick", action="store_true", help="leave out the search for the size with SPERR's error")
    parser.add_argument("--scaling", nargs="+", type=Path, default=[], metavar="MAP", help="time these maps too")
    parser.add_argument("--output", type=Path, default=Path("build/compression.json"))
    parser.add_argument("--plot", type=Path, default=Path("build/compression.png"))
    arguments = parser.parse_args()
    if arguments.data is None and arguments.fields != ["sky"]:
        parser.error("give the folder of real maps with --data, or use --fields sky")
    results = Results(arguments.output, torch.device("cpu"))
    Field(array_map(np.sin(np.arange(3072)), nest=True)).ours(Request())  # start-up is not timed
    for name in arguments.fields:
        if name in STACKS:
            compare_stacks(name, open_map(arguments.data / STACKS[name], all_fields=True), results, arguments.effort)
            continue
        path = map_file(512, arguments.sky) if name == "sky" else arguments.data / FIELDS[name]
        compare(name, Field(open_map(path)), results, arguments.effort, quick=arguments.quick)
    for path in arguments.scaling:
        source = open_map(path)
        results.add("scaling", str(source.info.grid), **Field(source).ours(Request(effort=arguments.effort))._asdict())
    plot(arguments.output, arguments.plot)


if __name__ == "__main__":
    main()
