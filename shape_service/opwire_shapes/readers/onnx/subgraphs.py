"""Inference in a node's subgraphs, whose constraints apply only when the subgraph runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opwire_ops import dtypes
from opwire_ops.errors import ShapeError
from opwire_ops.inference import Constraint
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, Formula, all_of, any_of
from opwire_ops.symbolic.conditions import negated
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element, is_dim
from opwire_shapes.contents.tensors import (
    UNKNOWN,
    VARIES,
    OneElement,
    SequenceSpec,
    common,
    elements_of,
    is_one_element,
    with_elements,
)
from opwire_shapes.engine.values import Step, Value
from opwire_shapes.engine.walk import Walk
from opwire_shapes.solver.graph_constraints import Scope


class Body(NamedTuple):
    """A subgraph, the ranks that it declares for its inputs, and the dtypes for its outputs.

    Attributes:
        forget: Drops the record of its last run.
    """

    run: Callable[[Sequence[Spec]], list[Value]]
    forget: Callable[[], object]
    ranks: Sequence[int | None]
    dtypes: Sequence[str]


@dataclass
class SubgraphResult:
    """One pass over a subgraph. `specs` is None if it cannot run, and `error` may say why."""

    scope: Scope
    specs: list[Spec] | None = None
    error: ShapeError | None = None

    def constraints(self) -> list[Constraint]:
        """The subgraph's constraints that use none of its local symbols."""
        return [each for each in self.scope.constraints if is_outer(each.condition, self.scope)]

    def needs(self) -> Condition:
        return all_of(*(each.condition for each in self.constraints() if not each.assumed))


class ControlFlowNode:
    """A node that has subgraphs.

    A `runs` condition says when one of them runs. It is None where the data decides that.
    """

    def __init__(self, walk: Walk, step: Step, outputs: int) -> None:
        self.walk, self.step, self.outputs = walk, step, outputs
        self.inputs = [walk.simplified(value.spec) if value else None for value in step.inputs]
        named = {
            value.name: spec for value, spec in zip(step.inputs, self.inputs) if value and spec
        }
        self.ctx = Context(step.node, named, walk.solver)

    def fresh(self, origin: str, lower: Dim = 0, upper: Dim | None = None) -> Dim:
        return self.walk.solver.unrelated(lower, upper, origin, self.step.node)

    def condition(self, tensor: Spec) -> Condition | None:
        elem = self.ctx.element(tensor, "the condition")
        return self.ctx.facts.reduce(elem) if isinstance(elem, bool | Formula) else None

    def run(
        self, body: Body, runs: Condition | None, inputs: Callable[[], Sequence[Spec]] = tuple
    ) -> SubgraphResult:
        body.forget()
        with self.walk.scope(True if runs is None else runs) as scope:
            if not scope.is_possible:
                return SubgraphResult(scope)
            try:
                specs = [self.walk.simplified(value.spec) for value in body.run(inputs())]
                return SubgraphResult(scope, specs)
            except ShapeError as error:
                if any(each.assumed for each in scope.constraints):
                    raise  # The assumption may be at fault, so inference starts over without it.
                return SubgraphResult(scope, error=error)

    def export(self, outcome: SubgraphResult, runs: Condition | None) -> None:
        """Add a subgraph's constraints to the outer graph. If it failed, require it not to run."""
        solver, skipped = self.walk.solver, False if runs is None else negated(runs)
        if error := outcome.error:
            if runs is None:
                self.walk.add_diagnostic(f"{self.step}: a subgraph of it can never run: {error}")
            elif not solver.admit(skipped, self.step.node, "its subgraph cannot run"):
                raise error
            return
        for each in outcome.constraints():
            if each.assumed or runs is not None:
                record = solver.assume if each.assumed else solver.admit
                if not record(any_of(skipped, each.condition), each.node, each.reason):
                    message = f"{each.node}: {each.reason} ({each}), which cannot hold."
                    raise ShapeError(message, node=each.node)


def is_outer(elem: Element, *scopes: Scope) -> bool:
    """Whether `elem` means the same outside these subgraphs: it uses none of their symbols."""
    if isinstance(elem, Formula):
        return all(scope.symbols.isdisjoint(elem.symbols) for scope in scopes)
    return isinstance(elem, float) or (is_dim(elem) and not any(s.owns(elem) for s in scopes))


def merged(
    a: Spec,
    b: Spec,
    scopes: Sequence[Scope],
    size: Callable[[Dim, Dim], Dim],
    chosen: Callable[[Dim, Dim], Dim | None] = lambda a, b: None,
) -> Spec:
    """A Spec that covers both. `size` joins two dims, and `chosen` two integers that differ."""
    if (
        isinstance(a, SequenceSpec)
        and isinstance(b, SequenceSpec)
        and not (a.is_optional or b.is_optional)
    ):
        if (any_item := common(a.any_item, b.any_item)) and any_item.dims:
            sizes = (dim if is_outer(dim, *scopes) else VARIES for dim in any_item.dims)
            any_item = Spec.of(sizes, any_item.dtype)
        return SequenceSpec.holding(size(a.length, b.length), any_item)
    dtype = b.dtype if a.dtype == dtypes.UNKNOWN else a.dtype
    if a.dims is None or b.dims is None or a.rank != b.rank:
        if is_one_element(a) and is_one_element(b):
            return OneElement.unranked(dtype)
        return UNKNOWN if SequenceSpec in (type(a), type(b)) else Spec.unranked(dtype)
    shape = tuple(size(x, y) for x, y in zip(a.dims, b.dims))
    left, right = elements_of(a), elements_of(b)
    if left is None or right is None or not a.dims == b.dims == shape:
        return Spec.of(shape, dtype)

    def elem(x: Element, y: Element) -> Element:
        if x == y and is_outer(x, *scopes):
            return x
        return chosen(x, y) if dtype in dtypes.INDEX and is_dim(x) and is_dim(y) else None

    return with_elements(shape, dtype, map(elem, left, right))
