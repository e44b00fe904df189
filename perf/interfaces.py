"""Every command and Python call on a small and a large sky, beside what a user would run instead.

Each is a process of its own, so an earlier checkout of fasthp can take part in the same run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import healpy
import numpy as np
import torch

from perf.harness import ROOT, Results
from perf.workbench import map_file

POINTS = 4_000_000  # on the large sky; the small one gets a tenth of its pixels
PATCH = 0.027  # of the sky
QUICK = 4.0  # seconds: a command that takes less is run three times


class Case(NamedTuple):
    ours: str  # a command's arguments, or Python whose last line is timed
    rival: str  # what a user would do instead, in words
    theirs: str  # that as Python, which is timed whole beside a command


READ = "import healpy as hp, numpy as np; sky = hp.read_map('sky.fits', nest=True); nside = hp.get_nside(sky)\n"
WRITE = "hp.write_map('other.fits', sky, nest=True, dtype='f4', overwrite=True)"
SPECTRA = """import healpy as hp
from matplotlib import pyplot
sky, result = hp.read_map('{0}.fits'), hp.read_map('{0}.fits')
for values in sky, result - sky:
    hp.anafast(values, iter=0), hp.mollview(values), pyplot.savefig('other.png')"""
SZ3 = """import h5py, hdf5plugin
def pack():
    with h5py.File('sky.h5', 'w') as file:
        file.create_dataset('sky', data=sky.astype('f4'), chunks=sky.shape, **hdf5plugin.SZ3(absolute=1.0))
"""
UNPACK = "import h5py, hdf5plugin, healpy as hp\nsky = h5py.File('sky.h5')['sky'][:]"
MODES = "modes = hp.map2alm(hp.reorder(sky, n2r=True), lmax=nside, iter=0)"
COMMANDS = {
    "info": Case("info sky.fits", "astropy's fits.info", "from astropy.io import fits; fits.info('sky.fits')"),
    "fit": Case("fit sky.fits -o sky.model", "healpy: read and write", READ + WRITE),
    "render": Case("render sky.model -o out.fits", "healpy: read and write", READ + WRITE),
    "query": Case(
        "query sky.model --points points.csv -o out.csv",
        "healpy and pandas",
        READ + "import pandas; table = pandas.read_csv('points.csv')\n"
        "table.assign(value=hp.get_interp_val(sky, table.lon, table.lat, True, True)).to_csv('other.csv')",
    ),
    "report": Case("report sky.fits sky.model -o out.html", "healpy: 2 spectra, 2 pictures", SPECTRA.format("sky")),
    "fit of a patch": Case("fit patch.fits -o patch.model", "healpy: read", READ.replace("sky.fits", "patch.fits")),
    "report of a patch": Case(
        "report patch.fits patch.model -o out.html", "healpy: 2 spectra, 2 pictures", SPECTRA.format("patch")
    ),
    "convert": Case(
        "convert sky.fits out.zarr --field 0",
        "healpy and zarr",
        READ + "import zarr; zarr.create_array('other.zarr', data=sky, overwrite=True)",
    ),
    "compress": Case("compress sky.fits -o sky.fhz --field 0 --max-error 1", "SZ3", READ + SZ3 + "pack()"),
    "decompress": Case("decompress sky.fhz -o out.fits", "SZ3", f"{UNPACK}\n{WRITE}"),
}
LOAD = "import fasthp, numpy as np; field = fasthp.load_field('sky.model', 'cpu')\n"
PLACES = "import numpy as np; theta, phi = np.load('places.npy')\n"
CALLS = {
    "fit_field": Case(READ + "import fasthp\nfasthp.fit_field(sky, nest=True)", "healpy.map2alm", READ + MODES),
    "load_field": Case(
        "import fasthp\nfasthp.load_field('sky.model')", "healpy.read_map", READ + "hp.read_map('sky.fits', nest=True)"
    ),
    "save": Case(LOAD + "field.save('out.model')", "healpy.write_map", READ + WRITE),
    "sample, one point": Case(
        LOAD + "field.sample(lon=1, lat=2)\nfield.sample(lon=3.0, lat=4.0)",
        "healpy.get_interp_val",
        READ + "hp.get_interp_val(sky, 3.0, 4.0, nest=True, lonlat=True)",
    ),
    "sample": Case(
        LOAD + PLACES + "field.sample(lon=1, lat=2)\nfield.sample(theta=theta, phi=phi)",
        "ducc0's synthesis_general, to lmax = Nside",
        f"{READ}{PLACES}{MODES}.astype('c8')[None]; places = np.c_[theta, phi]; import ducc0\n"
        "ducc0.sht.synthesis_general(alm=modes, spin=0, lmax=nside, loc=places, epsilon=1e-4, nthreads=0)",
    ),
    "render, half as fine": Case(
        LOAD + "field.render(field.info.nside // 2)",
        "healpy.ud_grade",
        READ + "hp.ud_grade(sky, nside // 2, False, 'NEST')",
    ),
    "write_report": Case(
        LOAD + "fasthp.write_report('sky.fits', field, 'out.html', overwrite=True)", "healpy.map2alm", READ + MODES
    ),
    "compress_map": Case(
        READ + "import fasthp\nfasthp.compress_map(sky, 'out.fhz', nest=True, max_error=1, overwrite=True)",
        "SZ3",
        READ + SZ3 + "pack()",
    ),
    "decompress_map": Case("import fasthp\nfasthp.decompress_map('sky.fhz')", "SZ3", UNPACK),
    "get_interp_weights": Case(
        READ + PLACES + "import fasthp, torch; theta, phi = map(torch.from_numpy, (theta, phi))\n"
        "fasthp.get_interp_weights(nside, theta, phi)",
        "healpy.get_interp_weights",
        READ + PLACES + "hp.get_interp_weights(nside, theta, phi)",
    ),
}
TIMER = f"""
import sys, timeit
setup, _, line = sys.argv[1].rpartition("\\n")
exec(setup, names := {{}})
timer = timeit.Timer(line, globals=names)
if (seconds := timer.timeit(1)) < {QUICK}:
    calls, _ = timer.autorange()
    seconds = min(timer.repeat(2, calls)) / calls
