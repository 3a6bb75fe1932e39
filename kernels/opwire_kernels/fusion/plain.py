"""A Fusion as a Python function, with one NumPy call for each instruction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.loop import Domain
from opwire_kernels.fusion.program import FORMULAS, REDUCTIONS, Fusion
from opwire_ops import dtypes
from opwire_ops.dtypes import FLOAT, HALF, INTEGER

_limits = functools.cache(np.iinfo)


@functools.lru_cache(4096)
def plain_form(fusion: Fusion) -> Callable[..., list[Array]]:
    """``compute(domain, *inputs, *scalars)``. Its results broadcast to the outputs."""
    kinds, first, results = fusion.dtypes, fusion.first_computed, fusion.result_registers
    last_reader = {r: at for at, each in enumerate(fusion.instructions) for r in each.operands}
    names: dict[str, Any] = {}
    lines = [f"def compute({', '.join(['domain', *(f'r{r}' for r in range(first))])}):"]
    for at, (op, operands, dtype) in enumerate(fusion.instructions):
        names[f"f{at}"] = _function(op, tuple(kinds[r] for r in operands), dtype)
        arguments = [*["domain"] * (op in REDUCTIONS), *(f"r{r}" for r in operands)]
        lines.append(f"r{first + at} = f{at}({', '.join(arguments)})")
        dead = {r for r in operands if r >= first and last_reader[r] == at}.difference(results)
        lines += [f"del r{r}" for r in dead]
    lines.append(f"return [{', '.join(f'r{r}' for r in results)}]")
    exec("\n    ".join(lines), names)
    compute: Callable[..., list[Array]] = names["compute"]
    return compute


@functools.cache
def _function(op: str, kinds: Sequence[str], dtype: str) -> Callable[..., Array]:
    target = dtypes.NUMPY[dtype]

    def reduce(domain: Domain, start: Array, terms: Array) -> Array:
        if terms.shape != domain.shape:
            terms = np.broadcast_to(terms, domain.shape)
        return REDUCTIONS[op].reduce(terms, domain.axes, keepdims=True, initial=start)

    def rounded(*arrays: Array) -> Array:
        wide = [a.astype(np.float32) if kind in HALF else a for a, kind in zip(arrays, kinds)]
        result = _castable(wide[0], dtype) if op == "astype" else FORMULAS[op].plain(*wide)
        return np.asarray(result).astype(target, copy=False)

    if op in REDUCTIONS:
        return reduce
    if op == "astype" and "float32" in (*kinds, dtype) and {*kinds, dtype} <= {*FLOAT}:
        return lambda array: array.astype(target)
    if any(kind in HALF for kind in kinds):
        return rounded
    if op != "astype":
        return FORMULAS[op].plain
    if dtype == "bfloat16" or (kinds[0] in FLOAT and dtype in INTEGER):
        return rounded
    return lambda array: array.astype(target)


def _castable(array: Array, dtype: str) -> Array:
    """`array`, adjusted so that NumPy's cast to `dtype` gives the result that astype documents."""
    if dtype == "bfloat16":
        return array.astype(np.float32)
    if dtype_of(array) in FLOAT and dtype in INTEGER:
        limits = _limits(dtype)
        if array.size and limits.min <= float(array.min()) and float(array.max()) <= limits.max:
            return array
        wide = array.astype(np.float64)
        inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype)
        return np.where(
            wide >= limits.max, limits.max, np.where(wide <= limits.min, limits.min, inside)
        )
    return array
