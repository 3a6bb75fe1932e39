"""Finds or makes the plan for a graph and the shapes of its inputs.

Planning needs every shape, so a graph is planned in segments. One ends before the first node
that reads a size which depends on data, and the next is planned when that size is known. An `if` or
a `loop` stands between two segments, and each of its graphs is a program of its own.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

from opwire_kernels.control_flow import subgraphs_of
from opwire_kernels.guards import Guards, Numbers
from opwire_kernels.plan import Plan, Segment, make_plan
from opwire_kernels.timing import timed
from opwire_ops.building.binding import bind_symbols
from opwire_ops.errors import CannotInfer, InvalidArgument
from opwire_ops.graph import CONTROL_OPS, Graph
from opwire_ops.spec import Spec

_MAX_EXAMPLES, _MAX_SYMBOLIC_PLANS, _MAX_FAMILIES = 8, 16, 32


class _Family:
    """The plans that start at one node, for inputs of the same ranks and dtypes.

    Attributes:
        credit: How many more symbolic plans may be made. Each one that is used again earns another.
    """

    def __init__(self) -> None:
        self.examples: list[Numbers] = []
        self.plans: list[weakref.ref[Plan]] = []
        self.credit = _MAX_SYMBOLIC_PLANS

    def find(self, numbers: Numbers, binding: Mapping[str, int]) -> Segment | None:
        for plan in filter(None, [each() for each in self.plans]):
            if plan.match and (symbols := plan.match(numbers)) is not None:
                self.credit = min(self.credit + 1, _MAX_SYMBOLIC_PLANS)
                return plan.bind(symbols, binding)
        return None


class Program:
    """A graph without its dead nodes, and its plans for as long as `keep` keeps them."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.pruned()
        self.nodes = self.graph.nodes
        self.last_reader = {n: at for at, node in enumerate(self.nodes) for n in graph.reads(node)}
        self.last_reader.update(dict.fromkeys(graph.outputs, len(self.nodes)))
        self._segments = weakref.WeakValueDictionary[Hashable, Segment]()
        self._families: dict[Hashable, _Family] = {}
        self._imports: dict[int, Sequence[str]] = {0: [*self.graph.inputs]}
        self._kept: set[Plan] = set()
        self.subprograms = {
            at: {name: self._subprogram(each) for name, each in subgraphs_of(node).items()}
            for at, node in enumerate(self.nodes)
            if node.op in CONTROL_OPS
        }

    def _subprogram(self, graph: Graph) -> "Program":
        return Program(graph)

    def keep(self, plan: Plan) -> None:
        """Hold on to a plan that has just been made or used."""
        self._kept.add(plan)

    def first_segment(self, inputs: Sequence[Spec], numbers: Numbers = ()) -> Segment:
        """The plan from the start. This raises for all that the shapes show to be wrong.

        `numbers` are the values of the symbols ``n0``, ``n1`` and so on.
        """
        key = (numbers, *[(spec.dims, spec.dtype) for spec in inputs])
        if not (segment := self._cached(key)):
            known = dict(zip(self.graph.inputs, inputs))
            binding = bind_symbols(self.graph, inputs, numbers)
            segment = self._segments[key] = self._segment_at(0, known.__getitem__, binding)
        return segment

    def segment_after(self, previous: Segment, spec_of: Callable[[str], Spec]) -> Segment:
        """The next segment. If an `if` or a `loop` comes first, that must have run."""
        start, unsized = previous.wiring.end, previous.wiring.unsized
        if start in self.subprograms:
            live = [name for name in self.nodes[start].outputs if name in self.last_reader]
            start, unsized = (
                start + 1,
                [*live, *(n for n in unsized if self.last_reader[n] > start)],
            )
        key = (previous.serial, *[spec_of(name) for name in unsized])
        if not (segment := self._cached(key)):
            segment = self._segments[key] = self._segment_at(start, spec_of, previous.binding)
        return segment

    def _cached(self, key: Hashable) -> Segment | None:
        if (segment := self._segments.get(key)) and (plan := segment.plan()):
            self.keep(plan)
        return segment

    def exact_plan(
        self, span: range, spec_of: Callable[[str], Spec], binding: Mapping[str, int]
    ) -> Plan:
        """A plan with no symbols."""
        return make_plan(self.graph, self.last_reader, span, spec_of, binding, Guards([()]))

    def _segment_at(
        self, start: int, spec_of: Callable[[str], Spec], binding: Mapping[str, int]
    ) -> Segment:
        span, plan = range(start, len(self.nodes)), None
        if start not in self._imports:
            with timed("planning"):
                plan = self.exact_plan(span, spec_of, binding)
            self._imports[start] = [name for name, *_ in plan.wiring.imports]
        specs = {name: spec_of(name) for name in self._imports[start]}
        numbers = (*[size for spec in specs.values() for size in spec.sizes], *binding.values())
        family = self._family(start, len(binding), *[(s.rank, s.dtype) for s in specs.values()])
        if not plan and (segment := family.find(numbers, binding)):
            self.keep(segment.plan())  # type: ignore[arg-type]
            return segment
        if numbers not in family.examples:
            family.examples = [numbers, *family.examples[: _MAX_EXAMPLES - 1]]
        with timed("planning"):
            if not plan and len(family.examples) > 1 and family.credit > 0:
                family.credit -= 1
                # An exact plan then says what is wrong, in numbers, or else it works.
                with suppress(InvalidArgument, CannotInfer, ZeroDivisionError):
                    guards = Guards([numbers, *(e for e in family.examples if e != numbers)])
                    plan = self._symbolic_plan(span, specs, binding, guards)
            plan = plan or self.exact_plan(span, spec_of, binding)
        self.keep(plan)
        if plan.match:
            family.plans = [weakref.ref(plan), *family.plans[: _MAX_SYMBOLIC_PLANS - 1]]
        symbols = plan.match(numbers) if plan.match else {}
        assert symbols is not None, "a plan fits the sizes that it was made for"
        return plan.bind(symbols, binding)

    def _family(self, *key: Hashable) -> _Family:
        if key not in self._families and len(self._families) >= _MAX_FAMILIES * len(self._imports):
            self._families = {}
        return self._families.setdefault(key, _Family())

    def _symbolic_plan(
        self, span: range, specs: Mapping[str, Spec], binding: Mapping[str, int], guards: Guards
    ) -> Plan:
        dims = iter(guards.numbers)
        symbolic = {n: Spec.of(itertools.islice(dims, s.rank), s.dtype) for n, s in specs.items()}
        bound = dict(zip(binding, dims))
        return make_plan(self.graph, self.last_reader, span, symbolic.get, bound, guards)
