"""The shape rules of If, Loop, Scan and SequenceMap."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, all_of, any_of, at_least, maximum, minimum
from opwire_ops.symbolic.conditions import Comparison, negated, unequal
from opwire_ops.symbolic.dims import is_total
from opwire_shapes.contents.elements import Unknown, is_dim, select
from opwire_shapes.contents.tensors import UNKNOWN, SequenceSpec, elements_of, with_elements
from opwire_shapes.readers.onnx.decoding import malformed
from opwire_shapes.readers.onnx.iteration import LoopAnalysis
from opwire_shapes.readers.onnx.subgraphs import ControlFlowNode, is_outer, merged


def if_(node: ControlFlowNode, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    bodies = (attrs["then_branch"], attrs["else_branch"])
    if any(len(body.dtypes) != node.outputs for body in bodies):
        raise malformed("each branch must have as many outputs as the node")
    condition = node.condition(node.inputs[0] or UNKNOWN)
    if isinstance(condition, bool):
        return [value.spec for value in bodies[not condition].run(())]
    runs = (None, None) if condition is None else (condition, negated(condition))
    first, second = outcomes = [*map(node.run, bodies, runs)]
    if first.specs is None or second.specs is None:
        failed = int(first.specs is not None)
        node.export(outcomes[failed], runs[failed])
        return [value.spec for value in bodies[not failed].run(())]
    pairs = [*zip(first.specs, second.specs)]
    if any(a.dims is not None and b.dims is not None and a.rank != b.rank for a, b in pairs):
        if (usual := _usual_branch(node, condition)) is not None:
            bodies[not usual].forget()
            return [value.spec for value in bodies[usual].run(())]
        node.walk.add_diagnostic(f"{node.step}: the rank of an output depends on the branch.")
    for outcome, when in zip(outcomes, runs):
        node.export(outcome, when)
    if condition is None:
        node.ctx.require(any_of(first.needs(), second.needs()), "one branch must be able to run")
    scopes = (first.scope, second.scope)

    def has_value(dim: Dim) -> bool:
        """Whether `dim` is defined even when its branch does not run."""
        return is_outer(dim, *scopes) and is_total(dim)

    def chosen(a: Dim, b: Dim) -> Dim | None:
        if condition is None or not (has_value(a) and has_value(b)):
            return None
        return select(node.ctx, condition, a, b)

    def size(a: Dim, b: Dim) -> Dim:
        if (exact := a if a == b and is_outer(a, *scopes) else chosen(a, b)) is not None:
            return exact
        origin = "a size that depends on the branch"
        if has_value(a) and has_value(b):
            return node.fresh(origin, maximum(0, minimum(a, b)), maximum(0, a, b))
        return node.fresh(origin)

    return [merged(a, b, scopes, size, chosen) for a, b in pairs]


def _usual_branch(node: ControlFlowNode, condition: Condition | None) -> int | None:
    """The branch taken assuming a size is not one special value. PyTorch exports squeeze so."""
    if not isinstance(condition, Comparison) or node.ctx.depends_on_data(condition.difference):
        return None
    for branch, runs in enumerate((condition, negated(condition))):
        is_usual = node.ctx.facts.implies(unequal(condition.difference, 0), runs)
        if is_usual and node.ctx.assume(runs, "the other branch gives another rank"):
            return branch
    return None


def _never_entered(
    node: ControlFlowNode, state: Sequence[Spec], types: Sequence[str]
) -> list[Spec]:
    if types:
        node.walk.add_diagnostic(
            f"{node.step}: its body never runs, so what it stacks has no rank."
        )
    return [*state, *map(Spec.unranked, types)]


def _max_trips(node: ControlFlowNode, count: Spec | None) -> Dim | None:
    elem = node.ctx.element(count, "the trip count") if count else None
    if isinstance(elem, Unknown):
        return node.ctx.at_least_zero(elem, "the trip count")
    return node.ctx.simplify(maximum(0, elem)) if is_dim(elem) else None


def loop(node: ControlFlowNode, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    ctx, body = node.ctx, attrs["body"]
    count, flag, *rest = node.inputs
    state = [spec or UNKNOWN for spec in rest]
    if not len(state) <= node.outputs == len(body.dtypes) - 1:
        raise malformed("the body must give a condition, and then each output of the node")
    if count and count.values == (dtypes.INT64_MAX,):  # This is how a while loop is exported.
        count = None
    most, starts = _max_trips(node, count), node.condition(flag) if flag else True
    runs: Condition | None = None
    if starts is not None and (count is None or most is not None):
        runs = all_of(starts, most is None or at_least(most, 1))
    # The condition is carried too. It is true whenever the body runs.
    # A runtime gives these two the ranks that the body declares.
    index_dims, flag_dims = ((1,) if rank == 1 else () for rank in (*body.ranks, 0, 0)[:2])
    true = with_elements(flag_dims, "bool", [True])
    analysis = LoopAnalysis(
        node,
        body,
        [true, *state],
        lambda index, carried: [with_elements(index_dims, "int64", [index]), true, *carried[1:]],
        runs,
        most,
    )
    if (results := analysis.results) is None:
        return _never_entered(node, state, body.dtypes[1 + len(state) :])
    [continues] = elems if (elems := elements_of(results[0])) and len(elems) == 1 else [None]
    limits = [most] if count else []
    if continues is not True:
        limits.append(analysis.count_until_false(continues))
    if starts is not None and limits and (known := [n for n in limits if n is not None]) == limits:
        trips = select(ctx, starts, ctx.simplify(minimum(*known)), 0)
    else:
        trips = node.fresh("the number of passes", int(runs is not None and ctx.proves(runs)), most)
    stacked = [analysis.stacked(spec, trips) for spec in results[1 + len(state) :]]
    return [*analysis.final(trips)[1:], *stacked]


def scan(node: ControlFlowNode, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    ctx, body, count = node.ctx, attrs["body"], attrs["num_scan_inputs"]
    inputs = [spec or UNKNOWN for spec in node.inputs]
    state, scanned = inputs[:-count], inputs[-count:]
    in_axes = attrs.get("scan_input_axes") or [0] * len(scanned)
    out_axes = attrs.get("scan_output_axes") or [0] * (node.outputs - len(state))
    is_sound = 0 < count == len(in_axes) <= len(inputs)
    if not (is_sound and len(state) + len(out_axes) == node.outputs == len(body.dtypes)):
        raise malformed("the numbers of its inputs, outputs and axes do not agree")
    if any(spec.dims is None for spec in scanned):
        return [*map(Spec.unranked, body.dtypes)]
    trips, *lengths = (x.shape[ctx.axis(axis, x.rank)] for x, axis in zip(scanned, in_axes))
    for length in lengths:
        trips = ctx.equal(trips, length, "the scanned inputs must be equally long")
    slices = [Spec.of(with_dim(x.shape, axis), x.dtype) for x, axis in zip(scanned, in_axes)]
    analysis = LoopAnalysis(
        node, body, state, lambda _, carried: [*carried, *slices], at_least(trips, 1), trips
    )
    if (results := analysis.results) is None:
        return _never_entered(node, state, body.dtypes[len(state) :])
    stacked = [analysis.stacked(s, trips, axis) for s, axis in zip(results[len(state) :], out_axes)]
    return [*analysis.final(trips), *stacked]


def sequence_map(node: ControlFlowNode, attrs: Mapping[str, Any]) -> Sequence[Spec]:
    first, body = node.inputs[0], attrs["body"]
    if not isinstance(first, SequenceSpec) or len(body.dtypes) != node.outputs:
        return [UNKNOWN] * node.outputs
    return [SequenceSpec.holding(first.length, Spec.unranked(dtype)) for dtype in body.dtypes]


CONTROL_FLOW: dict[str, Callable[[ControlFlowNode, Mapping[str, Any]], Sequence[Spec]]] = {
    "If": if_,
    "Loop": loop,
    "Scan": scan,
    "SequenceMap": sequence_map,
}
