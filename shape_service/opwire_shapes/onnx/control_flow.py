"""If, Loop, Scan and SequenceMap. What a subgraph needs holds only if that subgraph runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opwire_ops import dtypes
from opwire_ops.catalog.indexing import with_dim
from opwire_ops.errors import ShapeError
from opwire_ops.spec import Spec, check_shape
from opwire_ops.symbolic import (
    Condition,
    Dim,
    Formula,
    all_of,
    any_of,
    at_least,
    maximum,
    minimum,
)
from opwire_ops.symbolic.conditions import negated
from opwire_shapes.cells import Unknown, is_dim, select
from opwire_shapes.context import Context
from opwire_shapes.contract import Scope
from opwire_shapes.onnx.decoding import damaged
from opwire_shapes.tensors import UNKNOWN, Series, bare, cells_of, has_sizes, with_cells
from opwire_shapes.values import Step, Value
from opwire_shapes.walk import Walk


class Body(NamedTuple):
    """A subgraph, and the dtypes that it declares for its outputs."""

    run: Callable[[Sequence[Spec]], list[Value]]
    dtypes: Sequence[str]


@dataclass
class _Outcome:
    """One pass over a subgraph. `specs` is None if it cannot run, and `error` says why."""

    scope: Scope
    specs: list[Spec] | None = None
    error: ShapeError | None = None

    def needs(self, assumed: bool) -> Iterator[tuple[Formula, str, str]]:
        for each in self.scope.constraints:
            if each.assumed == assumed and self.scope.symbols.isdisjoint(each.condition.symbols):
                yield each.condition, each.node, each.reason


class Visit:
    def __init__(self, walk: Walk, step: Step, outputs: int, opset: int) -> None:
        self.walk, self.step, self.outputs, self.opset = walk, step, outputs, opset
        self.inputs = [value and walk.simplified(value.spec) for value in step.inputs]
        named = {v.name: spec for v, spec in zip(step.inputs, self.inputs) if v and spec}
        self.ctx = Context(step.node, named, walk.contract)

    def fresh(self, origin: str, lower: Dim = 0, upper: Dim | None = None) -> Dim:
        return self.walk.contract.unrelated(lower, upper, origin, self.step.node)

    def run(
        self, body: Body, condition: Condition, inputs: Callable[[], Sequence[Spec]]
    ) -> _Outcome:
        with self.walk.scope(condition) as scope:
            try:
                if not scope.is_possible:
                    return _Outcome(scope)
                return _Outcome(scope, [self.walk.simplified(v.spec) for v in body.run(inputs())])
            except ShapeError as error:
                return _Outcome(scope, error=error)

    def export(self, outcome: _Outcome, runs: Condition | None) -> None:
        """Pass on what a subgraph needed. `runs` says when it runs, if the sizes decide that."""
        contract = self.walk.contract
        for condition, node, reason in outcome.needs(assumed=False) if runs is not None else ():
            if not contract.admit(any_of(negated(runs), condition), node, reason):
                raise ShapeError(f"{node}: {reason} ({condition}), which cannot hold.", node=node)
        for condition, node, reason in outcome.needs(assumed=True):
            unless = False if runs is None else negated(runs)
            if not contract.assume(any_of(unless, condition), node, reason):
                raise ShapeError(f"{node}: it cannot be assumed that {reason}.", node=node)

    def rule_out(self, outcome: _Outcome, runs: Condition | None) -> None:
        if outcome.error is None:
            return
        if runs is None:
            self.walk.remark(f"{self.step}: one of its subgraphs can never run: {outcome.error}")
        elif not self.walk.contract.admit(negated(runs), self.step.node, "its subgraph cannot run"):
            raise outcome.error


def _condition(ctx: Context, spec: Spec) -> Condition | None:
    cell = ctx.cell(spec, "the condition")
    return ctx.facts.reduce(cell) if isinstance(cell, bool | Formula) else None


def _merged(a: Spec, b: Spec, size: Callable[[Dim, Dim], Dim], value: Callable[..., Any]) -> Spec:
    """A Spec that covers both, given what to do with each pair of dims and of cells."""
    if isinstance(a, Series) and isinstance(b, Series) and not (a.is_optional or b.is_optional):
        element = a.element or b.element
        if element:
            # Items may differ from one another, so only what they all have is kept.
            ones = [bare(each) for each in (a.element, b.element) if each]
            is_same = all(
                each.dims is not None and value(each.dims, ones[0].dims, True) for each in ones
            )
            element = ones[0] if is_same else Spec.unranked(element.dtype)
        return Series.holding(size(a.length, b.length), element)
    dtype = b.dtype if a.dtype == dtypes.UNKNOWN else a.dtype
    if a.dims is None or b.dims is None or a.rank != b.rank:
        return UNKNOWN if Series in (type(a), type(b)) else Spec.unranked(dtype)
    shape = [size(x, y) for x, y in zip(a.dims, b.dims)]
    left, right = cells_of(a), cells_of(b)
    if left is None or right is None or not (a.dims == b.dims == tuple(shape)):
        return Spec.of(shape, dtype)
    return with_cells(shape, dtype, [value(x, y, False) for x, y in zip(left, right)])


def _is_outer(cell: object, *scopes: Scope) -> bool:
    """Whether a cell, or a tuple of dims, means the same outside of the subgraphs."""
    if isinstance(cell, tuple):
        return all(_is_outer(each, *scopes) for each in cell)
    if isinstance(cell, Formula):
        return all(scope.symbols.isdisjoint(cell.symbols) for scope in scopes)
    return isinstance(cell, float) or (is_dim(cell) and not any(s.owns(cell) for s in scopes))


def if_(visit: Visit, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    ctx, bodies = visit.ctx, (attrs["then_branch"], attrs["else_branch"])
    if any(len(body.dtypes) != visit.outputs for body in bodies):
        raise damaged("each branch must have as many outputs as the node")
    condition = _condition(ctx, visit.inputs[0] or UNKNOWN)
    if isinstance(condition, bool):
        return [value.spec for value in bodies[not condition].run(())]
    runs = (None, None) if condition is None else (condition, negated(condition))
    outcomes = [visit.run(b, True if r is None else r, tuple) for b, r in zip(bodies, runs)]
    for side, outcome in enumerate(outcomes):
        if outcome.specs is None:  # Then the other one must run.
            visit.rule_out(outcome, runs[side])
            return [value.spec for value in bodies[not side].run(())]
    for outcome, when in zip(outcomes, runs):
        visit.export(outcome, when)
    if condition is None:
        either = (all_of(*(c for c, _, _ in each.needs(assumed=False))) for each in outcomes)
        ctx.require(any_of(*either), "one of its branches must be able to run")
    scopes = [outcome.scope for outcome in outcomes]

    def chosen(a: Dim, b: Dim) -> Dim | None:
        if not _is_outer((a, b), *scopes) or (condition is None and a != b):
            return None
        return a if condition is None else select(ctx, condition, a, b)

    def size(a: Dim, b: Dim) -> Dim:
        if (exact := chosen(a, b)) is not None:
            return exact
        origin = "a size that depends on the branch"
        if not _is_outer((a, b), *scopes):
            return visit.fresh(origin)
        return visit.fresh(origin, maximum(0, minimum(a, b)), maximum(a, b, 0))

    def value(a: Any, b: Any, must_match: bool) -> Any:
        if must_match:
            return a == b and _is_outer(a, *scopes)
        if type(a) is not bool and is_dim(a) and is_dim(b):
            return chosen(a, b)
        return a if a == b and _is_outer(a, *scopes) else None

    pairs = zip(outcomes[0].specs or (), outcomes[1].specs or ())
    merged = [_merged(a, b, size, value) for a, b in pairs]
    if any(spec.dims is None and spec.dtype != dtypes.UNKNOWN for spec in merged):
        visit.walk.remark(f"{visit.step}: the rank of an output depends on the branch.")
    return merged


class _Iteration:
    """Finds Specs that hold on every pass through a body: a fixed point, with steady growth.

    A dim that changes becomes a symbol. If the body then adds a constant to it, it is known.
    """

    def __init__(
        self,
        visit: Visit,
        body: Body,
        state: Sequence[Spec],
        feed: Callable[[Sequence[Spec]], Sequence[Spec]],
        runs: Condition | None,
    ) -> None:
        self._visit, self._state = visit, [*map(_opened, state)]
        self._varying: set[tuple[int, int]] = set()
        while True:
            self._symbols: dict[tuple[int, int], Dim] = {}
            self.outcome = visit.run(
                body, True if runs is None else runs, lambda: feed(self._general())
            )
            if self.outcome.specs is None or not self._widen(self.outcome.specs):
                break

    def _general(self) -> list[Spec]:
        general = []
        for n, spec in enumerate(self._state):
            slots = list(_slots(spec))
            for axis in range(len(slots)):
                if (n, axis) in self._varying:
                    slots[axis] = self._symbols[n, axis] = self._visit.fresh("a size in a loop")
            general.append(spec if tuple(slots) == _slots(spec) else _with_slots(spec, slots))
        self._fed = general
        return general

    def _widen(self, results: Sequence[Spec]) -> bool:
        """Cover what a pass gave back. False if that was covered already."""
        before, scope = (list(self._state), len(self._varying)), self.outcome.scope
        facts = self._visit.ctx.facts
        for n, (fed, result) in enumerate(zip(self._fed, results)):
            if len(_slots(fed)) == len(_slots(result)):
                with facts.supposing(all_of(*(c for c, _, _ in self.outcome.needs(assumed=False)))):
                    pairs = enumerate(zip(_slots(fed), _slots(result)))
                    self._varying.update(
                        (n, k) for k, (a, b) in pairs if facts.resolve(a) != b and a != b
                    )

            def value(a: Any, b: Any, must_match: bool) -> Any:
                is_kept = a == b and _is_outer(a, scope)
                return is_kept if must_match else a if is_kept else None

            state = _merged(self._state[n], result, lambda a, _: a, value)
            is_resized = any((n, k) in self._varying for k in range(len(_slots(state))))
            self._state[n] = bare(state) if is_resized else state
        return before != (self._state, len(self._varying))

    def final(self, trips: Dim) -> list[Spec]:
        visit, scope, found = self._visit, self.outcome.scope, []
        for n, (state, result) in enumerate(zip(self._state, self.outcome.specs or ())):
            slots = list(_slots(state))
            for axis, first in enumerate(slots):
                if (n, axis) not in self._varying:
                    continue
                last = _slots(result)[axis]
                if not scope.owns(growth := last - self._symbols[n, axis]):
                    slots[axis] = first + trips * growth
                elif not scope.owns(last):
                    slots[axis] = select(visit.ctx, at_least(trips, 1), last, first)
                else:
                    slots[axis] = visit.fresh("a size that the loop changes")
            found.append(state if tuple(slots) == _slots(state) else _with_slots(state, slots))
        return found

    def stacked(self, spec: Spec, trips: Dim, axis: int = 0) -> Spec:
        """One of the body's outputs, from every pass."""
        visit, scope = self._visit, self.outcome.scope
        if spec.dims is None:
            return Spec.unranked(spec.dtype)
        # After no pass at all, a runtime makes the other dims up.
        is_known = not spec.dims or visit.ctx.assume(at_least(trips, 1), "the loop runs")
        shape = [
            dim
            if is_known and not scope.owns(dim)
            else visit.fresh("a size of what the loop stacks")
            for dim in spec.dims
        ]
        shape.insert(visit.ctx.axis(axis, spec.rank + 1), trips)
        check_shape(shape)
        return Spec.of(shape, spec.dtype)


