"""Scalar functions for generated numba code. Most have no calls or branches, so loops vectorise.

With libm's ``exp`` a loop stays scalar and is about nine times slower. Powers, floored division,
the functions that are imported from NumPy, and a float64's sine and cosine do call libm.
"""

# ruff: noqa: F401 (generated code imports every name from here)

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    complex128,
    copysign,
    cosh,
    float32,
    float64,
    floor,
    hypot,
    int8,
    int16,
    int32,
    int64,
    log2,
    log10,
    nextafter,
    rint,
    sinh,
    sqrt,
    tan,
    trunc,
    uint8,
    uint16,
    uint32,
    uint64,
)

from opwire_kernels.cpu.codegen.compiler import OPTIONS, inlined
from opwire_kernels.cpu.codegen.intrinsics import (
    choose,
    fma,
    fold_max,
    fold_min,
    fold_prod,
    fold_sum,
    from_float16,
    polynomial,
    reinterpret,
    to_float16,
    wrapping,
)
from opwire_kernels.cpu.native.vector_math import LN2_PARTS
from opwire_kernels.fusion.erf import CENTRE, FITS

magnitude = abs


def _overloaded(definition: Callable[..., Any]) -> Any:
    """A function for compiled code only. `definition` maps argument types to its implementation."""

    def placeholder(*_: Any) -> Any:
        raise NotImplementedError("only compiled code can call this")

    # numba names what it compiles by function and types, and must not confuse two of these.
    placeholder.__name__ = placeholder.__qualname__ = definition.__name__
    overload(placeholder, jit_options={"forceinline": True, **OPTIONS}, strict=False)(definition)
    return placeholder


def _number_types(x: Any) -> tuple[Any, Any]:
    return (float32, int32) if x == types.float32 else (float64, int64)


@_overloaded
def exp(x: Any) -> Any:
    """``e**x`` within 2 ulp, subnormal results included."""
    real, integer = _number_types(x)
    limits = np.finfo(real)
    mantissa = limits.nmant
    rounder = real(1.5 * 2.0**mantissa)  # Adding this leaves an integer in the low bits.
    biased = rounder + real(limits.maxexp - 1)
    lowest, highest = real(math.log(limits.smallest_subnormal) - 1), real(math.log(limits.max) + 1)
    log2e, half, zero = real(1 / math.log(2)), real(0.5), real(0)
    ln2_high, ln2_low = map(real, LN2_PARTS[limits.bits])
    taylor = tuple(real(1 / math.factorial(n)) for n in range(7 if real is float32 else 13, -1, -1))

    def compute(x: Any) -> Any:
        # Inputs that give 0 skip the arithmetic, since underflow is slow on some processors.
        underflows = x < lowest
        x = choose(underflows, zero, choose(x > highest, highest, x))
        n = fma(x, log2e, rounder) - rounder
        fraction = polynomial(fma(n, -ln2_low, fma(n, -ln2_high, x)), taylor)
        # 2**n comes in two factors, each of which is a normal number.
        m = fma(n, half, rounder) - rounder
        first = reinterpret(integer(reinterpret(m + biased) << mantissa))
        second = reinterpret(integer(reinterpret(n - m + biased) << mantissa))
        return choose(underflows, zero, fraction * first * second)

    return compute


@_overloaded
def expm1(x: Any) -> Any:
    """``e**x - 1`` within 4 ulp."""
    real, _ = _number_types(x)
    one, near = real(1), real(0.7)
    taylor = tuple(real(1 / math.factorial(n)) for n in range(10 if real is float32 else 17, 1, -1))

    def compute(x: Any) -> Any:
        return choose(abs(x) < near, x * fma(x, polynomial(x, taylor), one), exp(x) - one)

    return compute


@_overloaded
def tanh(x: Any) -> Any:
    """The hyperbolic tangent within 4 ulp."""
    real, _ = _number_types(x)
    two, saturated = real(2), real(20)

    def compute(x: Any) -> Any:
        grown = expm1(two * choose(abs(x) > saturated, saturated, abs(x)))
        return math.copysign(grown / (grown + two), x)

    return compute


