"""ONNX's dtypes, tensors and attributes, as plain values."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto

from opwire_ops import dtypes
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.onnx_dtypes import DTYPES
from opwire_ops.spec import MAX_FLOAT_VALUES, MAX_VALUES, Spec, check_shape
from opwire_shapes.contents.tensors import small_count, with_elements

CODES = {name: code for code, name in DTYPES.items()}

# The struct code of raw data, and the field that holds the elements otherwise.
_STORAGE = {
    "float32": ("f", "float_data"),
    "float64": ("d", "double_data"),
    "float16": ("e", "int32_data"),
    "int64": ("q", "int64_data"),
    "int32": ("i", "int32_data"),
    "int16": ("h", "int32_data"),
    "int8": ("b", "int32_data"),
    "uint8": ("B", "int32_data"),
    "bool": ("?", "int32_data"),
}


def malformed(problem: str) -> InvalidArgument:
    return InvalidArgument(f"the model is malformed: {problem}.", "BAD_MODEL")


def text_of(field: str | bytes) -> str:
    """A string field as text. Protobuf gives bytes if it is not UTF-8, which is an error."""
    if isinstance(field, bytes):
        raise malformed(f"the name {quote(field)} is not UTF-8")
    return field


def dtype_of(code: int) -> str:
    return DTYPES.get(code, dtypes.UNKNOWN)


def _count_if_read(dims: Sequence[int], dtype: str) -> int | None:
    return small_count(dims, MAX_FLOAT_VALUES if dtype in dtypes.FLOAT else MAX_VALUES)


def constant(dims: Sequence[int], dtype: str, elements: Sequence[Any]) -> Spec:
    """A constant's Spec, with its elements if they are few."""
    return with_elements(dims, dtype, None if _count_if_read(dims, dtype) is None else elements)


def spec_of_tensor(tensor: TensorProto) -> Spec:
    """A tensor's Spec, with its elements if they are few and the client has not stripped them."""
    dims, dtype = tuple(tensor.dims), dtype_of(tensor.data_type)
    if dims and min(dims) < 0:
        raise malformed(f"the tensor {quote(tensor.name)} has a negative dim")
    check_shape(dims)
    count = _count_if_read(dims, dtype)
    if count is None or dtype not in _STORAGE:
        return Spec.of(dims, dtype)
    code, field = _STORAGE[dtype]
    elements: Sequence[Any]
    if raw := tensor.raw_data:
        is_whole = len(raw) == count * struct.calcsize(code)
        elements = struct.unpack(f"<{count}{code}", raw) if is_whole else ()
    elif not (elements := tuple(getattr(tensor, field))) and count:
        return Spec.of(dims, dtype)
    elif dtype == "float16":
        elements = np.array(elements).astype("uint16").view(dtype).tolist()
    elif dtype == "bool":
        elements = [*map(bool, elements)]
    elif dtype in dtypes.INTEGER and not all(dtypes.fits(each, dtype) for each in elements):
        elements = ()
    if len(elements) != count:
        raise malformed(
            f"the data of the tensor {quote(tensor.name)} does not fit its dims and dtype"
        )
    return with_elements(dims, dtype, elements)


def spec_of_sparse(tensor: SparseTensorProto) -> Spec:
    check_shape(dims := tuple(tensor.dims))
    return Spec.of(dims, dtype_of(tensor.values.data_type))


def attribute_value(attribute: AttributeProto) -> Any:
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return tuple(attribute.strings)
        case AttributeProto.TENSOR:
            return spec_of_tensor(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return spec_of_sparse(attribute.sparse_tensor)
        case AttributeProto.GRAPH:
            return attribute.g
    return None
