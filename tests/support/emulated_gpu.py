"""Runs the CUDA routines with no GPU: their Python as it is, and their CUDA C through a host C++
compiler. This checks arguments, indexing and logic. It says nothing of races, CuPy or speed.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

from opwire_kernels import cache
from opwire_kernels.cuda.launcher import BLOCK, Launcher, source_file

COMPILER = shutil.which("g++")
_HEADER = Path(__file__).with_name("emulated_gpu.h").read_text()
_ONE_LAUNCH = threading.Lock()  # The emulator keeps its state in globals.
_KERNEL = re.compile(r"__global__ void (\w+)\(")
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned pack is fatal on a GPU, and must be here too.
_FLAGS += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def is_available():
    probe = [COMPILER, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    return bool(COMPILER) and not subprocess.run(probe, input=_HEADER.encode()).returncode


@functools.cache
def _library(source):
    text = _HEADER + source.replace(source_file("float16.cuh"), "")
    text += "".join(f"\nENTRY({name})" for name in _KERNEL.findall(source))
    path = cache.directory().with_name("emulated") / f"{cache.digest(text, *_FLAGS)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{id(text)}")
        command = [COMPILER, *_FLAGS, "-x", "c++", "-", "-o", partial]
        subprocess.run(command, input=text.encode(), check=True)
        partial.replace(path)
    return ctypes.CDLL(path)


class EmulatedGpu(Launcher):
    xp = np
    memory = 2**32
    description = "emulated"

    def __init__(self, on_source=lambda source: None):
        self._on_source = on_source

    def empty(self, shape, dtype):
        out = super().empty(shape, dtype)
        out.reshape(-1).view(np.uint8)[:] = 0xA5  # A pool's memory is never clean.
        return out

    def address(self, array):
        return array.ctypes.data

    def launch_blocks(self, source, name, blocks, args):
        self._on_source(source)
        values = [
            np.array(arg if isinstance(arg, np.generic) else 0 if arg is None else arg.ctypes.data)
            for arg in args
        ]
        pointers = (ctypes.c_void_p * len(args))(*(value.ctypes.data for value in values))
        sizes = (ctypes.c_int * len(args))(*(value.itemsize for value in values))
        with _ONE_LAUNCH:
            launched = _library(source)[f"launch_{name}"](blocks, BLOCK, len(args), pointers, sizes)
        assert launched, f"the arguments do not match the parameters of {name}"


@functools.cache
def compile_for_h100(source):
    from opwire_kernels.cuda import nvrtc

    assert nvrtc.compiled(source, 90).startswith(b"\x7fELF")
