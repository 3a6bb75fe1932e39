"""Calls of ONNX ops. The schema checks and types them, and a rule gives shapes."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnx import AttributeProto

from opwire_ops import dtypes
from opwire_ops.errors import BadDtype, CannotInfer
from opwire_ops.spec import Spec
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.tensors import SequenceSpec
from opwire_shapes.engine.values import Call
from opwire_shapes.readers.onnx.decoding import dtype_of, malformed
from opwire_shapes.readers.onnx.registry import Rule
from opwire_shapes.readers.onnx.schemas import Schema

_RANDOM = {"Bernoulli", "Dropout", "Multinomial"}
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "output_type")
# Where no attribute gives a dtype that the inputs leave open: an input's position, or a dtype.
_DEFAULT_DTYPES: dict[str, int | str] = {
    **dict.fromkeys(("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"), 0),
    "LinearAttention": 0,
    "DequantizeLinear": 1,
    "QuantizeLinear": "uint8",
}


class OnnxCall(Call):
    """A call of an op that has a rule.

    Attributes:
        facts: The attributes with their defaults, and all else that a rule may name.
    """

    def __init__(
        self, rule: Rule, schema: Schema, attributes: Sequence[AttributeProto], outputs: int
    ) -> None:
        self._rule, self.schema, self._outputs = rule, schema, outputs
        self.attributes, self._attrs = attributes, schema.attributes(attributes)
        self.facts = {"op": schema.op, "opset": schema.version, "outputs": outputs, **self._attrs}
        self._keywords = {name: self.facts[name] for name in rule.keywords if name in self.facts}
        # Constants whose data was stripped look the same, though they may differ.
        hides_data = any(isinstance(a, Spec) and a.values is None for a in self._attrs.values())
        is_random = schema.op in _RANDOM or schema.op.startswith("Random")
        self.is_pure = not (hides_data or is_random)
        self.negates = schema.op == "Not"

    def unread_attributes(self, read: Container[str]) -> Iterator[str]:
        """Those that differ from their defaults, and that are neither `read` nor the rule's."""
        for name, value in self._attrs.items():
            is_read = name in read or name in self._rule.keywords or name in _DTYPE_ATTRIBUTES
            if not is_read and value != self.schema.defaults.get(name):
                yield name

    def guess(self, inputs: Sequence[Spec | None]) -> Sequence[Spec]:
        return [*map(Spec.unranked, self._dtypes(inputs))]

    def infer(self, ctx: Context, inputs: Sequence[Spec | None]) -> Sequence[Spec]:
        self.schema.check_counts(inputs, self._outputs)
        types, keywords = self._dtypes(inputs), self._keywords
        if any(spec and spec.dims is None for spec in inputs[self._rule.ranked]):
            raise CannotInfer("the rank of an input is unknown.")
        if "out_dtype" in self._rule.keywords:
            keywords = {**keywords, "out_dtype": types[0]}
        result = self._rule.infer(ctx, *inputs, **keywords)
        results = result if isinstance(result, list) else [result] * self._outputs
        if len(results) < self._outputs:
            raise malformed(f"{self.schema.op} cannot have {self._outputs} outputs")
        return [_typed(each, dtype) for each, dtype in zip(results, types)]

    def _dtypes(self, inputs: Sequence[Spec | None]) -> list[str]:
        schema = self.schema
        bound: dict[str, str] = {}
        for n, spec in enumerate(inputs if schema.inputs else ()):
            if spec and spec.dtype != dtypes.UNKNOWN:
                kind = schema.inputs[min(n, len(schema.inputs) - 1)].type_name
                if kind and bound.setdefault(kind, spec.dtype) != spec.dtype:
                    raise BadDtype(f"dtypes differ: {bound[kind]} and {spec.dtype}. Add a Cast.")
        kinds = [
            schema.outputs[min(n, len(schema.outputs) - 1)].type_name for n in range(self._outputs)
        ]
        return [
            bound.get(kind) or schema.fixed_dtypes.get(kind) or self._chosen_dtype(kind, inputs)
            for kind in kinds
        ]

    def _chosen_dtype(self, kind: str, inputs: Sequence[Spec | None]) -> str:
        schema = self.schema
        if any(spec and each.type_name == kind for each, spec in zip(schema.inputs, inputs)):
            return dtypes.UNKNOWN
        names = ("stash_type",) if schema.op == "LayerNormalization" else _DTYPE_ATTRIBUTES
        if code := next(filter(None, map(self._attrs.get, names)), None):
            return dtype_of(code)
        default = _DEFAULT_DTYPES.get(schema.op, dtypes.UNKNOWN)
        if isinstance(default, str):
            return default
        source = inputs[default] if default < len(inputs) else None
        return source.dtype if source else dtypes.UNKNOWN


def _typed(result: Any, dtype: str) -> Spec:
    if not isinstance(result, Spec):
        return Spec.of(result, dtype)
    if dtype in (result.dtype, dtypes.UNKNOWN) or isinstance(result, SequenceSpec):
        return result
    return Spec.unranked(dtype) if result.dims is None else Spec.of(result.dims, dtype)
