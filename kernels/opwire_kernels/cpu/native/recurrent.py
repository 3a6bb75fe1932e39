"""The elementwise part of a step of an LSTM or a GRU layer."""

from typing import NamedTuple

from opwire_kernels.cpu.native.arguments import decode
from opwire_kernels.cpu.native.ir import Emitter, Value
from opwire_kernels.cpu.native.jobs import Task, task
from opwire_kernels.cpu.native.vector_math import FORMULAS, exp


class Stepping(NamedTuple):
    """The sizes of C-contiguous states `[1 or 2, steps + 1, batch, width]`.

    Attributes:
        block: The rows of a task.
    """

    steps: int
    batch: int
    width: int
    block: int


def _sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


@task
def advance_rows(e: Emitter, task: Task, index: Value, gates: int) -> None:
    """The words are the states, the inputs, the products, the bias, and the step's number."""
    size, tanh, t = decode(Stepping, task.sizes), FORMULAS["tanh"], task.words[4]
    states, inputs, products, bias = (task.array(n, e.real) for n in range(4))
    area, pitch = size.batch * size.width, gates * size.width
    for row in e.range(e.min((index + 1) * size.block, size.batch), start=index * size.block):
        starts = inputs + (t * size.batch + row) * pitch, products + row * pitch, bias
        for at, mask in e.vectors(size.width):
            given, own, shifts = (
                [(start + (gate * size.width + at)).load(mask=mask) for gate in range(gates)]
                for start in starts
            )
            own = [product + shift for product, shift in zip(own, shifts)]
            hidden = states + (t * area + row * size.width + at)
            if gates == 3:
                reset, keep = (_sigmoid(own[n] + given[n]) for n in range(2))
                new = tanh(given[2] + reset * own[2])
                (hidden + area).store(new + keep * (hidden.load(mask=mask) - new), mask)
                continue
            admit, keep, new, show = (a + b for a, b in zip(own, given))
            cell = hidden + (size.steps + 1) * area
            content = _sigmoid(keep) * cell.load(mask=mask) + _sigmoid(admit) * tanh(new)
            (cell + area).store(content, mask)
            (hidden + area).store(_sigmoid(show) * tanh(content), mask)
