"""Builds the graph of a decomposition, down to primitives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opwire_ops.attributes import Attrs
from opwire_ops.dtypes import Scalar
from opwire_ops.graph import Graph, Node
from opwire_ops.inference import Ledger
from opwire_ops.op import OPS, Op
from opwire_ops.spec import Spec


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a decomposition. Python scalars beside it take its dtype."""

    builder: Builder
    name: str
    spec: Spec

    def astype(self, dtype: str) -> Value:
        return self if dtype == self.spec.dtype else OPS["astype"](self, dtype=dtype)

    def __add__(self, other: Value | Scalar) -> Value:
        return OPS["add"](self, other)

    def __sub__(self, other: Value | Scalar) -> Value:
        return OPS["subtract"](self, other)

    def __rsub__(self, other: Scalar) -> Value:
        return OPS["subtract"](other, self)

    def __mul__(self, other: Value | Scalar) -> Value:
        return OPS["multiply"](self, other)

    def __truediv__(self, other: Value | Scalar) -> Value:
        return OPS["divide"](self, other)

    def __neg__(self) -> Value:
        return OPS["negative"](self)


class Builder:
    """Records calls as primitive nodes, and knows the Spec of every value."""

    def __init__(self) -> None:
        self.specs: dict[str, Spec] = {}
        self._inputs: dict[str, Spec] = {}
        self._nodes: list[Node] = []
        self._ledger = Ledger()

    def input(self, name: str, spec: Spec) -> Value:
        self._inputs[name] = self.specs[name] = spec
        return Value(self, name, spec)

    def call(self, op: Op, inputs: Sequence[Value | Scalar | None], attrs: Attrs) -> Value:
        """Record an op with one output."""
        values = self._with_constants(op, op.bind_inputs(inputs))
        bound = op.bind_attrs(attrs)
        [spec] = op.infer([v.spec if v else None for v in values], bound, self._ledger)
        if op.decompose:
            return op.decompose(*values, **bound)
        name = f"%{len(self._nodes)}"
        self._nodes.append(Node(op.name, [v.name if v else "" for v in values], bound, [name]))
        self.specs[name] = spec
        return Value(self, name, spec)

    def _with_constants(
        self, op: Op, inputs: Sequence[Value | Scalar | None]
    ) -> list[Value | None]:
        def constant(number: Scalar) -> Value:
            dtype = next(
                value.spec.dtype
                for each, value in zip(op.signature.inputs, inputs)
                if isinstance(value, Value) and not each.own_dtype
            )
            return self.call(OPS["full"], [], {"shape": (), "fill_value": number, "dtype": dtype})

        return [constant(each) if isinstance(each, int | float) else each for each in inputs]

    def finish(self, output: Value) -> Graph:
        return Graph(self._inputs, self._nodes, [output.name])


def decompose(op: Op, inputs: Sequence[Spec | None], attrs: Attrs) -> tuple[Graph, dict[str, Spec]]:
    """One call as a graph of primitives, with the Spec of each of its values."""
    builder = Builder()
    values = [
        builder.input(each.name, spec) if spec else None
        for each, spec in zip(op.signature.inputs, inputs)
    ]
    return builder.finish(builder.call(op, values, attrs)), builder.specs
