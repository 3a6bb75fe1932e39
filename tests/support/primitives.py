"""The elementwise primitives' NumPy equivalents, and inputs that reach their corners."""

import numpy as np

from opwire_ops.dtypes import FLOAT, HALF, NUMPY
from opwire_ops.op import OPS

PRIMITIVES = {
    "abs": np.abs,
    "add": np.add,
    "divide": np.divide,
    "equal": np.equal,
    "exp": np.exp,
    "less": np.less,
    "less_equal": np.less_equal,
    "log1p": np.log1p,
    "maximum": np.maximum,
    "multiply": np.multiply,
    "negative": np.negative,
    "not_equal": np.not_equal,
    "subtract": np.subtract,
    "where": np.where,
}


def corners(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype not in FLOAT:
        limits = np.iinfo(dtype)
        return np.array([0, 1, 7, 100, limits.min, limits.min + 1, limits.max], dtype)
    values = [0.0, 1, 0.3, 2.7, 1e-7, 1e-40, 88.7, 300, 65520, 3e9, 1e19, 1e300, np.inf, np.nan]
    values.append(1 + 2**-11 + 2**-40)  # Rounds up to float16, but down by way of float32.
    with np.errstate(over="ignore"):
        return np.array([*values, *np.negative(values)]).astype(NUMPY[dtype])


def primitive_call(op, dtype):
    """Inputs that broadcast to every combination of corners, and the right result."""
    declared = OPS[op].signature.inputs
    inputs = [
        corners("bool" if each.own_dtype else dtype).reshape([-1] + [1] * (len(declared) - 1 - n))
        for n, each in enumerate(declared)
    ]
    with np.errstate(all="ignore"):
        result = PRIMITIVES[op](
            *(x.astype("float32") if x.dtype.name in HALF else x for x in inputs)
        )
        return inputs, result if result.dtype == bool else result.astype(NUMPY[dtype])
