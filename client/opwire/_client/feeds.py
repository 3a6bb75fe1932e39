"""Checks a model's inputs against what it declares and requires."""

from collections.abc import Mapping, Sequence
from typing import Any

from opwire._host.convert import is_untyped, to_numpy
from opwire._storage.cell import Cell
from opwire_ops.errors import BadDtype, InvalidArgument, ShapeError, quote, suggestion
from opwire_ops.inference import Constraint
from opwire_ops.lowered_model import LoweredModel
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, Expr, substitute


def named_feeds(model: LoweredModel, feeds: Any, keeps_arrays: bool = False) -> dict[str, Any]:
    """Each input as a NumPy array, from a dict by name, a list in order, or the only one."""
    if not isinstance(feeds, Mapping):
        given = feeds if isinstance(feeds, list | tuple) else [feeds]
        if len(given) != len(model.inputs):
            raise InvalidArgument(
                f"the model takes the inputs {[*model.inputs]}, not {len(given)}."
            )
        feeds = dict(zip(model.inputs, given))
    found = {}
    for name, value in feeds.items():
        if not (declared := model.inputs.get(name) or model.optional_inputs.get(name)):
            raise InvalidArgument(
                f"the model has no input {quote(name)}.{suggestion(name, model.inputs)} "
                f"It takes {quote([*model.inputs], 400)}."
            )
        if not (keeps_arrays and isinstance(value, Cell)):
            value = to_numpy(value, f"input {name}", declared.dtype if is_untyped(value) else None)
        found[name] = value
    if missing := [name for name in model.inputs if name not in found]:
        raise InvalidArgument(f"the model's inputs {quote(missing, 400)} are missing.")
    return found


def _at(dim: Dim, binding: Mapping[str, int]) -> Dim:
    """`dim` with the sizes that are known. -1 where that divides by zero."""
    try:
        return substitute(dim, binding) if isinstance(dim, Expr) else dim
    except (InvalidArgument, ZeroDivisionError):
        return -1


def spec_at(spec: Spec, binding: Mapping[str, int]) -> Spec:
    return spec if spec.dims is None else Spec.of([_at(d, binding) for d in spec.dims], spec.dtype)


def bound_sizes(model: LoweredModel, specs: Mapping[str, Spec]) -> dict[str, int] | None:
    """The value of each of the inputs' symbols. Raises if a dtype, a rank or a fixed dim is wrong.

    None if the dims do not agree with their names. Exporters reuse names loosely, and runtimes do
    not check them, so the model may still run.
    """
    pairs: list[tuple[Dim, int]] = []
    for name, actual in specs.items():
        declared = model.inputs.get(name) or model.optional_inputs[name]
        if declared.dtype != actual.dtype:
            raise BadDtype(f"input {name} must be {declared}, not {actual}. Cast it with astype.")
        own = [*zip(declared.dims or (), actual.sizes)]
        is_ranked_alike = declared.dims is None or declared.rank == actual.rank
        if not is_ranked_alike or any(type(dim) is int and dim != size for dim, size in own):
            raise ShapeError(f"input {name} must be {declared}, not {actual}.")
        pairs += own
    binding: dict[str, int] = {}
    for dim, size in sorted(pairs, key=lambda pair: len(getattr(pair[0], "symbols", ()))):
        if isinstance(rest := _at(dim, binding), Expr) and len(rest.symbols) == 1:
            [name] = rest.symbols
            first, second = (_at(rest, {name: n}) for n in (0, 1))
            if isinstance(first, int) and isinstance(second, int) and first != second:
                binding[name] = max((size - first) // (second - first), 0)
    return binding if all(_at(dim, binding) == size for dim, size in pairs) else None


def _is_broken(constraint: Constraint, binding: Mapping[str, int]) -> bool:
    """One on sizes that depend on data is left to the op that needs it."""
    try:
        return constraint.condition.substitute(binding) is False
    except (InvalidArgument, ZeroDivisionError):
        return True


def meets_assumptions(constraints: Sequence[Constraint], binding: Mapping[str, int]) -> bool:
    """Whether the assumed constraints hold. If they do, raises unless the required ones do too."""
    broken = [each for each in constraints if _is_broken(each, binding)]
    if any(each.assumed for each in broken):
        return False
    for each in broken:
        names = [name for name in each.condition.symbols if name in binding]
        sizes = ", ".join(f"{name} = {binding[name]}" for name in names)
        message = f"{each.node or 'inputs'}: {each.reason}. That needs {each}, but {sizes}."
        raise ShapeError(message, node=each.node or None)
    return True
