"""numba, set up to use opwire's kernel cache and never to reuse stale code."""

import functools
import logging
import pickle
import platform
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from numba.core import caching, codegen, compiler, config, serialize

from opwire_kernels import cache
from opwire_kernels.interrupts import acquired
from opwire_kernels.memory.meter import numpy_meter
from opwire_kernels.timing import timed

F = TypeVar("F", bound=Callable[..., Any])

OPTIONS = {"error_model": "numpy"}  # Division follows IEEE, and loops have no hidden exits.
_lock = threading.RLock()
_user_locks: dict[object, threading.Lock] = {}
_generated: dict[str, ModuleType] = {}

# LLVM interleaves only short loops, but `exp` and `log` are long dependency chains.
# An option that it does not know would end the process, so this needs a version that was tried.
if llvmlite.binding.llvm_version_info < (23,):
    llvmlite.binding.set_option("opwire", "-small-loop-cost=2000")

# numba's own variables, such as NUMBA_CPU_NAME, can take features away.
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# On Intel's processors LLVM uses half of each AVX-512 register, which nearly halves `exp`'s speed.
if "+avx512f" in _FEATURES and config.CPU_FEATURES is None:
    config.CPU_FEATURES = f"{_FEATURES},-prefer-256-bit"
# Without the instructions, LLVM calls a float16 helper that the process may not have.
CONVERTS_FLOAT16 = platform.machine() in ("aarch64", "arm64") or "+f16c" in _FEATURES


@functools.cache
def _toolchain_digest() -> str:
    # A loop's machine code includes its callees, so any edit under cpu/ changes the key.
    sources = (path.read_text() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return cache.digest(sys.implementation.cache_tag, numba.__version__, *sources)


class _Cache(caching.NullCache):  # type: ignore[misc]
    """numba's cache interface over our kernel cache.

    numba's own cache cannot be read-only, moved, or pruned while it is in use.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def _key(self, signature: object, target: Any) -> str:
        machine = repr(target.magic_tuple())
        return cache.digest(_toolchain_digest(), self._name, repr(signature), machine)

    def load_overload(self, signature: object, context: Any) -> Any:
        context.refresh()
        stored = cache.read(self._key(signature, context.codegen()))
        return stored and compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: object, result: Any) -> None:
        assert not result.library.has_dynamic_globals, "its addresses die with this process"
        cache.write(self._key(signature, result.codegen), serialize.dumps(result._reduce()))


def _compile_locked(compile_for: Callable[..., Any], *args: Any) -> Any:
    """Call `compile_for` under the user's own lock, with a wait that can be cancelled.

    numba compiles under one global lock, so only one request for each user should wait there.
    """
    with acquired(_user_locks.setdefault(numpy_meter(), threading.Lock())), timed("compile"):
        return compile_for(*args)


def loop(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(nogil=True, **OPTIONS)(function)
    dispatcher._cache = _Cache(function)
    dispatcher._compile_for_args = functools.partial(_compile_locked, dispatcher._compile_for_args)
    return cast(F, dispatcher)


def address_of_loop(dispatcher: Any, arity: int) -> int:
    """The address of a `loop` of int64 arguments, as a C function."""
    if (signature := (numba.int64,) * arity) not in dispatcher.overloads:
        _compile_locked(dispatcher.compile, signature)
    result = dispatcher.overloads[signature]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def inlined(function: F) -> F:
    """Compile a helper into its callers, so that their loops can vectorise."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


def load_generated(source: str) -> ModuleType | None:
    """The module for generated source, or None at `max_loaded` modules: LLVM never frees code."""
    name = f"opwire_generated_{cache.digest(source)}"
    with _lock:
        if name not in _generated and len(_generated) < cache.SETTINGS.max_loaded:
            module = sys.modules[name] = ModuleType(name)  # numba finds its globals by name.
            exec(compile(source, f"<{name}>", "exec"), vars(module))
            _generated[name] = module
            if len(_generated) == cache.SETTINGS.max_loaded:
                logging.getLogger("opwire.kernels").warning(
                    "The worker has reached --max-kernels. Further fused loops will run as NumPy."
                )
        return _generated.get(name)
