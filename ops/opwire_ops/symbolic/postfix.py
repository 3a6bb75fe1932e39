"""Sizes and conditions as flat postfix programs: the form behind text, the wire and sympy."""

import keyword
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from opwire_ops.dtypes import INT64_MAX, INT64_MIN
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.symbolic import conditions, dims
from opwire_ops.symbolic.conditions import Comparison, Formula, Junction
from opwire_ops.symbolic.dims import Dim, Expr

T = TypeVar("T")

FUNCTIONS = ("min", "max", "broadcast")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
PRECEDENCE = {
    "or": 1,
    "and": 2,
    **dict.fromkeys(COMPARISONS, 3),
    **dict.fromkeys(("+", "-"), 4),
    **dict.fromkeys(("*", "//", "%"), 5),
    "negate": 6,
}
MAX_STEPS = 2 * dims.MAX_LENGTH
_TIGHTEST = 7


class Operator(NamedTuple):
    """Takes two values off the stack (``negate``: one) and puts back the result."""

    name: str


# An int puts itself on the stack, and a str the symbol of that name.
Step = int | str | Operator


def _chain(name: str, operands: Iterable[Dim | Formula]) -> Iterator[Step]:
    for position, operand in enumerate(operands):
        yield from to_steps(operand)
        if position:
            yield Operator(name)


def _term(monomial: dims.Monomial, coefficient: int) -> Iterator[Step]:
    started = coefficient != 1 or not monomial
    if started:
        yield coefficient
    for atom in monomial:
        yield from [atom.name] if atom.name else _chain(atom.operator, atom.operands)
        if started:
            yield Operator("*")
        started = True


def to_steps(value: Dim | Formula) -> Iterator[Step]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, Expr):
        terms = [*value.terms.items(), *([((), value.constant)] if value.constant else [])]
        # Lead with a positive term, to get 5 - N and not -N + 5.
        monomial, c = terms.pop(next((i for i, (_, c) in enumerate(terms) if c > 0), 0))
        yield from [*_term(monomial, 1), Operator("negate")] if c == -1 else _term(monomial, c)
        for monomial, c in terms:
            yield from _term(monomial, abs(c))
            yield Operator("+" if c > 0 else "-")
    elif isinstance(value, Junction):
        yield from _chain(value.operator, value.parts)
    else:
        assert isinstance(value, Comparison)
        difference = value.difference
        left = dims.map_coefficients(difference - difference.constant, lambda c: max(c, 0))
        if left == 0:
            yield from _chain("<=", [difference.constant - difference, difference.constant])
        else:
            yield from _chain(value.operator, [left, left - difference])


def fold(steps: Iterable[Step], leaf: Callable[[int | str], T], apply: Callable[..., T]) -> T:
    """Run a postfix program, calling `apply` with an operator's name and its operands."""
    stack: list[T] = []
    for step in steps:
        if not isinstance(step, Operator):
            stack.append(leaf(step))
            continue
        count = 1 if step.name == "negate" else 2
        if len(stack) < count:
            raise InvalidArgument(f"operator {step.name} lacks an operand.", "BAD_EXPRESSION")
        stack[-count:] = [apply(step.name, *stack[-count:])]
    if len(stack) != 1:
        raise InvalidArgument(
            f"an expression must leave one value, not {len(stack)}.", "BAD_EXPRESSION"
        )
    return stack[0]


def to_text(value: Dim | Formula) -> str:
    def wrapped(operand: tuple[str, str], precedence: int) -> str:
        text, outermost = operand
        return f"({text})" if PRECEDENCE.get(outermost, _TIGHTEST) < precedence else text

    def apply(name: str, *operands: tuple[str, str]) -> tuple[str, str]:
        if name == "negate":
            return f"-{wrapped(operands[0], _TIGHTEST)}", name
        left, right = operands
        if name in FUNCTIONS:
            # Python's min and max take any number of sizes; a reader's broadcast may take two.
            if left[1] == name != "broadcast":
                return f"{left[0][:-1]}, {right[0]})", name
            return f"{name}({left[0]}, {right[0]})", name
        level = PRECEDENCE[name]
        clarify = level == PRECEDENCE["*"] and (name, left[1]) != ("*", "*")
        return f"{wrapped(left, level + clarify)} {name} {wrapped(right, level + 1)}", name

    return fold(to_steps(value), lambda step: (str(step), ""), apply)[0]


_ON_SIZES: dict[str, Callable[..., Dim | Formula]] = {
    **dims.OPERATIONS,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "negate": operator.neg,
    "==": conditions.equal,
    "!=": conditions.unequal,
    ">=": conditions.at_least,
    ">": lambda a, b: conditions.at_least(a, b + 1),
    "<=": lambda a, b: conditions.at_least(b, a),
    "<": lambda a, b: conditions.at_least(b, a + 1),
}
_ON_CONDITIONS: dict[str, Callable[..., bool | Formula]] = {
    "and": conditions.all_of,
    "or": conditions.any_of,
}


def _checked(value: Dim | Formula) -> Dim | Formula:
    if isinstance(value, int) and not INT64_MIN <= value <= INT64_MAX:
        raise dims.TooComplex
    return value


def _leaf(step: int | str) -> Dim | Formula:
    if isinstance(step, int):
        return _checked(step)
    if not step.isidentifier() or keyword.iskeyword(step) or step in FUNCTIONS:
        raise InvalidArgument(
            f"{quote(step)} cannot name a size. Use an identifier that is not a Python keyword, "
            "min, max or broadcast.",
            "BAD_EXPRESSION",
        )
    return dims.symbol(step)


def _apply(name: str, *operands: Dim | Formula) -> Dim | Formula:
    logical = name in _ON_CONDITIONS
    if any(isinstance(operand, bool | Formula) != logical for operand in operands):
        needs = "conditions" if logical else "sizes"
        raise InvalidArgument(f"{name!r} applies only to {needs}.", "BAD_EXPRESSION")
    return _checked((_ON_CONDITIONS[name] if logical else _ON_SIZES[name])(*operands))


def _build(steps: Sequence[Step]) -> Dim | Formula:
    if len(steps) > MAX_STEPS:
        raise dims.TooComplex
    return fold(steps, _leaf, _apply)


def build_dim(steps: Sequence[Step]) -> Dim:
    value = _build(steps)
    if isinstance(value, bool | Formula):
        raise InvalidArgument("a condition stands where a size is needed.", "BAD_EXPRESSION")
    return value


def build_condition(steps: Sequence[Step]) -> conditions.Condition:
    value = _build(steps)
    if not isinstance(value, bool | Formula):
        raise InvalidArgument("a size stands where a condition is needed.", "BAD_EXPRESSION")
    return value
