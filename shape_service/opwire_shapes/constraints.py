"""Makes a list of constraints short, and finds out if nothing can meet them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opwire_ops.errors import ShapeError
from opwire_ops.inference import Constraint, Symbol
from opwire_ops.symbolic import Condition, Expr, Formula, dims
from opwire_ops.symbolic.conditions import Junction, parts_of
from opwire_ops.symbolic.facts import Facts
from opwire_ops.symbolic.simplifier import length
from opwire_shapes import algebra
from opwire_shapes.explain import causes
from opwire_shapes.limits import Budget

_MAX_CASES = 64


def facts_for(symbols: Iterable[Symbol]) -> Facts:
    """Facts that know the names, but not their bounds."""
    facts = Facts(algebra.roots)
    for symbol in symbols:
        facts.bound(symbol.name, 0, None) if symbol.data_dependent else facts.declare(symbol.name)
    return facts


def _is_partial(condition: Formula) -> bool:
    """Whether it has a value only where other constraints hold."""
    return any(
        atom.operator == "broadcast"
        or (atom.operator in ("//", "%") and type(atom.operands[1]) is Expr)
        for comparison in condition.comparisons()
        for atom in dims.atoms(comparison.difference)
    )


def complexity(condition: Formula) -> tuple[bool, int]:
    size = sum(
        length(each.difference - each.difference.constant) for each in condition.comparisons()
    )
    return isinstance(condition, Junction), size


def _never(constraint: Constraint, others: Sequence[Constraint]) -> ShapeError:
    rest = [other for other in others if other is not constraint]
    return ShapeError(
        f"{constraint.node or 'inputs'}: {constraint.reason} ({constraint}), which cannot hold "
        f"together with the rest. {causes(constraint.condition.symbols, rest)}",
        node=constraint.node,
    )


def shortened(
    constraints: Sequence[Constraint], given: Sequence[Constraint], facts: Facts, budget: Budget
) -> list[Constraint]:
    """Constraints that say the same where `given` holds, less those that follow from the rest.

    Each was already reduced by those before it, so here the later and plainer ones go first.
    """
    for fact in given:
        facts.learn(fact.condition)
    partial = [_is_partial(each.condition) for each in constraints]

    def turn(n: int) -> tuple[object, ...]:
        each = constraints[n]
        return (True, n) if partial[n] else (False, each.assumed, complexity(each.condition), -n)

    kept: list[tuple[int, Constraint]] = []
    for n in sorted(range(len(constraints)), key=turn):
        budget.check()
        each = constraints[n]
        # What is required must not be dropped for the sake of what is only assumed.
        plain = each.condition if partial[n] else facts.reduce(each.condition)
        if not facts.learn(each.condition):
            raise _never(each, [*given, *constraints])
        if isinstance(plain, Formula):
            kept += [(n, replace(each, condition=part)) for part in parts_of(plain, "and")]
    return [each for _, each in sorted(kept, key=lambda pair: (partial[pair[0]], pair[0]))]


def is_impossible(facts: Facts, conditions: Sequence[Condition], budget: Budget) -> bool:
    """Whether every way to choose among the conditions' alternatives ends in a conflict."""
    cases = iter(range(_MAX_CASES))

    def fails(start: int) -> bool:
        for n in range(start, len(conditions)):
            condition = conditions[n]
            parts = parts_of(condition, "or") if isinstance(condition, Formula) else (condition,)
            if len(parts) > 1 and not any(facts.decide(part) for part in parts):
                return all(fails_with(part, n + 1) for part in parts)
        return False

    def fails_with(part: Condition, start: int) -> bool:
        budget.check()
        if next(cases, None) is None:
            return False
        with facts.supposing(part) as is_possible:
            return not is_possible or fails(start)

    return fails(0)


def refuse_if_impossible(facts: Facts, constraints: Sequence[Constraint], budget: Budget) -> None:
    """`facts` has learnt the constraints, but has not tried their alternatives together."""
    choices = [each for each in constraints if isinstance(each.condition, Junction)]
    if choices and is_impossible(facts, [each.condition for each in choices], budget):
        raise _never(choices[-1], constraints)