def _opened(spec: Spec) -> Spec:
    """Less what a loop's state cannot keep."""
    if isinstance(spec, Series):
        return UNKNOWN if spec.is_optional else Series.holding(spec.length, spec.element)
    return spec if has_sizes(spec) or spec.dtype == "bool" else bare(spec)


def _slots(spec: Spec) -> tuple[Dim, ...]:
    """The sizes that a loop may change."""
    return (spec.length,) if isinstance(spec, Series) else spec.dims or ()


def _with_slots(spec: Spec, slots: Sequence[Dim]) -> Spec:
    if isinstance(spec, Series):
        return Series.holding(slots[0], spec.element)
    return Spec.of(slots, spec.dtype)


def _never_entered(visit: Visit, state: Sequence[Spec], types: Sequence[str]) -> list[Spec]:
    if types:
        visit.walk.remark(f"{visit.step}: its body never runs, so what it stacks has no rank.")
    return [*state, *map(Spec.unranked, types)]


def loop(visit: Visit, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    ctx, body = visit.ctx, attrs["body"]
    count, flag, *rest = visit.inputs
    state = [spec or UNKNOWN for spec in rest]
    if not len(state) <= visit.outputs == len(body.dtypes) - 1:
        raise damaged("the body must give a condition, and then each output of the node")
    cell = count and ctx.cell(count, "the trip count")
    most = None
    if is_dim(cell):
        most = ctx.simplify(maximum(0, cell))
    elif isinstance(cell, Unknown):
        most = ctx.at_least_zero(cell, "the trip count")
    starts = True if flag is None else _condition(ctx, flag)
    is_decided = starts is not None and (count is None or most is not None)
    runs = (
        all_of(
            bool(starts) if isinstance(starts, bool | None) else starts,
            most is None or at_least(most, 1),
        )
        if is_decided
        else None
    )

    def feed(carried: Sequence[Spec]) -> list[Spec]:
        turn = visit.fresh("the number of the pass", upper=None if most is None else most - 1)
        return [with_cells((), "int64", [turn]), *carried]

    # The condition is carried too. It is true whenever the body runs.
    going = with_cells(flag.dims if flag and flag.dims == (1,) else (), "bool", [True])
    passes = _Iteration(
        visit, body, [going, *state], lambda carried: feed([going, *carried[1:]]), runs
    )
    if (results := passes.outcome.specs) is None:
        visit.rule_out(passes.outcome, runs)
        return _never_entered(visit, state, body.dtypes[1 + len(state) :])
    visit.export(passes.outcome, runs)
    if most is not None and starts is not None and cells_of(results[0]) == (True,):
        trips = select(ctx, starts, most, 0)
    else:
        trips = visit.fresh(
            "the number of passes", int(runs is not None and ctx.proves(runs)), most
        )
    stacked = [passes.stacked(spec, trips) for spec in results[1 + len(state) :]]
    return [*passes.final(trips)[1:], *stacked]


def scan(visit: Visit, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    ctx, body, count = visit.ctx, attrs["body"], attrs["num_scan_inputs"]
    inputs = [spec or UNKNOWN for spec in visit.inputs]
    if visit.opset < 9 or any(spec.dims is None for spec in inputs[-count:]):
        if visit.opset < 9:
            visit.walk.remark(f"{visit.step}: the Scan of opset 8 has no shape rule.")
        return [*map(Spec.unranked, body.dtypes), *[UNKNOWN] * visit.outputs][: visit.outputs]
    state, scanned = inputs[:-count], inputs[-count:]
    in_axes = attrs.get("scan_input_axes") or [0] * len(scanned)
    out_axes = attrs.get("scan_output_axes") or [0] * (visit.outputs - len(state))
    is_sound = 0 < count == len(in_axes) <= len(inputs)
    if not (is_sound and len(state) + len(out_axes) == visit.outputs == len(body.dtypes)):
        raise damaged("the numbers of its inputs, outputs and axes do not agree")
    lengths = [x.shape[ctx.axis(axis, x.rank)] for x, axis in zip(scanned, in_axes)]
    trips = lengths[0]
    for length in lengths:
        trips = ctx.equal(trips, length, "the scanned inputs must be equally long")
    slices = [Spec.of(with_dim(x.shape, axis), x.dtype) for x, axis in zip(scanned, in_axes)]
    runs = at_least(trips, 1)
    passes = _Iteration(visit, body, state, lambda carried: [*carried, *slices], runs)
    if (results := passes.outcome.specs) is None:
        visit.rule_out(passes.outcome, runs)
        return _never_entered(visit, state, body.dtypes[len(state) :])
    visit.export(passes.outcome, runs)
    stacked = [passes.stacked(s, trips, axis) for s, axis in zip(results[len(state) :], out_axes)]
    return [*passes.final(trips), *stacked]


def sequence_map(visit: Visit, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    first, body = visit.inputs[0], attrs["body"]
    if not isinstance(first, Series) or len(body.dtypes) != visit.outputs:
        return [UNKNOWN] * visit.outputs
    return [Series.holding(first.length, Spec.unranked(dtype)) for dtype in body.dtypes]


CONTROL_FLOW: dict[str, Callable[[Visit, Mapping[str, Any]], Sequence[Spec]]] = {
    "If": if_,
    "Loop": loop,
    "Scan": scan,
    "SequenceMap": sequence_map,
}
