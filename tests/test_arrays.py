"""The op functions, and the Arrays that they record."""

import collections
import copy
import gc
import inspect
import operator
import pickle
import weakref

import numpy as np
import pytest

import opwire as ow
from support.cases import assert_same


def requests(client):
    return sum(worker.finished_requests for worker in client.status().workers)


def test_a_chain_runs_once_when_it_is_read(client):
    before = requests(client)
    x = ow.asarray(np.ones((2, 4), "float32"))
    left, right = ow.split(ow.lerp(x, 3, 0.5), sections=[1, -1], axis=1)
    assert (right.shape, right.dtype, right.ndim, right.size) == ((2, 3), np.float32, 2, 6)
    assert (repr(right), len(right)) == ("<opwire.Array float32[2, 3]>", 2)
    assert requests(client) == before
    assert (left.tolist(), right.tolist()) == ([[2]] * 2, [[2] * 3] * 2)
    assert requests(client) == before + 1


def test_fetch_keeps_the_structure(client):
    pair = collections.namedtuple("Pair", "a b")
    before = requests(client)
    got = ow.fetch({"pair": pair(ow.abs(-1), [ow.negative(2)]), "text": "kept"})
    assert got == {"pair": pair(1, [-2]), "text": "kept"}
    assert isinstance(got["pair"].a, np.ndarray)
    assert requests(client) == before + 1


def test_inputs_are_snapshots_and_results_are_copies(client):
    source = np.array([-1, -2])
    x, y = ow.asarray(source), ow.abs(source)
    source[:] = 0
    np.asarray(y)[:] = 0
    assert (x.tolist(), y.tolist()) == ([-1, -2], [1, 2])


def test_asarray_converts(client):
    assert ow.asarray([2**62 + 1], "int64").item() == 2**62 + 1
    assert_same([np.asarray(ow.asarray(ow.abs([-1.5]), np.int8))], [np.int8([1])])
    assert ow.asarray(np.uint16([7]), "int32").tolist() == [7]
    with pytest.raises(ow.InvalidArgument, match="int8"):
        ow.asarray([300], "int8")


def test_a_shape_mistake_raises_at_the_call(client):
    with pytest.raises(ow.ShapeError, match="swiglu: the last dim of x must be even"):
        ow.swiglu(ow.pad(np.ones(2), paddings=[1, 0]))


def test_sizes_that_depend_on_data(client):
    distinct = ow.unique([3, 1, 3, 2])[0]
    padded = ow.pad(distinct, paddings=[1, 0])
    assert repr(padded) == "<opwire.Array int64[?]>"
    assert padded.shape == (4,)
    assert [int(each) for each in ow.unbind(distinct)] == [1, 2, 3]
    assert repr(ow.one_hot([1], 5)) == "<opwire.Array float32[1, 5]>"
    mismatch = ow.add(ow.unique([1, 2])[0], ow.unique([1, 2, 3])[0])
    with pytest.raises(ow.ShapeError, match="sizes 2 and 3"):
        ow.evaluate(mismatch)


def test_a_data_error_names_its_line_and_fails_only_what_depends_on_it(client):
    classes = ow.abs([0, -7])
    bad, line = ow.one_hot(classes, num_classes=3), inspect.currentframe().f_lineno
    for array in (bad, bad, ow.exp(bad)):
        with pytest.raises(
            ow.InvalidArgument, match=rf"one_hot \(test_arrays.py:{line}\): x\[1\] is 7"
        ):
            np.asarray(array)
    assert classes.tolist() == [0, 7]


def test_a_long_loop_keeps_little_pending(client):
    x = first = ow.add(0, 1)
    oldest = weakref.ref(first)
    del first
    for _ in range(1500):
        x = ow.add(x, 1)
    gc.collect()
    assert oldest() is None
    assert int(x) == 1501


def test_a_chain_does_not_gather_snapshots_without_end(client, monkeypatch):
    monkeypatch.setattr("opwire._array._MAX_PENDING_BYTES", 8000)
    before, total = requests(client), ow.abs(np.zeros(9000))
    for _ in range(3):
        total = total + 1
    assert requests(client) == before
    total = total + np.ones(9000) + 1
    assert requests(client) == before + 1
    assert np.asarray(total).max() == 5


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_operators(client, name):
    apply, x = getattr(operator, name), np.float32([1, 2, 4])
    for other in (2, np.float32(2), x[::-1]):
        results = [apply(ow.asarray(x), other), apply(other, -abs(-ow.asarray(x)) * -1)]
        assert all(isinstance(result, ow.Array) for result in results)
        assert_same(ow.fetch(results), [apply(x, other), apply(other, x)])


def test_copying_and_pickling(client):
    x = ow.abs([-1])
    assert copy.deepcopy({"x": copy.copy(x)})["x"].tolist() == [1]
    assert x not in (None, "x")
    with pytest.raises(TypeError, match=r"np\.asarray"):
        pickle.dumps(x)


def test_which_client_a_function_uses(server):
    with ow.connect(server.address) as outer:
        x = ow.asarray(1)
        last = ow.connect(server.address)
        assert ow.abs(1)._client is outer
        with ow.connect(server.address) as inner:
            y = ow.abs(1)
            assert (y._client, ow.abs(x)._client) == (inner, outer)
            with pytest.raises(ow.InvalidArgument, match="different clients"):
                ow.add(x, y)
    assert ow.abs(1)._client is last
    last.close()
    with pytest.raises(ow.Unavailable, match="closed"):
        np.asarray(y)
