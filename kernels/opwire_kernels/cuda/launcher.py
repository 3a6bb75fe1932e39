"""What CUDA routines are written against: a device that can launch CUDA C."""

import functools
import importlib
from abc import abstractmethod
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from opwire_kernels.device import Array, Device

BLOCK = 256  # Threads in every block.
WARP = 32
_MAX_BLOCKS = 2**31 - 1
_NO_POSITION = 2**63 - 1


@functools.cache
def source_file(name: str) -> str:
    return (resources.files("opwire_kernels.cuda") / "source" / name).read_text()


def with_prelude(body: str) -> str:
    return "".join(map(source_file, ("float16.cuh", "prelude.cuh", "formulas.cuh"))) + body


@functools.cache
def instantiate(name: str, **types: str) -> str:
    """A source file, with the type names that it leaves open."""
    aliases = "".join(f"using {alias} = {dtype};\n" for alias, dtype in types.items())
    return with_prelude(aliases + source_file(name))


class Launcher(Device):
    """A device that runs CUDA kernels in order."""

    kind = "cuda"

    def prefers_tuned(self, work: int, threshold: int) -> bool:
        # Plain CuPy would compile as well, and more kernels.
        importlib.import_module("opwire_kernels.cuda.routines")
        return True

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where the first element of `array` is."""

    @abstractmethod
    def launch_blocks(self, source: str, name: str, blocks: int, args: Sequence[Any]) -> None:
        """Run a kernel. Each argument is an array, None for a null pointer, or a NumPy scalar."""

    def launch(self, source: str, name: str, threads: int, *args: Any) -> None:
        """Run a kernel on at least `threads` threads. Python ints are passed as int64."""
        blocks = -(-threads // BLOCK)
        assert blocks <= _MAX_BLOCKS, "no GPU has the memory for this"
        if blocks:
            typed = [np.int64(arg) if isinstance(arg, int) else arg for arg in args]
            self.launch_blocks(source, name, blocks, typed)

    def new_flag(self) -> Array:
        """A cell that kernels lower to the position of a bad index, in place of an assert."""
        return self.upload(np.array([_NO_POSITION], np.int64))

    def read_flag(self, flag: Array) -> int | None:
        position = int(self.download(flag)[0])
        return None if position == _NO_POSITION else position
