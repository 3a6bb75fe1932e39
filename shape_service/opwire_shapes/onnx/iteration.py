"""Finds the Specs that hold on every pass through a loop's body."""

from collections.abc import Callable, Sequence

from opwire_ops.spec import Spec, check_shape
from opwire_ops.symbolic import Condition, Dim, at_least
from opwire_ops.symbolic.dims import is_total
from opwire_shapes.cells import select
from opwire_shapes.onnx.subgraphs import Body, Visit, merged
from opwire_shapes.tensors import UNKNOWN, Series, bare, has_sizes

_Slot = tuple[int, int]  # A carried value's position, and one of its axes.


class Iteration:
    """Repeats the body until what it gives back is covered by what it was given.

    A dim that changes becomes a symbol. If the body then adds a fixed amount to that symbol, the
    final size follows from the number of passes.

    Attributes:
        results: The body's outputs, or None if it cannot run.
    """

    def __init__(
        self,
        visit: Visit,
        body: Body,
        state: Sequence[Spec],
        feed: Callable[[Sequence[Spec]], Sequence[Spec]],
        runs: Condition | None,
    ) -> None:
        self._visit, self._state = visit, [*map(_carried, state)]
        self._varying: dict[_Slot, Dim] = {}
        while True:
            self._outcome = visit.run(body, runs, lambda: feed(self._generalise()))
            self.results = self._outcome.specs
            if self.results is None or not self._widen(self.results):
                break
        visit.export(self._outcome, runs)

    def _generalise(self) -> list[Spec]:
        self._varying = {slot: self._visit.fresh("a size in a loop") for slot in self._varying}
        return self._with_varying(lambda slot, _: self._varying[slot])

    def _with_varying(self, size: Callable[[_Slot, Dim], Dim]) -> list[Spec]:
        """The state, with `size` of each slot that varies and of its first value."""
        found = []
        for n, spec in enumerate(self._state):
            old = _sizes(spec)
            new = tuple(
                size((n, k), d) if (n, k) in self._varying else d for k, d in enumerate(old)
            )
            found.append(spec if new == old else _with_sizes(spec, new))
        return found

    def _widen(self, results: Sequence[Spec]) -> bool:
        """Cover what a pass gave back. False if that was covered already."""
        before, facts = (list(self._state), len(self._varying)), self._visit.ctx.facts
        with facts.supposing(self._outcome.needs()):
            for n, (state, result) in enumerate(zip(self._state, results)):
                for k, (first, last) in enumerate(zip(_sizes(state), _sizes(result))):
                    if last not in (first, facts.resolve(first)):
                        self._varying.setdefault((n, k), first)
                wider = merged(state, result, [self._outcome.scope], lambda first, _: first)
                is_resized = any((n, k) in self._varying for k in range(len(_sizes(wider))))
                self._state[n] = bare(wider) if is_resized else wider
        return before != (self._state, len(self._varying))

    def final(self, trips: Dim) -> list[Spec]:
        """The state after `trips` passes."""
        visit, scope, results = self._visit, self._outcome.scope, self.results or []

        def size(slot: _Slot, first: Dim) -> Dim:
            last = _sizes(results[slot[0]])[slot[1]]
            if is_total(last) and not scope.owns(growth := last - self._varying[slot]):
                return first + trips * growth
            if is_total(last) and not scope.owns(last):
                return select(visit.ctx, at_least(trips, 1), last, first)
            return visit.fresh("a size that the loop changes")

        return self._with_varying(size)

    def stacked(self, spec: Spec, trips: Dim, axis: int = 0) -> Spec:
        """One of the body's outputs, from every pass."""
        visit, scope = self._visit, self._outcome.scope
        if spec.dims is None:
            return Spec.unranked(spec.dtype)
        # After no pass at all, a runtime makes the other dims up.
        has_run = not spec.dims or visit.ctx.assume(at_least(trips, 1), "the loop runs")
        origin = "a size of what the loop stacks"
        shape = [d if has_run and not scope.owns(d) else visit.fresh(origin) for d in spec.dims]
        shape.insert(visit.ctx.axis(axis, spec.rank + 1), trips)
        check_shape(shape)
        return Spec.of(shape, spec.dtype)


def _carried(spec: Spec) -> Spec:
    """Less what a loop's state cannot keep."""
    if isinstance(spec, Series):
        return UNKNOWN if spec.is_optional else Series.holding(spec.length, spec.element)
    return spec if has_sizes(spec) or spec.dtype == "bool" else bare(spec)


def _sizes(spec: Spec) -> tuple[Dim, ...]:
    """Those that a loop may change."""
    return (spec.length,) if isinstance(spec, Series) else spec.dims or ()


def _with_sizes(spec: Spec, sizes: Sequence[Dim]) -> Spec:
    if isinstance(spec, Series):
        return Series.holding(sizes[0], spec.element)
    return Spec.of(sizes, spec.dtype)
