"""What is read of a model's files, what is sent, and what is written."""

import json
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opwire as ow
from support.cases import ROOT
from support.onnx_models import build
from support.proxy import Proxy
from support.servers import opwire

SAMPLE = ROOT / "tests/data/onnx/resnet_dynamo.onnx"
OUTPUT = ow.Spec(["2 * N", 256], "float32")


def weighty():
    """Weights in an initializer, in a Constant and in a subgraph, and a shape that matters."""
    weight = numpy_helper.from_array(np.random.default_rng(0).random((512, 512), "float32"), "w")
    branch = "b () => (q) { k = Constant<value_float = 0.0>() q = MatMul(a, k) }"
    body = "v = Constant<value_float = 0.0>() p = MatMul(x, w) a = MatMul(p, v) "
    body += f"b = If(c) <then_branch = {branch}, else_branch = {branch}> y = Reshape(b, t)"
    model = build("float[N,512] x, bool c", body)
    model.graph.initializer.extend([weight, numpy_helper.from_array(np.int64([-1, 256]), "t")])
    subgraphs = (each.g for each in model.graph.node[3].attribute)
    for graph in (model.graph, *subgraphs):
        graph.node[0].attribute[0].CopyFrom(helper.make_attribute("value", weight))
    return model


def save_external(folder):
    folder.mkdir()
    options = {"location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(weighty(), folder / "m.onnx", save_as_external_data=True, **options)
    return folder / "m.onnx"


def test_weights_are_not_sent(server, tmp_path):
    onnx.save(weighty(), tmp_path / "m.onnx")
    with Proxy(server.address) as proxy, ow.connect(proxy.address) as client:
        for model in (tmp_path / "m.onnx", weighty(), weighty().SerializeToString()):
            assert client.infer_onnx(model).outputs == [OUTPUT]
        listed = build("float[N] x", "y = Concat<axis = 0>(x, k)")
        listed.graph.node.insert(
            0, helper.make_node("Constant", [], ["k"], value_floats=[0.5] * 9999)
        )
        assert client.infer_onnx(listed).outputs == [ow.Spec(["N + 9999"], "float32")]
        assert proxy.uploaded < 10_000


@pytest.mark.parametrize("out", ["here/m.onnx", "here/other.onnx", "there.onnx"])
def test_external_data_goes_with_the_annotated_model(shapes, tmp_path, out):
    assert shapes.infer_onnx(save_external(tmp_path / "here"), out=tmp_path / out).outputs == [
        OUTPUT
    ]
    onnx.checker.check_model(tmp_path / out)
    assert (
        onnx.load(tmp_path / out).graph.initializer[0].raw_data
        == weighty().graph.initializer[0].raw_data
    )


def test_external_data_is_never_overwritten(shapes, tmp_path):
    path = save_external(tmp_path / "here")
    (tmp_path / "w.bin").write_text("someone else's")
    (tmp_path / "here/link.onnx").symlink_to(tmp_path / "w.bin")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for out in ("there.onnx", "here/w.bin", "nowhere/m.onnx", "here", "here/link.onnx", "a\0"):
        with pytest.raises(ow.InvalidArgument, match="cannot write"):
            shapes.infer_onnx(path, out=tmp_path / out)
    (tmp_path / "empty").mkdir()
    for out in ("here/w.bin", "empty/m.onnx"):
        with pytest.raises(ow.InvalidArgument, match="cannot write"):
            shapes.infer_onnx(path.read_bytes(), out=tmp_path / out)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_missing_external_data_costs_only_its_small_tensors(shapes, tmp_path):
    path = save_external(tmp_path / "here")
    (tmp_path / "here/w.bin").unlink()
    inference = shapes.infer_onnx(path)
    assert (str(inference.values["b"]), len(inference.outputs[0].dims)) == ("float32[N, 512]", 2)
    assert "'w.bin' cannot be read" in inference.diagnostics[0]


def test_external_data_outside_the_folder_is_not_read(shapes, tmp_path):
    path = save_external(tmp_path / "here")
    (tmp_path / "here/w.bin").rename(tmp_path / "x")
    for location in ("../x", str(tmp_path / "x")):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[1].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ow.InvalidArgument, match="not in the model's folder"):
            shapes.infer_onnx(path)


