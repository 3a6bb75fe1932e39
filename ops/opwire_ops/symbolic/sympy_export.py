"""Sizes and conditions as sympy objects. Imported on first use, since sympy loads slowly."""

import operator
from collections.abc import Callable
from typing import Any

import sympy

from opwire_ops.symbolic import postfix
from opwire_ops.symbolic.conditions import Formula
from opwire_ops.symbolic.dims import Dim

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "negate": operator.neg,
    "//": lambda a, b: sympy.floor(a / b),
    "%": sympy.Mod,
    "min": sympy.Min,
    "max": sympy.Max,
    "broadcast": lambda a, b: sympy.Piecewise((b, sympy.Eq(a, 1)), (a, True)),
    "==": sympy.Eq,
    "!=": sympy.Ne,
    ">=": sympy.Ge,
    "<=": sympy.Le,
    "and": sympy.And,
    "or": sympy.Or,
}


def _leaf(step: int | str) -> Any:
    if isinstance(step, int):
        return sympy.Integer(step)
    return sympy.Symbol(step, integer=True, nonnegative=True)


def to_sympy(value: Dim | Formula) -> Any:
    return postfix.fold(postfix.to_steps(value), _leaf, lambda name, *xs: _OPERATORS[name](*xs))
