"""`jit`: record a function once for each kind of call, and then send only its graph."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

import numpy as np

from opwire._array import Array
from opwire._convert import is_array_like, to_numpy
from opwire._operands import NUMBER_TYPES, recorder_for, to_value
from opwire._pending import Compiled
from opwire._recorder import Cell, tracing
from opwire._session import Session, new_ledger
from opwire._tracing import Trace
from opwire._trees import Structure, flatten, unflatten
from opwire_ops import dtypes
from opwire_ops.builder import name_of
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.spec import Spec, spec_of
from opwire_ops.tape import open_tapes
from opwire_ops.value import Value
from opwire_protos.graphs import encode_graph

P = ParamSpec("P")
R = TypeVar("R")

_MAX_CAPTURES = 64
_RESENT_BYTES = 16 << 10  # Constants up to this size travel with each call, and cannot be lost.
_AN_OUTPUT = object()


@dataclass
class _Capture:
    """A graph, and how a call's leaves map to it.

    Its inputs are the `traced` leaves, the `outside` cells and the constants. Its outputs are the
    Arrays among `results`, and then new values for the `assigned` leaves and the `written` cells.
    """

    compiled: Compiled
    outputs: Sequence[Spec]
    traced: Sequence[int]
    outside: Sequence[Cell]
    constants: Sequence[HostArray]
    results: Sequence[Any]
    structure: Structure
    assigned: Sequence[int]
    written: Sequence[Cell]
    resident: tuple[Session, int, Sequence[Value]] | None = None

    def constants_on(self, session: Session) -> Sequence[Value]:
        if (resident := self.resident) is None or resident[:2] != (session, session.losses):
            resident = (session, session.losses, [*map(session.snapshot, self.constants)])
            if sum(array.nbytes for array in self.constants) > _RESENT_BYTES:
                self.resident = resident
        return resident[2]

    def run(self, session: Session, leaves: Sequence[Any]) -> Any:
        given = (*(leaves[position] for position in self.traced), *self.outside)
        inputs: list[Any] = [to_value(session, each) for each in given]
        inputs += self.constants_on(session)
        values = iter(session.defer(self.compiled, inputs, [*map(_renamed, self.outputs)]))
        results = [Array(next(values)) if each is _AN_OUTPUT else each for each in self.results]
        for cell, value in zip((*(leaves[n] for n in self.assigned), *self.written), values):
            if isinstance(cell, Cell):
                cell._value = value
        return unflatten(self.structure, results)


def _renamed(spec: Spec) -> Spec:
    """`spec`, with a new name for each size that depends on data: each call has its own."""
    if spec.is_concrete:
        return spec
    ledger = new_ledger()
    dims = (d if isinstance(d, int) else ledger.fresh(0, None, "", "jit") for d in spec.shape)
    return Spec.of(dims, spec.dtype)


def _traced_spec(leaf: Any) -> Spec | None:
    if isinstance(leaf, Array):
        return Spec.of(leaf.shape, leaf._value.dtype)
    if isinstance(leaf, np.ndarray):
        return spec_of(leaf)
    if type(leaf) is float or (type(leaf) is int and dtypes.fits(leaf, "int64")):
        return Spec.of((), NUMBER_TYPES[type(leaf)])
    return None


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float) or (isinstance(leaf, Cell) and leaf._weak is not None)


def _static_key(leaf: Any) -> tuple[object, object]:
    try:
        hash(leaf)
    except TypeError:
        raise InvalidArgument(
            f"jit cannot tell calls apart by the argument {quote(leaf)}. Pass arrays, numbers and "
            "hashable objects, alone or in lists, tuples and dicts."
        ) from None
    return type(leaf), repr(leaf) if isinstance(leaf, float) else leaf


def _capture(
    trace: Trace,
    function: Callable[..., Any],
    structure: Structure,
    leaves: Sequence[Any],
    specs: Sequence[Spec | None],
) -> _Capture:
    stand_ins = {n: trace.input(f"arg{n}", spec) for n, spec in enumerate(specs) if spec}
    cells = {
        n: Array(v, frozenset([n]) if _is_number(leaves[n]) else None) for n, v in stand_ins.items()
    }
    args, kwargs = unflatten(structure, (cells.get(n, leaf) for n, leaf in enumerate(leaves)))
    with trace.running():
        results, result_structure = flatten(function(*args, **kwargs))
        outputs = [trace.adopt(each) for each in results if isinstance(each, Cell)]
    assigned = [n for n, cell in cells.items() if cell._value is not stand_ins[n]]
    outputs += [cells[n]._value for n in assigned] + [value for _, value in trace.written]

    graph = trace.finish(outputs, trace.constants)
    names = map(name_of, (*stand_ins.values(), *(each.stand_in for each in trace.outside.values())))
    graph = replace(graph, inputs={name: graph.inputs[name] for name in names})
    return _Capture(
        Compiled(encode_graph(graph).SerializeToString(deterministic=True), len(graph.nodes) + 1),
        [Spec.of(value.shape, value.dtype) for value in outputs],
        list(stand_ins),
        [each.cell for each in trace.outside.values()],
        list(graph.constants.values()),
        [_AN_OUTPUT if isinstance(each, Cell) else each for each in results],
        result_structure,
        assigned,
        [cell for cell, _ in trace.written],
    )


class _Captures:
    """One function's recent captures, and which of its numbers it needs in Python."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._by_kind: dict[Hashable, _Capture] = {}
        self._static: dict[Structure, set[int]] = {}

    def find(self, structure: Structure, leaves: list[Any]) -> _Capture:
        while True:
            static = self._static.get(structure, ())
            for n in static:
                if isinstance(leaves[n], Array) and _is_number(leaves[n]):
                    leaves[n] = leaves[n].item()
            specs = [
                None if n in static and _is_number(leaf) else _traced_spec(leaf)
                for n, leaf in enumerate(leaves)
            ]
            kinds = (
                (s, _is_number(leaf)) if s else _static_key(leaf) for s, leaf in zip(specs, leaves)
            )
            key = (structure, *kinds)
            if found := self._by_kind.pop(key, None) or self._try_capture(structure, leaves, specs):
                self._by_kind[key] = found
                for oldest in list(self._by_kind)[:-_MAX_CAPTURES]:
                    self._by_kind.pop(oldest, None)
                return found

    def _try_capture(
        self, structure: Structure, leaves: Sequence[Any], specs: Sequence[Spec | None]
    ) -> _Capture | None:
        """None if the function needs the value of a number, which is static from then on."""
        trace, found = Trace(), None
        try:
            found = _capture(trace, self._function, structure, leaves, specs)
        except Exception:
            if not trace.needed:
                raise
        if trace.needed:
            self._static.setdefault(structure, set()).update(trace.needed)
            return None
        return found


