"""What kernels need from the hardware that they run on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import ResourceExhausted, quote
from opwire_ops.spec import Spec, extent, format_dims

# A NumPy or a CuPy array. Kernels change none that anything else can see, so views are safe.
Array: TypeAlias = Any


class Device(ABC):
    """One CPU or GPU.

    Attributes:
        kind: ``"cpu"`` or ``"cuda"``: which tuned routines it runs.
        xp: ``numpy`` or ``cupy``.
        memory: Its size in bytes.
    """

    kind: str
    description: str
    xp: Any
    memory: int

    @abstractmethod
    def prefers_tuned(self, work: int, threshold: int) -> bool:
        """Whether to run the tuned form of a routine, which is loaded if so."""

    def check_room(self, shape: Sequence[int], dtype: str) -> None:
        size = extent(shape, dtype)
        if size > dtypes.INT64_MAX:
            raise ResourceExhausted(
                f"a {dtype} tensor of shape {quote(list(shape))} is too large to address.",
                "OUT_OF_MEMORY",
            )
        if size > self.memory and all(shape):
            raise ResourceExhausted(
                f"{dtype}{format_dims(shape)} would take {size / 2**30:.3g} GiB, and the "
                f"{self.kind} worker has {self.memory / 2**30:.3g} GiB. Work in smaller pieces.",
                "OUT_OF_MEMORY",
            )

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        self.check_room(shape, dtype)
        return self.xp.empty(tuple(shape), dtypes.NUMPY[dtype])

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        self.check_room(shape, dtype)
        return self.xp.zeros(tuple(shape), dtypes.NUMPY[dtype])

    def host_buffer(self, spec: Spec) -> HostArray:
        """Host memory for a tensor on its way to or from this device."""
        self.check_room(spec.sizes, spec.dtype)
        return np.empty(spec.sizes, dtypes.NUMPY[spec.dtype])

    def upload(self, array: HostArray) -> Array:
        """A C-contiguous host array, on this device."""
        return array

    def download(self, array: Array) -> HostArray:
        """A C-contiguous array of this device's, on the host."""
        return np.asarray(array)

    def synchronize(self) -> None:
        """Wait until the work that was started is done."""
        return

    def enter_thread(self) -> None:
        """Prepare the calling thread to use this device."""
        return

    def is_broken(self) -> bool:
        """Whether a fault has left the device unusable until the process restarts."""
        return False


def dtype_of(array: Array) -> str:
    return dtypes.name_of(array.dtype)


def bits_of(array: Array) -> Array:
    """`array` as integers of the same width, so that one kernel moves every dtype."""
    return array.view(_BITS[array.dtype.itemsize])


_BITS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64}
