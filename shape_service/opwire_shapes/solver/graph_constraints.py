"""The constraint solver for a whole graph, with shared symbols, assumptions and scopes."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.inference import Constraint, Symbol
from opwire_ops.symbolic import Condition, Dim, Expr, Formula, at_least, dims
from opwire_ops.symbolic.conditions import Comparison
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.limits import Budget
from opwire_shapes.solver import algebra


@dataclass
class Scope:
    """The constraints and symbols of a branch or a loop body. None of them holds outside it."""

    is_possible: bool
    constraints: list[Constraint] = field(default_factory=list)
    symbols: set[str] = field(default_factory=set)

    def owns(self, *sizes: object) -> bool:
        return not self.symbols.isdisjoint(dims.symbols_of(*sizes))


def truncate(table: dict[Any, Any], count: int) -> list[Any]:
    """Remove the entries that were added after the first `count`, and give their keys."""
    return [table.popitem()[0] for _ in range(len(table) - count)]


class GraphConstraints(ConstraintSet):
    """A constraint set in which values with the same number, and so data, share their symbols.

    Attributes:
        given: The caller's facts.
        is_unconditional: The shapes must hold wherever a runtime gives an answer.
        complements: Maps the value number of a negated mask to that of the mask.
        learns_of_data: Conditions on sizes that depend on data are taken as true. Nothing can
            check those before a run, and the node that makes such a size must make the true one.
        retired: The symbols of the scopes that have ended, newest first in each.
        is_opaque: The current rule has an input of which nothing is known.
        used_data: The current rule's result depends on its inputs' data, so cannot be cached.
    """

    def __init__(self, budget: Budget, may_assume: bool, is_unconditional: bool = False) -> None:
        super().__init__()
        self._facts = Facts(algebra.roots)
        self.budget, self.is_unconditional = budget, is_unconditional
        self._may_assume = may_assume and not is_unconditional
        self.given: list[Constraint] = []
        self.has_assumed = self.used_data = False
        self.learns_of_data, self.is_opaque = True, False
        self.retired: dict[str, Symbol] = {}
        self.complements: dict[Hashable, Hashable] = {}
        self._shared: dict[Hashable, Expr] = {}
        self._depth = 0
        self._local: set[str] = set()
        self.begin(None, ())

    def begin(self, call: Hashable, inputs: Sequence[Hashable]) -> None:
        """Set the value numbers of the call whose rule runs next, and of its inputs."""
        self._call, self._inputs, self._count = call, inputs, 0
        self.used_data = False

    def shared(
        self, cause: Hashable, lower: Dim, upper: Dim | None, origin: str, node: str
    ) -> Expr:
        """The symbol for `cause`, which is created on first use."""
        self.used_data = True
        if cause not in self._shared:
            self._shared[cause] = size = self.unrelated(lower, upper, origin, node)
            if self.is_opaque:
                self._mark_opaque(size)
        return self._shared[cause]

    def fresh(self, lower: Dim, upper: Dim | None, origin: str, node: str) -> Expr:
        self._count += 1
        return self.shared((self._call, self._count, origin), lower, upper, origin, node)

    def unrelated(self, lower: Dim, upper: Dim | None, origin: str, node: str) -> Expr:
        """A new symbol that is never shared."""
        size = super().fresh(lower, upper, origin, node)
        if self._depth:
            self._local.update(size.symbols)
        return size

    def opaque(self, origin: str, node: str) -> Expr:
        """A new symbol for a size that an op with no rule decides."""
        self._mark_opaque(size := self.unrelated(0, None, origin, node))
        return size

    def _mark_opaque(self, size: Expr) -> None:
        self.symbols[str(size)] = replace(self.symbols[str(size)], opaque=True)

    def broadcast(self, a: Dim, b: Dim, node: str) -> Dim:
        # Each further size would need a condition with each of those that are joined already.
        size = dims.broadcast(a, b)
        parts = dims.operands_of(size, "broadcast")
        if len(parts) > 1 and any(self.symbols[name].opaque for name in dims.symbols_of(*parts)):
            self._mark_opaque(size := self.fresh(0, None, "the size that two broadcast to", node))
        return size

    def count_true(self, mask: int, total: Dim, origin: str, node: str) -> Dim:
        number = self._inputs[mask]
        if number not in self.complements:
            other = self._shared.get(("false", number, total))
            cause = ("true", number, total)
        else:
            other = self._shared.get(("true", self.complements[number], total))
            cause = ("false", self.complements[number], total)
        self.used_data = True
        return self.shared(cause, 0, total, origin, node) if other is None else total - other

    def quotient(self, a: Dim, b: Dim) -> Dim:
        return algebra.quotient(self.facts.resolve(a), self.facts.resolve(b))

    def depends_on_data(self, *sizes: object) -> bool:
        return any(self.symbols[name].data_dependent for name in dims.symbols_of(*sizes))

    def admit(self, condition: Condition, node: str, reason: str, assumed: bool = False) -> bool:
        self.budget.check()
        plain = self.facts.reduce(condition)
        if isinstance(plain, Comparison) and not assumed:
            for needed in self._on_the_inputs(plain):
                if not super().admit(needed, node, reason):
                    return False
        if isinstance(plain, Formula) and self._is_unlearnt(plain):
            return True
        return super().admit(
            plain if self._is_unlearnt(condition) else condition, node, reason, assumed
        )

    def _is_unlearnt(self, condition: Condition) -> bool:
        if self.learns_of_data or not isinstance(condition, Formula):
            return False
        return any(self.symbols[name].data_dependent for name in condition.symbols)

    def _on_the_inputs(self, condition: Comparison) -> Iterator[Condition]:
        """What the inputs must meet for any data to meet `condition`."""
        difference = condition.difference
        found = [
            s for name in difference.symbols if (s := self.symbols.get(name)) and s.data_dependent
        ]
        if len(found) != 1 or condition.operator == "!=":
            return
        [symbol] = found
        factor, rest = dims.split(difference, dims.Atom("symbol", name=symbol.name))
        if isinstance(factor, int) and not self.depends_on_data(rest):
            for sign in (1, -1) if condition.operator == "==" else (1,):
                best = symbol.upper if sign * factor > 0 else symbol.lower
                if best is not None:
                    yield at_least(sign * (factor * best + rest), 0)

    def assume(self, condition: Condition, node: str, reason: str) -> bool:
        """Take `condition` as true, and report it as an assumption. False if that is refused."""
        if (verdict := self.facts.decide(condition)) is not None:
            return verdict
        assert isinstance(condition, Formula)
        if not self._local.isdisjoint(condition.symbols):
            return False  # The caller could not be told.
        if self._is_unlearnt(condition):
            return False
        self.has_assumed |= self._may_assume
        return self._may_assume and self.admit(condition, node, reason, assumed=True)

    @contextmanager
    def scope(self, condition: Condition) -> Iterator[Scope]:
        """Take `condition` as true inside the block, and then undo all that was learnt."""
        outer, self.constraints = self.constraints, []
        symbols, shared = len(self.symbols), len(self._shared)
        with self.facts.supposing(condition) as is_possible:
            scope = Scope(is_possible, self.constraints)
            self._depth += 1
            try:
                yield scope
            finally:
                self._depth -= 1
                self.constraints = outer
                truncate(self._shared, shared)
                while len(self.symbols) > symbols:
                    name, local = self.symbols.popitem()
                    scope.symbols.add(name)
                    # Its bounds must have a solution also where the scope does not run.
                    is_total = local.upper is not None and dims.is_total(local.upper)
                    upper = dims.maximum(0, local.upper or 0) if is_total else None
                    self.retired[name] = replace(local, lower=0, upper=upper)
