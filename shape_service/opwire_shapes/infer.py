"""Runs each node's shape rule in turn, and gathers what the rules record."""

from collections.abc import Sequence

from opwire_ops.binding import with_sizes
from opwire_ops.caller_symbols import ledger_for
from opwire_ops.errors import ShapeError
from opwire_ops.graph import Graph
from opwire_ops.inference import Constraint, Inference, Ledger
from opwire_ops.op import find_op
from opwire_ops.symbolic import Condition
from opwire_ops.symbolic.conditions import parts_of
from opwire_ops.symbolic.facts import Facts

_MAX_CROSS_CHECKED = 32  # Checking constraints against each other takes quadratic time.
_ASSUMED = "it is assumed"


def infer_graph(graph: Graph, assume: Sequence[Condition] = ()) -> Inference:
    """The Spec of every value in `graph`, and the constraints under which they hold."""
    ledger = ledger_for(graph)
    for position, condition in enumerate(assume):
        if not ledger.admit(condition, "", _ASSUMED):
            raise ShapeError(f"assumption {position} ({condition}) can never hold.")
    values = dict(graph.inputs)
    for node in graph.nodes:
        op = find_op(node.op)
        with op.blamed(node.name):
            inputs = op.bind_inputs([values.get(name) for name in node.inputs])
            attrs = with_sizes(op.bind_attrs(node.attrs), graph.sizes, values.__getitem__)
            outputs = op.infer(inputs, attrs, ledger, node.name)
            node.check_output_count(len(outputs))
        values.update((name, spec) for name, spec in zip(node.outputs, outputs) if name)
    _refuse_contradictions(ledger)
    return Inference(
        outputs=[values[name] for name in graph.outputs],
        values=values,
        constraints=[each for each in ledger.constraints if each.reason != _ASSUMED],
        symbols=list(ledger.symbols.values()),
        diagnostics=[],
    )


def _refuse_contradictions(ledger: Ledger) -> None:
    """Look at each constraint again, since later ones may have ruled it out."""
    for constraint in ledger.constraints:
        if ledger.facts.decide(constraint.condition) is False or _no_case_fits(constraint, ledger):
            others = " and ".join(f"({c})" for c in ledger.constraints if c is not constraint)
            raise ShapeError(
                f"{constraint.node or 'inputs'}: {constraint.reason} ({constraint}), "
                f"which cannot hold together with {others}.",
                node=constraint.node,
            )


def _no_case_fits(constraint: Constraint, ledger: Ledger) -> bool:
    """Whether each alternative in ``N == 1 or N == 4`` breaks some other constraint."""
    cases = parts_of(constraint.condition, "or")
    if len(cases) == 1 or len(ledger.constraints) > _MAX_CROSS_CHECKED:
        return False
    for case in cases:
        supposed = Facts()
        supposed.learn(case)
        if all(supposed.decide(other.condition) is not False for other in ledger.constraints):
            return False
    return True
