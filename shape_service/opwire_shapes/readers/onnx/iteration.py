"""Finds the Specs that hold on every pass through a loop's body."""

from collections.abc import Callable, Mapping, Sequence

from opwire_ops import dtypes
from opwire_ops.spec import Spec, check_shape
from opwire_ops.symbolic import Condition, Dim, at_least, maximum, substitute
from opwire_ops.symbolic.conditions import Comparison
from opwire_ops.symbolic.dims import is_total
from opwire_shapes.contents.elements import Element, select
from opwire_shapes.contents.tensors import UNKNOWN, SequenceSpec, bare, has_sizes
from opwire_shapes.readers.onnx.subgraphs import Body, ControlFlowNode, merged

_Slot = tuple[int, int]  # A carried value's position, and one of its axes.


class LoopAnalysis:
    """A fixed-point analysis of a loop: it widens the state until that covers the body's outputs.

    A dim that changes becomes a symbol. If the body then adds a fixed amount to that symbol, the
    final size follows from the number of passes. The same goes for an integer that counts up.

    Attributes:
        results: The body's outputs, or None if it cannot run.
    """

    def __init__(
        self,
        node: ControlFlowNode,
        body: Body,
        state: Sequence[Spec],
        feed: Callable[[Dim, Sequence[Spec]], Sequence[Spec]],
        runs: Condition | None,
        most: Dim | None,
    ) -> None:
        """Run the analysis. `feed` maps the iteration number and the state to the body's inputs."""
        self._node, self._state = node, [*map(_carried, state)]
        self._varying: dict[_Slot, Dim] = {}
        self._counters: dict[int, Dim] = {}

        def inputs() -> Sequence[Spec]:
            self._index = node.fresh("the pass", upper=None if most is None else most - 1)
            return feed(self._index, self._generalise())

        while True:
            self._outcome = node.run(body, runs, inputs)
            self.results = self._outcome.specs
            if self.results is None or not self._widen(self.results):
                break
        node.export(self._outcome, runs)

    def _generalise(self) -> list[Spec]:
        self._varying = {slot: self._node.fresh("a size in a loop") for slot in self._varying}
        self._counters = {n: self._node.fresh("a counter") for n in self._counters}
        return self._counting(
            self._with_varying(lambda slot, _: self._varying[slot]), self._counters
        )

    def _counting(self, state: list[Spec], counts: Mapping[int, Dim]) -> list[Spec]:
        return [
            Spec.of(spec.shape, spec.dtype, (counts[n],)) if n in counts else spec
            for n, spec in enumerate(state)
        ]

    def _counts(self, iterations: Dim) -> dict[int, Dim]:
        """Each counter's value after some passes."""
        results = self.results or []
        return {
            n: _only(self._state[n]) + iterations * (_only(results[n]) - symbol)
            for n, symbol in self._counters.items()
        }

    def _is_counter(self, n: int, result: Spec) -> bool:
        """Whether state `n` starts at 0 or more and rises by a constant. The next pass checks."""
        state = self._state[n]
        is_single = all(has_sizes(each) and each.count == 1 for each in (state, result))
        if not is_single or state.dims != result.dims or state.dtype not in dtypes.INDEX:
            return False
        step = _only(result) - self._counters.get(n, _only(state))
        return (
            isinstance(step, int) and step > 0 and self._node.ctx.proves(at_least(_only(state), 0))
        )

    def _with_varying(self, size: Callable[[_Slot, Dim], Dim]) -> list[Spec]:
        """The state, with each varying dim replaced by ``size(slot, its initial value)``."""
        found = []
        for n, spec in enumerate(self._state):
            old = _sizes(spec)
            new = tuple(
                size((n, k), d) if (n, k) in self._varying else d for k, d in enumerate(old)
            )
            found.append(spec if new == old else _with_sizes(spec, new))
        return found

    def _widen(self, results: Sequence[Spec]) -> bool:
        """Widen the state to cover `results`. False if it covered them already."""
        before = (list(self._state), len(self._varying), set(self._counters))
        facts = self._node.ctx.facts
        with facts.supposing(self._outcome.needs()):
            for n, (state, result) in enumerate(zip(self._state, results)):
                if self._is_counter(n, result):
                    self._counters.setdefault(n, _only(state))
                    continue
                if self._counters.pop(n, None) is not None:
                    state = bare(state)
                for k, (first, last) in enumerate(zip(_sizes(state), _sizes(result))):
                    if last not in (first, facts.resolve(first)):
                        self._varying.setdefault((n, k), first)
                wider = merged(state, result, [self._outcome.scope], lambda first, _: first)
                is_resized = any((n, k) in self._varying for k in range(len(_sizes(wider))))
                self._state[n] = bare(wider) if is_resized else wider
        return before != (self._state, len(self._varying), set(self._counters))

    def count_until_false(self, continues: Element) -> Dim | None:
        """The trip count, if the body stops when a counter or the iteration reaches a limit."""
        if not isinstance(continues, Comparison) or continues.operator != ">=":
            return 1 if continues is False else None
        counts = {str(self._counters[n]): count for n, count in self._counts(self._index).items()}
        room = substitute(continues.difference, counts)
        first = substitute(room, {str(self._index): 0})
        step = first - substitute(room, {str(self._index): 1})
        is_linear = isinstance(step, int) and step > 0 and room == first - step * self._index
        if not is_linear or self._outcome.scope.owns(first) or not is_total(first):
            return None
        return maximum(1, first // step + 2)

    def final(self, trips: Dim) -> list[Spec]:
        """The state after `trips` passes."""
        node, scope, results = self._node, self._outcome.scope, self.results or []

        def size(slot: _Slot, first: Dim) -> Dim:
            last = _sizes(results[slot[0]])[slot[1]]
            if is_total(last) and not scope.owns(growth := last - self._varying[slot]):
                return first + trips * growth
            if is_total(last) and not scope.owns(last):
                return select(node.ctx, at_least(trips, 1), last, first)
            return node.fresh("a size that the loop changes")

        def ranked(spec: Spec, result: Spec) -> Spec:
            """Exporters start a value that the body only writes as a placeholder of any rank."""
            if spec.dims is not None or isinstance(spec, SequenceSpec) or result.dims is None:
                return spec
            if not node.ctx.assume(at_least(trips, 1), "the loop runs"):
                return spec
            origin = "a size that the loop changes"
            return Spec.of(
                [node.fresh(origin) if scope.owns(d) else d for d in result.dims], result.dtype
            )

        state = self._counting(self._with_varying(size), self._counts(trips))
        return [*map(ranked, state, results)]

    def stacked(self, spec: Spec, trips: Dim, axis: int = 0) -> Spec:
        """The Spec of one of the body's outputs, stacked over all passes."""
        node, scope = self._node, self._outcome.scope
        if spec.dims is None:
            return Spec.unranked(spec.dtype)
        # After no pass at all, a runtime makes the other dims up.
        has_run = not spec.dims or node.ctx.assume(at_least(trips, 1), "the loop runs")
        origin = "a size of what the loop stacks"
        shape = [d if has_run and not scope.owns(d) else node.fresh(origin) for d in spec.dims]
        shape.insert(node.ctx.axis(axis, spec.rank + 1), trips)
        check_shape(shape)
        return Spec.of(shape, spec.dtype)


def _carried(spec: Spec) -> Spec:
    """`spec` without the details that are not tracked in a loop's state."""
    if isinstance(spec, SequenceSpec):
        return UNKNOWN if spec.is_optional else SequenceSpec.holding(spec.length, spec.any_item)
    return spec if has_sizes(spec) or spec.dtype == "bool" else bare(spec)


def _only(spec: Spec) -> Dim:
    assert spec.values
    return spec.values[0]


def _sizes(spec: Spec) -> tuple[Dim, ...]:
    """The sizes that a loop may change: a tensor's dims, or a sequence's length."""
    return (spec.length,) if isinstance(spec, SequenceSpec) else spec.dims or ()


def _with_sizes(spec: Spec, sizes: Sequence[Dim]) -> Spec:
    if isinstance(spec, SequenceSpec):
        return SequenceSpec.holding(sizes[0], spec.any_item)
    return Spec.of(sizes, spec.dtype)
