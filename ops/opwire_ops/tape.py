"""Tapes: the calls that a gradient may flow back through.

A value knows its tapes, so it does not matter which thread makes a call, and tapes nest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from opwire_ops.attributes import Attrs
from opwire_ops.dtypes import INEXACT
from opwire_ops.op import OPS, Op

if TYPE_CHECKING:
    from opwire_ops.value import Value


class Step(NamedTuple):
    """A call. `rule` is its op, or a function from its one cotangent to its one gradient."""

    rule: Op | Callable[[Value], Value]
    inputs: Sequence[Value | None]
    attrs: Attrs
    outputs: Sequence[Value]


class Tape:
    """Notes the calls on the values that it watches, until it is closed."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.is_open = True

    def watch(self, value: Value) -> Value:
        """A watched twin of `value`. Other uses of `value` itself stay constants."""
        twin = OPS["astype"](value, dtype=value.dtype)
        twin.tapes += (self,)
        return twin

    def close(self) -> list[Step]:
        """The steps. The tape lets go of them, or it would form a cycle with their values."""
        steps, self.steps, self.is_open = self.steps, [], False
        return steps


def open_tapes(values: Sequence[Value | None]) -> tuple[Tape, ...]:
    return tuple({tape: None for v in values if v is not None for tape in v.tapes if tape.is_open})


def note(step: Step) -> None:
    tapes = open_tapes(step.inputs)
    if floats := [output for output in step.outputs if output.dtype in INEXACT]:
        for output in floats:
            output.tapes = tapes
        for tape in tapes:
            tape.steps.append(step)
