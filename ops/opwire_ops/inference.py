"""What shape inference finds, and the ledger in which rules record it."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opwire_ops.errors import InvalidArgument
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, Expr, Formula, symbol
from opwire_ops.symbolic.conditions import parts_of
from opwire_ops.symbolic.facts import Facts


@dataclass(frozen=True)
class Constraint:
    """A condition that the inputs must meet. ``str()`` gives it as a Python expression.

    Attributes:
        node: The node that needs it, or "" if the inputs' own dims do.
        reason: Why, in words.
    """

    condition: Formula
    node: str
    reason: str

    def holds(self, binding: Mapping[str, int]) -> bool:
        """Whether the condition is met when each symbol has the value in `binding`."""
        result = self.condition.substitute(binding)
        if isinstance(result, Formula):
            raise InvalidArgument(f"{self} needs values for the symbols in {result}.")
        return result

    def to_sympy(self) -> Any:
        """The condition as a sympy relation."""
        from opwire_ops.symbolic.sympy_export import to_sympy

        return to_sympy(self.condition)

    def __str__(self) -> str:
        return str(self.condition)


@dataclass(frozen=True)
class Symbol:
    """A name that appears in dims. ``str()`` gives the name.

    Attributes:
        lower: Its least value.
        upper: Its greatest value, or None if there is no limit.
        origin: What it measures, in words.
        node: The node whose data decides it, or "" for one of the caller's names.
    """

    name: str
    lower: Dim
    upper: Dim | None
    origin: str
    node: str = ""

    @property
    def data_dependent(self) -> bool:
        return bool(self.node)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Inference:
    """The shapes of a computation.

    Attributes:
        outputs: A Spec for each output.
        values: A Spec for each named value, inputs included.
        constraints: All that the inputs must satisfy. The shapes hold wherever these do.
        symbols: Every name in use, with its bounds and origin.
        diagnostics: Remarks on anything that was left unknown.
    """

    outputs: list[Spec]
    values: dict[str, Spec]
    constraints: list[Constraint]
    symbols: list[Symbol]
    diagnostics: list[str]


class Ledger:
    """Collects constraints and symbols across the nodes of one graph."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.constraints: list[Constraint] = []
        self.symbols: dict[str, Symbol] = {}
        self.facts = Facts()
        self._numbers = numbers or itertools.count()
        self._recorded: set[Formula] = set()

    def admit(self, condition: Condition, node: str, reason: str) -> bool:
        """Record `condition` unless it is known already. False if it cannot hold."""
        if isinstance(condition, bool):
            return condition
        for part in parts_of(condition, "and"):
            verdict = True if part in self._recorded else self.facts.decide(part)
            if verdict is False:
                return False
            if verdict is None:
                self.constraints.append(Constraint(part, node, reason))
                self._recorded.add(part)
                self.facts.learn(part)
        return True

    def fresh(self, lower: Dim, upper: Dim | None, origin: str, node: str) -> Expr:
        """A new symbol for a size that depends on data."""
        name = next(name for n in self._numbers if (name := f"u{n}") not in self.symbols)
        self.symbols[name] = Symbol(name, lower, upper, origin, node)
        self.facts.bound(name, lower, upper)
        return symbol(name)
