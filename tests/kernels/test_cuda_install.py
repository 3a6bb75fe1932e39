"""The real CuPy, NVRTC and libraries, in new processes, as far as they go with no GPU."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from support.emulated_gpu.libraries import CUBLAS_CONSTANTS, CUFFT_CONSTANTS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs a cuda extra")


def run(source, **variables):
    unset = ("HOME", "XDG_CACHE_HOME", "OPWIRE_CACHE_DIR", "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    env |= {name: str(value) for name, value in variables.items()}
    return json.loads(subprocess.check_output([sys.executable, "-c", source], env=env))


# This is how CuPy compiles and saves a kernel of its own, up to where it needs a driver.
_COMPILE_WITH_CUPY = """
import json, os
from opwire_kernels.cuda import device, nvrtc
from cupy._core import core
from cupy.cuda import compiler, function

class Module(function.Module):
    def load(self, code):
        print(json.dumps([code[:4].hex(), os.environ.get("CUPY_CACHE_IN_MEMORY")]))

compiler.function = type("function", (), {"Module": Module})
compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_90", "cubin")
source = '#include <cupy/complex.cuh>\\n__global__ void k(complex<double>* z) { *z = exp(*z); }'
options = core.assemble_cupy_compiler_options(nvrtc.INCLUDES)
compiler._compile_module_with_cache(source, options, arch="90")
"""


@pytest.mark.parametrize("folder", ["writable", "unusable", "none"])
def test_cupy_compiles_for_a_user_with_no_home(tmp_path, folder):
    (file := tmp_path / "file").touch()  # Even root can make nothing under it.
    chosen = {"writable": tmp_path / "cache", "unusable": file / "cache"}
    variables = {"OPWIRE_CACHE_DIR": chosen[folder]} if folder in chosen else {}
    magic, in_memory = run(_COMPILE_WITH_CUPY, HOME=file / "home", **variables)
    assert (bytes.fromhex(magic), in_memory) == (b"\x7fELF", None if folder == "writable" else "1")
    assert bool([*tmp_path.glob("cache/cupy/*")]) == (folder == "writable")


_FIRST_LOOK = """
import json
from opwire_kernels.cuda import nvrtc
from cupy._core import _accelerator

def refusal(capability):
    try:
        nvrtc.compile_source("", capability)
    except RuntimeError as error:
        return str(error)

accelerators = _accelerator.get_reduction_accelerators() + _accelerator.get_routine_accelerators()
print(json.dumps([refusal(52), refusal(70), nvrtc.nvrtc.getVersion()[0], accelerators]))
"""


def test_an_old_gpu_is_told_what_it_needs_and_cub_is_never_compiled(tmp_path):
    maxwell, volta, major, accelerators = run(_FIRST_LOOK, OPWIRE_CACHE_DIR=tmp_path)
    assert maxwell == "the GPU has compute capability 5.2, and opwire needs 6.0 or later."
    assert "7.5 or later. Install opwire's cuda12 extra" in volta if major > 12 else volta is None
    assert accelerators == []


_LIBRARIES = """
import json, sys, types
import numpy as np
from opwire_kernels.cuda import device, libraries
from opwire_kernels.cuda.binding import cupy
from opwire_kernels.cuda.launcher import Matrices

cublas, cufft = cupy.cuda.cublas, cupy.cuda.cufft
assert cupy.cuda.cusolver.dgesvd and cupy.cuda.thrust.available

def array(*shape, dtype="float32"):
    memory = cupy.cuda.UnownedMemory(4096, 4096, None, 0)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

def stop_of(call):
    # The bindings take the arguments, and only then look for a driver.
    try:
        call()
    except RuntimeError as error:
        return type(error).__name__

blas = libraries.Blas.__new__(libraries.Blas)
blas._cublas, blas._handle, blas._lock = cublas, 0, __import__("threading").Lock()
keys, order = array(1, 4, dtype="int16"), array(1, 4, dtype="int64")
cupy.empty = lambda *_: order
calls = [
    *(blas.bound_gemm(*[Matrices(array(n, 2, 2), False, 2, 4)] * 3, n > 1) for n in (1, 3)),
    lambda: cublas.setMathMode(0, libraries._FULL_PRECISION_SUMS),
    lambda: libraries.FftPlan("float32", "complex64", 8, 2),
    lambda: libraries.argsort(order, keys),
    lambda: libraries.lexsort(order, keys),
]
constants = {name: getattr(cublas if "BLAS" in name else cufft, name) for name in CONSTANTS}
print(json.dumps([constants, [*map(stop_of, calls)]]))
"""


@pytest.mark.slow
def test_the_libraries_load_and_take_the_calls_that_the_emulator_gets(tmp_path):
    constants = CUBLAS_CONSTANTS | CUFFT_CONSTANTS
    source = _LIBRARIES.replace("CONSTANTS", repr([*constants]))
    found, stops = run(source, HOME="/dev/null", CUDA_VISIBLE_DEVICES="")
    assert found == constants
    # From CuPy 14.3, cuBLAS is reached through nvmath, which has its own error for no driver.
    assert set(stops) <= {"CUDARuntimeError", "CUBLASError", "CuFFTError", "NotSupportedError"}