def test_a_size_that_the_caller_fixes_is_written_in_the_inputs(shapes, tmp_path):
    model = build("float[N,M] x", "a = Relu(x) y = Shape(a)")
    for options in ({"bind": {"N": 8}}, {"assume": ["N == 8"]}):
        shapes.infer_onnx(model, out=tmp_path / "m.onnx", **options)
        inputs = onnx.load(tmp_path / "m.onnx").graph.input[:]
        assert inputs == [helper.make_tensor_value_info("x", 1, [8, "M"])]


def test_stale_annotations_are_replaced(shapes, tmp_path):
    model = build("float[N] x", "a = Concat<axis = 0>(x, x) y = Relu(a)")
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, [3], "its doc"))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, ["N"]))
    shapes.infer_onnx(model, out=tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert graph.value_info[:] == [helper.make_tensor_value_info("a", 1, ["2 * N"], "its doc")]
    assert graph.output[:] == [helper.make_tensor_value_info("y", 1, ["2 * N"])]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"not a model at all", "not an ONNX model"),
        (bytes(4096), "not an ONNX model"),
        (SAMPLE.read_bytes()[:9000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(shapes, tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ow.InvalidArgument, match=message):
        shapes.infer_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(a) a = Relu(y)", "Relu:y: .* 'a' is read before it is defined"),
        ("y = Relu(x) y = Relu(x)", "'y' is defined twice"),
        ("a = Relu(x)", "an output, 'y', is not defined"),
        ("y = Add(x)", "Add cannot have 1 inputs"),
        ("y = Concat(x, x)", "attribute axis is missing"),
        ("y = Concat<axis = 1.5>(x, x)", "attribute axis has the wrong type"),
        ("s = Shape(x) y = Add(x, s)", "dtypes differ: float32 and int64"),
    ],
)
def test_a_malformed_model(shapes, body, message):
    with pytest.raises(ow.InvalidArgument, match=message):
        shapes.infer_onnx(build("float[N] x", body))


def test_damaged_bytes_are_inferred_or_refused(shapes, tmp_path):
    rng, refused, rounds = random.Random(0), 0, 400
    names = ("list_loop_ts", "greedy_loop_ts", "unet_pad_dynamo")
    samples = [SAMPLE.with_stem(name).read_bytes() for name in names]
    for _ in range(rounds):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            data[rng.choice([1, -1]) * rng.randrange(5000)] = rng.choice([0, 1, 2, 7, 127, 255])
        try:
            shapes.infer_onnx(bytes(data), bind={}, out=tmp_path / "out.onnx")
        except ow.InvalidArgument:
            refused += 1
    assert 0.2 < refused / rounds < 0.95


