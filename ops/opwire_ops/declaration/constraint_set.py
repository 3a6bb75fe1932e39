"""The set in which shape rules record constraints and new symbols."""

import itertools
from collections.abc import Iterator

from opwire_ops.inference import Constraint, Symbol
from opwire_ops.symbolic import Condition, Dim, Expr, broadcast, symbol
from opwire_ops.symbolic.conditions import parts_of
from opwire_ops.symbolic.dims import exact_quotient
from opwire_ops.symbolic.facts import Facts


class ConstraintSet:
    """Collects constraints and symbols across the nodes of one graph."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.constraints: list[Constraint] = []
        self.symbols: dict[str, Symbol] = {}
        self._numbers = numbers or itertools.count()
        self._facts: Facts | None = None

    @property
    def facts(self) -> Facts:
        """What the constraints imply. Created on first use, since fixed sizes need none."""
        if self._facts is None:
            self._facts = Facts()
        return self._facts

    def declare(self, caller_symbol: Symbol) -> None:
        self.symbols.setdefault(caller_symbol.name, caller_symbol)
        self.facts.declare(caller_symbol.name)

    def admit(self, condition: Condition, node: str, reason: str, assumed: bool = False) -> bool:
        """Record `condition` unless it is known already. False if it cannot hold."""
        if isinstance(condition, bool):
            return condition
        plain = self.facts.reduce(condition)
        if isinstance(plain, bool) or not self.facts.learn(condition):
            return plain is True
        self.constraints += [Constraint(p, node, reason, assumed) for p in parts_of(plain, "and")]
        return True

    def count_true(self, mask: int, total: Dim, origin: str, node: str) -> Dim:
        """The number of true elements, out of `total`, in the input at position `mask`."""
        return self.fresh(0, total, origin, node)

    def broadcast(self, a: Dim, b: Dim, node: str) -> Dim:
        """The size that two compatible ones broadcast to."""
        return broadcast(a, b)

    def quotient(self, a: Dim, b: Dim) -> Dim:
        exact = exact_quotient(a, b)
        return a // b if exact is None else exact

    def fresh(self, lower: Dim, upper: Dim | None, origin: str, node: str) -> Expr:
        """A new symbol for a size that depends on data."""
        name = next(name for n in self._numbers if (name := f"u{n}") not in self.symbols)
        self.symbols[name] = Symbol(name, lower, upper, origin, node)
        self.facts.bound(name, lower, upper)
        return symbol(name)
