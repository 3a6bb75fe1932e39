"""`client.load`: feeds, Arrays, weights, refusals, and the command."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opwire as ow
from opwire._client import residence
from support.onnx_models import MODELS, assert_same, build, feeds_for, path_of, peer
from support.servers import opwire, requests, serving, wait_until, worker

GPT2 = next(entry for entry in MODELS if entry["id"] == "gpt2_ts")
WEIGHT = np.random.default_rng(0).normal(size=(300, 200)).astype("float32")
X = np.ones((2, 300), "float32")


def linear(folder=None, **saving):
    model = build("float[N, 300] x", "y = MatMul(x, w)")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    if folder:
        onnx.save(model, folder / "m.onnx", **saving)
    return folder / "m.onnx" if folder else model


def test_a_cache_stays_on_the_worker_and_one_plan_serves_its_lengths(client):
    model, judge = client.load(path_of(GPT2)), peer(path_of(GPT2))
    feeds = feeds_for(GPT2, {"batch": 2, "seq": 1, "past": 0, "total": 1})
    cache = {name: feeds[name] for name in [*feeds][2:]}
    with ow.profile() as profile:
        for total in range(1, 25):
            mask = np.ones((2, total), "int64")
            logits, *presents = model(feeds["input_ids"], mask, **cache)
            cache = dict(zip(cache, presents))
            wanted, *rest = judge(feeds | {"attention_mask": mask})
            feeds |= zip(cache, rest)
            assert isinstance(logits, ow.Array)
            assert_same([np.asarray(logits)], [wanted])
    trips = profile.round_trips
    assert len(trips) == 24
    assert not any(span.kind == "planning" for trip in trips[8:] for span in trip.spans)
    assert max(trip.sent_bytes + trip.received_bytes for trip in trips[1:]) < 4000


def test_an_output_whose_size_depends_on_data_has_it(client):
    model = client.load(build("float[N] x", "y = NonZero(x)"))
    assert str(model.outputs["y"]) == "int64[1, u0]"
    [places] = model(x=ow.asarray([0, 2, 3], "float32"))
    assert (places.shape, (places + 1).tolist()) == ((1, 2), [[2, 3]])


def test_writing_to_an_output_changes_no_weight_and_no_input(client):
    proto = linear()
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in "wx")
    model, x = client.load(proto), ow.asarray(X)
    for _ in range(3):
        _, w, same = model(x)
        ow.evaluate(w, same)
        w[0], same[0] = 0, 0
        ow.evaluate(w, same)
    assert_same(model.run([x]), [X @ WEIGHT, WEIGHT, X])


def test_transforms_refuse_a_model_or_run_it_plainly(client):
    model = client.load(linear())
    with pytest.raises(ow.NoGradient):
        ow.grad(lambda x: model(x)[0].sum())(ow.asarray(X))
    with pytest.raises(ow.InvalidArgument, match="cannot record a loaded model"):
        ow.capture(lambda x: model(x)[0], ow.Spec([2, 300], "float32"))
    doubled = ow.jit(lambda x: model(x * 2)[0])
    for factor in (1, 2, 3):
        assert_same([np.asarray(doubled(ow.asarray(X * factor)))], [2 * factor * X @ WEIGHT])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"past": 60, "seq": 5, "total": 65},
            r"wpe/Gather: .*past \+ seq <= 64, but past = 60, seq = 5",
        ),
        (lambda feeds: feeds.pop("attention_mask"), r"\['attention_mask'\] are missing"),
        (lambda feeds: feeds.update(input_id=1), "Did you mean .*input_ids"),
        (
            lambda feeds: feeds.update(input_ids=np.ones((2, 3))),
            r"must be int64\[batch, seq\], not float64",
        ),
        (
            lambda feeds: feeds.update(input_ids=[1, 2]),
            r"must be int64\[batch, seq\], not int64\[2\]",
        ),
    ],
)
def test_bad_feeds_are_refused_before_anything_runs(client, change, message):
    model, is_sizes = client.load(path_of(GPT2)), isinstance(change, dict)
    feeds = feeds_for(GPT2, GPT2["bindings"][0] | (change if is_sizes else {}))
    is_sizes or change(feeds)
    with ow.profile() as profile, pytest.raises(ow.InvalidArgument, match=message):
        model.run(feeds)
    assert not profile.round_trips


def test_all_that_cannot_run_is_listed(client):
    text = "a = acme.Warp(x) b = acme.Warp(a) c = acme.Weft(b) s = Cast<to = 8>(x) "
    text += "d = com.microsoft.Gelu<fast = 1>(x) y = Add(c, d)"
    with pytest.raises(ow.InvalidArgument) as caught:
        client.load(build("float[N] x", text))
    assert caught.value.reason == "UNSUPPORTED_OP"
    assert str(caught.value) == (
        "opwire cannot run: Warp of acme (at Warp:a and 1 more); Weft of acme (at Weft:c); "
        "Cast of dtype string (at Cast:s); Gelu with the attribute fast (at Gelu:d)."
    )


@pytest.mark.parametrize(
    ("inputs", "text", "feeds"),
    [
        ("float[N, M] x", "y = Squeeze(x)", [[np.ones(s)] for s in ((2, 3), (1, 3), (1, 1))]),
        ("float[N] x, float[N] z", "y = Add(x, z)", [[[1, 2], [3, 4]], [[1, 2], [3]]]),
        ("float[] x", "y = Transpose(x)", [[np.ones(s)] for s in ((2, 3), (4,), (1, 2, 3))]),
        (
            "float[2, 3] x, int64[1] a",
            "y = ReduceSum(x, a)",
            [[np.eye(2, 3), [n]] for n in (0, 1, 0)],
        ),
    ],
)
def test_inputs_that_one_graph_cannot_serve_get_their_own(client, inputs, text, feeds):
    model, judge = client.load(proto := build(inputs, text)), peer(proto)
    for given in feeds:
        named = {n: np.array(x, spec.dtype) for (n, spec), x in zip(model.inputs.items(), given)}
        assert_same(model.run(named), judge(named))
        assert_same(ow.fetch(model(*map(ow.asarray, named.values()))), judge(named))


def test_a_default_can_be_given(client):
    proto = build("float[6] x, int64[2] s", "y = Reshape(x, s)")
    proto.graph.initializer.append(numpy_helper.from_array(np.int64([2, 3]), "s"))
    model, x = client.load(proto), np.zeros(6, "float32")
    assert [*model.inputs] == ["x"]
    assert [model.run({"x": x, **more})[0].shape for more in ({}, {"s": [6, 1]}, {})] == [
        (2, 3),
        (6, 1),
        (2, 3),
    ]


@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "float64",
        "float16",
        ml_dtypes.bfloat16,
        "int8",
        "uint16",
        "int32",
        "int64",
        "uint64",
        "bool",
        "complex64",
    ],
)
def test_weights_in_every_encoding(client, dtype, is_raw):
    with np.errstate(invalid="ignore"):
        array = (
            np.arange(-300, 300) ** 5
            if np.dtype(dtype).kind in "iu"
            else WEIGHT.ravel()[:600].round(1)
        ).astype(dtype)
    code, model = helper.np_dtype_to_tensor_dtype(array.dtype), build("float x", "y = Identity(w)")
    model.graph.initializer.append(
        helper.make_tensor("w", code, [600], array.tobytes() if is_raw else array, is_raw)
    )
    assert_same(client.load(model).run([0]), [array], 0)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_large_weight_goes_in_pieces(client, tmp_path, monkeypatch, is_external):
    monkeypatch.setattr(residence, "_BATCH_BYTES", 50_000)
    with ow.profile() as profile:
        model = client.load(linear(tmp_path, save_as_external_data=is_external))
    assert max(trip.sent_bytes for trip in profile.round_trips) < 51_000
    assert_same(model.run([X]), [X @ WEIGHT])


def test_a_graph_loads_with_its_constants_and_constraints(client):
    graph = ow.capture(
        lambda x: ow.swiglu(x[:, :300] @ WEIGHT) + x[:, 300:].sum(), ow.Spec(["N", "M"], "float32")
    )
    model = client.load(graph)
    with ow.profile() as profile:
        assert_same(model.run([X]), client.run(graph, [X]))
    assert profile.round_trips[0].sent_bytes < WEIGHT.nbytes // 10
    with pytest.raises(ow.ShapeError, match="but M = 7"):
        model(np.ones((1, 7), "float32"))


def test_threads_share_a_model(client):
    model = client.load(linear())
    with ThreadPoolExecutor(6) as pool:
        found = [*pool.map(lambda n: model.run([np.ones((n, 300), "float32") * n])[0], range(30))]
    assert_same(found, [np.ones((n, 300), "float32") * n @ WEIGHT for n in range(30)])


def test_map_and_asyncio_take_a_model_whose_weights_go_when_it_does(client, server, tmp_path):
    model, wanted = client.load(path := linear(tmp_path)), [X @ WEIGHT]
    for outputs in client.map(model, [X, [X], {"x": X}]):
        assert_same(outputs, wanted)

    async def run():
        async with ow.aio.connect(server.address) as other:
            loaded = await other.load(path)
            return [await loaded.run({"x": X}), *[each async for each in other.map(loaded, [X])]]

    for outputs in asyncio.run(run()):
        assert_same(outputs, wanted)
    before = sum(each.resident_bytes for each in client.sessions())
    del model
    gc.collect()
    wait_until(
        lambda: sum(each.resident_bytes for each in client.sessions()) <= before - WEIGHT.nbytes
    )


def test_a_lost_worker_gets_the_weights_again_unless_the_file_has_changed(tmp_path):
    with serving("--devices=cpu") as server, ow.connect(server.address) as client:
        model = client.load(path := linear(tmp_path))

        def replace_worker():
            os.kill(pid := worker(client).pid, signal.SIGKILL)
            wait_until(lambda: (now := worker(client)).ready and now.pid != pid)

        replace_worker()
        assert_same(model.run([X]), [X @ WEIGHT])
        path.write_bytes(path.read_bytes())
        replace_worker()
        with pytest.raises(ow.InvalidArgument, match="has changed since it was loaded"):
            model.run([X])


def test_a_loop_runs_in_one_request_and_an_endless_one_stops(server):
    body = "body = b (int64 i, bool go, h) => (bool on, g) { on = Identity(go) g = Neg(h) }"
    with ow.connect(server.address, timeout=60) as client:
        proto = build("float[N] x, int64 n", f'y = Loop<{body}>(n, "", x)')
        model, before = client.load(proto), requests(client)
        assert model.run([[1], 1001])[0].tolist() == [-1]
        assert requests(client) - before < 5
    with ow.connect(server.address, timeout=2) as client:
        model, restarts = client.load(proto), worker(client).restarts
        with pytest.raises(ow.DeadlineExceeded):
            model.run([[1], 2**62])
        wait_until(lambda: not worker(client).active_requests)
        assert model.run([[1], 2])[0].tolist() == [1]
        assert worker(client).restarts == restarts


def test_an_error_in_a_loop_names_its_node(client):
    body = (
        "body = b (int64 i, bool go) => (bool on, g) { on = Identity(go) [pick] g = Gather(x, i) }"
    )
    model = client.load(build("float[N] x, int64 n", f'[all] y = Loop<{body}>(n, "")'))
    with pytest.raises(ow.BadIndex, match=r"all/pick.* is 2, outside"):
        model.run([[5, 6], 3])


def test_the_run_command(server, tmp_path):
    proto = build("float[N] x, float[N] z", "y = Sub(x, z) file = Neg(y)")
    proto.graph.output.add(name="file")
    onnx.save(proto, tmp_path / "m.onnx")
    np.save(tmp_path / "a=b.npy", np.float32([5, 7]))
    np.savez(tmp_path / "both.npz", z=np.float32([1, 2]), x=np.float32([5, 7]))

    def run(*words):
        return opwire("run", "m.onnx", *words, "--server", server.address, cwd=tmp_path)

    for words in (["z=[1,2]", "x=a=b.npy"], ["both.npz"], ["a=b.npy", "z=both.npz"]):
        assert (
            run(*words, "--out", "y.npz").stdout
            == "y: float32[2] -> y.npz\nfile: float32[2] -> y.npz\n"
        )
        with np.load(tmp_path / "y.npz") as saved:
            assert (saved["y"].tolist(), saved["file"].tolist()) == ([4, 5], [-4, -5])
    for words, message in (
        (["x=a=b.npy"], "['z'] are missing"),
        (["both.npz", "xx=1"], "no input 'xx'"),
        (["both.npz", "--out", "y.npy"], "gives 2 outputs (y, file)"),
        (["both.npz", "--out", "both.npz"], "would destroy"),
    ):
        assert message in (result := run(*words)).stderr
        assert result.returncode == 1


_LOAD = """
import re, sys, numpy as np, opwire as ow
with ow.connect(sys.argv[1]) as client:
    print(*client.load(sys.argv[2]).run([[0, 2**29 + 6]])[0])
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10)
"""


@pytest.mark.slow
def test_a_model_of_over_2_gib_takes_little_memory_on_the_client(server, tmp_path):
    model, count = build("int64[N] x", "y = Gather(w, x)"), 2**29 + 7
    weight = model.graph.initializer.add(name="w", dims=[count], data_type=1, data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    onnx.save(model, tmp_path / "m.onnx")
    np.memmap(tmp_path / "w.bin", "float32", "w+", shape=count)[[0, -1]] = 3, 4
    command = [sys.executable, "-c", _LOAD, server.address, tmp_path / "m.onnx"]
    values, mebibytes = subprocess.check_output(command, text=True).splitlines()
    assert values == "3.0 4.0"
    assert int(mebibytes) < 400
