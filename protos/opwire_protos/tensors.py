"""Tensors to and from messages. The bytes of large ones travel apart, as one chunked payload."""

from collections.abc import Callable, Iterable, MutableSequence, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, ShapeError
from opwire_ops.spec import Spec, check_shape, extent
from opwire_protos.v1.tensor_pb2 import DataType, Tensor

MAX_MESSAGE_BYTES = 64 << 20
INLINE_BYTES = 1 << 20  # For all the tensors of one message together.

_CODES = {
    name: DataType.Value(f"DATA_TYPE_{name.upper()}") for name in (*dtypes.ANY, *dtypes.FOREIGN)
}
_NAMES = {_CODES[name]: name for name in dtypes.ANY}
_INFERRED_NAMES = {code: name for name, code in _CODES.items()}

Allocator = Callable[[Spec], HostArray]


def encode_dtype(name: str) -> DataType.ValueType:
    return _CODES[name]


def decode_dtype(code: DataType.ValueType) -> str:
    if code not in _NAMES:
        known = ", ".join(map(DataType.Name, _NAMES))
        raise InvalidArgument(f"dtype number {code} is not one of {known}.", "BAD_DTYPE")
    return _NAMES[code]


def decode_inferred_dtype(code: DataType.ValueType) -> str:
    """The shape service also describes tensors that no op takes."""
    return _INFERRED_NAMES.get(code, dtypes.UNKNOWN)


def decode_dtypes(codes: Iterable[DataType.ValueType]) -> tuple[str, ...]:
    """The names of those dtypes that this version knows. A newer server may list more."""
    return tuple(_NAMES[code] for code in codes if code in _NAMES)


def bytes_of(array: HostArray) -> memoryview:
    """The memory of a C-contiguous array. bfloat16 has no buffer format of its own."""
    return array.reshape(-1).view(np.uint8).data


def encode_tensors(
    arrays: Iterable[HostArray | None], into: Any, inline_bytes: int = INLINE_BYTES
) -> list[memoryview]:
    """Add C-contiguous arrays to a repeated Tensor field. Returns the chunked ones' bytes."""
    payload: list[memoryview] = []
    for array in arrays:
        tensor = into.add()
        if array is None:
            continue
        tensor.dtype = _CODES[dtypes.name_of(array.dtype)]
        tensor.shape.extend(array.shape)
        if array.nbytes <= inline_bytes:
            tensor.data = array.tobytes()
            inline_bytes -= array.nbytes
        else:
            tensor.chunked = True
            payload.append(bytes_of(array))
    return payload


class Announced(NamedTuple):
    """A checked Tensor message. `data` is None if the bytes are still to come."""

    spec: Spec
    data: bytes | None


def decode_tensor(tensor: Tensor, label: str) -> Announced | None:
    """Check a Tensor without allocating for it. None is an absent input."""
    # ByteSize also counts fields from a newer client, which must not pass for an absent input.
    if not (tensor.dtype or tensor.ByteSize()):
        return None
    data, shape = tensor.data, tuple(tensor.shape)
    try:
        spec = Spec.of(shape, decode_dtype(tensor.dtype))
        check_shape(shape)
        if extent(shape, spec.dtype) > dtypes.INT64_MAX:
            raise ShapeError(f"{spec} is too large to address.")
        if tensor.chunked and data:
            raise InvalidArgument("a chunked tensor must have no data of its own.", "BAD_TENSOR")
        if not tensor.chunked and len(data) != spec.nbytes:
            raise InvalidArgument(
                f"{spec} takes {spec.nbytes} bytes, but data has {len(data)}. "
                "Send its elements little-endian and row-major, with no padding.",
                "BAD_TENSOR",
            )
    except InvalidArgument as error:
        error.args = (f"{label}: {error}",)
        raise
    return Announced(spec, None if tensor.chunked else data)


def read_all(messages: Iterable[Tensor], role: str) -> list[Announced]:
    """Check tensors of which none may be absent."""
    found = [decode_tensor(each, f"{role} {n}") for n, each in enumerate(messages)]
    if None in found:
        raise InvalidArgument(f"{role} {found.index(None)} is an empty message.", "BAD_TENSOR")
    return [*filter(None, found)]


def empty(spec: Spec) -> HostArray:
    return np.empty(spec.sizes, dtypes.NUMPY[spec.dtype])


def make_array(
    tensor: Announced, payload: MutableSequence[memoryview], allocate: Allocator = empty
) -> HostArray:
    """A writable array for `tensor`. If it is chunked, its memory is added to `payload`."""
    array = allocate(tensor.spec)
    if array.size and tensor.data is None:
        payload.append(bytes_of(array))
    elif tensor.data:
        bytes_of(array)[:] = tensor.data
    return array


def payload_size(payload: Sequence[memoryview]) -> int:
    return sum(map(len, payload))
