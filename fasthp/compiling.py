"""Numba functions whose cached code is never older than any source that went into it."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

Decorator = Callable[[Callable[..., Any]], Any]


def digest_of(sources: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:8]


def cached_jit(digest: str, **options: Any) -> Decorator:
    """Numba names its cache after the function, and watches only that function's own file."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{digest}"
        return numba.njit(cache=True, error_model="numpy", **options)(function)

    return decorate
