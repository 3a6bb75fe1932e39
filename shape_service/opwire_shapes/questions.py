"""Answers whether a condition follows from an inference's constraints."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress

from opwire_ops.dtypes import INT64_MAX
from opwire_ops.errors import InvalidArgument, quote, suggestion
from opwire_ops.inference import Answer, Symbol
from opwire_ops.symbolic import Condition, Formula, all_of, dims, equal
from opwire_ops.symbolic.conditions import holds, negated, parts_of
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.engine import constraints
from opwire_shapes.limits import Budget, check_count

_MAX_ENUMERATED = 20_000
_MAX_REMAINDERS = 512
_MAX_GUESSES = 3000
_MAX_DESCENTS = 24


def answer(
    symbols: Sequence[Symbol],
    known: Sequence[Condition],
    questions: Sequence[Condition],
    budget: Budget | None = None,
) -> list[Answer]:
    check_count(len(questions), "questions")
    budget, facts = budget or Budget(), constraints.facts_for(symbols)
    names = dict.fromkeys(symbol.name for symbol in symbols)
    premises = [*known, *(bound for symbol in symbols for bound in symbol.conditions())]
    for each in (*premises, *questions):
        for name in each.symbols if isinstance(each, Formula) else ():
            if name not in names:
                raise InvalidArgument(f"there is no size {quote(name)}.{suggestion(name, names)}")
    for premise in premises:
        budget.check()
        if not facts.learn(premise):
            raise InvalidArgument("the constraints and bounds cannot all hold.")
    formulas = [each for each in premises if isinstance(each, Formula)]
    doubtful = _tied_to({each.name for each in symbols if each.opaque}, formulas, budget)
    answers = []
    for each in questions:
        found = _Search(facts, formulas, list(names), each, budget).answer()
        is_doubtful = isinstance(each, Formula) and not doubtful.isdisjoint(each.symbols)
        answers.append(Answer("unknown") if is_doubtful and found.verdict == "no" else found)
    return answers


def _tied_to(names: set[str], premises: Sequence[Formula], budget: Budget) -> set[str]:
    """`names`, and the symbols that premises connect with them."""
    count = 0
    while count < (count := len(names)):
        for premise in premises:
            budget.check()
            if not names.isdisjoint(premise.symbols):
                names.update(premise.symbols)
    return names


class _Search:
    """The search for a proof of one question, and then for a counterexample."""

    def __init__(
        self,
        facts: Facts,
        premises: Sequence[Formula],
        names: Sequence[str],
        question: Condition,
        budget: Budget,
    ) -> None:
        self._facts, self._names, self._budget = facts, names, budget
        self._goals = [*premises, negated(question)]
        self._random = random.Random(0)

    def answer(self) -> Answer:
        with self._facts.supposing(self._goals[-1]) as is_possible:
            is_proved = not is_possible or self._has_no_case() or self._has_no_remainder()
            if is_proved or (start := self._from_own_sizes()) is None:
                return Answer("yes")
            for binding in self._guesses(start):
                if self._meets(self._goals, binding):
                    return Answer("no", binding)
        return Answer("unknown")

    def _meets(self, goals: Sequence[Condition], binding: dict[str, int]) -> bool:
        self._budget.check()
        with suppress(ZeroDivisionError):
            return all(holds(goal, binding) for goal in goals)
        return False

    def _has_no_case(self) -> bool:
        parts = self._parts()
        cases = [*parts, *map(self._facts.reduce, parts)]
        return constraints.is_impossible(self._facts, cases, self._budget)

    def _has_no_remainder(self) -> bool:
        """Whether the question holds for each remainder of its symbols. Settles divisibility."""
        if not isinstance(goal := self._goals[-1], Formula):
            return False
        atoms = {atom for each in goal.comparisons() for atom in dims.atoms(each.difference)}
        divisors = [atom.operands[1] for atom in atoms if atom.operator in ("//", "%")]
        period, names = math.lcm(*(k for k in divisors if isinstance(k, int))), goal.symbols
        if period == 1 or _count([(1, period)] * len(names)) > _MAX_REMAINDERS:
            return False
        with suppress(InvalidArgument):
            for remainders in itertools.product(range(period), repeat=len(names)):
                self._budget.check()
                pairs = [*zip(map(dims.symbol, names), remainders)]
                strided = {str(size): period * size + remainder for size, remainder in pairs}
                if goal.substitute(strided) is not False:
                    with self._facts.supposing(
                        all_of(*(equal(x % period, r) for x, r in pairs))
                    ) as is_possible:
                        if is_possible:
                            return False
            return True
        return False

    def _from_own_sizes(self) -> dict[str, int] | None:
        """A counterexample in the question's own symbols, by enumeration.

        None if there is none, and empty if there are too many sizes to try.
        """
        names = goal.symbols if isinstance(goal := self._goals[-1], Formula) else []
        ranges = [*map(self._range, names)]
        if _count(ranges) > _MAX_ENUMERATED:
            return {}
        own = [g for g in self._goals if isinstance(g, bool) or set(g.symbols).issubset(names)]
        for sizes in itertools.product(*(range(low, high + 1) for low, high in ranges)):
            if self._meets(own, binding := dict(zip(names, sizes))):
                return binding
        return None

    def _parts(self) -> list[Formula]:
        formulas = [goal for goal in reversed(self._goals) if isinstance(goal, Formula)]
        return [part for goal in formulas for part in parts_of(goal, "and")]

    def _range(self, name: str) -> tuple[int, int]:
        low, high = self._facts.interval(dims.symbol(name))
        return int(max(low, 0)), int(min(high, INT64_MAX))

    def _guesses(self, start: dict[str, int]) -> Iterator[dict[str, int]]:
        for attempt in range(_MAX_DESCENTS):
            given = (equal(dims.symbol(name), size) for name, size in start.items())
            with self._facts.supposing(attempt != 1 or all_of(*given)):
                binding = self._descend(attempt)
            if binding is not None:
                yield binding
        ranges = [*map(self._range, self._names)]
        for guess in range(_MAX_GUESSES):
            spread = 2 + guess // 40
            sizes = (min(low + self._random.randrange(spread), high) for low, high in ranges)
            yield dict(zip(self._names, sizes))

    def _descend(self, attempt: int) -> dict[str, int] | None:
        """Fix one size after another, letting the facts narrow those that are left."""
        binding, names = {}, list(self._names)
        if attempt > 1:
            self._random.shuffle(names)
        for name in names:
            self._budget.check()
            size = dims.symbol(name)
            fitting = (
                n for n in self._candidates(name, attempt) if self._facts.learn(equal(size, n))
            )
            if (found := next(fitting, None)) is None:
                return None
            binding[name] = found
        return {name: binding[name] for name in self._names}

    def _candidates(self, name: str, attempt: int) -> list[int]:
        """Values to try for a symbol. The first attempt puts 0 last, as it is a poor example."""
        low, high = self._range(name)
        modulus, remainder = self._facts.congruence(dims.symbol(name))
        step = max(modulus, 1)
        first = low + (remainder - low) % step
        offsets = [0, 1, 2, 3, 4, 7, 8, 16, 33, 64, 1000, 2**20]
        if attempt > 1:
            offsets.insert(0, self._random.randrange(2 ** self._random.randrange(1, 10)))
        elif not attempt and not first:
            offsets.append(offsets.pop(0))
        return [n for n in (*(first + step * offset for offset in offsets), high) if n <= high]


def _count(ranges: Sequence[tuple[int, int]]) -> int:
    count = 1
    for low, high in ranges:
        count = min(count * max(high - low + 1, 0), _MAX_ENUMERATED + 1)
    return count
