"""Telling a model from a map without importing torch."""

from pathlib import Path


def is_model(path: str | Path) -> bool:
    """A safetensors file starts with eight bytes of length and then JSON, whatever its name."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"
