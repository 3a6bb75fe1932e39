"""A mock NVIDIA driver that reports two GPUs, which are emulated on the host."""

import importlib.util
import os
import subprocess

import pytest

from support import emulated_gpu
from support.cases import ROOT

_DRIVER = b"""
char* getenv(const char*);
int cuInit(int) { return 0; }
int cuDeviceGetCount(int* n) { *n = *getenv("MOCK_GPUS") - '0'; return 0; }
"""

_EMULATE = """
import contextlib, os, sys, types

def open_gpu(index):
    if str(index) in os.environ["BROKEN_GPUS"]:
        raise RuntimeError("it fell off the bus")
    from support.emulated_gpu import EmulatedGpu

    class Gpu(EmulatedGpu):
        # As after an illegal address: once its fault file was there, every launch fails.
        faulted = False

        def is_broken(self):
            return self.faulted

        def launch_blocks(self, *arguments):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(os.path.join(os.path.dirname(__file__), f"fault-{index}"))
                self.faulted = True
            if self.is_broken():
                raise RuntimeError("cudaErrorIllegalAddress")
            super().launch_blocks(*arguments)

    return Gpu()

sys.modules["opwire_kernels.cuda.device"] = types.SimpleNamespace(CudaDevice=open_gpu)
"""


def two_gpus_in(folder):
    """The variables that make a server find them. Their files go in `folder`."""
    if not (emulated_gpu.is_available() and importlib.util.find_spec("cupy")):
        pytest.skip("needs g++ 12 or later, and a cuda extra")
    command = [emulated_gpu.COMPILER, "-shared", "-fPIC", "-x", "c++", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, input=b'extern "C" {%s}' % _DRIVER, cwd=folder, check=True)
    (folder / "sitecustomize.py").write_text(_EMULATE)
    return {
        "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', folder)}",
        "PYTHONPATH": f"{folder}:{ROOT / 'tests'}",
        "MOCK_GPUS": "2",
        "BROKEN_GPUS": "",
    }
