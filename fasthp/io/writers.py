"""Writing a map in the format that a path's suffix names."""

from pathlib import Path

from fasthp.errors import InputError
from fasthp.io.files import atomic_output
from fasthp.io.source import MapInfo, Source
from fasthp.sphere.grids import Healpix, Scattered

SUFFIXES = (".fits", ".fits.gz", ".nc", ".zarr", ".png")


def check_format(path: str | Path, info: MapInfo | None = None) -> str:
    """Return the suffix of `path` among SUFFIXES. Raise InputError if it has none, or cannot hold such a map."""
    suffix = next((suffix for suffix in SUFFIXES if Path(path).name.lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(f"cannot tell which format {path} should have: end it in one of {', '.join(SUFFIXES)}")
    if info is None:
        return suffix
    if suffix.startswith(".fits") and not isinstance(info.grid, Healpix):
        raise InputError(f"FITS holds HEALPix maps, not one of {info.grid}: end {path} in .nc or .zarr")
    if suffix.startswith(".fits") and info.steps > 1:
        raise InputError(
            f"FITS holds one map, not {info.steps:,} steps: end {path} in .nc or .zarr, or pass one --time"
        )
    if suffix == ".png" and isinstance(info.grid, Scattered):
        raise InputError(f"a picture shows a grid, not {info.grid}: end {path} in .nc or .zarr")
    return suffix


def write_map(source: Source, path: str | Path, *, progress: bool = False) -> None:
    """Write `source` atomically. It is read block by block in the caller's thread: floats once, integers twice."""
    match check_format(path, source.info):  # each format's library is slow to import
        case ".fits":
            from fasthp.io.fits.fits_writer import write_fits as write
        case ".fits.gz":
            from fasthp.io.fits.fits_writer import write_gzipped_fits as write
        case ".nc":
            from fasthp.io.cf.netcdf_writer import write_netcdf as write
        case ".zarr":
            from fasthp.io.zarr.zarr_writer import write_zarr as write
        case _:
            from fasthp.io.picture import write_png as write
    with atomic_output(path) as temporary:
        write(source, temporary, progress=progress)
