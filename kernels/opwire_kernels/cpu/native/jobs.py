"""Jobs: numbered tasks of generated code, which threads claim without the GIL.

The thread that owns a job posts it on the board, where spinning helpers find it. The board holds
one job. The owner of another works alone until the board is free, since the cores are busy anyway.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from opwire_kernels.cpu.native.arguments import data_of
from opwire_kernels.cpu.native.ir import Emitter, Operand, Pointer, Value, subroutine
from opwire_kernels.cpu.native.loader import Function, function

# The words of the board. Those that different threads write are a cache line apart.
_POSTED, _VISITORS, CALLS_QUEUED, ARRIVALS, BOARD_WORDS = 0, 16, 32, 48, 64
_FREE, _CLOSING = 0, 1
# The words of a job. Its owner fills those before _DUE.
_TASK, _COUNT, _THREADS, _SCRATCH, _SCRATCH_BYTES, _CHECK, _ARRAYS = range(7)
_SIZES, _DUE, _CANCELLED, _JOINED, _NEXT, _JOB_WORDS = 7, 8, 9, 16, 17, 24

# A helper spins for this long after a job, which spans the Python between two kernels.
_SPIN_NANOSECONDS = 1_000_000
# A thread that queues a call holds the GIL for about this long, and waiting for that means sleep.
_HANDOVER_NANOSECONDS = 12_000
_CHECK_NANOSECONDS = 20_000_000
_STEPS_PER_CHECK = 1 << 16
_CLAIMS_PER_THREAD = 32
_ALIGNMENT, _MOST_PIECES = 64, 32


class Job(NamedTuple):
    """All of a job but its arrays.

    Attributes:
        code: The address of a `task`.
        sizes: An encoded named tuple.
        scratch: The bytes that one task takes from `Task.scratch`.
    """

    code: int
    tasks: int
    threads: int
    sizes: bytes
    scratch: int = 0

    @property
    def scratch_bytes(self) -> int:
        return self.scratch + _MOST_PIECES * _ALIGNMENT


class Task:
    """What the body of a task can reach: its job's arguments, and its thread's scratch memory.

    Attributes:
        sizes: An encoded named tuple.
        words: The ``id`` of each array, and perhaps other numbers.
    """

    def __init__(self, e: Emitter, job: Pointer, thread: Value) -> None:
        self._e, self._job, self._thread = e, job, thread
        self.sizes = job[_SIZES].pointer("int64")
        self.words = job[_ARRAYS].pointer("int64")
        start = data_of(job[_SCRATCH], "uint8").address() + thread * job[_SCRATCH_BYTES]
        self._free: Value = start
        self._steps_left = e.variable(_STEPS_PER_CHECK)

    def array(self, position: Operand, dtype: str) -> Pointer:
        return data_of(self.words[position], dtype)

    def scratch(self, count: Operand, dtype: str) -> Pointer:
        """The next `count` elements of scratch memory. They start on a cache line."""
        piece = ((self._free + (_ALIGNMENT - 1)) & -_ALIGNMENT).pointer(dtype)
        self._free = (piece + count).address()
        return piece

    def checkpoint(self) -> None:
        """Leave the task if the job is cancelled."""
        with self._e.when(_is_cancelled(self._e, self._job, self._thread)):
            self._e.leave()

    def spend(self, steps: Operand) -> None:
        """Count the steps of an inner loop, and call `checkpoint` after each so many."""
        self._steps_left.set(self._steps_left.get() - steps)
        with self._e.when(self._steps_left.get() < 0):
            self._steps_left.set(_STEPS_PER_CHECK)
            self.checkpoint()


def task(body: Callable[..., None]) -> Function:
    """Declare ``body(e, task, index, *variant)``, which emits one task of a job."""

    @functools.wraps(body)
    def entry(e: Emitter, job: Value, thread: Value, index: Value, *variant: Any) -> None:
        body(e, Task(e, job.pointer("int64"), thread), index, *variant)

    return Function(entry, 3)


def _read(word: Pointer) -> Value:
    return word.e.emit(f"load atomic i64, {word} seq_cst, align 8", "i64")


def _update(word: Pointer, op: str, operand: Operand) -> Value:
    """An atomic ``add`` or ``xchg``. Returns the old value."""
    return word.e.emit(f"atomicrmw {op} {word}, {word.e.value(operand)} seq_cst", "i64")


def _now(e: Emitter) -> Value:
    clock = e.local(2, "int64")
    e.call("clock_gettime", [e.constant(time.CLOCK_MONOTONIC, "i32"), clock], "i32")
    return clock[0] * 1_000_000_000 + clock[1]


def _give_way(e: Emitter) -> None:
    """Let another thread have this core: the client and the front may share it."""
    e.call("sched_yield", [], "i32")


@subroutine
def _is_cancelled(e: Emitter, job: Pointer, thread: Value) -> Value:
    """Whether the job is cancelled. Now and then its owner, thread 0, calls back to find out."""
    with e.when(thread.equals(0)), e.when(_now(e) > job[_DUE]):
        _update(job + _CANCELLED, "add", e.call(job[_CHECK].pointer("uint8"), [], "i64"))
        job[_DUE] = _now(e) + _CHECK_NANOSECONDS
    return _read(job + _CANCELLED).differs(0)


def _run_tasks(e: Emitter, job: Pointer, thread: Value, before: Callable[[], None]) -> None:
    # Neighbouring tasks write to the same cache lines, and a claim takes as long as a small task.
    share = e.max(job[_COUNT] // (job[_THREADS] * _CLAIMS_PER_THREAD), 1)
    index, stop = e.variable(0), e.variable(0)

    def advance() -> Value:
        with e.when(index.get().equals(stop.get())):
            before()
            index.set(_update(job + _NEXT, "add", share))
            stop.set(index.get() + share)
        return (index.get() < job[_COUNT]) & ~_is_cancelled(e, job, thread)

    with e.loop(advance):
        e.call(job[_TASK].pointer("uint8"), [job.address(), thread, index.get()])
        index.set(index.get() + 1)


@function(3)
def own(e: Emitter, board_at: Value, words: Value, sizes: Value) -> None:
    """Run a job, and return when no thread is in it any more."""
    board, job = board_at.pointer("int64"), e.local(_JOB_WORDS, "int64")
    for word in range(_JOB_WORDS):
        job[word] = words.pointer("int64")[word] if word < _ARRAYS else 0
    job[_ARRAYS], job[_SIZES] = (words.pointer("int64") + _ARRAYS).address(), sizes
    job[_DUE] = _now(e) + _CHECK_NANOSECONDS
    is_posted = e.variable(False)

    def post() -> None:
        with e.when(~is_posted.get() & (job[_THREADS] > 1)):
            swap = f"cmpxchg {board + _POSTED}, i64 {_FREE}, {job.address()} seq_cst seq_cst"
            is_posted.set(e.emit(f"extractvalue {e.emit(swap, '{i64, i1}')}, 1", "i1"))

    _run_tasks(e, job, e.value(0), post)
    with e.when(is_posted.get()):
        _update(board + _POSTED, "xchg", _CLOSING)
        with e.loop(lambda: _read(board + _VISITORS).differs(0)):
            _is_cancelled(e, job, 0)
            _give_way(e)
        _update(board + _POSTED, "xchg", _FREE)


@function(1)
def assist(e: Emitter, board_at: Value) -> None:
    """Help with posted jobs, until none has come for a while or a Python call is queued."""
    board, until = board_at.pointer("int64"), e.variable(_now(e) + _SPIN_NANOSECONDS)
    _update(board + ARRIVALS, "add", 1)
    with e.loop(lambda: (_now(e) < until.get()) & _read(board + CALLS_QUEUED).equals(0)):
        with e.when(_read(board + _POSTED) > _CLOSING):
            # The job lives while it has visitors, so it is read again after becoming one.
            _update(board + _VISITORS, "add", 1)
            with e.when((posted := _read(board + _POSTED)) > _CLOSING):
                job = posted.pointer("int64")
                with e.when(_read(job + _NEXT) < job[_COUNT]):
                    thread = _update(job + _JOINED, "add", 1) + 1
                    with e.when(thread < job[_THREADS]):
                        _run_tasks(e, job, thread, lambda: None)
                        until.set(_now(e) + _SPIN_NANOSECONDS)
            _update(board + _VISITORS, "add", -1)
        _give_way(e)
    _spin(e, _HANDOVER_NANOSECONDS, lambda: e.value(True))


def _spin(e: Emitter, nanoseconds: int, condition: Callable[[], Value]) -> None:
    until = _now(e) + nanoseconds
    with e.loop(lambda: (_now(e) < until) & condition()):
        _give_way(e)


@function(2)
def await_arrival(e: Emitter, board_at: Value, arrivals: Value) -> None:
    """Spin for a while, until another helper has left Python for `assist`."""
    word = board_at.pointer("int64") + ARRIVALS
    _spin(e, _SPIN_NANOSECONDS, lambda: _read(word).equals(arrivals))
