"""A fused elementwise computation, and its body as source text for numba or CUDA C."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.fusion.erf import erf
from opwire_ops.dtypes import COMPLEX, FLOAT, HALF, INTEGER


class Formula(NamedTuple):
    """One primitive, for whole NumPy arrays and for one element.

    `source` is both Python and C++: cpu/codegen/scalar_math.py and cuda/source/formulas.cuh
    define the same names. `wrapping` makes integer overflow defined.
    """

    plain: Callable[..., Any]
    source: str


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        # For one exponent of 0.5 NumPy takes a square root, which differs at -0 and -inf.
        return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), y)
    # NumPy refuses a negative exponent. Only 1 and -1 then give anything but 0.
    return np.power(x, np.where(y < 0, y & 1, y)) * ((y >= 0) | (x == 1) | (x == -1))


FORMULAS = {
    "abs": Formula(np.abs, "magnitude({0})"),
    "negative": Formula(np.negative, "-wrapping({0})"),
    "sign": Formula(np.sign, "choose({0} != {0}, {0}, ({0} > 0) - ({0} < 0))"),
    "sqrt": Formula(np.sqrt, "sqrt({0})"),
    "exp": Formula(np.exp, "exp({0})"),
    "expm1": Formula(np.expm1, "expm1({0})"),
    "log": Formula(np.log, "log({0})"),
    "log1p": Formula(np.log1p, "log1p({0})"),
    "sin": Formula(np.sin, "sin({0})"),
    "cos": Formula(np.cos, "cos({0})"),
    "log2": Formula(np.log2, "log2({0})"),
    "log10": Formula(np.log10, "log10({0})"),
    "tan": Formula(np.tan, "tan({0})"),
    "asin": Formula(np.arcsin, "asin({0})"),
    "acos": Formula(np.arccos, "acos({0})"),
    "atan": Formula(np.arctan, "atan({0})"),
    "sinh": Formula(np.sinh, "sinh({0})"),
    "cosh": Formula(np.cosh, "cosh({0})"),
    "tanh": Formula(np.tanh, "tanh({0})"),
    "asinh": Formula(np.arcsinh, "asinh({0})"),
    "acosh": Formula(np.arccosh, "acosh({0})"),
    "atanh": Formula(np.arctanh, "atanh({0})"),
    "erf": Formula(erf, "erf({0})"),
    "floor": Formula(np.floor, "floor({0})"),
    "ceil": Formula(np.ceil, "ceil({0})"),
    "trunc": Formula(np.trunc, "trunc({0})"),
    "signbit": Formula(np.signbit, "copysign(float32(1), {0}) < 0"),
    "round": Formula(np.rint, "rint({0})"),
    "isnan": Formula(np.isnan, "{0} != {0}"),
    "isinf": Formula(np.isinf, "({0} == {0}) & ({0} - {0} != 0)"),
    "isfinite": Formula(np.isfinite, "{0} - {0} == 0"),
    "logical_not": Formula(np.logical_not, "{0} == 0"),
    "bitwise_invert": Formula(np.invert, "~{0}"),
    "add": Formula(np.add, "wrapping({0}) + wrapping({1})"),
    "subtract": Formula(np.subtract, "wrapping({0}) - wrapping({1})"),
    "multiply": Formula(np.multiply, "wrapping({0}) * wrapping({1})"),
    "divide": Formula(np.divide, "{0} / {1}"),
    "floor_divide": Formula(np.floor_divide, "floored_quotient({0}, {1})"),
    "remainder": Formula(np.remainder, "floored_remainder({0}, {1})"),
    "pow": Formula(_power, "power({0}, {1})"),
    "maximum": Formula(np.maximum, "choose(({0} > {1}) | ({0} != {0}), {0}, {1})"),
    "minimum": Formula(np.minimum, "choose(({0} < {1}) | ({0} != {0}), {0}, {1})"),
    "atan2": Formula(np.arctan2, "atan2({0}, {1})"),
    "hypot": Formula(np.hypot, "hypot({0}, {1})"),
    "copysign": Formula(np.copysign, "copysign({0}, {1})"),
    "nextafter": Formula(np.nextafter, "nextafter({0}, {1})"),
    "less": Formula(np.less, "{0} < {1}"),
    "less_equal": Formula(np.less_equal, "{0} <= {1}"),
    "greater": Formula(np.greater, "{0} > {1}"),
    "greater_equal": Formula(np.greater_equal, "{0} >= {1}"),
    "equal": Formula(np.equal, "{0} == {1}"),
    "not_equal": Formula(np.not_equal, "{0} != {1}"),
    "logical_and": Formula(np.logical_and, "{0} & {1}"),
    "logical_or": Formula(np.logical_or, "{0} | {1}"),
    "logical_xor": Formula(np.logical_xor, "{0} ^ {1}"),
    "bitwise_and": Formula(np.bitwise_and, "{0} & {1}"),
    "bitwise_or": Formula(np.bitwise_or, "{0} | {1}"),
    "bitwise_xor": Formula(np.bitwise_xor, "{0} ^ {1}"),
    "bitwise_left_shift": Formula(
        np.left_shift, "choose(wrapping({1}) < 64, wrapping({0}) << wrapping({1} & 63), 0)"
    ),
    "bitwise_right_shift": Formula(np.right_shift, "shifted_right({0}, wrapping({1}))"),
    "where": Formula(np.where, "choose({0} != 0, {1}, {2})"),
}

# Only CUDA C has complex numbers. Any other formula serves them through complex.cuh's overloads.
_COMPLEX_SOURCES = {
    "complex": "{dtype}({0}, {1})",
    "conj": "{dtype}({0}.real, -{0}.imag)",
    "isinf": "isinf({0}.real) || isinf({0}.imag)",
}

# Generated code combines two values with `fold_sum`, `fold_prod` and so on.
REDUCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

# These take longer than reading and writing memory does.
COMPUTE_BOUND = {
    *("exp", "expm1", "log", "log1p", "log2", "log10", "pow", "hypot", "floor_divide", "remainder"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf"),
}


class Instruction(NamedTuple):
    """``astype`` or one of `FORMULAS`, applied to registers, giving a register of `dtype`.

    Or one of `REDUCTIONS`, whose operands are a scalar to start from, and the term. Folding in that
    scalar twice must change nothing.
    """

    op: str
    operands: tuple[int, ...]
    dtype: str


class Fusion(NamedTuple):
    """A computation on one element. It holds no shape and no value, so it can key a cache.

    Registers are numbered through the inputs, the scalars and then the instructions. By default
    the last one is the only result.
    """

    inputs: tuple[str, ...]
    scalars: tuple[str, ...] = ()
    instructions: tuple[Instruction, ...] = ()
    results: tuple[int, ...] = (-1,)

    @property
    def first_computed(self) -> int:
        return len(self.inputs) + len(self.scalars)

    @property
    def result_registers(self) -> list[int]:
        return [each % (self.first_computed + len(self.instructions)) for each in self.results]

    @property
    def result_dtypes(self) -> list[str]:
        return [*map(self.dtypes.__getitem__, self.results)]

    @property
    def reduces(self) -> bool:
        return any(each.op in REDUCTIONS for each in self.instructions)

    @property
    def is_compute_bound(self) -> bool:
        return any(each.op in COMPUTE_BOUND for each in self.instructions)

    def instruction(self, register: int) -> Instruction:
        return self.instructions[register - self.first_computed]

    def totals(self) -> dict[int, Instruction]:
        """The reductions that are results, by their positions among those."""
        computed = ((n, r) for n, r in enumerate(self.result_registers) if r >= self.first_computed)
        return {n: each for n, r in computed if (each := self.instruction(r)).op in REDUCTIONS}

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtype of each register."""
        return (*self.inputs, *self.scalars, *(each.dtype for each in self.instructions))


