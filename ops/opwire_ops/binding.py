"""Gives a graph's symbols their values, from the shapes of the tensors that it is run on."""

from collections.abc import Mapping, Sequence
from typing import Any

from opwire_ops.attributes import Attrs
from opwire_ops.errors import InvalidArgument, ShapeError
from opwire_ops.graph import Graph
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Expr


def bind_symbols(graph: Graph, given: Sequence[Spec]) -> dict[str, int]:
    """The value of each symbol, after checking that `given` fits the graph's inputs."""
    if len(given) != len(graph.inputs):
        raise InvalidArgument(f"the graph takes {len(graph.inputs)} inputs, not {len(given)}.")
    binding: dict[str, int] = {}
    for (name, declared), actual in zip(graph.inputs.items(), given):
        if declared.dtype != actual.dtype:
            raise InvalidArgument(f"input {name} must be {declared}, not {actual}.", "BAD_DTYPE")
        if declared.dims is not None and declared.rank != actual.rank:
            raise ShapeError(f"input {name} must be {declared}, not {actual}.")
        for dim, size in zip(declared.dims or (), actual.sizes):
            if isinstance(dim, Expr) and len(dim.terms) == 1:
                [((atom, *others), factor)] = dim.terms.items()
                if atom.name and not others:
                    binding.setdefault(atom.name, max((size - dim.constant) // factor, 0))
    for (name, declared), actual in zip(graph.inputs.items(), given):
        if declared.dims is not None and _evaluated(declared.dims, binding) != actual.dims:
            where = "".join(f", {symbol} = {size}" for symbol, size in binding.items())
            raise ShapeError(f"input {name} must be {declared}{where}, not {actual}.")
    return binding


def _evaluated(value: Any, binding: Mapping[str, int]) -> Any:
    if isinstance(value, tuple) and Expr in map(type, value):
        return tuple(_evaluated(item, binding) for item in value)
    return value.evaluate(binding) if isinstance(value, Expr) else value


def with_symbols(attrs: Attrs, binding: Mapping[str, int]) -> Attrs:
    """`attrs` with each size expression replaced by its value."""
    return {name: _evaluated(value, binding) for name, value in attrs.items()}