print(seconds)
"""


def write_inputs(sky: Path, folder: Path) -> None:
    values = healpy.read_map(sky, nest=True)
    nside, random = healpy.get_nside(values), np.random.default_rng(0)
    (folder / "sky.fits").symlink_to(sky.resolve())
    patch = np.full(len(values), healpy.UNSEEN, np.float32)
    inside = healpy.query_disc(nside, [0.6, 0, 0.8], np.arccos(1 - 2 * PATCH), nest=True)
    patch[inside] = values[inside]
    healpy.write_map(folder / "patch.fits", patch, nest=True, partial=True, dtype=np.float32)
    z, turns = random.random((2, min(POINTS, len(values) // 10)))
    np.save(folder / "places.npy", [np.arccos(2 * z - 1), 2 * np.pi * turns])
    points = np.c_[360 * turns, 180 * z - 90][: len(z) // 40]
    np.savetxt(folder / "points.csv", points, "%.4f", ",", header="lon,lat", comments="")


def python(folder: Path, checkout: Path, *arguments: str) -> tuple[float, str]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "MPLBACKEND": "agg"}
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout


def start_to_exit(folder: Path, checkout: Path, *arguments: str) -> float:
    seconds = python(folder, checkout, *arguments)[0]
    return seconds if seconds > QUICK else min(seconds, *(python(folder, checkout, *arguments)[0] for _ in range(2)))


def time_ours(name: str, folder: Path, checkout: Path) -> float:
    if name in CALLS:
        return float(python(folder, checkout, "-c", TIMER, CALLS[name].ours)[1])
    overwrite = ["--overwrite"] * (name != "info")
    return start_to_exit(folder, checkout, "-m", "fasthp", *COMMANDS[name].ours.split(), *overwrite)


def time_theirs(name: str, folder: Path) -> float:
    if name in CALLS:
        return float(python(folder, ROOT, "-c", TIMER, CALLS[name].theirs)[1])
    return start_to_exit(folder, ROOT, "-c", COMMANDS[name].theirs)


def main() -> None:
    cases = COMMANDS | CALLS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases, help="later ones need fit and compress")
    parser.add_argument("--nside", type=int, nargs="+", default=[64, 2048], help="the first also fills the caches")
    parser.add_argument("--map", type=Path, help="a FITS map to use at its own Nside, in place of a simulated one")
    parser.add_argument("--earlier", type=Path, help="the folder of another checkout, which is timed too")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = Results(arguments.output, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    checkouts = {"fasthp": ROOT} | ({"earlier": arguments.earlier.resolve()} if arguments.earlier else {})
    for nside in arguments.nside:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {version: Path(scratch, version) for version in checkouts}
            for folder in folders.values():
                folder.mkdir()
                write_inputs(map_file(nside, arguments.map), folder)
            for name in (name for name in cases if name in arguments.only):
                seconds = {version: time_ours(name, folders[version], checkouts[version]) for version in checkouts}
                seconds["theirs"] = time_theirs(name, folders["fasthp"])
                figures = {version: float(f"{taken:.3g}") for version, taken in seconds.items()}
                results.add(name, f"Nside {nside}", None, 0, **figures, rival=cases[name].rival)


if __name__ == "__main__":
    main()
