"""Arrays: results of recorded op calls, computed on the server when a value is needed."""

from __future__ import annotations

import itertools
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwire._client import Client, current_client
from opwire._convert import is_untyped, settle_dtypes, to_numpy
from opwire_ops import dtypes
from opwire_ops.attributes import Attrs
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import CannotInfer, InvalidArgument
from opwire_ops.graph import Graph, Node
from opwire_ops.inference import Ledger
from opwire_ops.op import Op, find_op
from opwire_ops.signature import Input
from opwire_ops.spec import Spec

_MAX_PENDING_DEPTH = 256  # A longer chain is computed, so that loops hold bounded memory.
_serials = itertools.count()
_symbol_numbers = itertools.count()


@dataclass(eq=False)
class _Call:
    """A recorded call. Calls are numbered as they are made, which is an order they can run in."""

    op: str
    inputs: Sequence[Array | None]
    attrs: Attrs
    line: str
    depth: int
    serial: int = field(default_factory=lambda: next(_serials))
    outputs: list[weakref.ref[Array]] = field(default_factory=list)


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

    def __eq__(self, other: object) -> bool:
        # Python's fallback would compare identities, and answer False without a word.
        if isinstance(other, Array | int | float | list):
            raise TypeError("an opwire.Array has no ==. Use ow.not_equal, or np.asarray it first.")
        return NotImplemented

    def __repr__(self) -> str:
        dims = ", ".join(str(dim) if isinstance(dim, int) else "?" for dim in self._spec.shape)
        return f"<opwire.Array {self._spec.dtype}[{dims}]>"


def _snapshot(client: Client, array: HostArray) -> Array:
    return Array(client, Spec.of(array.shape, dtypes.name_of(array.dtype)), array.copy())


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
    if dtype is not None:
        target = dtypes.NUMPY[dtypes.name_of(dtype)]
        try:
            source = value if is_untyped(value) else to_numpy(value, "asarray")
            value = np.asarray(source, target)
        except (OverflowError, TypeError, ValueError) as error:
            raise InvalidArgument(f"asarray: cannot convert to {target}: {error}") from None
    array = to_numpy(value, "asarray")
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
        if _depth(present) >= _MAX_PENDING_DEPTH:
            _compute(present)
        try:
            specs = _infer(op, arrays, bound)
        except CannotInfer:  # The number of outputs depends on data.
            _compute(present)
            specs = _infer(op, arrays, bound)
    record = _Call(name, arrays, bound, _calling_line(), _depth(present) + 1)
    outputs = tuple(Array(client, spec, record) for spec in specs)
    record.outputs += map(weakref.ref, outputs)
    return outputs


def _pending(arrays: Iterable[Array | None]) -> list[_Call]:
    sources = (each._source for each in arrays if each is not None)
    return [source for source in sources if isinstance(source, _Call)]


def _depth(arrays: Iterable[Array]) -> int:
    return max((record.depth for record in _pending(arrays)), default=0)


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
        {name: Spec.of(each._value().shape, each._spec.dtype) for name, each in known.items()},
        [node(record) for record in sorted(calls, key=lambda record: record.serial)],
        [each._name for each in wanted],
    )
    values = _client_of(wanted).run(graph, [each._source for each in known.values()])
    for array, value in zip(wanted, values):
        array._spec, array._source = Spec.of(value.shape, array._spec.dtype), value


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
