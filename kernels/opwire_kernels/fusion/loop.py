"""The loop nest that walks several strided arrays together."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from opwire_kernels.device import Array
from opwire_kernels.fusion.program import Fusion, storage_type
from opwire_ops.dtypes import HostArray

Access = Literal["contiguous", "constant", "strided"]


class Loop(NamedTuple):
    """Sizes, outermost first, and for each array its strides in elements."""

    sizes: list[int]
    strides: list[list[int]]

    @property
    def accesses(self) -> tuple[Access, ...]:
        """How each array moves in the innermost loop. Kernels are compiled for this."""
        steps = (strides[-1] for strides in self.strides)
        return tuple("contiguous" if s == 1 else "strided" if s else "constant" for s in steps)


def plan_loop(out: Array, inputs: Sequence[Array]) -> Loop:
    """The fewest loops that fill `out` from inputs that broadcast to it. `out` comes first."""
    arrays = [out, *inputs]
    sizes: list[int] = []
    columns: list[list[int]] = []
    for axis in range(-out.ndim, 0):
        if (size := out.shape[axis]) == 1:
            continue
        column = [
            a.strides[axis] // a.itemsize if a.ndim >= -axis and a.shape[axis] > 1 else 0
            for a in arrays
        ]
        if columns and columns[-1] == [stride * size for stride in column]:
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    if not sizes:
        return Loop([1], [[1] for _ in arrays])
    return Loop(sizes, [list(strides) for strides in zip(*columns)])


def scalar_arguments(fusion: Fusion, scalars: Sequence[HostArray]) -> list[Any]:
    """NumPy scalars of the types that generated code takes."""
    return [each.view(storage_type(dtype))[()] for each, dtype in zip(scalars, fusion.scalars)]
