"""Whatever a caller passes to an op function, as the values of one recorder."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opwire._client import current_client
from opwire._convert import is_untyped, settle_dtypes, to_numpy
from opwire._recorder import Cell, Recorder, recorder_of, tracing
from opwire._session import Session
from opwire_ops import dtypes
from opwire_ops.attributes import Attrs, plain_item
from opwire_ops.dtypes import FLOAT, INTEGER
from opwire_ops.errors import Error, InvalidArgument
from opwire_ops.op import Mixing, Op, find_op
from opwire_ops.symbolic import Expr
from opwire_ops.value import Value

# The dtypes of numbers that have no array beside them.
NUMBER_TYPES: dict[type, str] = {bool: "bool", int: "int64", float: "float64", Expr: "int64"}
_EXAMPLES = {"bool": True, "int64": 1, "float64": 0.5}


def recorder_for(operands: Iterable[object]) -> Recorder:
    """The running trace, else the recorder of the Arrays among `operands`, else the current one."""
    if (found := tracing.get()) is not None:
        return found
    for each in operands:
        if isinstance(each, Cell) and (recorder := recorder_of(each._value)) is not found:
            found = recorder if found is None else _common(found, recorder)
    return found or current_client()._home


def _common(a: Recorder, b: Recorder) -> Recorder:
    if not (isinstance(a, Session) and isinstance(b, Session)):
        return b if isinstance(a, Session) else a  # A trace takes in other arrays.
    if a.client is not b.client:
        raise InvalidArgument("the arrays belong to different clients. Move one with to_device.")
    raise InvalidArgument(
        f"the arrays are on {a.device} and on {b.device}. Move one with to_device.", "MIXED_DEVICES"
    )


def to_value(recorder: Recorder, operand: Any, dtype: str | None = None) -> Value:
    """An Array, a number or anything like an array, converted to `dtype` if that is given."""
    if isinstance(operand, Cell):
        value = recorder.adopt(operand)
        return value if dtype is None or dtype == value.spec.dtype else value.astype(dtype)
    if own := NUMBER_TYPES.get(type(operand)):
        dtype = dtype or own
        if dtype in INTEGER and type(operand) is not Expr and not dtypes.fits(operand, dtype):
            raise InvalidArgument(f"the number {operand} does not fit {dtype}.", "BAD_DTYPE")
        return recorder.number(plain_item(operand) if type(operand) is int else operand, dtype)  # type: ignore[arg-type]
    array = to_numpy(operand, "an operand", dtype if is_untyped(operand) else None)
    own = dtypes.name_of(array.dtype)
    value = recorder.snapshot(array.copy()) if array.ndim else recorder.number(array.item(), own)
    return value.astype(dtype or own)


def _plain_dtype(op: Op, given: Sequence[Any]) -> str | None:
    """The dtype that Python numbers take, in the common case that needs no second look."""
    dtype = None
    for slot, each in zip(op.signature.inputs_for(len(given)), given):
        if isinstance(each, Cell) and each._weak is None:
            dtype = dtype or (None if slot.own_dtype else each._value.spec.dtype)
        elif each is not None and (slot.own_dtype or type(each) not in (int, float)):
            return None
    return dtype if dtype in FLOAT and op.mixing is not Mixing.ANY else None


def _values(recorder: Recorder, op: Op, given: Sequence[Any]) -> list[Value | None]:
    if all(each is None or (isinstance(each, Cell) and each._weak is None) for each in given):
        return [None if each is None else recorder.adopt(each) for each in given]
    if dtype := _plain_dtype(op, given):
        return [
            None
            if each is None
            else to_value(recorder, each, None if isinstance(each, Cell) else dtype)
            for each in given
        ]
    # Where only the kind of a number is known, an example of that kind settles its dtype.
    known = [_example(each) for each in given]
    declared = op.signature.inputs_for(len(given))
    arrays = [
        each if each is None or isinstance(each, Cell) else to_numpy(each, f"input {slot.name}")
        for slot, each in zip(declared, known)
    ]
    return [
        None
        if settled is None
        else to_value(recorder, settled if each is seen else each, dtypes.name_of(settled.dtype))
        for each, seen, settled in zip(given, known, settle_dtypes(op, known, arrays))
    ]


def _example(operand: Any) -> Any:
    if isinstance(operand, Cell) and operand._weak is not None:
        return _EXAMPLES[operand._value.dtype]
    return 1 if isinstance(operand, Expr) else operand


def _known_attrs(attrs: Attrs) -> Attrs:
    """`attrs`, with any Array in them fetched."""

    def known(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(item, Cell) for item in value):
            return [*map(known, value)]
        return np.asarray(value) if isinstance(value, Cell) else value

    return {name: known(value) for name, value in attrs.items()}


def record_call(name: str, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Value]:
    op = find_op(name)
    try:
        if op.signature.takes_many and len(inputs) == 1 and _is_list_of_arrays(inputs[0]):
            inputs = inputs[0]
        given = op.bind_inputs(inputs)
        bound = op.bind_attrs(_known_attrs(attrs) if attrs else attrs)
        recorder = recorder_for(given)
        return recorder.apply(op, _values(recorder, op, given), bound)
    except Error as error:
        op.blame(error)
        raise


def _is_list_of_arrays(given: object) -> bool:
    return isinstance(given, list | tuple) and not all(map(is_untyped, given))
