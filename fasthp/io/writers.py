"""Writing a map in the format that a path's suffix names."""

from pathlib import Path

from fasthp.errors import InputError
from fasthp.io.outputs import atomic_output
from fasthp.io.source import Source

SUFFIXES = (".fits", ".fits.gz", ".zarr", ".png")


def check_format(path: str | Path) -> str:
    """Return the suffix of `path` among SUFFIXES, or raise InputError."""
    for suffix in SUFFIXES:
        if Path(path).name.lower().endswith(suffix):
            return suffix
    raise InputError(f"cannot tell which format {path} should have: end it in one of {', '.join(SUFFIXES)}")


def write_map(source: Source, path: str | Path, *, progress: bool = False) -> None:
    """Write `source` atomically. It is read once, block by block, in the caller's thread."""
    match check_format(path):  # each format's library is slow to import
        case ".fits":
            from fasthp.io.fits_writer import write_fits as write
        case ".fits.gz":
            from fasthp.io.fits_writer import write_gzipped_fits as write
        case ".zarr":
            from fasthp.io.zarr_writer import write_zarr as write
        case _:
            from fasthp.io.picture import write_png as write
    with atomic_output(path) as temporary:
        write(source, temporary, progress=progress)
