"""One inference, from a frontend's graph and the caller's options to the result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opwire_ops.dtypes import INT64_MAX
from opwire_ops.errors import InvalidArgument, ShapeError, quote, suggestion
from opwire_ops.inference import Constraint, Inference, Memory, Rule, Symbol
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, Formula, dims, equal
from opwire_ops.symbolic.conditions import defined, parts_of
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.contents.tensors import public
from opwire_shapes.engine import constraints
from opwire_shapes.engine.explain import causes
from opwire_shapes.engine.values import Value
from opwire_shapes.engine.walk import Walk
from opwire_shapes.limits import Budget, check_count
from opwire_shapes.solver.graph_constraints import GraphConstraints


@dataclass(frozen=True)
class Options:
    """A request's assumptions, custom rules and budget. `bind` gives sizes to evaluate it at."""

    assume: Sequence[Condition] = ()
    rules: Sequence[Rule] = ()
    bind: Mapping[str, int] | None = None
    budget: Budget = field(default_factory=Budget)


class Frontend(ABC):
    """The engine's interface to a graph in one format.

    Attributes:
        is_lowered: The graph will run by these shapes, so what is assumed must be checkable first.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    is_strict = False
    is_unconditional = False
    is_lowered = False

    @abstractmethod
    def declare(self, solver: GraphConstraints) -> None:
        """Declare the symbols of the inputs."""

    @abstractmethod
    def run(self, walk: Walk) -> Mapping[str, Value]:
        """Infer each node, and return every named value."""

    @abstractmethod
    def memory(self, specs: Mapping[str, Spec], facts: Facts) -> Memory:
        """The peak memory of the last run, given the final Specs of the values that it named."""


def infer(frontend: Frontend, options: Options) -> Inference:
    check_count(len(options.assume), "facts")
    check_count(len(options.bind or ()), "bound sizes")
    try:
        if options.bind is None:
            return _Run(frontend, options).result()
        return _infer_at(frontend, options, options.bind)
    except RecursionError:
        raise dims.TooComplex from None


def _infer_at(frontend: Frontend, options: Options, binding: Mapping[str, int]) -> Inference:
    """Infer at bound sizes. A symbolic pass goes first, so data-dependent names stay the same."""
    run = _Run(frontend, options)
    symbols = run.solver.symbols
    for name, size in binding.items():
        if name not in symbols:
            raise InvalidArgument(
                f"the graph has no size {quote(name)}.{suggestion(name, symbols)}"
            )
        if size < 0:
            raise InvalidArgument(f"{name} must not be negative, but is bound to {size}.")
    if run.learn_sizes(binding):
        return run.result()
    # Again with plain sizes, which either needs no assumption or shows the node that fails.
    own = {name: size for name, size in binding.items() if not symbols[name].data_dependent}
    again = _Run(frontend, options, own)
    if others := [symbols[name] for name in binding if name not in own]:
        bounds = " and ".join(each.bounds for each in others)
        needs = causes([each.name for each in others], run.solver.constraints)
        raise ShapeError(f"the bound sizes break {bounds}, or a constraint. {needs}".rstrip())
    return again.result()


class _Run:
    def __init__(self, frontend: Frontend, options: Options, sizes: Mapping[str, int] = {}) -> None:
        """Infer the whole graph, with the symbols in `sizes` fixed from the start."""
        self._frontend, self._options, self._sizes = frontend, options, sizes
        try:
            self._walk_with(may_assume=True)
        except ShapeError as error:
            if not self.solver.has_assumed:
                raise
            try:  # The fault may lie in an assumption, and not in the graph.
                self._walk_with(may_assume=False)
            except InvalidArgument:
                raise error from None

    def _walk_with(self, may_assume: bool) -> None:
        budget, is_unconditional = self._options.budget, self._frontend.is_unconditional
        self.solver = solver = GraphConstraints(budget, may_assume, is_unconditional)
        solver.learns_of_data = not self._frontend.is_lowered
        self._walk = Walk(solver, self._frontend.is_strict)
        self._frontend.declare(solver)
        self._learn_facts()
        self._values = self._frontend.run(self._walk)
        everything = [*solver.given, *solver.constraints]
        constraints.refuse_if_impossible(solver.facts, everything, solver.budget)
        self._constraints = self._shortened()

    def _shortened(self) -> list[Constraint]:
        solver = self.solver
        if len(solver.constraints) < 2 and not solver.given:
            return solver.constraints
        facts = constraints.facts_for(solver.symbols.values())
        return constraints.shortened(solver.constraints, solver.given, facts, solver.budget)

    def _learn_facts(self) -> None:
        solver = self.solver
        parts: list[Formula] = []
        for position, fact in enumerate(self._options.assume, 1):
            if fact is False:
                raise ShapeError(f"assumption number {position} can never hold.")
            parts += parts_of(fact, "and") if isinstance(fact, Formula) else ()
        # The same facts give the same result in any order.
        parts.sort(key=lambda fact: (constraints.complexity(fact), str(fact)))
        for each in (
            *_bound(self._sizes),
            *(Constraint(part, "", "you assumed it") for part in parts),
        ):
            fact = each.condition
            solver.budget.check()
            for name in fact.symbols:
                if name not in solver.symbols:
                    self._walk.add_diagnostic(
                        f"{name} is in an assumption, but not in the graph's inputs."
                        f"{suggestion(name, solver.symbols)}"
                    )
                    solver.declare(Symbol(name, 0, None, "an assumption"))
            meanings = [c for part in fact.comparisons() for c in defined(part.difference)]
            needed = [fact] if len(parts_of(fact, "or")) > 1 else [*meanings, fact]
            if not all(map(solver.facts.learn, needed)):
                others = causes(fact.symbols, [*solver.constraints, *solver.given])
                raise ShapeError(f"{fact} can never hold, but {each.reason}. {others}".rstrip())
            solver.given.append(each)

    def learn_sizes(self, binding: Mapping[str, int]) -> bool:
        solver = self.solver
        bounds = [c for s in solver.symbols.values() if s.data_dependent for c in s.conditions()]
        known = [each.condition for each in (*solver.given, *self._constraints)]
        bound = _bound(binding)
        try:
            # The facts may have forgotten a condition, so each is checked by itself too.
            left = [c.substitute(binding) for c in (*known, *bounds) if isinstance(c, Formula)]
            for condition in (*(each.condition for each in bound), *left):
                solver.budget.check()
                if not solver.facts.learn(condition):
                    return False
            solver.given += bound
            self._constraints = self._shortened()
        except InvalidArgument:
            return False
        return True

    def result(self) -> Inference:
        frontend, solver = self._frontend, self.solver
        by_id: dict[int, Spec] = {}
        values = {}
        for name, value in self._values.items():
            if (spec := by_id.get(id(value.spec))) is None:
                solver.budget.check()
                spec = by_id[id(value.spec)] = public(self._walk.simplified(value.spec))
            values[name] = spec
        symbols, memory = self._symbols(by_id.values()), None
        if self._options.bind is not None:
            for each in (each for each in symbols if each.name in solver.retired):
                solver.facts.bound(each.name, each.lower, each.upper)
            memory = frontend.memory(values, solver.facts)
        return Inference(
            outputs=[values[name] for name in frontend.outputs],
            values=values,
            constraints=self._constraints,
            symbols=symbols,
            diagnostics=self._walk.diagnostics(),
            input_names=list(frontend.inputs),
            output_names=list(frontend.outputs),
            facts=[each.condition for each in solver.given],
            memory=memory,
        )

    def _symbols(self, specs: Iterable[Spec]) -> list[Symbol]:
        """The caller's symbols, and the data-dependent ones that the result mentions."""
        solver = self.solver
        used = {s for spec in specs for s in dims.symbols_of(*spec.dims or (), *spec.values or ())}
        used.update(s for c in (*solver.given, *self._constraints) for s in c.condition.symbols)
        resolve: Callable[[Dim], Dim] = solver.facts.resolve
        found = []
        for symbol in reversed([*solver.symbols.values(), *reversed(solver.retired.values())]):
            if not symbol.data_dependent:
                low, high = solver.facts.interval(dims.symbol(symbol.name))
                most = int(high) if high <= INT64_MAX else None
                found.append(replace(symbol, lower=int(min(max(low, 0), INT64_MAX)), upper=most))
            elif symbol.name in used:
                lower, upper = _shortest(symbol.lower, resolve), symbol.upper
                upper = None if upper is None else _shortest(upper, resolve)
                upper = min(upper, INT64_MAX) if isinstance(upper, int) else upper
                used.update(dims.symbols_of(lower, upper))
                found.append(replace(symbol, lower=lower, upper=upper))
        return found[::-1]


def _bound(sizes: Mapping[str, int]) -> list[Constraint]:
    equations = (equal(dims.symbol(name), size) for name, size in sizes.items())
    return [Constraint(each, "", "you bound it") for each in equations if isinstance(each, Formula)]


def _shortest(bound: Dim, resolve: Callable[[Dim], Dim]) -> Dim:
    """A bound in its shortest form, unless that would bring in names that it did not have."""
    short = resolve(bound)
    return short if set(dims.symbols_of(short)) <= set(dims.symbols_of(bound)) else bound
