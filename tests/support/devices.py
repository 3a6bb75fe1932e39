"""Devices in the test's own process, for comparing the forms of a kernel."""

import contextvars
import functools

import numpy as np
import pytest

from opwire import InvalidArgument, Spec
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.executor import run_program, run_unfused
from opwire_kernels.memory.meter import Meter
from opwire_kernels.ops.linalg import multiply
from opwire_kernels.planner import Program
from opwire_kernels.reference import PlainCpu, run_on
from opwire_ops.graph import graph_of_call
from opwire_server.check.cases.tolerances import comparable, tolerance
from support.cases import assert_same


class TunedCpu(CpuDevice):
    """Uses compiled routines and all of its threads, however small the input."""

    def prefers_tuned(self, work, threshold):
        return super().prefers_tuned(threshold, threshold)

    def split(self, count, work):
        return super().split(count, 2**40)

    def threads_for(self, work):
        return self.threads


PLAIN, TUNED = PlainCpu(1), TunedCpu(3)
# A process's first fused loop also compiles `own`, `assist`, `await_arrival` and `call_nest`.
JOB_FUNCTIONS = 4


class User:
    """Calls functions in a context that pays from its own meters."""

    def __init__(self, gpu, limit=None, parent=None):
        self.meter, self.host = Meter(limit, "the user's limit", parent), Meter()
        self._context = contextvars.Context()
        self(gpu.charge, self.meter, self.host)

    def __call__(self, function, *args):
        return self._context.run(function, *args)


def product(device, left, right, finish=None):
    shape = np.matmul(*(np.zeros(each.shape, bool) for each in (left, right))).shape
    return multiply(device, left, right, shape, finish).reshape(shape)


def execute(device, op, inputs, attrs, outputs=()):
    specs = [None if a is None else Spec(a.shape, a.dtype) for a in inputs]
    graph = graph_of_call(op, specs, attrs, outputs)
    return run_on(device, graph, [a for a in inputs if a is not None])


def executor(device):
    return functools.partial(execute, device)


def assert_matches_plain(device, op, inputs, attrs):
    """`device` must give what the plain CPU routines give, or the very same error."""
    try:
        want = execute(PLAIN, op, inputs, attrs)
    except InvalidArgument as error:
        message = str(error)
    else:
        both = (comparable(op, each) for each in (execute(device, op, inputs, attrs), want))
        assert_same(*both, *tolerance(op, want), note=(op, inputs, attrs))
        return
    with pytest.raises(InvalidArgument) as caught:
        execute(device, op, inputs, attrs)
    assert str(caught.value) == message


def assert_fused_is_unfused(device, graph, inputs, unfused_on=None):
    """Fusion must not change a bit."""
    arrays = [*inputs, *graph.constants.values()]

    def run(runner, device):
        outputs = runner(device, Program(graph.lifted()), [*map(device.upload, arrays)])
        return [device.download(each) for each in outputs]

    assert_same(run(run_program, device), run(run_unfused, unfused_on or device), note=str(graph))
