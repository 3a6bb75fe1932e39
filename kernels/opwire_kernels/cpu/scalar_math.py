"""The names that formulas use, for numba. They have no calls or branches, so loops vectorise.

With libm's ``exp`` a loop stays scalar and is about nine times slower.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import float32, float64, int8, int16, int32, int64, uint8, uint16

from opwire_kernels.cpu.compiler import OPTIONS, inlined
from opwire_kernels.cpu.intrinsics import (
    choose,
    fma,
    from_float16,
    polynomial,
    reinterpret,
    to_float16,
    wrapping,
)

__all__ = [
    "choose",
    "exp",
    "float32",
    "float64",
    "from_bfloat16",
    "from_float16",
    "int8",
    "int16",
    "int32",
    "int64",
    "log1p",
    "magnitude",
    "round_to_odd",
    "saturate",
    "to_bfloat16",
    "to_float16",
    "uint8",
    "uint16",
    "wrapping",
]

magnitude = abs

# ln 2 in two parts. The first is short enough that its product with an exponent is exact.
_LN2_PARTS = {
    32: (0.693359375, math.log(2) - 0.693359375),
    64: (0.6931471803691238, 1.9082149292705877e-10),
}


def exp(x: Any) -> Any:
    """Within 2 ulp, subnormal results included."""
    raise NotImplementedError("only compiled code can call this")


def log1p(x: Any) -> Any:
    """Within 3 ulp."""
    raise NotImplementedError("only compiled code can call this")


def _number_types(x: Any) -> tuple[Any, Any]:
    return (float32, int32) if x == types.float32 else (float64, int64)


def _exp_for(x: Any) -> Any:
    real, integer = _number_types(x)
    limits = np.finfo(real)
    mantissa = limits.nmant
    rounder = real(1.5 * 2.0**mantissa)  # Adding this leaves an integer in the low bits.
    biased = rounder + real(limits.maxexp - 1)
    lowest, highest = real(math.log(limits.smallest_subnormal) - 1), real(math.log(limits.max) + 1)
    log2e, half, zero = real(1 / math.log(2)), real(0.5), real(0)
    ln2_high, ln2_low = map(real, _LN2_PARTS[limits.bits])
    taylor = tuple(real(1 / math.factorial(n)) for n in range(7 if real is float32 else 13, -1, -1))

    def compute(x: Any) -> Any:
        # Inputs that give 0 skip the arithmetic, since underflow is slow on some processors.
        vanishes = x < lowest
        x = choose(vanishes, zero, choose(x > highest, highest, x))
        n = fma(x, log2e, rounder) - rounder
        fraction = polynomial(fma(n, -ln2_low, fma(n, -ln2_high, x)), taylor)
        # 2**n comes in two factors, each of which is a normal number.
        m = fma(n, half, rounder) - rounder
        first = reinterpret(integer(reinterpret(m + biased) << mantissa))
        second = reinterpret(integer(reinterpret(n - m + biased) << mantissa))
        return choose(vanishes, zero, fraction * first * second)

    return compute


def _log1p_for(x: Any) -> Any:
    real, integer = _number_types(x)
    mantissa = np.finfo(real).nmant
    root_half = real(math.sqrt(0.5)).view(integer)
    one, infinity, nan, tiny = real(1), real(math.inf), real(math.nan), np.finfo(real).eps / 2
    ln2_high, ln2_low = map(real, _LN2_PARTS[np.finfo(real).bits])
    atanh = tuple(real(2 / n) for n in range(9 if real is float32 else 21, 1, -2))

    def compute(x: Any) -> Any:
        # 1 + x is 2**k * m with m near 1, and log(m) is 2 * atanh((m - 1) / (m + 1)).
        u = one + x
        k = integer(integer(reinterpret(u) - root_half) >> mantissa)
        m = reinterpret(integer(reinterpret(u) - (k << mantissa)))
        f = m - one
        s = f / (m + one)
        lost = (x - (u - one)) / u  # What rounding 1 + x took from the logarithm.
        small = fma(s, fma(s * s, polynomial(s * s, atanh), -f), fma(real(k), ln2_low, lost))
        result = fma(real(k), ln2_high, f + small)
        result = choose((abs(x) < tiny) | (x == infinity), x, result)
        return choose(x > -one, result, choose(x == -one, -infinity, nan))

    return compute


for _name, _definition in ((exp, _exp_for), (log1p, _log1p_for)):
    overload(_name, jit_options={"forceinline": True, **OPTIONS}, strict=False)(_definition)


@inlined
def from_bfloat16(bits: Any) -> Any:
    return reinterpret(int32(int32(bits) << 16))


@inlined
def to_bfloat16(x: Any) -> Any:
    bits = reinterpret(x)
    nearest_even = int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return uint16(choose(x != x, int32(0x7FC0), int32(nearest_even)))


@inlined
def round_to_odd(x: Any) -> Any:
    """A float64 as a float32 from which a second rounding is as good as a first."""
    near = float32(x)
    toward_zero = reinterpret(near) - (abs(near) > abs(x))
    return reinterpret(int32(toward_zero | (near != x)))


@inlined
def saturate(x: Any, least: Any, greatest: Any) -> Any:
    """A float64 truncated into an integer range. NaN gives 0."""
    inside = int64(choose((x > least) & (x < greatest), x, 0.0))
    return choose(x >= greatest, int64(greatest), choose(x <= least, int64(least), inside))
