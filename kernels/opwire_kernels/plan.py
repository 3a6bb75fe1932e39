"""The plan of a run of a graph's nodes, for all the sizes that pass its guards."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opwire_kernels import ops as _registers_kernels  # noqa: F401
from opwire_kernels.device import Launch
from opwire_kernels.guards import Guards, Matcher
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import KERNELS
from opwire_kernels.memory.overhead import charge_for_values
from opwire_kernels.steps import DISCARDED, Step, Work, schedule
from opwire_ops import dtypes
from opwire_ops.building.binding import map_sizes, sizes_of, with_symbols
from opwire_ops.building.builder import GraphBuilder, name_of
from opwire_ops.declaration.attributes import Attrs, symbols_in
from opwire_ops.declaration.op import Op, find_op
from opwire_ops.declaration.value import Value
from opwire_ops.graph import CONTROL_OPS, Graph, Node
from opwire_ops.spec import Spec
from opwire_ops.symbolic.conditions import at_least
from opwire_ops.symbolic.dims import Dim, Expr, substitute
from opwire_ops.symbolic.sampling import value_of

_MAX_SEGMENTS = 16
_serials = itertools.count()


class Wiring(NamedTuple):
    """The steps of a plan, which ends before node `end`.

    Attributes:
        imports: Each value that it reads from outside, its register, and whether it dies here.
        exports: Each value that it hands on, and its register.
        unsized: The exports whose shapes depend on data.
    """

    steps: Sequence[Step]
    register_count: int
    imports: Sequence[tuple[str, int, bool]]
    exports: Sequence[tuple[str, int]]
    unsized: Sequence[str]
    end: int


@dataclass(frozen=True, eq=False)
class Segment:
    """A plan that is bound to sizes.

    Attributes:
        launches: One for each of the plan's distinct works.
        binding: The values of the graph's symbols.
    """

    wiring: Wiring
    launches: Sequence[Launch]
    binding: Mapping[str, int]
    plan: "weakref.ref[Plan]"
    serial: int = field(default_factory=_serials.__next__)


class _Symbolic(Exception):
    """A work cannot be bound until its plan's symbols have values."""


def _no_symbols(dim: Dim) -> int:
    if isinstance(dim, Expr):
        raise _Symbolic
    return dim


@dataclass(eq=False)
class Plan:
    """Steps over symbolic sizes. It keeps its latest segments alive.

    Attributes:
        match: Its guards, or None if it is for just the sizes that it was made with.
        weight: Its memory, in nodes.
    """

    wiring: Wiring
    works: Sequence[Work]
    match: Matcher | None
    weight: int
    serial: int = field(default_factory=_serials.__next__)

    def __post_init__(self) -> None:
        self._segments: deque[Segment] = deque(maxlen=_MAX_SEGMENTS)
        self._fixed = [*map(self._bound_for_good, self.works)] if self.match else []

    @staticmethod
    def _bound_for_good(work: Work) -> Launch | None:
        try:
            return work.bind(_no_symbols)
        except _Symbolic:
            return None

    def bind(self, symbols: Mapping[str, int], binding: Mapping[str, int]) -> Segment:
        """The plan for one set of values of its own `symbols`."""
        values: dict[str, int] = {}

        def size(dim: Dim) -> int:
            if isinstance(dim, int):
                return dim
            if dim.key not in values:
                try:
                    values[dim.key] = value_of(dim, symbols)
                except KeyError:  # It depends on data, and stays a symbol.
                    values[dim.key] = substitute(dim, symbols)  # type: ignore[assignment]
            return values[dim.key]

        pairs = itertools.zip_longest(self.works, self._fixed)
        launches = [fixed or work.bind(size) for work, fixed in pairs]
        self._segments.append(segment := Segment(self.wiring, launches, binding, weakref.ref(self)))
        return segment


