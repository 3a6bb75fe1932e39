"""One GPU, through CuPy. Everything runs on the default stream, in order."""

from collections.abc import Sequence
from typing import Any

import cupy
import cupyx
import numpy as np

from opwire_kernels.cuda import nvrtc
from opwire_kernels.cuda.launcher import BLOCK, Launcher
from opwire_kernels.device import Array, dtype_of
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.spec import Spec, spec_of

# Pinned memory crosses the bus about nine times faster. CuPy pools it and never gives it back,
# so the largest tensors stay pageable.
_PINNED_BYTES = range(64 << 10, (256 << 20) + 1)


class CudaDevice(Launcher):
    xp = cupy

    def __init__(self, index: int) -> None:
        self._gpu = cupy.cuda.Device(index)
        self.enter_thread()
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.memory = int(properties["totalGlobalMem"])
        self.description = f"{properties['name'].decode()}, {self.memory / 2**30:.0f} GiB"
        self._capability = int(self._gpu.compute_capability)
        self._functions: dict[tuple[str, str], Any] = {}
        # Make the context and load the compiler now, so that a bad install fails at the start.
        self._gpu.synchronize()
        nvrtc.compiled_file("", self._capability)

    def enter_thread(self) -> None:
        self._gpu.use()

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def launch_blocks(self, source: str, name: str, blocks: int, args: Sequence[Any]) -> None:
        if (source, name) not in self._functions:
            module = cupy.cuda.Module()
            module.load(nvrtc.compiled_file(source, self._capability).read_bytes())
            self._functions.setdefault((source, name), module.get_function(name))
        self._functions[source, name]((blocks,), (BLOCK,), tuple(args))

    def host_buffer(self, spec: Spec) -> HostArray:
        if spec.nbytes not in _PINNED_BYTES:
            return super().host_buffer(spec)
        pinned: HostArray = cupyx.empty_pinned(spec.nbytes, np.uint8)
        return pinned.view(dtypes.NUMPY[spec.dtype]).reshape(spec.sizes)

    def upload(self, array: HostArray) -> Array:
        assert array.flags.c_contiguous
        out = self.empty(array.shape, dtype_of(array))
        if array.size:  # This waits until the host memory is free to reuse.
            out.data.copy_from_host(array.ctypes.data, array.nbytes)
        return out

    def download(self, array: Array) -> HostArray:
        assert array.flags.c_contiguous
        out = self.host_buffer(spec_of(array))
        if array.size:
            array.data.copy_to_host(out.ctypes.data, out.nbytes)
        return out

    def is_broken(self) -> bool:
        try:
            self._gpu.synchronize()
        except cupy.cuda.runtime.CUDARuntimeError:
            return True
        return False
