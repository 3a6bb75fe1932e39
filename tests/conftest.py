import importlib.util
import os

import pytest

import opwire as ow
from support import emulated_gpu
from support.cases import ROOT
from support.devices import TUNED
from support.mock_gpus import two_gpus_in
from support.servers import GPUS, serving

os.environ.pop("OPWIRE_SERVER", None)
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
os.environ.setdefault("OPWIRE_CACHE_DIR", str(ROOT / "build" / "kernel-cache"))


@pytest.fixture(scope="session")
def server():
    # glibc then fills new memory with junk, so every test fails if a kernel shows old contents.
    with serving(env={"MALLOC_PERTURB_": "90"}) as running:
        yield running


@pytest.fixture(params=["cpu", *GPUS[:1]])
def client(request, server):
    """A client of the shared server, once for the CPU and once for a GPU if there is one."""
    with ow.connect(server.address, device=request.param, timeout=120) as connected:
        yield connected


@pytest.fixture(scope="module")
def shapes(server):
    """A client for calls that only the shape service answers."""
    with ow.connect(server.address, timeout=120) as connected:
        yield connected


@pytest.fixture
def two_gpus(tmp_path):
    return two_gpus_in(tmp_path)


def open_gpu(name):
    if name != "emulated":
        from opwire_kernels.cuda.device import CudaDevice

        return CudaDevice(0)
    if not emulated_gpu.is_available():
        pytest.skip("needs g++ 12 or later")
    if importlib.util.find_spec("cupy"):
        return emulated_gpu.EmulatedGpu(emulated_gpu.compile_for_h100)
    return emulated_gpu.EmulatedGpu()


@pytest.fixture(scope="session", params=["emulated", *GPUS[:1]])
def gpu(request):
    return open_gpu(request.param)


@pytest.fixture(scope="session", params=["numba", "emulated", *GPUS[:1]])
def compiled(request):
    """A device, in this process, that runs compiled routines however small the input."""
    return TUNED if request.param == "numba" else open_gpu(request.param)
