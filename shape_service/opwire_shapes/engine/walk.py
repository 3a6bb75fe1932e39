"""The forward pass over a graph's nodes, for any frontend."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from opwire_ops import dtypes
from opwire_ops.errors import CannotInfer, InvalidArgument, ShapeError
from opwire_ops.spec import MAX_RANK, Spec, check_shape
from opwire_ops.symbolic import Condition, Expr
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Unknown, is_definite
from opwire_shapes.contents.tensors import (
    Bounded,
    OneElement,
    SequenceSpec,
    elements_of,
    is_one_element,
    small_count,
    with_elements,
)
from opwire_shapes.engine.explain import explained
from opwire_shapes.engine.values import Call, Step, Value
from opwire_shapes.solver.graph_constraints import GraphConstraints, Scope, truncate

_MAX_DIAGNOSTICS = 100

# The outputs of a call, and the position of the input that the first is a copy of, if any.
_Result = tuple[Sequence[Spec], int | None]


class Walk:
    """The forward pass. It runs a rule once for each distinct call and input Specs.

    So repeated layers cost a lookup. Specs are interned, so that a lookup hashes no expression.

    Attributes:
        is_strict: Raise CannotInfer, rather than leave outputs unknown.
    """

    def __init__(self, solver: GraphConstraints, is_strict: bool) -> None:
        self.solver, self.is_strict = solver, is_strict
        self._diagnostics: dict[Hashable, tuple[str, int]] = {}
        self._specs: dict[Spec, Spec] = {}
        self._constants: set[int] = set()
        self._results: dict[Hashable, _Result] = {}
        self._numbers: dict[Hashable, int] = {}
        self._unused = itertools.count()

    def add_diagnostic(self, text: str, kind: Hashable = None) -> None:
        """Add a diagnostic. Those of one `kind` are given once, with their number."""
        first, count = self._diagnostics.get(kind or text, (text, 0))
        self._diagnostics[kind or text] = first, count + bool(kind or not count)

    def diagnostics(self) -> list[str]:
        found = [
            text if count == 1 else f"{text} The same goes for {count - 1} more."
            for text, count in self._diagnostics.values()
        ]
        if (extra := len(found) - _MAX_DIAGNOSTICS) > 0:
            found[_MAX_DIAGNOSTICS:] = [f"There are {extra} more remarks."]
        return found

    def inputs(self, specs: Mapping[str, Spec]) -> dict[str, Value]:
        for name, spec in specs.items():
            if spec.dims is None and not isinstance(spec, SequenceSpec):
                self.add_diagnostic(f"the rank of the input {name} is unknown.", "rank")
        return {name: self.value(spec, name) for name, spec in specs.items()}

    def value(self, spec: Spec, name: str, step: Step | None = None) -> Value:
        """A new value. Its data counts as distinct, unless `spec` gives every element."""
        number: Hashable = next(self._unused)
        spec = self._interned(_with_unknowns(spec, number))
        return Value(spec, -id(spec) if id(spec) in self._constants else number, name, step)

    def _interned(self, spec: Spec) -> Spec:
        if (found := self._specs.setdefault(spec, spec)) is spec:
            known = elements_of(spec)
            if known is not None and all(map(is_definite, known)):
                self._constants.add(id(spec))
        return found

    def apply(self, call: Call, step: Step, names: Sequence[str]) -> list[Value]:
        """Infer the output values of one node. This is the hot path."""
        inputs, key, data = step.inputs, [call], [call]
        for value in inputs:
            key.append(id(value.spec) if value else 0)  # type: ignore[arg-type]
            data.append(value.number if value else None)  # type: ignore[arg-type]
        number = next(self._unused)
        if not number & 63:
            self.solver.budget.check()
        if call.is_pure:
            number = self._numbers.setdefault(tuple(data), number)
        if (result := self._results.get(asked := tuple(key))) is None:
            result, is_general = self._infer(call, step, number)
            if is_general:
                self._results[asked] = result
        outputs = []
        for position, (spec, name) in enumerate(zip(result[0], names)):
            own: Hashable = (number, position) if position else number
            if id(spec) in self._constants:
                own = -id(spec)
            elif result[1] is not None and not position:
                own = data[result[1] + 1]
            elif call.negates:
                self.solver.complements[own] = data[1]
            outputs.append(Value(spec, own, name, step))
        return outputs

    def _infer(self, call: Call, step: Step, number: int) -> tuple[_Result, bool]:
        """The result of a call, and whether it is the same for any data of these Specs."""
        solver = self.solver
        solver.budget.check()
        solver.begin(number, [value and value.number for value in step.inputs])
        specs = [self.simplified(value.spec) if value else None for value in step.inputs]
        solver.is_opaque = any(s and s.dims is None and type(s) is Spec for s in specs)
        shown = zip(call.input_names(step), specs)
        ctx = Context(step.node, {name: spec for name, spec in shown if spec}, solver)
        try:
            outputs, is_general = _at_both_ranks(call, ctx, specs) or call.infer(ctx, specs), True
            for spec in outputs:
                check_shape(spec.dims or ())
            outputs = [*map(self.simplified, outputs)]
        except CannotInfer as error:
            if self.is_strict:
                raise step.blamed(error) from None
            outputs, is_general = call.guess(specs), False
            if call.is_unknown or not any(spec and spec.dims is None for spec in specs):
                self.add_diagnostic(f"{step}: {error}", (step.op, str(error)))
        except ShapeError as error:
            raise explained(error, step, solver) from None
        except InvalidArgument as error:
            raise step.blamed(error) from None
        numbered = [_with_unknowns(s, (number, n)) for n, s in enumerate(outputs)]
        is_general &= not solver.used_data and all(a is b for a, b in zip(outputs, numbered))
        return ([*map(self._interned, numbered)], ctx.copies), is_general

    def simplified(self, spec: Spec) -> Spec:
        """`spec`, simplified by all the facts learnt so far."""
        if spec.dims is None:
            return spec
        resolve, known = self.solver.facts.resolve, elements_of(spec)
        dims = tuple([resolve(d) if type(d) is Expr else d for d in spec.dims])
        if isinstance(spec, Bounded):
            return Bounded.between(dims, spec.dtype, resolve(spec.low), resolve(spec.high))
        if known and Expr in map(type, known):
            return with_elements(
                dims, spec.dtype, [resolve(c) if type(c) is Expr else c for c in known]
            )
        return spec if dims == spec.dims else Spec.of(dims, spec.dtype, spec.values)

    @contextmanager
    def scope(self, condition: Condition) -> Iterator[Scope]:
        count = len(self._results)
        try:
            with self.solver.scope(condition) as scope:
                yield scope
        finally:
            truncate(self._results, count)


def _at_both_ranks(call: Call, ctx: Context, specs: Sequence[Spec | None]) -> list[Spec] | None:
    """The output of a call on tensors of one element, if it has one too, whatever their ranks."""
    open_ranks = sum(isinstance(spec, OneElement) for spec in specs)
    if not 0 < open_ranks <= 3 or not all(spec and is_one_element(spec) for spec in specs):
        return None
    choices = (
        [Spec.of(dims, s.dtype) for dims in ((), (1,))] if isinstance(s, OneElement) else [s]
        for s in specs
    )
    with suppress(CannotInfer, InvalidArgument):
        found = [call.infer(ctx, inputs) for inputs in itertools.product(*choices)]
        if all(len(outputs) == 1 and is_one_element(outputs[0]) for outputs in found):
            shapes, dtype = {outputs[0].shape for outputs in found}, found[0][0].dtype
            return [OneElement.unranked(dtype) if len(shapes) > 1 else Spec.of(shapes.pop(), dtype)]
    return None


def _with_unknowns(spec: Spec, number: Hashable) -> Spec:
    """`spec` with an `Unknown` for each missing element, if it is a small index tensor."""
    if spec.dtype not in dtypes.INDEX or (count := small_count(spec.dims, MAX_RANK)) is None:
        return spec
    known = elements_of(spec)
    if known is not None and None not in known:
        return spec
    elems = (Unknown(number, n) if c is None else c for n, c in enumerate(known or [None] * count))
    return with_elements(spec.shape, spec.dtype, elems)
