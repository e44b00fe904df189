"""Files: where inputs lie, where outputs may go, and how they get there whole or not at all."""

import ctypes
import io
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from fasthp import __version__
from fasthp.errors import InputError, uninterrupted

FHZ_MAGIC = b"\x89FHZ"


class Command(NamedTuple):
    name: str
    overwrite: bool


_command: ContextVar[Command | None] = ContextVar("command", default=None)
_promised_new: ContextVar[frozenset[Path]] = ContextVar("promised_new", default=frozenset())  # by `check_output`


@contextmanager
def running(command: Command) -> Iterator[None]:
    """Make all that is written inside the output of `command`."""
    commanded, promised = _command.set(command), _promised_new.set(frozenset())
    try:
        yield
    finally:
        _command.reset(commanded)
        _promised_new.reset(promised)


def with_history(entries: dict[str, Any], key: str) -> dict[str, Any]:
    """Return cards or attributes with a line for the running command. It has no date, so that outputs repeat."""
    if (command := _command.get()) is None:
        return entries
    earlier, line = entries.get(key, ""), f"fasthp {__version__} {command.name}"
    text = "\n".join(map(str, earlier)) if isinstance(earlier, list) else str(earlier)
    return entries | {key: text.removesuffix("\n") + "\n" + line if text else line}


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


def size_on_disk(path: str | Path) -> int:
    """Return the bytes in a file, or in all the files of a store."""
    return sum(file.stat().st_size for file in (Path(path), *Path(path).rglob("*")) if file.is_file())


def format_size(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"


def is_model(path: str | Path) -> bool:
    """A safetensors file starts with eight bytes of length and then JSON, whatever its name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def refuse_compressed(path: str | Path) -> None:
    """For whatever reads a map or a model."""
    with Path(path).open("rb") as file:
        if file.read(len(FHZ_MAGIC)) == FHZ_MAGIC:
            raise InputError(f"{path} is a compressed map: decompress it first (`fasthp decompress`), and fit that")


def is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def check_output(path: str | Path, *, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Raise InputError unless `path` may be written. Call it before the work starts.

    Without `overwrite`, the next `atomic_output` of `path` does not replace what appears there meanwhile.
    """
    target = _follow_links(path)
    for source in inputs:
        place = _follow_links(_on_disk(source))
        if _holds(place, target) or _holds(target, place):
            raise InputError(f"writing {path} would change the input {source}: choose another output")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: the folder {target.parent} is not writable")
    _check_replaceable(target)
    if target.exists() and not overwrite:
        raise InputError(f"{path} exists: choose another output, or pass --overwrite")
    _promised_new.set(_promised_new.get() - {target} if overwrite else _promised_new.get() | {target})


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield an unused path beside `path`. The file or folder made there becomes `path` on success only."""
    target = _follow_links(path)
    _check_replaceable(target)
    temporary, put_in = _unused_sibling(target), _swap_in if _may_replace(target) else _add
    _promised_new.set(_promised_new.get() - {target})
    try:
        yield temporary
        with uninterrupted():
            put_in(temporary, target)
    finally:
        with uninterrupted():
            _remove(temporary)


def _may_replace(target: Path) -> bool:
    """A command's flag outranks the calls that it makes, such as `Field.save`. Its checkpoints replace each other."""
    if (command := _command.get()) is None:
        return target not in _promised_new.get()
    return command.overwrite or target.suffix == ".checkpoint"


def _on_disk(location: str | Path) -> str | Path:
    """Return the path that a local URL names, as fsspec reads it: after any chain, as in `simplecache::file://`."""
    if not is_url(location):
        return location
    return os.path.expanduser(re.sub("^(file|local):(//)?", "", str(location).rpartition("::")[2]))  # noqa: PTH111


def _follow_links(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, never raises on a loop of links


def _holds(outer: Path, inner: Path) -> bool:
    """Whether `inner` is `outer`, under any name, or lies inside it."""
    return outer.exists() and any(place.exists() and place.samefile(outer) for place in (inner, *inner.parents))


def _check_replaceable(target: Path) -> None:
    if target.exists() and not target.is_file() and not is_zarr_store(target):
        kind = "a folder that is not a Zarr store" if target.is_dir() else "not an ordinary file"
        raise InputError(f"{target} is {kind}, so it is never replaced: choose another output")


def _unused_sibling(target: Path) -> Path:
    return target.with_name(f".unfinished-{secrets.token_hex(6)}{target.suffix}")


def _add(new: Path, target: Path) -> None:
    """Give `new` the name `target`, or if that is taken, a name beside it."""
    try:
        if new.is_dir():
            new.rename(target)  # never replaces a file, or a folder that holds anything
        else:
            _name_file(new, target)
    except OSError:
        if not target.exists():
            raise
        kept = new.rename(target.with_name(f"kept-{secrets.token_hex(3)}-{target.name[-50:]}"))
        raise InputError(f"{target} appeared during this run and was not replaced: the result is in {kept}") from None


def _name_file(new: Path, target: Path) -> None:
    try:
        target.hardlink_to(new)
    except OSError:  # the name is taken, which fails again here, or the disk has no links, as with FAT
        target.touch(exist_ok=False)
        new.replace(target)


def _swap_in(new: Path, target: Path) -> None:
    if not target.exists() or (new.is_file() and target.is_file()):
        new.replace(target)
        return
    if _exchange(new, target):
        return
    # A rename cannot replace a folder, so the old output steps aside until the new one is in place.
    old = target.rename(target.with_name(f"{target.name}.previous-{secrets.token_hex(3)}"))
    try:
        new.rename(target)
    except BaseException:
        old.rename(target)
        raise
    _remove(old)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, if the system can: Linux does on most local disks."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, os.fsencode(one), here, os.fsencode(other), exchange) == 0


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