@pytest.fixture
def shape(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = "a = acme.Pick(x) [check] b = Reshape(x, t) y = Concat<axis = 0>(a, b)"
    onnx.save(build("float[N] x", body, t=[-1, 2]), "m.onnx")
    return lambda *words: opwire("shape", *words, "--server", server.address)


RULES = [{"op": "Pick", "inputs": ["T[N]"], "outputs": ["T[K, 2]"], "requires": ["K <= N"]}]


def test_the_command(shape, tmp_path):
    (tmp_path / "rules.json").write_text(json.dumps(RULES))
    flags = ("m.onnx", "--rules", "rules.json", "--assume", "N <= 8", "--ask", "N == 2")
    assert shape(*flags, "--all", "--out", "out.onnx").stdout.splitlines() == [
        "input   x  float32[N]",
        "value   t  int64[2]=[-1, 2]",
        "value   a  float32[u0, 2]",
        "value   b  float32[N // 2, 2]",
        "output  y  float32[u0 + N // 2, 2]",
        "",
        "requires  N % 2 == 0    check   x must have as many elements as the shape [-1, 2]",
        "where     0 <= u0 <= N  Pick:a  K in the op's declared rule",
        "",
        "N == 2: no, not for N = 4, u0 = 1",
    ]
    onnx.checker.check_model("out.onnx")
    found = json.loads(shape(*flags, "--bind", "N=2", "--json").stdout)
    assert found["outputs"] == [{"name": "y", "dtype": "float32", "dims": ["u0 + 1", 2]}]
    assert found["values"]["t"]["values"] == [-1, 2]
    assert found["memory"] == {
        "peak_bytes": 48,
        "peak_node": "Concat:y",
        "weight_bytes": 16,
        "exact": False,
    }
    assert found["answers"][0]["verdict"] == "yes"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["n.onnx"], "no such file"),
        (["m.onnx", "--assume", "N =="], "cannot read 'N =='"),
        (["m.onnx", "--bind", "N"], "as in N=8"),
        (["m.onnx", "--bind", "N=3"], "Reshape (check)"),
        (["m.onnx", "--rules", "m.onnx"], "not JSON"),
        (["m.onnx", "float32[N]"], "takes no inputs"),
        (["exp", "float32[N]", "--out", "x.onnx"], "--out is for a model"),
    ],
)
def test_the_command_refuses(shape, words, message):
    result = shape(*words)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_out_replaces_only_the_model_or_an_annotated_copy(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = build("float[N] x", "y = Relu(x)"), build("float[M] x", "y = Abs(x)")
    for name in ("m.onnx", "other.onnx", "in_place.onnx"):
        onnx.save(first, name)
    (tmp_path / "notes.txt").write_text("my notes")
    (tmp_path / "soft.onnx").symlink_to("other.onnx")
    (tmp_path / "empty.onnx").touch()
    with ow.connect(server.address) as client:
        client.infer_onnx("in_place.onnx", out="in_place.onnx")
        client.infer_onnx(onnx.load("in_place.onnx"), out="in_place.onnx")
        for model in ("m.onnx", second, "copy.onnx", first, second):
            client.infer_onnx(model, out="copy.onnx")
        assert onnx.load("copy.onnx").graph.node == second.graph.node
        client.infer_onnx("m.onnx", out="empty.onnx")
        onnx.save(onnx.load("copy.onnx"), "saved_again.onnx")
        onnx.save(second, "m.onnx")
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        for out in ("other.onnx", "soft.onnx", "in_place.onnx", "saved_again.onnx", "notes.txt"):
            # The binding would be refused too, but only by the server.
            with pytest.raises(ow.InvalidArgument, match="that would destroy"):
                client.infer_onnx("m.onnx", bind={"absent": 1}, out=out)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_external_data_that_only_training_uses_is_copied(shapes, tmp_path):
    model, folder = build("float[N] x", "y = Relu(x)"), tmp_path / "here"
    folder.mkdir()
    training = model.training_info.add()
    for name in ("initialization", "algorithm"):
        (folder / name).write_bytes(np.float32([1, 2]).tobytes())
        tensor = getattr(training, name).initializer.add(name=name, data_type=1, dims=[2])
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    shapes.infer_onnx(folder / "m.onnx", out=tmp_path / "m.onnx")
    [copied] = onnx.load(tmp_path / "m.onnx", load_external_data=False).training_info
    for graph in (copied.initialization, copied.algorithm):
        assert numpy_helper.to_array(graph.initializer[0], str(tmp_path)).tolist() == [1, 2]
    (folder / "algorithm").unlink()
    assert not shapes.infer_onnx(folder / "m.onnx").diagnostics


@pytest.mark.slow
def test_a_model_proto_that_is_too_large_for_protobuf(shapes):
    model = build("float[N] x", "y = Relu(x)")
    for _ in range(9):
        model.graph.initializer.add(raw_data=bytes(240 << 20))
    with pytest.raises(ow.InvalidArgument, match=r"above 2 GiB\. Pass the path"):
        shapes.infer_onnx(model)
