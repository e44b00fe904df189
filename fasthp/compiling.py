"""Numba functions whose code is cached in the user's cache folder, and is never older than any of its sources."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, event
from numba.core.runtime import rtsys

from fasthp.progress import say_compiling

Decorator = Callable[[Callable[..., Any]], Any]


class _UsersCacheImpl(caching.CompileResultCacheImpl):
    # Never beside the source: pip leaves such files behind, and their folder then hides the next install.
    _locator_classes = (caching.UserProvidedCacheLocator, caching.UserWideCacheLocator)


class _UsersCache(caching.FunctionCache):
    """A cache only saves time, so one that is full or unreadable is passed over."""

    _impl_class = _UsersCacheImpl

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first imports all that it needs to compile, which takes longer than most commands' work."""
        rtsys.initialize(context)
        with suppress(OSError):
            return self._load_overload(signature, context)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """The name already stands for the code. Numba would add the closure, which differs from run to run."""
        return signature, codegen.magic_tuple()


class _Notice(event.Listener):
    def on_start(self, compiling: Any) -> None:
        if compiling.data["dispatcher"].py_func.__module__.startswith("fasthp."):
            say_compiling()

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def digest_of(sources: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:8]


def cached_jit(digest: str, *, inner: bool = False, **options: Any) -> Decorator:
    """Numba names its cache after the function, and watches only that function's own file.

    An `inner` function is for other compiled functions alone. Python cannot call it, so it compiles sooner.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{digest}"
        compiled = numba.njit(error_model="numpy", no_cpython_wrapper=inner, no_cfunc_wrapper=True, **options)(function)
        with suppress(RuntimeError):  # no folder can be written
            compiled._cache = _UsersCache(function)
        return compiled

    return decorate
