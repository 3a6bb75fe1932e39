"""What is declared about each op: by ONNX's schema, or else by the signature of its rule."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, TypeProto, defs
from onnx.shape_inference import InferenceError

from opwire_ops import dtypes
from opwire_ops.spec import Spec
from opwire_shapes.readers.onnx.decoding import CODES, attribute_value, dtype_of, malformed
from opwire_shapes.readers.onnx.registry import RULES

_FIRST_VERSIONS = {
    "Cast": 6,
    "Concat": 4,
    "LpPool": 2,
    "PRelu": 7,
    "Pad": 2,
    "Reshape": 5,
    "Scan": 9,
    "Split": 2,
    "Tile": 6,
    "Upsample": 7,
}
_TYPE_STRINGS = {f"tensor({name.lower()})": dtype_of(n) for name, n in TensorProto.DataType.items()}
_KINDS = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Sequence[int]: AttributeProto.INTS,
    Sequence[float]: AttributeProto.FLOATS,
}
_FACTS = ("op", "opset", "outputs", "out_dtype")
_Option = defs.OpSchema.FormalParameterOption


class Parameter(NamedTuple):
    """An input or an output. Those with one `type_name` have one dtype."""

    name: str
    type_name: str
    is_optional: bool


class Schema:
    """An op's inputs, outputs and attributes.

    Attributes:
        name: Its key among the rules.
        kinds: The type of each attribute, as an AttributeProto has it.
        has_function_of_inputs: ONNX defines the op by other ops, if it knows the inputs' shapes.
    """

    name: str
    op: str
    version: int
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    input_counts: range
    max_outputs: float
    kinds: dict[str, int]
    required: Sequence[str]
    defaults: dict[str, Any]
    fixed_dtypes: dict[str, str]
    has_function_of_inputs = False

    def is_obsolete(self, given: Sequence[AttributeProto]) -> bool:
        """Whether this is one of the op's earliest versions, which the rules do not cover."""
        has_own_broadcast = "broadcast" in self.kinds and any(each.name == "axis" for each in given)
        return has_own_broadcast or self.version < _FIRST_VERSIONS.get(self.name, 0)

    def attributes(self, given: Sequence[AttributeProto]) -> dict[str, Any]:
        found = dict(self.defaults)
        for each in given:
            if each.name in self.kinds:
                if each.type != self.kinds[each.name]:
                    raise malformed(f"attribute {each.name} has the wrong type")
                found[each.name] = attribute_value(each)
        for name in self.required:
            if name not in found:
                raise malformed(f"attribute {name} is missing")
        return found

    def check_counts(self, inputs: Sequence[object], outputs: int) -> None:
        if len(inputs) not in self.input_counts or not 0 < outputs <= self.max_outputs:
            raise malformed(f"{self.op} cannot have {len(inputs)} inputs and {outputs} outputs")
        for n, value in enumerate(inputs):
            declared = self.inputs[min(n, len(self.inputs) - 1)]
            if value is None and not declared.is_optional:
                raise malformed(f"input {declared.name} is missing")

    def function(self, node: NodeProto, inputs: Sequence[Spec | None]) -> FunctionProto | None:
        """The node in terms of other ops, if the schema defines it so."""
        return None


class _Published(Schema):
    """A copy of the needed parts of an op's ONNX schema, since each read of that is slow."""

    def __init__(self, name: str, schema: defs.OpSchema) -> None:
        self._schema: Any = schema
        self.name, self.op, self.version = name, schema.name, schema.since_version
        self.inputs, self.outputs = (
            [Parameter(each.name, each.type_str, each.option == _Option.Optional) for each in side]
            for side in (schema.inputs, schema.outputs)
        )
        self.input_counts = range(schema.min_input, schema.max_input + 1)
        self.max_outputs = schema.max_output
        self.has_function_of_inputs = cast(Any, schema).has_context_dependent_function
        attributes = schema.attributes.items()
        self.kinds = {name: int(cast(Any, each.type)) for name, each in attributes}
        self.required = [name for name, each in attributes if each.required]
        self._default_protos = [a.default_value for _, a in attributes if a.default_value.type]
        self.defaults = {each.name: attribute_value(each) for each in self._default_protos}
        self.fixed_dtypes = _TYPE_STRINGS | {
            each.type_param_str: _TYPE_STRINGS.get(each.allowed_type_strs[0], dtypes.UNKNOWN)
            for each in schema.type_constraints
            if len(each.allowed_type_strs) == 1
        }

    def function(self, node: NodeProto, inputs: Sequence[Spec | None]) -> FunctionProto | None:
        schema = self._schema
        if any(spec and spec.dtype in dtypes.FOREIGN for spec in inputs):
            return None
        if schema.has_function:
            serialized = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        elif schema.has_context_dependent_function:
            try:
                serialized = schema.get_context_dependent_function_with_opset_version(
                    max(schema.context_dependent_function_opset_versions),
                    node.SerializeToString(),
                    [_type_of(spec).SerializeToString() for spec in inputs],
                )
            except (InferenceError, RuntimeError, ValueError, IndexError) as error:
                raise malformed(f"{self.name} has no definition for these operands") from error
        else:
            return None
        function = FunctionProto.FromString(serialized)
        function.attribute_proto.extend(self._default_protos)
        return function if function.node else None


def _type_of(spec: Spec | None) -> TypeProto:
    kind = TypeProto()
    if spec:
        kind.tensor_type.elem_type = CODES[spec.dtype]
        if spec.dims is not None:
            kind.tensor_type.shape.SetInParent()
        for dim in spec.dims or ():
            kind.tensor_type.shape.dim.add(dim_value=dim if isinstance(dim, int) else None)
    return kind


class _FromRule(Schema):
    """The schema of an op that the onnx package does not know."""

    def __init__(self, name: str) -> None:
        self.name, self.op, self.version = name, name.rpartition(".")[2], 1
        _, *parameters = inspect.signature(RULES[name].infer).parameters.values()
        attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _FACTS]
        given = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.inputs = [Parameter(p.name, "", p.annotation is not Spec) for p in given]
        least = sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in given)
        is_open = given[-1].kind is given[-1].VAR_POSITIONAL
        self.input_counts = range(least, 2**31 if is_open else len(given) + 1)
        self.outputs, self.max_outputs = [Parameter("", "", False)], math.inf
        self.kinds = {p.name: _KINDS[p.annotation] for p in attributes}
        self.required = [p.name for p in attributes if p.default is p.empty]
        self.defaults, self.fixed_dtypes = {}, {"": dtypes.UNKNOWN}

    def attributes(self, given: Sequence[AttributeProto]) -> dict[str, Any]:
        others = {each.name: attribute_value(each) for each in given if each.name not in _FACTS}
        return others | super().attributes(given)


@functools.lru_cache(maxsize=4096)
def schema_of(op: str, domain: str, opset: int) -> Schema | None:
    """`domain` is "" for the default one."""
    name = f"{domain}.{op}" if domain else op
    if name == "LayerNormalization":  # ONNX Runtime's optimiser writes it at any opset.
        opset = max(opset, 17)
    if "." in op or not defs.has(op, domain):
        return _FromRule(name) if name in RULES and "." not in op else None
    try:
        return _Published(name, defs.get_schema(op, opset, domain))
    except defs.SchemaError:
        return None
