"""The task that calls a fused loop's compiled nest, so that threads share it without the GIL."""

from typing import NamedTuple

from opwire_kernels.cpu.native.arguments import decode
from opwire_kernels.cpu.native.ir import Emitter, Value
from opwire_kernels.cpu.native.jobs import Task, task


class Sharing(NamedTuple):
    """How the tasks of a job divide a nest's range. The nest's table follows these fields.

    Attributes:
        nest: The address of ``nest(start, stop, table)``.
        units, unit: The range is `units` times `unit` long, and is cut only between units.
        step: The most of the range between two checks for cancellation.
        words: The length of the table.
        scratch_at, arrays_at: Where the table takes the addresses of scratch memory and arrays.
        own_arrays: Each task has `arrays` of the job's arrays to itself. Else all have the same.
    """

    nest: int
    tasks: int
    units: int
    unit: int
    step: int
    words: int
    scratch_at: int
    arrays_at: int
    arrays: int
    own_arrays: bool


@task
def call_nest(e: Emitter, task: Task, index: Value) -> None:
    size, given = decode(Sharing, task.sizes), task.sizes + len(Sharing._fields)
    table = task.scratch(size.words, "int64")
    for n in e.range(size.words):
        table[n] = given[n]
    table[size.scratch_at] = task.scratch(0, "uint8").address()
    first = size.own_arrays.choose(index * size.arrays, 0)
    for n in e.range(size.arrays):
        table[size.arrays_at + n] = task.array(first + n, "uint8").address()
    start, stop = (size.units * part // size.tasks * size.unit for part in (index, index + 1))
    for at in e.range(stop, start=start, step=size.step):
        task.checkpoint()
        e.call(size.nest.pointer("uint8"), [at, e.min(at + size.step, stop), table.address()])
