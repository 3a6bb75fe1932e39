"""Arrays: results of recorded op calls, computed on the server when a value is needed."""

from __future__ import annotations

import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from opwire._client import Client, current_client
from opwire._convert import settle_dtypes, to_numpy
from opwire_ops import dtypes
from opwire_ops.attributes import Attrs
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import CannotInfer, InvalidArgument
from opwire_ops.graph import Graph, Node
from opwire_ops.inference import Ledger
from opwire_ops.op import Op, find_op
from opwire_ops.signature import Input
from opwire_ops.spec import Spec, spec_of

# A chain is computed when it has this many calls, or has gathered this many bytes of snapshots
# since its first, so that loops hold bounded memory.
_MAX_PENDING_DEPTH = 256
_MAX_PENDING_BYTES = 256 << 20
_serials = itertools.count()
_symbol_numbers = itertools.count()


@dataclass(eq=False)
class _Call:
    """A recorded call. Calls are numbered as they are made, which is an order they can run in."""

    op: str
    inputs: Sequence[Array | None]
    attrs: Attrs
    line: str
    depth: int = 1
    gathered: int = 0
    serial: int = field(default_factory=lambda: next(_serials))
    outputs: list[weakref.ref[Array]] = field(default_factory=list)

    @property
    def is_overdue(self) -> bool:
        return self.depth >= _MAX_PENDING_DEPTH or self.gathered >= _MAX_PENDING_BYTES


def _operator(op: str, swapped: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return call(op, *((other, self) if swapped else (self, other)))[0]

    return method


class Array:
    """The result of an op, or of `asarray`. It is computed when its value is first needed.

    ``np.asarray``, `fetch`, `evaluate`, `item`, `tolist` and conversion to a Python number need
    the value, and so does a `shape` that depends on data. ``repr`` never does.
    """

    __slots__ = ("__weakref__", "_client", "_name", "_source", "_spec")

    def __init__(self, client: Client, spec: Spec, source: HostArray | _Call) -> None:
        self._client, self._spec, self._source = client, spec, source
        self._name = f"%{next(_serials)}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.sizes if self._spec.is_concrete else self._value().shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.NUMPY[self._spec.dtype]

    @property
    def ndim(self) -> int:
        return self._spec.rank

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._value().item()

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self._value().tolist()

    def _value(self) -> HostArray:
        _compute([self])
        assert isinstance(self._source, np.ndarray)
        return self._source

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("an opwire.Array cannot share its memory. Allow a copy.")
        return np.array(self._value(), dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a rank-0 array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self._value())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __array_priority__ = 100  # So that `ndarray + Array` is recorded too, and fetches nothing.

    def __neg__(self) -> Array:
        return call("negative", self)[0]

    def __abs__(self) -> Array:
        return call("abs", self)[0]

    def __copy__(self) -> Array:
        return self  # It never changes.

    def __deepcopy__(self, memo: object) -> Array:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an opwire.Array belongs to its client. Pickle np.asarray of it instead.")

    def __repr__(self) -> str:
        dims = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in self._spec.shape)
        return f"<opwire.Array {self._spec.dtype}[{dims}]>"


def _snapshot(client: Client, array: HostArray) -> Array:
    return Array(client, spec_of(array), array.copy())


def asarray(value: Any, dtype: Any = None) -> Array:
    """An Array with the present contents of `value`. Later changes to `value` do not reach it.

    Args:
        value: An array, a CPU torch tensor, nested lists or a number.
        dtype: A dtype to convert it to.
    """
    if isinstance(value, Array):
        if dtype is None or dtypes.name_of(dtype) == value._spec.dtype:
            return value
        return call("astype", value, dtype=dtype)[0]
    array = to_numpy(value, "asarray", None if dtype is None else dtypes.name_of(dtype))
    return _snapshot(current_client(), array)


def _client_of(arrays: Iterable[object]) -> Client:
    clients = {each._client for each in arrays if isinstance(each, Array)}
    if len(clients) > 1:
        raise InvalidArgument("the arrays belong to different clients. Fetch one of them first.")
    return clients.pop() if clients else current_client()


