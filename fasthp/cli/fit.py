"""Fit a neural field to a map on the sphere, and save it as a safetensors model."""

import argparse
from collections.abc import Sequence

from fasthp.cli.parser import Parser
from fasthp.errors import InputError


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("fit", __doc__)
    parser.add_argument(
        "inputs", nargs="*", metavar="INPUT", help="FITS, NetCDF, GRIB, Zarr or CSV, for one model each"
    )
    parser.add_argument("--demo", action="store_true", help="simulate a small sky, fit it and draw the result")
    parser.add_output("the model (default: INPUT's stem); a folder for several; the demo's picture", required=False)
    parser.add_argument("--json", metavar="FILE", help="write the run's summary here")
    parser.add_map_choices("the first")
    parser.add_argument("--mask", metavar="NAME|FILE", help="a column or a map: use the pixels where it is above zero")
    parser.add_argument("--variance", metavar="NAME|FILE", help="each pixel's noise variance: fit the denoised field")
    parser.add_argument(
        "--guide",
        action="extend",
        nargs="+",
        metavar="FILE[:FIELD]",
        help="finer or more complete maps, such as orography, that help to upsample and to fill",
    )
    parser.add_argument("--extensive", action="store_true", help="values are totals for each pixel, such as counts")
    parser.add_argument("--holdout", type=float, metavar="F", help="keep this random share out, and score on it")

    model = parser.add_argument_group("the model").add_argument
    networks = "hashgrid, fourier, positional, harmonics, siren, wire or mlp"
    model("--model", metavar="NAME", help=f"healpix or equirect (default: the one that matches INPUT), or {networks}")
    model("--preset", metavar="NAME", help="paper, fourier-small, fourier, fourier-large or fourier-context")
    model("--upsample", type=int, metavar="K", help="fit for rendering at K times the input's resolution")
    model("--pixels", metavar="points|means", help="what --upsample takes a value for (default: what INPUT says)")
    model("--max-size", metavar="SIZE", help="choose the grid, network and precision for a file of at most, say, 200KB")
    model(
        "--precision",
        metavar="TYPE",
        help="float32, float16, or int8 to int2 (default: int8 on a coarser grid, else float32)",
    )
    model("--width", type=int, metavar="W", help="units in a hidden layer (default: 64 for a grid model)")
    model("--depth", type=int, metavar="N", help="hidden layers (default: 2 for a grid model)")

    grids = parser.add_argument_group("grids").add_argument
    grids("--nside-grid", type=int, metavar="N", help="the finest HEALPix grid (default: the map's)")
    grids("--grid-rows", type=int, metavar="N", help="rows of the finest equirectangular grid (default: the map's)")
    grids("--levels", type=int, metavar="L", help="keep only the finest L grids (default: all)")
    grids("--growth", type=float, metavar="G", help="the ratio from one grid to the next")
    grids("--features", type=int, metavar="D", help="features a cell, 1 to 16 (default: two a field)")

    other = parser.add_argument_group("the other networks").add_argument
    other("--activation", metavar="NAME", help="relu, gelu, silu, tanh, sine or gabor")
    other("--frequencies", type=int, metavar="N", help="Fourier waves, positional octaves, or degrees of harmonics")
    other("--sigma", type=float, metavar="S", help="the spread of the Fourier frequencies (default: 6)")
    other("--coordinates", metavar="xyz|lonlat", help="what the network reads (default: xyz)")
    other("--context", type=int, metavar="ROWS", help="learn only what a coarse grid of this many rows leaves")
    other("--steps", type=int, metavar="N", help="about how many training steps to take (default: 1500)")

    training = parser.add_argument_group("training").add_argument
    training("--init", metavar="MODEL", help="start from this model, and keep its shape")
    training("--epochs", type=int, metavar="E", help="passes over the pixels (default: 12 or 24 on a coarser grid)")
    training("--lr", type=float, metavar="R", help="the learning rate")
    training("--batch-size", type=int, metavar="B", help="pixels a step, on each rank")
    training("--seed", type=int, metavar="S", help="for the start, the batches and the held-out pixels")
    training("--deterministic", action="store_true", help="give the same model, bit for bit, for the same seed")

    running = parser.add_argument_group("running").add_argument
    running("--device", metavar="cpu|cuda[:N]", help="default: the GPU if there is one")
    running("--max-memory", metavar="SIZE", help="host memory to stay under, such as 2GB (default: what is free)")
    running("--stream", action="store_true", help="stream even a map that would fit on the device")
    running("--resume", action="store_true", help="go on from the last checkpoint of the same output")
    running("--checkpoint-every", type=float, metavar="SECONDS", help="time between checkpoints (default: 300)")
    parser.run(_fit, argv)


def _fit(arguments: argparse.Namespace) -> None:
    if arguments.demo == bool(arguments.inputs):
        raise InputError("give the maps to fit, or --demo alone")
    if arguments.demo:
        from fasthp.cli.demo import run_demo

        run_demo(arguments)
    else:
        from fasthp.cli.batch import fit_files

        fit_files(arguments)
