"""Dims and Specs to and from messages."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from opwire_ops.errors import InvalidArgument
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, Formula, parse_condition, parse_dim, postfix
from opwire_protos.tensors import decode_dtype, encode_dtype
from opwire_protos.v1 import graph_pb2, spec_pb2

T = TypeVar("T")

_OPERATORS = {
    "+": spec_pb2.OPERATOR_ADD,
    "-": spec_pb2.OPERATOR_SUBTRACT,
    "*": spec_pb2.OPERATOR_MULTIPLY,
    "//": spec_pb2.OPERATOR_FLOOR_DIVIDE,
    "%": spec_pb2.OPERATOR_REMAINDER,
    "negate": spec_pb2.OPERATOR_NEGATE,
    "min": spec_pb2.OPERATOR_MIN,
    "max": spec_pb2.OPERATOR_MAX,
    "broadcast": spec_pb2.OPERATOR_BROADCAST,
    "==": spec_pb2.OPERATOR_EQUAL,
    "!=": spec_pb2.OPERATOR_NOT_EQUAL,
    "<=": spec_pb2.OPERATOR_AT_MOST,
    ">=": spec_pb2.OPERATOR_AT_LEAST,
    "and": spec_pb2.OPERATOR_AND,
    "or": spec_pb2.OPERATOR_OR,
}
_OPERATOR_NAMES = {code: name for name, code in _OPERATORS.items()}


def _encode_step(step: postfix.Step) -> spec_pb2.Step:
    if isinstance(step, postfix.Operator):
        return spec_pb2.Step(operator=_OPERATORS[step.name])
    return spec_pb2.Step(constant=step) if isinstance(step, int) else spec_pb2.Step(symbol=step)


def _decode_step(step: spec_pb2.Step) -> postfix.Step:
    if step.HasField("constant"):
        return step.constant
    if step.HasField("symbol"):
        return step.symbol
    if step.operator not in _OPERATOR_NAMES:
        raise InvalidArgument(f"a step has the unknown operator {step.operator}.", "BAD_EXPRESSION")
    return postfix.Operator(_OPERATOR_NAMES[step.operator])


def encode_expression(value: Dim | Formula) -> spec_pb2.Expression:
    return spec_pb2.Expression(text=str(value), steps=map(_encode_step, postfix.to_steps(value)))


def _decode_expression(
    message: spec_pb2.Expression,
    build: Callable[[Sequence[postfix.Step]], T],
    parse: Callable[[str], T],
) -> T:
    return build([*map(_decode_step, message.steps)]) if message.steps else parse(message.text)


def decode_size_expression(message: spec_pb2.Expression) -> Dim:
    return _decode_expression(message, postfix.build_dim, parse_dim)


def decode_condition(message: spec_pb2.Expression) -> Condition:
    return _decode_expression(message, postfix.build_condition, parse_condition)


def encode_dim(dim: Dim) -> spec_pb2.Dim:
    if isinstance(dim, int):
        return spec_pb2.Dim(size=dim)
    return spec_pb2.Dim(expression=encode_expression(dim))


def decode_dim(message: spec_pb2.Dim) -> Dim:
    if message.HasField("size"):
        return message.size
    if not message.HasField("expression"):
        raise InvalidArgument("a Dim must have a size or an expression.", "BAD_EXPRESSION")
    return decode_size_expression(message.expression)


def encode_spec(
    spec: Spec | None, encode_dim: Callable[[Dim], spec_pb2.Dim] = encode_dim
) -> spec_pb2.Spec:
    if spec is None:
        return spec_pb2.Spec()
    values = None if spec.values is None else spec_pb2.DimList(items=map(encode_dim, spec.values))
    return spec_pb2.Spec(
        dtype=encode_dtype(spec.dtype),
        dims=map(encode_dim, spec.dims or ()),
        unknown_rank=spec.dims is None,
        values=values,
    )


def decode_spec(message: spec_pb2.Spec) -> Spec:
    if message.unknown_rank and message.dims:
        raise InvalidArgument("a Spec of unknown rank must have no dims.")
    return Spec(
        None if message.unknown_rank else map(decode_dim, message.dims),
        decode_dtype(message.dtype),
        [*map(decode_dim, message.values.items)] if message.HasField("values") else None,
    )


def decode_optional_spec(message: spec_pb2.Spec) -> Spec | None:
    return decode_spec(message) if message.ByteSize() else None


def encode_named_spec(name: str, spec: Spec) -> graph_pb2.NamedSpec:
    return graph_pb2.NamedSpec(name=name, spec=encode_spec(spec))
