"""numba, set up to cache on disk and never to reuse stale code."""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba

from opwire_kernels import cache

F = TypeVar("F", bound=Callable[..., Any])

OPTIONS = {"error_model": "numpy"}  # Division follows IEEE, and loops have no hidden exits.
_lock = threading.RLock()


@functools.cache
def _directory() -> Path:
    # numba misses edits to a callee in another file, so any edit here starts a new cache.
    sources = (path.read_text() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cache.directory(f"cpu-{cache.digest(numba.__version__, *sources)}")


def loop(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    with _lock:
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_directory())
        try:
            return cast(F, numba.njit(nogil=True, cache=True, **OPTIONS)(function))
        finally:
            numba.config.CACHE_DIR = previous


def inlined(function: F) -> F:
    """Compile a helper into its callers, so that their loops can vectorise."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


def load_generated(source: str) -> ModuleType:
    """Import generated source. numba caches only functions that live in a file."""
    name = f"opwire_generated_{cache.digest(source)}"
    with _lock:
        if name not in sys.modules:
            path = _directory() / f"{name}.py"
            if not path.exists() or path.read_text() != source:
                cache.write(path, source.encode())
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec
            assert spec.loader
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        return sys.modules[name]
