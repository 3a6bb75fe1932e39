"""What is known about symbols so far, for deciding further conditions."""

from contextlib import suppress

from opwire_ops.errors import InvalidArgument
from opwire_ops.symbolic import dims
from opwire_ops.symbolic.conditions import Comparison, Condition, Formula
from opwire_ops.symbolic.dims import Dim, Expr


class Facts:
    """Keeps each fact as a substitution, so the normal form does the reasoning.

    Given ``N >= 3``, whatever holds for every ``N + 3`` holds for ``N``. A fact that cannot be
    written this way is dropped, which leaves conditions undecided but never wrongly decided.
    """

    def __init__(self) -> None:
        self._clamped: dict[str, Dim] = {}
        self._solved: dict[str, Dim] = {}
        self._lows: dict[str, int] = {}
        self._highs: dict[str, int] = {}
        self._shifted: dict[str, Dim] = {}

    def bound(self, name: str, lower: Dim, upper: Dim | None) -> None:
        with suppress(dims.TooComplex):
            capped = dims.symbol(name) if upper is None else dims.minimum(dims.symbol(name), upper)
            self._clamped[name] = dims.maximum(lower, capped)

    def resolve(self, dim: Dim) -> Dim:
        """`dim` without the symbols that equations have fixed."""
        return dims.substitute(dim, self._solved)

    def decide(self, condition: Formula) -> bool | None:
        """True or False if the facts settle `condition`, else None."""
        result: Condition = condition
        with suppress(InvalidArgument):
            for binding in (self._solved, self._clamped, self._solved, self._shifted):
                if isinstance(result, Formula) and binding:
                    result = result.substitute(binding)
        return result if isinstance(result, bool) else None

    def learn(self, condition: Formula) -> None:
        with suppress(InvalidArgument):
            known = condition.substitute(self._solved)
            if isinstance(known, Comparison) and known.operator == "==":
                self._solve(known.difference)
            elif isinstance(known, Comparison) and known.operator == ">=":
                self._narrow(known.difference)

    def _solve(self, zero: Expr) -> None:
        for (atom, *others), coefficient in reversed(zero.terms.items()):
            if others or not atom.name or abs(coefficient) != 1:
                continue
            value = dims.symbol(atom.name) - coefficient * zero
            if isinstance(value, int) or atom.name not in value.symbols:
                solution = {atom.name: value}
                earlier = {name: dims.substitute(d, solution) for name, d in self._solved.items()}
                self._solved = earlier | solution
                return

    def _narrow(self, positive: Expr) -> None:
        if (atom := dims.leading_atom(positive)) and atom.name:
            self._lows[atom.name] = max(self._lows.get(atom.name, 0), -positive.constant)
        elif (atom := dims.leading_atom(-positive)) and atom.name:
            high = positive.constant
            self._highs[atom.name] = min(self._highs.get(atom.name, high), high)
        else:
            return
        shifted = dims.symbol(atom.name) + self._lows.get(atom.name, 0)
        self._shifted[atom.name] = dims.minimum(shifted, self._highs.get(atom.name, shifted))
