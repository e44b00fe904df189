"""The folder in which the app was started. Every name that comes from the page becomes a path here."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fasthp.errors import InputError
from fasthp.io.files import Command, atomic_output, check_output, format_size, is_zarr_store, running

MOST_LISTED = 2000
_READABLE = re.compile(r"\.(fits?|fts|nc4?|cdf|h5|gri?b2?|[ct]sv|txt|zarr|safetensors|fhz)(\.gz)?$", re.IGNORECASE)


class ExistsError(InputError):
    """Saving would replace a file, and the user has not agreed to that."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def place(self, name: str) -> Path:
        """Return where `name` leads once links are followed, which must be inside the folder."""
        if "\0" in name or not self._holds(self.root / name):
            raise InputError(f"{name} is outside the folder in which the app was started")
        return Path(os.path.realpath(self.root / name))

    def readable(self, name: str) -> Path:
        """As `place`, for an ordinary file, or a store none of whose parts lies outside."""
        path = self.place(name)
        if not (path.is_file() or is_zarr_store(path)):
            raise InputError(f"there is no file or Zarr store {name}")
        for part in (part for part in path.rglob("*") if part.is_symlink()):
            if part.is_dir() or not self._holds(part):
                raise InputError(f"{name} holds a link that may lead outside the folder: {part.name}")
        return path

    def listing(self, name: str) -> dict[str, Any]:
        """Return the folders in one, and then the files whose names suggest a map, a model or a compressed file."""
        place, entries = self.place(name), []
        for path in sorted(place.iterdir(), key=lambda path: path.name.casefold()):
            if path.name.startswith(".") or not self._holds(path):
                continue
            is_folder = path.is_dir() and not is_zarr_store(path)
            if path.is_dir() or (path.is_file() and _READABLE.search(path.name)):
                about = "folder" if is_folder else "Zarr store" if path.is_dir() else format_size(path.stat().st_size)
                entries.append({"name": str(path.relative_to(self.root)), "folder": is_folder, "about": about})
        entries.sort(key=lambda entry: not entry["folder"])
        parent = None if place == self.root else str(place.parent.relative_to(self.root))
        return {"entries": entries[:MOST_LISTED], "more": len(entries) > MOST_LISTED, "parent": parent}

    def target(self, name: str, suffix: str, *, replace: bool, inputs: Iterable[str | Path]) -> Path:
        """Return the path at which a file may be saved."""
        path = self.place(name)
        if not name.lower().endswith(suffix) or path.suffix.lower() != suffix:
            raise InputError(f"the name must end in {suffix}")
        check_output(path, overwrite=True, inputs=inputs)
        if path.exists() and not replace:
            raise ExistsError(f"{name} exists already")
        return path

    def _holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)


def save(made: Path, target: Path, *, replace: bool) -> None:
    """Copy a file into place, whole or not at all. Without `replace`, one that has appeared meanwhile stays."""
    with running(Command("app", replace)), atomic_output(target) as temporary:
        shutil.copyfile(made, temporary)