def _is_differentiated(leaves: Iterable[Any]) -> bool:
    return bool(open_tapes([leaf._value for leaf in leaves if isinstance(leaf, Cell)]))


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, recorded once for each combination of shapes and dtypes.

    Later calls run none of its Python, and add its graph to the pending work. Arguments may be
    nested in lists, tuples and dicts. Arrays, ints and floats are inputs of the graph, so new
    values cost nothing, unless Python itself needs a number, as in ``if n > 0`` or ``axis=n``.
    Then, and for any other argument, each value has a capture of its own.

    Arrays that the function finds for itself are read at each call, and assignments into them and
    into its arguments take effect. Other outside state is read once, when it is captured.
    """
    if not callable(function):
        raise InvalidArgument(f"jit takes a function, not {quote(function)}.")
    captures = _Captures(function)

    @functools.wraps(function)
    def jitted(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = flatten((args, kwargs))
        leaves = [
            to_numpy(each, "jit") if is_array_like(each) and not isinstance(each, Cell) else each
            for each in leaves
        ]
        if not (tracing.get() or _is_differentiated(leaves)):
            capture = captures.find(structure, leaves)
            session = recorder_for((*leaves, *capture.outside))
            if isinstance(session, Session) and not _is_differentiated(capture.outside):
                return capture.run(session, leaves)  # type: ignore[no-any-return]
        # The enclosing trace or gradient must see each op.
        own = (
            Array(to_value(recorder_for(leaves), x)) if isinstance(x, np.ndarray) else x
            for x in leaves
        )
        args, kwargs = unflatten(structure, own)
        return function(*args, **kwargs)

    return jitted
