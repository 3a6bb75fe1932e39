"""Loops with several outputs or passes, and through views, against one node at a time."""

import numpy as np
import pytest

import opwire as ow
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.executor import run_program, run_unfused
from opwire_kernels.fusion.evaluate import copy
from opwire_kernels.fusion.reduce import run_in_passes, run_rows
from opwire_kernels.planner import Program
from opwire_kernels.reference import run_on
from opwire_ops.dtypes import NUMPY
from opwire_ops.spec import spec_of
from support.cases import assert_same
from support.devices import PLAIN, TUNED, TunedCpu
from support.effort import share
from support.random_loops import EXACT, ROUNDED, random_loops


def assert_same_at_each_size(device, judge, graph, inputs_for, sizes):
    """One Program serves all the sizes, so the later ones run a plan over symbols."""
    program = Program(graph.lifted())
    for size in sizes:
        arrays = [*inputs_for(size), *graph.constants.values()]
        given = [device.upload(each.copy()) for each in arrays]
        got = [*map(device.download, run_program(device, program, given))]
        want = run_unfused(judge, program, [*map(judge.upload, arrays)])
        assert_same(got, [*map(judge.download, want)], note=(size, str(graph)))
        assert_same([*map(device.download, given)], arrays)


class SplittingCpu(CpuDevice):
    """Takes the path of large inputs, with a launch for each pass, but compiles nothing."""

    kind = "splitting"

    def prefers_tuned(self, work, threshold):
        return True


@pytest.mark.parametrize("device", [PLAIN, SplittingCpu(1)], ids=["whole", "in passes"])
def test_random_graphs_as_numpy(monkeypatch, device):
    monkeypatch.setitem(run_rows.forms, SplittingCpu.kind, run_in_passes)
    for seed in range(device is PLAIN, share(90), 2):
        graph, inputs = random_loops(seed, EXACT + ROUNDED * (seed % 3 > 0))
        assert_same_at_each_size(device, PLAIN, graph, inputs, (3, 5, 4, 1, 0))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(share(8)))
def test_random_graphs_compiled(compiled, seed):
    graph, inputs = random_loops(seed, EXACT)
    assert_same_at_each_size(compiled, PLAIN, graph, inputs, (3, 13, 6))


def results(device, function, *inputs):
    return run_on(device, ow.capture(function, *map(spec_of, inputs)), inputs)


def exact(*shape):
    return np.random.default_rng(0).integers(-8, 9, shape).astype("float32")


def statistics(xp, x, weights, axis):
    """Three passes, with a value to save, two totals in one pass, and outputs of both shapes."""
    floored = xp.floor_divide(x * weights - x.max(axis, keepdims=True), 3)
    total, least = floored.sum(axis, keepdims=True), floored.min(axis, keepdims=True)
    return [floored * least + total, total * 2, least]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((13, 3), -1),  # A thread for each row on a GPU.
        ((13, 700), -1),  # A warp.
        ((3, 2100), -1),  # A block.
        ((2, 40_000), -1),  # Parts, and so one launch for each pass.
        ((70, 37), 0),
        ((1, 70), -1),
        ((5, 13, 70), (0, 2)),
        ((3, 7, 5, 33), (1, 3)),
        ((4, 0), 0),
    ],
)
def test_passes_in_each_layout(compiled, shape, axis):
    x, weights = exact(*shape), exact(shape[-1])
    got = results(compiled, lambda *arrays: statistics(ow, *arrays, axis), x, weights)
    assert_same(got, statistics(np, x, weights, axis))


@pytest.mark.kernels
@pytest.mark.parametrize("streams", [False, True])
def test_rows_that_are_prefetched_and_streamed(monkeypatch, streams):
    monkeypatch.setattr("opwire_kernels.cpu.routines.fusion._PREFETCHED_FROM", 0)
    monkeypatch.setattr("opwire_kernels.cpu.routines.fusion.should_stream", lambda *_: streams)
    for width in (2, 63, 256, 257, 1001):
        x, weights = exact(13, width), exact(width)
        got = results(TUNED, lambda *arrays: statistics(ow, *arrays, -1), x, weights)
        assert_same(got, statistics(np, x, weights, -1))
        assert_same(results(TUNED, lambda x: x - x.max(1)[:, None], x), [x - x.max(1)[:, None]])


@pytest.mark.kernels
def test_sums_down_any_number_of_rows(compiled):
    for shape in [(2, rows, 37) for rows in (2, 3, 4, 5, 9, 67)]:
        for axis in (0, 1, (0, 1)):

            def sums(x, scales, axis=axis):
                return [x.sum(axis), (x * scales).sum(axis)]

            inputs = exact(*shape), exact(*shape[:2], 1)
            assert_same(results(compiled, sums, *inputs), sums(*inputs))


@pytest.mark.kernels
@pytest.mark.parametrize("width", [5, 15, 16])
def test_costly_ops_on_short_lines(width):
    x, shift = exact(3, width, 37) / 4, exact(width)
    got = results(TUNED, lambda x, shift: [ow.exp(x.mT), ow.exp(x.mT + shift)], x, shift)
    assert_same(got, [np.exp(x.mT), np.exp(x.mT + shift)], 1e-6, 0)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "complex128"])
@pytest.mark.parametrize("width", [1, 2, 3, 8, 32, 33])
def test_copies_of_short_rows(dtype, width):
    whole = exact(7, 600, 2 * width + 1).astype(NUMPY[dtype])
    sources = [whole[..., :width], whole[::-1, ::-1, 1 : width + 1], whole[..., 1::2]]
    sources += [whole[:1, :, :width], np.broadcast_to(whole[0, 0, :width], (7, 600, width))]
    for source in sources:
        got, want = np.zeros((2, 600, 7, width + 2), whole.dtype).swapaxes(1, 2)
        copy(ThreadedCpu(3), got[..., 1:-1], source)
        want[..., 1:-1] = source
        assert_same([got], [want])


class ThreadedCpu(CpuDevice):
    def split(self, count, work):
        return super().split(count, 2**40)


class WatchedCpu(TunedCpu):
    def __init__(self):
        super().__init__(1)
        self.overwritten = 0

    def will_write(self, array):
        self.overwritten += 1
        super().will_write(array)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("after", "overwritten"),
    [
        (lambda y: [y * 2], 1),
        (lambda y: [y - y.max(1, keepdims=True)], 1),
        (lambda y: [y - y.max(0, keepdims=True)], 1),
        (lambda y: [z := y * 2, z + 1, z.sum(1)], 1),
        (lambda y: [y * 2, y + 1], 0),
        (lambda y: [y * 2, y], 0),
        (lambda y: [y * 2, y.T], 0),
        (lambda y: [y + y.T], 0),
        (lambda y: [y[:3] * 2], 0),
        (lambda y: [y > 0], 0),
    ],
)
def test_an_output_takes_only_a_dead_inputs_memory(after, overwritten):
    device, x = WatchedCpu(), exact(40, 40)
    assert_same(results(device, lambda x: after(ow.sort(x)), x), after(np.sort(x)))
    assert device.overwritten == overwritten
