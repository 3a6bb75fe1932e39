"""One GPU, through CuPy.

Each meter has its own stream. Its arrays are used on no other, so they need no further ordering,
and one user's kernels do not queue behind another's.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import cupyx
import numpy as np

from opwire_kernels import cache
from opwire_kernels.cuda import allocator, nvrtc
from opwire_kernels.cuda.launcher import BLOCK, Launcher
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.lru import Lru
from opwire_kernels.memory.meter import Meter, numpy_meter
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.spec import Spec, spec_of

# Pinned memory crosses the bus about nine times faster. CuPy's pool rounds it up to a power of
# two, so the largest tensors stay pageable.
_PINNED_BYTES = range(64 << 10, (256 << 20) + 1)
_LIBRARY_BYTES = 1 << 30  # cuBLAS and loaded kernels take memory outside the pool.


class CudaDevice(Launcher):
    xp = cupy

    def __init__(self, index: int) -> None:
        self._gpu = cupy.cuda.Device(index)
        self._gpu.use()
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        free, self.memory = map(int, self._gpu.mem_info)
        self._spare = max(free - _LIBRARY_BYTES, free // 2) >> 20 << 20
        self.description = f"{properties['name'].decode()}, {self.memory / 2**30:.0f} GiB"
        self._capability = int(self._gpu.compute_capability)
        self._functions: Lru[Any] = Lru(cache.SETTINGS.max_loaded, lambda _: 1)
        self._streams: dict[Meter, Any] = {}
        self._idle_stream = cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.set_allocator(allocator.allocate)
        nvrtc.compiled("", self._capability)  # So that a bad install fails at the start.

    def spare_memory(self) -> int:
        return self._spare

    def cap_pool(self, limit: int) -> None:
        cupy.get_default_memory_pool().set_limit(size=limit)

    def rest(self) -> None:
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def charge(self, memory: Meter, host: Meter) -> None:
        self._gpu.use()
        if memory not in self._streams:
            self._streams.setdefault(memory, cupy.cuda.Stream())
        self._streams[memory].use()
        allocator.charged.set(memory)
        host.charge_numpy()

    def meter(self) -> Meter | None:
        return allocator.charged.get()

    def checking_matrices(self) -> AbstractContextManager[None]:
        return cupyx.errstate(linalg="raise")  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def launch_blocks(self, source: str, name: str, blocks: int, args: Sequence[Any]) -> None:
        def load() -> Any:
            module = cupy.cuda.Module()
            module.load(nvrtc.compiled(source, self._capability))
            return module.get_function(name)

        self._functions.get((source, name), load)((blocks,), (BLOCK,), tuple(args))

    def host_buffer(self, spec: Spec) -> HostArray:
        if spec.nbytes not in _PINNED_BYTES:
            return super().host_buffer(spec)
        pinned: HostArray = cupyx.empty_pinned(spec.nbytes, np.uint8)
        if host := numpy_meter():  # NumPy's allocator has not seen it.
            host.take(spec.nbytes)
            weakref.finalize(pinned, host.give, spec.nbytes)
        return pinned.view(dtypes.NUMPY[spec.dtype]).reshape(spec.sizes)

    def upload(self, array: HostArray) -> Array:
        assert array.flags.c_contiguous
        out = self.empty(array.shape, dtype_of(array))
        if array.size:
            out.data.copy_from_host_async(array.ctypes.data, array.nbytes)
            self.synchronize()  # The host memory may be reused next.
        return out

    def download(self, array: Array) -> HostArray:
        assert array.flags.c_contiguous
        out = self.host_buffer(spec_of(array))
        if array.size:
            array.data.copy_to_host_async(out.ctypes.data, out.nbytes)
            self.synchronize()
        return out

    def is_broken(self) -> bool:
        try:
            self._idle_stream.synchronize()  # It waits for nothing, but a sticky error shows.
        except cupy.cuda.runtime.CUDARuntimeError:
            return True
        return False