class _Builder(GraphBuilder):
    """Decomposes down to kernels and formulas, and keeps each dim a constant or one symbol."""

    def __init__(self, guards: Guards) -> None:
        super().__init__(
            lambda op: op.name not in KERNELS,
            merges=True,
            constraints=guards,
            on_values=charge_for_values,
        )
        self._guards = guards
        self._inferred: dict[object, Sequence[Spec]] = {}

    def resolve(self, dim: Dim) -> Dim:
        return self._guards.simplified(dim)

    def infer(self, op: Op, inputs: tuple[Spec | None, ...], attrs: Attrs) -> Sequence[Spec]:
        if (found := self._inferred.get(key := (op, inputs, repr(attrs)))) is not None:
            return found
        specs = [*map(self._guards.simplified_spec, super().infer(op, inputs, attrs))]
        if all(self._guards.knows(dim) for spec in specs for dim in spec.shape):
            self._inferred[key] = specs
        return specs

    def record(self, op: Op, inputs: Sequence[Value | None], attrs: Attrs) -> Sequence[Value]:
        if symbols_in(attrs):
            attrs = {name: self._checkable(op, name, attrs) for name in attrs}
        return super().record(op, inputs, attrs)

    def _checkable(self, op: Op, name: str, attrs: Attrs) -> object:
        """An attribute in a form that the op's rule can check. Only dims may stay symbolic."""
        kind, value = op.attr(name).kind, attrs[name]
        if op.name == "full" and name == "fill_value" and isinstance(value, Expr):
            decide = self._guards.decide  # A mean divides by a size.
            fits = attrs["dtype"] in (*dtypes.FLOAT, "int64", "int32")
            if fits and decide(at_least(value, -(2**31))) and decide(at_least(2**31 - 1, value)):
                return value
        return value if kind == "dim" else map_sizes({name: value}, self._guards.fix)[name]


def make_plan(
    graph: Graph,
    last_reader: Mapping[str, int],
    span: range,
    spec_of: Callable[[str], Spec | None],
    binding: Mapping[str, Dim],
    guards: Guards,
) -> Plan:
    """Decompose, merge and fuse the nodes in `span`, as far as their shapes are known."""
    builder = _Builder(guards)
    imports: dict[str, str] = {}
    values: dict[str, Value] = {}
    sources: list[Node] = []

    def is_sized(name: str) -> bool:
        if name not in values:
            if (spec := spec_of(name)) is None:
                return False
            imports[name] = f"${len(imports)}"
            values[name] = builder.input(imports[name], spec)
        return values[name].spec.is_concrete or all(map(guards.knows, values[name].shape))

    end = span.start
    for node in map(graph.nodes.__getitem__, span):
        if node.op in CONTROL_OPS or not all(map(is_sized, graph.reads(node))):
            break
        checkpoint()
        op = find_op(node.op)
        with op.blamed(node.name):
            attrs = _bound(op.bind_attrs(node.attrs), graph, values, binding)
            inputs = op.bind_inputs([values[name] if name else None for name in node.inputs])
            outputs = builder.record(op, inputs, attrs)
            node.check_output_count(len(outputs))
        values.update(zip(node.outputs, outputs))
        sources += [node] * (len(builder.nodes) - len(sources))
        end += 1

    exports = {
        name: name_of(value)
        for name, value in values.items()
        if name not in imports and last_reader.get(name, -1) >= end
    }
    wanted: Collection[str] = dict.fromkeys(exports.values())
    steps, works, registers = schedule(builder.nodes, builder.specs, sources, wanted)
    wiring = Wiring(
        steps,
        len(registers) + 1,
        [(n, registers.get(own, DISCARDED), last_reader[n] < end) for n, own in imports.items()],
        [(name, registers[own]) for name, own in exports.items()],
        [name for name in exports if not is_sized(name)],
        end,
    )
    weight = sum(map(weight_of, builder.nodes)) + len(imports) + len(exports)
    match = guards.matcher()
    return Plan(wiring, works, match, weight + len(works) * (_MAX_SEGMENTS if match else 1))


def _bound(
    attrs: Attrs, graph: Graph, values: Mapping[str, Value], binding: Mapping[str, Dim]
) -> Attrs:
    """`attrs` in the plan's terms. The graph's symbols may have the same names as the plan's."""
    if not (names := symbols_in(attrs)):
        return attrs
    known = {name: binding[name] for name in names if name in binding}
    return with_symbols(attrs, known | sizes_of(names, graph.sizes, lambda n: values[n].spec))


def weight_of(node: Node) -> int:
    """A node's memory, in units of a plain one, which takes about 1 KiB."""
    listed = sum(len(value) for value in node.attrs.values() if isinstance(value, tuple | list))
    return 1 + (len(node.inputs) + len(node.outputs) + listed) // 8
