"""Numba functions whose code is cached in the user's cache folder, and is never older than any of its sources."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching

Decorator = Callable[[Callable[..., Any]], Any]


class _UsersCacheImpl(caching.CompileResultCacheImpl):
    # Never beside the source: pip leaves such files behind, and their folder then hides the next install.
    _locator_classes = (caching.UserProvidedCacheLocator, caching.UserWideCacheLocator)


class _UsersCache(caching.FunctionCache):
    """A cache only saves time, so one that is full or unreadable is passed over."""

    _impl_class = _UsersCacheImpl

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def digest_of(sources: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:8]


def cached_jit(digest: str, **options: Any) -> Decorator:
    """Numba names its cache after the function, and watches only that function's own file."""

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{digest}"
        compiled = numba.njit(error_model="numpy", **options)(function)
        with suppress(RuntimeError):  # no folder can be written
            compiled._cache = _UsersCache(function)
        return compiled

    return decorate
