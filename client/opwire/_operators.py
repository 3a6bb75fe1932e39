"""Python's operators. They promote as NumPy 2 does, by casting before an op that never does."""

import functools
from typing import Any

import numpy as np

from opwire._convert import is_untyped, to_numpy
from opwire._operands import NUMBER_TYPES, recorder_for, stacked, to_value
from opwire._recorder import Cell
from opwire_ops import dtypes
from opwire_ops.dtypes import FLOAT, HALF, INTEGER
from opwire_ops.errors import Error
from opwire_ops.op import OPS, Op
from opwire_ops.value import Value

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_ON_BOOLS = {"add": "logical_or", "multiply": "logical_and", "bitwise_invert": "logical_not"}
_NO_SOURCES: frozenset[int] = frozenset()


def kind_of(dtype: str) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    return 2 if dtype in FLOAT else int(dtype in INTEGER)


def _promoted(a: str, b: str) -> str:
    if a == b:
        return a
    if a in HALF and b in HALF:
        return "float32"
    # NumPy knows no bfloat16, which goes wherever float16 would.
    common = np.result_type(*("float16" if each in HALF else each for each in (a, b))).name
    return "bfloat16" if common == "float16" and "bfloat16" in (a, b) else common


@functools.cache
def _resolve(name: str, a: str, a_is_weak: bool, b: str, b_is_weak: bool) -> tuple[Op, str]:
    """The op for an operator, and the dtype that both operands are cast to."""
    if a_is_weak != b_is_weak and (
        kind_of(a) <= kind_of(b) if a_is_weak else kind_of(b) <= kind_of(a)
    ):
        dtype = b if a_is_weak else a
    else:
        dtype = _promoted(a, b)
    if name == "divide" and dtype not in FLOAT:
        return OPS[name], "float64"
    if dtype == "bool" and name in _ON_BOOLS and not (a_is_weak and b_is_weak):
        return OPS[_ON_BOOLS[name]], dtype
    if dtype == "bool" and "bool" not in OPS[name].signature.inputs[0].dtypes:
        if a_is_weak and b_is_weak:
            return OPS[name], "int64"
        if name not in ("subtract", "matmul"):  # In NumPy, one is refused and one stays bool.
            return OPS[name], "int8"
    return OPS[name], dtype


def _typed(operand: Any) -> tuple[Any, str, frozenset[int] | None]:
    """An operand, its dtype, and what `Cell._weak` would be."""
    if isinstance(operand, Cell):
        return operand, operand._value.spec.dtype, operand._weak
    if dtype := NUMBER_TYPES.get(type(operand)):
        return operand, dtype, _NO_SOURCES
    if isinstance(joined := stacked(operand), Cell):
        return _typed(joined)
    array = to_numpy(operand, "an operand")
    if is_untyped(operand):
        return operand, dtypes.name_of(array.dtype), _NO_SOURCES
    return array, dtypes.name_of(array.dtype), None


def binary(name: str, left: Any, right: Any) -> tuple[Value, frozenset[int] | None]:
    """The result of an operator, and its `Cell._weak`."""
    (left, a, a_weak), (right, b, b_weak) = _typed(left), _typed(right)
    op, dtype = _resolve(name, a, a_weak is not None, b, b_weak is not None)
    weak = None if a_weak is None or b_weak is None else a_weak | b_weak
    if isinstance(left, list | tuple | range) or isinstance(right, list | tuple | range):
        weak = None
    recorder = recorder_for((left, right))
    try:
        if name == "pow":
            if type(right) is int and right == 2 and a != "bool":
                op, right = OPS["multiply"], left
            elif weak is not None and dtype == "int64" and right < 0:
                dtype = "float64"
        elif name in _COMPARISONS and type(right) is int and not dtypes.fits(right, dtype):
            dtype = "int64" if dtypes.fits(right, "int64") else "float64"
        elif name in _COMPARISONS and dtype in INTEGER and _has_unknown_number(left, right):
            dtype = "int64"  # The number is not known yet, and might not fit.
        operands = [to_value(recorder, left, dtype), to_value(recorder, right, dtype)]
        if name == "matmul":
            return _matmul(*operands), None
        return recorder.apply(op, operands, {})[0], weak
    except Error as error:
        op.blame(error)
        raise


def _has_unknown_number(*operands: Any) -> bool:
    return any(isinstance(each, Cell) and each._weak is not None for each in operands)


def _matmul(x: Value, y: Value) -> Value:
    if x.dtype in dtypes.REAL:
        return OPS["matmul"](x, y)
    return OPS["matmul"](x.astype("int32"), y.astype("int32")).astype(x.dtype)


def unary(name: str, operand: Cell) -> Value:
    value = recorder_for([operand]).adopt(operand)
    op = OPS[_ON_BOOLS.get(name, name) if value.dtype == "bool" else name]
    with op.blamed():
        return value if name == "abs" and value.dtype == "bool" else op(value)