# 1 / (2 pi), in parts of 28 bits, so that a float32 times each is exact as a float64.
_TURNS_PER_RADIAN = tuple(
    (0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107 >> 28 * (6 - n) & 2**28 - 1)
    / 2.0 ** (28 * n + 28)
    for n in range(7)
)
_SINE_OF_TURNS = tuple((-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in range(13, 0, -2))


@inlined
def _turns(x: Any) -> Any:
    """A float32 angle of any size, as the fraction of a turn from -1/2 to 1/2."""
    wide, turns = float64(x), 0.0
    for n in range(len(_TURNS_PER_RADIAN)):
        turns = fma(wide, _TURNS_PER_RADIAN[n], turns)
        turns -= rint(turns)
    return turns


@inlined
def _sine(turns: Any) -> Any:
    """The sine of up to a quarter of a turn either way."""
    return float32(turns * polynomial(turns * turns, _SINE_OF_TURNS))


@_overloaded
def sin(x: Any) -> Any:
    """The sine. That of a float32 is within 2 ulp."""

    def of_float32(x: Any) -> Any:
        turns = _turns(abs(x))
        folded = choose(abs(turns) > 0.25, math.copysign(0.5, turns) - turns, turns)
        return _sine(folded) * math.copysign(float32(1), x)

    return of_float32 if x == types.float32 else lambda x: np.sin(x)


@_overloaded
def cos(x: Any) -> Any:
    """The cosine. That of a float32 is within 2 ulp."""
    return (lambda x: _sine(0.25 - abs(_turns(x)))) if x == types.float32 else lambda x: np.cos(x)


@_overloaded
def erf(x: Any) -> Any:
    """The error function within 2 ulp."""
    real, _ = _number_types(x)
    fit = FITS[np.finfo(real).bits]
    one, centre, limit = real(1), real(CENTRE), real(fit.limit)
    near, far = tuple(map(real, fit.near)), tuple(map(real, fit.far))

    def compute(x: Any) -> Any:
        size = choose(abs(x) > limit, limit, abs(x))
        root = polynomial(size - centre, far)
        small = fma(size, polynomial(size * size, near), size)
        return math.copysign(choose(size < one, small, fma(-root * root, root * root, one)), x)

    return compute


@_overloaded
def _scaled_log(u: Any, shift: Any, error: Any) -> Any:
    """``log(u * 2**shift) + error``, for a positive and normal `u`."""
    real, integer = _number_types(u)
    mantissa = np.finfo(real).nmant
    one, root_half = real(1), real(math.sqrt(0.5)).view(integer)
    ln2_high, ln2_low = map(real, LN2_PARTS[np.finfo(real).bits])
    series = tuple(real(2 / n) for n in range(9 if real is float32 else 21, 1, -2))

    def compute(u: Any, shift: Any, error: Any) -> Any:
        # u is 2**k * m with m near 1, and log(m) is 2 * atanh((m - 1) / (m + 1)).
        k = integer(integer(reinterpret(u) - root_half) >> mantissa)
        m = reinterpret(integer(reinterpret(u) - (k << mantissa)))
        f, exponent = m - one, real(k) + shift
        s = f / (m + one)
        small = fma(s, fma(s * s, polynomial(s * s, series), -f), fma(exponent, ln2_low, error))
        return fma(exponent, ln2_high, f + small)

    return compute


@_overloaded
def log(x: Any) -> Any:
    """The natural logarithm within 3 ulp, subnormal inputs included."""
    real, _ = _number_types(x)
    zero, infinity, nan, tiny = real(0), real(math.inf), real(math.nan), np.finfo(real).tiny
    scale, shift = real(2.0**60), real(-60)

    def compute(x: Any) -> Any:
        is_small = x < tiny
        result = _scaled_log(choose(is_small, x * scale, x), choose(is_small, shift, zero), zero)
        result = choose(x == infinity, x, result)
        return choose(x > zero, result, choose(x == zero, -infinity, nan))

    return compute


@_overloaded
def log1p(x: Any) -> Any:
    """``log(1 + x)`` within 3 ulp."""
    real, _ = _number_types(x)
    zero, one, infinity, nan = real(0), real(1), real(math.inf), real(math.nan)
    tiny = np.finfo(real).eps / 2

    def compute(x: Any) -> Any:
        u = one + x
        error = (x - (u - one)) / u  # What rounding 1 + x took from the logarithm.
        result = choose((abs(x) < tiny) | (x == infinity), x, _scaled_log(u, zero, error))
        return choose(x > -one, result, choose(x == -one, -infinity, nan))

    return compute


def _by_kind(x: Any, of_floats: Any, of_integers: Any, of_unsigned: Any) -> Any:
    """The implementation for type `x`. int64 holds every integer but uint64, which has its own."""
    if isinstance(x, types.Float):
        return of_floats
    return of_unsigned if x == types.uint64 else of_integers


@_overloaded
def floored_remainder(x: Any, y: Any) -> Any:
    """NumPy's ``%``."""

    def of_floats(x: Any, y: Any) -> Any:
        rest = np.fmod(x, y)
        if rest == 0:
            return math.copysign(rest, y)
        return rest + y if (rest < 0) != (y < 0) else rest

    def of_integers(x: Any, y: Any) -> Any:
        return 0 if y == 0 or y == -1 else int64(x) % int64(y)

    def of_unsigned(x: Any, y: Any) -> Any:
        return x % y if y else y

    return _by_kind(x, of_floats, of_integers, of_unsigned)


@_overloaded
def floored_quotient(x: Any, y: Any) -> Any:
    """NumPy's ``//``."""
    real, _ = _number_types(x)
    one, half = real(1), real(0.5)

    def of_floats(x: Any, y: Any) -> Any:
        if y == 0:
            return x / y
        rest = np.fmod(x, y)
        exact = (x - rest) / y
        if rest != 0 and (rest < 0) != (y < 0):
            exact -= one
        if exact == 0:
            return math.copysign(exact, x / y)
        whole = floor(exact)
        return whole + one if exact - whole > half else whole

    def of_integers(x: Any, y: Any) -> Any:
        return 0 if y == 0 else int64(-wrapping(x)) if y == -1 else int64(x) // int64(y)

    def of_unsigned(x: Any, y: Any) -> Any:
        return x // y if y else y

    return _by_kind(x, of_floats, of_integers, of_unsigned)


@_overloaded
def shifted_right(x: Any, count: Any) -> Any:
    def of_integers(x: Any, count: Any) -> Any:
        return int64(x) >> choose(count < 64, int64(count), 63)

    def of_unsigned(x: Any, count: Any) -> Any:
        return choose(count < 64, x >> (count & uint64(63)), 0)

    return _by_kind(x, None, of_integers, of_unsigned)


@_overloaded
def power(x: Any, y: Any) -> Any:
    def of_floats(x: Any, y: Any) -> Any:
        return np.power(x, y)

    def of_integers(x: Any, y: Any) -> Any:
        result = wrapping(int64(y >= 0 or x == 1 or x == -1))
        base, rest, one = wrapping(x), wrapping(y), uint64(1)
        if y < 0:
            rest &= one
        while rest:
            result = result * base if rest & one else result
            base, rest = base * base, rest >> one
        return result

    return of_floats if isinstance(x, types.Float) else of_integers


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
    """A float64 rounded to odd as a float32, so that rounding it again adds no error."""
    near = float32(x)
    toward_zero = reinterpret(near) - (abs(near) > abs(x))
    return reinterpret(int32(toward_zero | (near != x)))


@_overloaded
def saturate(x: Any, least: Any, greatest: Any) -> Any:
    """A float truncated into a range, whose ends an integer of its width holds. NaN gives 0."""
    real, integer = _number_types(x)

    def compute(x: Any, least: Any, greatest: Any) -> Any:
        low, high = real(least), real(greatest)
        inside = integer(choose((x > low) & (x < high), x, real(0)))
        return choose(x >= high, integer(greatest), choose(x <= low, integer(least), inside))

    return compute


@inlined
def saturate_unsigned(x: Any) -> Any:
    inside = uint64(choose((x > 0) & (x < 2.0**64), x, 0.0))
    return choose(x >= 2.0**64, ~uint64(0), inside)
