"""Symbolic sizes and conditions on them."""

from opwire_ops.symbolic.conditions import (
    Condition,
    Formula,
    all_of,
    any_of,
    at_least,
    compatible,
    equal,
)
from opwire_ops.symbolic.dims import Dim, Expr, broadcast, maximum, minimum, substitute, symbol
from opwire_ops.symbolic.parser import as_dim, parse_condition, parse_dim

__all__ = [
    "Condition",
    "Dim",
    "Expr",
    "Formula",
    "all_of",
    "any_of",
    "as_dim",
    "at_least",
    "broadcast",
    "compatible",
    "equal",
    "maximum",
    "minimum",
    "parse_condition",
    "parse_dim",
    "substitute",
    "symbol",
]