def _calling_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _infer(op: Op, inputs: Sequence[Array | None], attrs: Attrs) -> list[Spec]:
    def describe(declared: Input, array: Array | None) -> Spec | None:
        if array is None:
            return None
        return array._spec if isinstance(array._source, _Call) else declared.describe(array._source)

    specs = [*map(describe, op.signature.inputs, inputs)]
    return op.infer(specs, attrs, Ledger(_symbol_numbers))


def call(name: str, /, *inputs: Any, **attrs: Any) -> tuple[Array, ...]:
    """Record an op by name. A mistake in a shape, a dtype or an attribute raises here."""
    op = find_op(name)
    with op.blamed():
        given, bound = op.bind_inputs(inputs), op.bind_attrs(attrs)
        converted = [
            value if isinstance(value, Array | None) else to_numpy(value, f"input {each.name}")
            for each, value in zip(op.signature.inputs, given)
        ]
        client = _client_of(given)
        arrays = [
            _snapshot(client, each) if isinstance(each, np.ndarray) else each
            for each in settle_dtypes(op, given, converted)
        ]
        present = [each for each in arrays if each is not None]
        if any(each.is_overdue for each in _pending(present)):
            _compute(present)
        try:
            specs = _infer(op, arrays, bound)
        except CannotInfer:  # The number of outputs depends on data.
            _compute(present)
            specs = _infer(op, arrays, bound)
    record = _Call(name, arrays, bound, _calling_line())
    if earlier := _pending(present):
        record.depth += max(each.depth for each in earlier)
        record.gathered = max(each.gathered for each in earlier)
        record.gathered += sum(each.nbytes for each in converted if isinstance(each, np.ndarray))
    outputs = tuple(Array(client, spec, record) for spec in specs)
    record.outputs += map(weakref.ref, outputs)
    return outputs


def _pending(arrays: Iterable[Array | None]) -> list[_Call]:
    sources = (each._source for each in arrays if each is not None)
    return [source for source in sources if isinstance(source, _Call)]


def _compute(arrays: Sequence[Array]) -> None:
    """Run all that `arrays` depend on as one graph, and keep the results."""
    if not (roots := dict.fromkeys(_pending(arrays))):
        return
    calls, unvisited = set(roots), list(roots)
    known: dict[str, Array] = {}
    while unvisited:
        for array in unvisited.pop().inputs:
            if array is None:
                continue
            if not isinstance(source := array._source, _Call):
                known[array._name] = array
            elif source not in calls:
                calls.add(source)
                unvisited.append(source)

    def node(record: _Call) -> Node:
        inputs = ["" if each is None else each._name for each in record.inputs]
        alive = (output() for output in record.outputs)
        outputs = ["" if each is None or each._name in known else each._name for each in alive]
        return Node(record.op, inputs, record.attrs, outputs, record.line)

    # An op's other outputs come along, or reading each in turn would run it again for each.
    siblings = (output() for record in roots for output in record.outputs)
    wanted = [each for each in siblings if each is not None]
    graph = Graph(
        {name: each._spec for name, each in known.items()},
        [node(record) for record in sorted(calls, key=lambda record: record.serial)],
        [each._name for each in wanted],
    )
    values = _client_of(wanted).run(graph, [each._source for each in known.values()])
    for array, value in zip(wanted, values):
        array._spec, array._source = spec_of(value), value


def _map_arrays(tree: Any, change: Callable[[Array], Any]) -> Any:
    if isinstance(tree, Array):
        return change(tree)
    if isinstance(tree, dict):
        return {key: _map_arrays(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map_arrays(item, change) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return tree


def evaluate(*trees: Any) -> None:
    """Compute the Arrays in `trees`, which may be nested in lists, tuples and dicts, and wait."""
    by_client: dict[Client, list[Array]] = {}
    _map_arrays(trees, lambda array: by_client.setdefault(array._client, []).append(array))
    for arrays in by_client.values():
        _compute(arrays)


def fetch(tree: Any) -> Any:
    """`tree` with each Array in it replaced by a NumPy array, all in one round trip."""
    evaluate(tree)
    return _map_arrays(tree, np.asarray)
