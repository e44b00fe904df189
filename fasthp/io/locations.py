"""Inputs are paths or, for Zarr stores, fsspec URLs. Errors name them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fasthp.errors import InputError


def is_url(location: str | Path) -> bool:
    return isinstance(location, str) and "://" in location


def open_binary(location: str) -> io.RawIOBase | io.BytesIO:
    """Open a file for reading. A remote one is fetched whole, in one request."""
    if not is_url(location):
        return Path(location).open("rb", buffering=0)
    import fsspec

    filesystem, path = fsspec.url_to_fs(location)
    try:
        return io.BytesIO(filesystem.cat_file(path))
    except FileNotFoundError:
        raise
    except Exception as error:  # each protocol's library has its own types
        raise InputError(f"cannot fetch {location} ({type(error).__name__}: {error})") from error


@contextmanager
def naming(subject: str | Path) -> Iterator[None]:
    """Put `subject` in front of the errors raised inside, and keep them to one line."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {' '.join(str(error).split())}") from error.__cause__
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from error
