"""Runs each node's shape rule in turn, and gathers what the rules record."""

from collections.abc import Iterator, Mapping

from opwire_ops.errors import ShapeError
from opwire_ops.graph import Graph
from opwire_ops.inference import Constraint, Inference, Ledger, Symbol
from opwire_ops.op import find_op
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Expr, at_least
from opwire_ops.symbolic.conditions import defined, parts_of
from opwire_ops.symbolic.facts import Facts

_MAX_CROSS_CHECKED = 32  # Checking constraints against each other takes quadratic time.


def infer_graph(graph: Graph) -> Inference:
    """The Spec of every value in `graph`, and the constraints under which they hold."""
    ledger = Ledger()
    _admit_callers_sizes(graph, ledger)
    values = dict(graph.inputs)
    for node in graph.nodes:
        op = find_op(node.op)
        with op.blamed(node.name):
            inputs = op.bind_inputs([values.get(name) for name in node.inputs])
            outputs = op.infer(inputs, op.bind_attrs(node.attrs), ledger, node.name)
            node.check_output_count(len(outputs))
        values.update((name, spec) for name, spec in zip(node.outputs, outputs) if name)
    _refuse_contradictions(ledger)
    return Inference(
        outputs=[values[name] for name in graph.outputs],
        values=values,
        constraints=ledger.constraints,
        symbols=list(ledger.symbols.values()),
        diagnostics=[],
    )


def _input_sizes(inputs: Mapping[str, Spec]) -> Iterator[tuple[str, object, bool]]:
    for name, spec in inputs.items():
        for axis, dim in enumerate(spec.dims or ()):
            yield f"axis {axis} of {name}", dim, True
        for position, value in enumerate(spec.values or ()):
            yield f"element {position} of {name}", value, False


def _attribute_sizes(graph: Graph) -> Iterator[tuple[str, object, bool]]:
    for node in graph.nodes:
        op = find_op(node.op)
        with op.blamed(node.name):
            attrs = op.bind_attrs(node.attrs)
        for name, value in attrs.items():
            for item in value if isinstance(value, tuple) else (value,):
                yield f"attribute {name} of {node.name or node.op}", item, False


def _admit_callers_sizes(graph: Graph, ledger: Ledger) -> None:
    """Reserve the caller's names, and require that each expression is a size at all."""
    for place, size, is_dim in (*_input_sizes(graph.inputs), *_attribute_sizes(graph)):
        if not isinstance(size, Expr):
            continue
        for name in size.symbols:
            ledger.symbols.setdefault(name, Symbol(name, 0, None, place))
        conditions = [*defined(size), at_least(size, 0) if is_dim else True]
        for condition in conditions:
            if not ledger.admit(condition, "", f"{place} must be a valid size"):
                raise ShapeError(f"{place} is {size}, which is never a valid size.")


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