def storage_type(dtype: str) -> str:
    """The type in which generated code holds a dtype. Half floats are held as their bits."""
    return "uint16" if dtype in HALF else "uint8" if dtype == "bool" else dtype


def _conversion(operand: str, source: str, target: str) -> str:
    if target == "bool":
        return f"{operand} != 0"
    if source in FLOAT and target == "uint64":
        return f"saturate_unsigned(float64({operand}))"
    if source in FLOAT and target in INTEGER:
        limits = np.iinfo(target)  # C++ has no literal for the least int64.
        real = "float32" if source != "float64" and limits.bits <= 16 else "float64"
        return f"saturate({real}({operand}), {limits.min + 1} - 1, {limits.max})"
    if (source, target) == ("float64", "float16"):
        return f"round_to_odd({operand})"  # Else going through float32 would round twice.
    return operand


def expression(op: str, operands: Sequence[str], kinds: Sequence[str], dtype: str) -> str:
    """The source of one instruction on named operands of dtypes `kinds`, such as ``int8(a & b)``.

    A reduction's is one step of it. No text from a request reaches this.
    """
    read = [f"from_{kind}({name})" if kind in HALF else name for name, kind in zip(operands, kinds)]
    if op == "astype":
        value = _conversion(read[0], kinds[0], dtype)
    elif op in REDUCTIONS:
        value = f"fold_{op}({', '.join(read)})"
    elif op in _COMPLEX_SOURCES and (dtype in COMPLEX or kinds[0] in COMPLEX):
        value = _COMPLEX_SOURCES[op].format(*read, dtype=dtype)
    else:
        value = FORMULAS[op].source.format(*read)
    return f"to_{dtype}(float32({value}))" if dtype in HALF else f"{storage_type(dtype)}({value})"


def source_of(fusion: Fusion, register: int) -> str:
    """The `expression` for a register. It calls the others ``r0``, ``r1`` and so on."""
    (op, operands, dtype), kinds = fusion.instruction(register), fusion.dtypes
    read = (register, operands[1]) if op in REDUCTIONS else operands
    return expression(op, [f"r{r}" for r in read], [kinds[r] for r in read], dtype)
