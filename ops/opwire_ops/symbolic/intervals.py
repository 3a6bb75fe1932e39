"""Interval arithmetic over the integers, with infinite ends."""

import math
from collections.abc import Sequence
from typing import TypeAlias

# Finite ends are ints, so that they stay exact.
Interval: TypeAlias = tuple[float, float]

EVERYTHING: Interval = (-math.inf, math.inf)
_HUGE = 2**256  # Ends are widened past this, long before they overflow a float.


def _widened(low: float, high: float) -> Interval:
    if -_HUGE <= low <= _HUGE and (high == math.inf or -_HUGE <= high <= _HUGE):
        return low, high
    return (
        -math.inf if low < -_HUGE else min(low, _HUGE),
        math.inf if high > _HUGE else max(high, -_HUGE),
    )


def add_multiple(a: Interval, times: int, b: Interval) -> Interval:
    """``a + times * b``, where `times` is not 0."""
    low, high = b if times > 0 else b[::-1]
    return _widened(a[0] + times * low, a[1] + times * high)


def multiply(a: Interval, b: Interval) -> Interval:
    if a[0] >= 0 and b[0] >= 0:
        return _widened(a[0] * b[0], a[1] * b[1] if a[1] and b[1] else 0)
    corners = [x * y if x and y else 0 for x in a for y in b]
    return _widened(min(corners), max(corners))


def floor(end: float, divisor: int) -> float:
    return end if math.isinf(end) else end // divisor


def of_operation(operator: str, operands: Sequence[Interval]) -> Interval:
    """The values that ``//``, ``%``, ``min``, ``max`` or ``broadcast`` can give."""
    lows, highs = zip(*operands)
    if operator == "min":
        return min(lows), min(highs)
    if operator == "max":
        return max(lows), max(highs)
    if operator == "broadcast":
        return min(lows), max(highs)
    if lows[1] < 0 or highs[1] <= 0:
        return EVERYTHING
    if operator == "%":
        return 0, highs[1] - 1
    if lows[1] == highs[1]:
        return floor(lows[0], lows[1]), floor(highs[0], lows[1])
    return min(lows[0], 0), max(highs[0], 0)
