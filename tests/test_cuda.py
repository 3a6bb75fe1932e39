"""The CUDA routines: compiled by NVRTC and emulated anywhere, and run where there is a GPU."""

import functools
import importlib.util
import re
from importlib import resources

import numpy as np
import pytest

from opwire_kernels.cuda import routines as _registers_forms  # noqa: F401
from opwire_kernels.cuda.launcher import Launcher, source_file
from opwire_kernels.routine import ROUTINES
from opwire_ops.dtypes import ANY
from support import emulated_gpu
from support.cases import VALUE_CASES, assert_same, check_case, each_case
from support.devices import PLAIN, assert_matches_plain, execute, executor
from support.large_calls import LARGE_CALLS, large_call
from support.primitives import PRIMITIVES, corners, primitive_call
from support.random_calls import GENERATORS, random_calls
from support.servers import GPUS

needs_nvrtc = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs a cuda extra")


@functools.cache
def compile_for_h100(source):
    from opwire_kernels.cuda import nvrtc

    assert nvrtc.compiled_file(source, 90).read_bytes().startswith(b"\x7fELF")


@pytest.fixture(scope="module", params=["emulated", *GPUS[:1]])
def gpu(request):
    if request.param != "emulated":
        from opwire_kernels.cuda.device import CudaDevice

        return CudaDevice(0)
    if not emulated_gpu.is_available():
        pytest.skip("needs g++ 12 or later")
    has_nvrtc = importlib.util.find_spec("cupy")
    return emulated_gpu.EmulatedGpu(compile_for_h100) if has_nvrtc else emulated_gpu.EmulatedGpu()


class SourceCollector(Launcher):
    """Notes each kernel that would run. Its results are zeros."""

    xp, memory = np, 2**32

    def __init__(self):
        self.kernels = set()

    def empty(self, shape, dtype):
        return self.zeros(shape, dtype)

    def address(self, array):
        return array.ctypes.data

    def launch_blocks(self, source, name, blocks, args):
        self.kernels.add((source, name))
        if name == "count_tiles":
            args[0][:] = 1


@needs_nvrtc
def test_every_kernel_compiles_with_no_gpu():
    collector = SourceCollector()
    for name in LARGE_CALLS:
        execute(collector, *large_call(name, 64))
    files = (resources.files("opwire_kernels.cuda") / "source").iterdir()
    written = {n for f in files for n in re.findall(r"__global__ void (\w+)", source_file(f.name))}
    assert {name for _, name in collector.kernels} == {*written, "fused"}
    for source, _ in collector.kernels:
        compile_for_h100(source)


@needs_nvrtc
def test_a_gpu_newer_than_the_compiler_gets_ptx_that_keeps_subnormals():
    from opwire_kernels.cuda import nvrtc

    collector = SourceCollector()
    execute(collector, *large_call("run_fusion/lerp", 64))
    [(source, _)] = collector.kernels
    ptx = nvrtc.compile_source(source, 990).decode()
    assert ".entry fused" in ptx
    assert re.search(r"ld\.global\.nc\.v4\.[fb]32", ptx)
    assert not re.search(r"\.ftz|fma\.", ptx)


def test_every_routine_has_a_cuda_form():
    assert all("cuda" in routine.forms for routine in ROUTINES)


@each_case(VALUE_CASES)
def test_case(gpu, case):
    check_case(case, executor(gpu))


@pytest.mark.parametrize("op", GENERATORS)
def test_random_calls(gpu, op):
    for inputs, attrs in random_calls(op, 12 if op in ("lerp", "sum", "swiglu") else 30):
        assert_matches_plain(gpu, op, inputs, attrs)


@pytest.mark.parametrize("name", LARGE_CALLS)
def test_calls_that_span_blocks_and_tiles(gpu, name):
    sizes = [310] if name.startswith("ctc") else [1024, 9001]
    for n in sizes if isinstance(gpu, emulated_gpu.EmulatedGpu) else [*sizes, 30 * sizes[-1]]:
        assert_matches_plain(gpu, *large_call(name, n))


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitives(gpu, op):
    is_float_only = op in ("exp", "log1p", "divide")
    for dtype in ("float32", "float64" if is_float_only else "int64"):
        inputs, want = primitive_call(op, dtype)
        assert_same(execute(gpu, op, inputs, {}), [want], 4e-7 if is_float_only else 0)


@pytest.mark.parametrize("target", ANY)
def test_casts(gpu, target):
    assert_matches_plain(gpu, "astype", [corners("float64")], {"dtype": target})


@pytest.mark.parametrize("name", ["mark_classes/int32", "scatter_last/repeats"])
def test_the_flag_reports_the_first_bad_index(gpu, name):
    op, inputs, attrs = large_call(name, 900)
    inputs[-1].reshape(-1)[[-2, -700, -5]] = [-1, 2**30, -9]
    assert_matches_plain(gpu, op, inputs, attrs)
    assert not gpu.is_broken()


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_unique_of_wide_slices(gpu, dtype):
    rng = np.random.default_rng(0)
    x = (rng.integers(-1, 2, (12, 150)) * (rng.random((12, 150)) < 0.01)).astype(dtype)
    assert_matches_plain(gpu, "unique", [np.tile(x, (2, 1))], {"axis": 0})


def test_ctc_without_its_gradient(gpu):
    call = large_call("ctc/float64", 20)
    assert_same(execute(gpu, *call, outputs=[0]), execute(PLAIN, *call, outputs=[0]), 1e-12)
