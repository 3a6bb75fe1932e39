"""A storage, and the state of an Array that refers to one."""

from __future__ import annotations

import weakref
from _thread import RLock
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar, Self

from opwire._storage import steps
from opwire._storage.guards import guarding
from opwire._storage.layout import Layout
from opwire._storage.lowering import with_one_slice
from opwire._storage.strides import Order
from opwire_ops.declaration.value import Value
from opwire_ops.dtypes import real_type
from opwire_ops.symbolic import Dim


class Storage:
    """The current value of an array and of all its views.

    Attributes:
        order: The memory order that NumPy would give it. At rank 0, None marks what NumPy gives
            as a scalar, and ``()`` an array.
        lock: Held from the read to the replacement that make up a write.
        pinned: A view's value that is being read element by element, and so is worth keeping.
        writer: The id of the thread that has written to it, or 0 if several have.
    """

    __slots__ = ("__weakref__", "lock", "order", "pinned", "value", "writer")

    def __init__(self, value: Value, order: Order = None) -> None:
        self.value, self.order, self.lock = value, order, RLock()
        self.pinned: Value | None = None
        self.writer: int | None = None

    def restore(self, failed: Value, good: Value) -> None:
        """Go back to an earlier value, unless `failed` has been replaced already."""
        # The lock is not taken: its holder may be waiting for one that this thread holds.
        if self.value is failed:
            self.value, self.pinned = good, None


@contextmanager
def locked(storages: Iterable[Storage]) -> Iterator[None]:
    """Hold the locks of several storages, taken in one order so that threads cannot deadlock."""
    with ExitStack() as locks:
        for storage in sorted(storages, key=id):
            locks.enter_context(storage.lock)
        yield


class Cell:
    """The state of an Array.

    Attributes:
        _layout: None, unless it is a view.
        _weak: It stands for a Python number, and so takes the dtype of the arrays beside it.
        _derived: The storage's value and the view's, as of the last read. They are held weakly,
            so that a view keeps no copy of its elements on the worker.
    """

    __slots__ = ("__weakref__", "_derived", "_layout", "_storage", "_weak")
    public_type: ClassVar[type[Cell]]  # Array, for the modules that cannot import it.

    def __init__(
        self,
        source: Value | Storage,
        order: Order = None,
        weak: bool = False,
        layout: Layout | None = None,
    ) -> None:
        self._storage = source if type(source) is Storage else Storage(source, order)  # type: ignore[arg-type]
        self._layout, self._weak = layout, weak
        self._derived: tuple[weakref.ref[Value], weakref.ref[Value]] | None = None

    def _like(
        self, source: Value | Storage, order: Order = None, layout: Layout | None = None
    ) -> Self:
        """Another of its class, for the modules that cannot import Array."""
        return type(self)(source, order, False, layout)

    @property
    def _dtype(self) -> str:
        dtype = self._storage.value.spec.dtype
        return real_type(dtype) if self._layout and self._layout.part else dtype

    @property
    def _dims(self) -> tuple[Dim, ...]:
        """Its shape, as far as that is known without computing."""
        if self._layout:
            return self._layout.shape
        dims: tuple[Dim, ...] = self._storage.value.spec.dims  # type: ignore[assignment]
        return guards.shapes.get(self._storage, dims) if (guards := guarding.get()) else dims

    @property
    def _is_scalar(self) -> bool:
        """NumPy would give it as a scalar, which has no views and which ``+=`` does not change."""
        return not (self._layout or self._storage.value.spec.dims) and self._storage.order is None

    @property
    def _placement(self) -> Layout:
        """Its layout, whether it is a view or not."""
        return self._layout or Layout.whole(self._dims, self._storage.order)

    def _read(self, storage: Storage) -> Value:
        """Its value. `storage` is its own, or the one that stands in for that in a trace."""
        whole = storage.value
        if self._layout is None:
            return whole
        if (derived := self._derived) and derived[0]() is whole and (value := derived[1]()):
            return value
        value = steps.read(whole, self._layout.path(whole, storage.order))
        self._derived = weakref.ref(whole), weakref.ref(value)
        return value

    def _written(self, storage: Storage, new: Value) -> Value:
        """The storage's value with `new`, which has this rank and stretches, in this place."""
        whole, layout = storage.value, self._layout
        if layout is None:
            return new.broadcast_to(whole.shape) if new.spec.dims != whole.spec.dims else new
        if 0 in layout.shape:
            return whole
        path = layout.path(whole, storage.order)
        if layout.steps:
            path = with_one_slice(whole.shape, path)
        return steps.write(whole, path, layout.shape, new)
