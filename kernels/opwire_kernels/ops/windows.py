"""What the routines of convolutions, pools and attention share: windows, and work in blocks."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opwire_kernels.device import Array, dtype_of
from opwire_kernels.interrupts import checkpoint
from opwire_ops.catalog.nn.windows import window_axes
from opwire_ops.dtypes import compute_type

# The elements in a plain form's temporary.
PIECE = 1 << 20


class Window(NamedTuple):
    """A sliding window, with an entry for each spatial axis in each field.

    Along an axis, element `k` of window `i` is at ``i * stride + k * dilation - before``.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    @functools.lru_cache(4096)
    def _of(cls, *attrs: Any) -> "Window":
        return cls(*zip(*window_axes(*attrs)))

    @classmethod
    def of(
        cls,
        size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
    ) -> "Window":
        """The window that an op's checked attributes describe."""
        return cls._of((*size,), (*stride,), (*padding,), (*dilation,))

    def in_3d(self) -> "Window":
        """This window, for arrays that `in_3d` has given three spatial axes."""
        missing = 3 - len(self.size)
        return Window(*((unit,) * missing + each for unit, each in zip((1, 1, 1, 0, 0), self)))


def in_3d(array: Array) -> Array:
    """A view of `[N, C, ...]` as `[N, C, D, H, W]`."""
    return array[(slice(None), slice(None), *[None] * (5 - array.ndim))]


def blocks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Boxes that cover `shape` in row-major order, each a run of up to `most` elements, or one."""
    steps = []
    for size in reversed(shape):
        steps.append(max(min(size, most), 1))
        most //= max(size, 1)
    steps.reverse()
    for corner in itertools.product(*map(range, [0] * len(shape), shape, steps)):
        checkpoint()
        yield tuple(slice(at, min(at + n, size)) for at, n, size in zip(corner, steps, shape))


def widened(array: Array) -> Array:
    """A host array in its compute dtype."""
    return array.astype(compute_type(dtype_of(array)), copy=False)
