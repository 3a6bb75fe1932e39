"""Finds attention that a model spells out, since the one op is faster and holds no scores."""

import math
from typing import Any

from opwire_ops.declaration.value import Value
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import ops


def _operands(tensor: Tensor, op: str, **attrs: object) -> Any:
    """The inputs of the node that made `tensor`, if it is such a call of `op`."""
    origin = tensor.origin
    if origin and origin.op == op and all(origin.attrs[n] == attrs[n] for n in attrs):
        return origin.inputs
    return None


def _number(tensor: Tensor) -> float | None:
    value = tensor.fill_value
    return value if isinstance(value, int | float) and tensor.spec.dims in ((), (1,)) else None


def _scaled_product(scores: Tensor) -> tuple[Tensor, Tensor, float] | None:
    """`a`, `b` and `scale`, if `scores` is ``scale * (a @ b)``."""
    scale = 1.0
    for op, power in (("multiply", 1), ("divide", -1)):
        if (pair := _operands(scores, op)) and 1e-6 < (number := _number(pair[1]) or 0) < 1e6:
            scores, scale = pair[0], scale * number**power
    factors = _operands(scores, "matmul", transpose_x=False, transpose_y=False)
    return factors and (factors[0], factors[1], scale)


def _without_nan_guard(weights: Tensor) -> Tensor:
    """`x`, if `weights` is ``where(isnan(x), 0, x)``, as torch exports it. Else `weights`."""
    if (choice := _operands(weights, "where")) and (tested := _operands(choice[0], "isnan")):
        is_guard = tested[0].name == choice[2].name and _number(choice[1]) == 0
        return choice[2] if is_guard else weights
    return weights


def as_attention(weights: Tensor, value: Tensor) -> Value | None:
    """``weights @ value``, if `weights` is ``softmax(scale * query @ key.mT + mask)``."""
    softmax = _without_nan_guard(weights)
    if weights.dtype != "float32" or weights.is_constant or len(weights.spec.dims or ()) < 3:
        return None
    last = weights.rank - 1
    given = _operands(softmax, "softmax", axis=-1) or _operands(softmax, "softmax", axis=last)
    if not given:
        return None
    scores, mask = _operands(given[0], "add") or (given[0], None)
    if not (product := _scaled_product(scores)) or scores.spec.dims != weights.shape:
        return None
    query, keys, scale = product
    if any((each.spec.dims or ())[:-2] != weights.shape[:-2] for each in (query, keys, value)):
        return None
    if mask and not mask.spec.dims:
        return None
    if mask and softmax is weights:
        # For a query that sees no key, the op gives zeros and a bare softmax gives NaN.
        highest = ops.max(mask, axis=[-1], keepdim=True, initial=-math.inf)
        mask = mask + (highest - highest)
    key = ops.permute_dims(keys, axes=[*range(last - 1), last, last - 1])
    out: Value = ops.attention(query, key, value, mask, scale=scale)
    if softmax is weights:
        return out
    # The guard zeroes a row of NaN weights. What is left is 0, or NaN where a value is not finite.
    return ops.where(ops.isnan(out), ops.sum(value * 0, axis=[-2], keepdim=True), out)
