"""The loop nest that walks several strided arrays together."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from opwire_kernels.device import Array

Access = Literal["contiguous", "constant", "strided", "scalar"]
# The shape, the strides and the width of each array. It can key a cache.
Layouts: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...], int], ...]


class Domain(NamedTuple):
    """The shape that a Fusion runs over, and the axes of its reductions, counted from the end.

    A *cell* is a position on the other axes, and its *terms* are the elements there.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()

    @property
    def kept(self) -> tuple[int, ...]:
        """The shape of a total."""
        sizes = [*self.shape]
        for axis in self.axes:
            sizes[axis] = 1
        return tuple(sizes)

    def varies(self, shape: Sequence[int]) -> bool:
        """Whether an array of this shape has more than one value for a cell."""
        return any(shape[axis] != 1 for axis in self.axes if -axis <= len(shape))


class Loop(NamedTuple):
    """A loop nest: its sizes, outermost first, and each array's strides in elements.

    Attributes:
        is_reduced: For each size.
        accesses: How each array moves in the innermost loop. Kernels are compiled for this.
    """

    sizes: list[int]
    strides: list[list[int]]
    is_reduced: list[bool]
    accesses: tuple[Access, ...]

    def interchanged(self) -> "Loop":
        """The nest with its last two axes exchanged. Neither is reduced."""
        sizes, *strides = ([*each[:-2], each[-1], each[-2]] for each in (self.sizes, *self.strides))
        accesses = (_access(each[-1], old == "scalar") for each, old in zip(strides, self.accesses))
        return Loop(sizes, strides, self.is_reduced, (*accesses,))

    def by_cells(self) -> "Loop":
        """The nest with its reduced axes last. It has at least one axis of each kind."""
        kept, reduced = (
            [axis for axis, each in enumerate(self.is_reduced) if each == kind] or [-1]
            for kind in (False, True)
        )
        return self._replace(
            sizes=[[*self.sizes, 1][axis] for axis in kept + reduced],
            strides=[[[*each, 0][axis] for axis in kept + reduced] for each in self.strides],
            is_reduced=[False] * len(kept) + [True] * len(reduced),
        )


def _access(step: int, is_scalar: bool) -> Access:
    if is_scalar:
        return "scalar"
    return "contiguous" if step == 1 else "strided" if step else "constant"


def layouts_of(*arrays: Array) -> Layouts:
    return tuple([(each.shape, each.strides, each.itemsize) for each in arrays])


def plan_loop(domain: Domain, layouts: Layouts, outputs: int = 1) -> Loop:
    """The fewest loops over a domain, for arrays that broadcast to it. The outputs come first."""
    sizes: list[int] = []
    columns: list[list[int]] = []
    is_reduced: list[bool] = []
    for axis in range(-len(domain.shape), 0):
        if (size := domain.shape[axis]) == 1:
            continue
        column = [
            strides[axis] // itemsize if len(shape) >= -axis and shape[axis] > 1 else 0
            for shape, strides, itemsize in layouts
        ]
        is_alike = sizes and is_reduced[-1] == (axis in domain.axes)
        if is_alike and columns[-1] == [stride * size for stride in column]:
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
            is_reduced.append(axis in domain.axes)
    if not sizes:
        sizes, columns, is_reduced = [1], [[1] * len(layouts)], [False]
    accesses = (_access(s, n >= outputs and not layouts[n][0]) for n, s in enumerate(columns[-1]))
    return Loop(sizes, [list(strides) for strides in zip(*columns)], is_reduced, (*accesses,))
