"""Damaged, strange and oversized model files get a quick error from a server with little memory."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest

import opwire as ow
from opwire_ops.graph import Graph, Node
from support.cases import ROOT
from support.onnx_models import build
from support.paddle_programs import PROGRAMS, case_of, strange_program
from support.servers import serving


@pytest.fixture(scope="module")
def capped():
    """A call fails if it takes 20 s, and a worker may not die."""
    with (
        serving("--devices=cpu", "--memory-limit=512MiB") as server,
        ow.connect(server.address, timeout=20) as client,
    ):
        yield client
        assert not any(each.restarts for each in client.status().workers)


def is_refused(attempt):
    try:
        attempt()
    except (ow.InvalidArgument, ow.ResourceExhausted):
        return True
    return False


def damaged(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(3):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randrange(1, 9)]
        case _:
            for _ in range(rng.randrange(1, 20)):
                data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize(
    "file",
    [
        "onnx/greedy_loop_ts.onnx",
        "onnx/lstm_ts.onnx",
        "paddle/control_flow/model.json",
        "paddle/control_flow/model.pdiparams",
    ],
)
def test_damaged_bytes(capped, tmp_path, file):
    source, rng, refused = ROOT / "tests/data" / file, random.Random(file), 0
    for each in source.parent.glob("model.*"):
        shutil.copy(each, tmp_path)
    path = tmp_path / ("model.json" if "paddle" in file else source.name)
    for _ in range(120):
        (tmp_path / source.name).write_bytes(damaged(source.read_bytes(), rng))
        refused += is_refused(lambda: capped.load(path))
    assert refused > 60


@pytest.mark.parametrize(
    "name", ["crnn_ctc", "indexing", "masks", "pieces", "recurrent", "windows"]
)
def test_strange_programs(capped, name):
    rng, weights, (feeds, _) = (
        random.Random(name),
        PROGRAMS[name].with_suffix(".pdiparams"),
        case_of(name, 0),
    )
    programs = [strange_program(rng, name) for _ in range(30)]
    refused = sum(
        is_refused(lambda p=p: capped.load(p, weights=weights).run(feeds)) for p in programs
    )
    assert 5 < refused < 30


def nested_branches(depth):
    text = "y0 = Neg(x)"
    for n in range(depth):
        other = f"else_branch = e () => (z{n}) {{ z{n} = Abs(x) }}"
        text = f"y{n + 1} = If<then_branch = t () => (y{n}) {{ {text} }}, {other}>(c)"
    return build("float[N] x, bool c", f"{text} y = Identity(y{depth})")


def test_branches_nest_as_deep_as_the_limit_says(capped):
    assert capped.load(nested_branches(24)).run([[2], True])[0].tolist() == [-2]
    with pytest.raises(ow.InvalidArgument, match="nest"):
        capped.load(nested_branches(25))


def test_a_program_that_nests_too_deeply(capped):
    program = json.loads(PROGRAMS["control_flow"].read_text())
    [branch] = [
        op for op in program["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == "1.if"
    ]
    for _ in range(40):
        branch["regions"][0] = {"blocks": [{"args": [], "ops": [json.loads(json.dumps(branch))]}]}
    for text in (json.dumps(program), '{"a":' * 100_000):
        with pytest.raises(ow.InvalidArgument, match="nest"):
            capped.load(text.encode())


@pytest.mark.parametrize("count", [2, 1000])
@pytest.mark.parametrize("location", ["../secret", "{outside}/secret", "link", "folder/secret"])
def test_no_path_leaves_the_models_folder(capped, tmp_path, location, count):
    (inside := tmp_path / "model").mkdir()
    np.ones(count, "float32").tofile(tmp_path / "secret")
    (inside / "link").symlink_to(tmp_path / "secret")
    (inside / "folder").symlink_to(tmp_path)
    model = build("float x", "y = Identity(w)")
    weight = model.graph.initializer.add(name="w", dims=[count], data_type=1, data_location=1)
    weight.external_data.add(key="location", value=location.format(outside=tmp_path))
    (inside / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ow.InvalidArgument, match="is not in the model's folder"):
        capped.load(inside / "m.onnx")


def test_a_hub_caches_links_are_followed_and_short_data_is_named(capped, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    model = build("float x", "y = Identity(w)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(999.0), "w"))
    onnx.save(model, blobs / "m.onnx", save_as_external_data=True, location="w.bin")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"hash-{name}"))
    assert capped.load(snapshot / "m.onnx").run([0])[0].tolist() == [*range(999)]
    (snapshot / "w.bin").write_bytes(bytes(7000))
    with pytest.raises(ow.InvalidArgument, match=r"w\.bin: it is damaged or cut short"):
        capped.load(snapshot / "m.onnx")


SAME = Graph({"a": ow.Spec(None, "int64")}, [], ["a"])


@pytest.mark.parametrize(
    "node",
    [
        Node("if", ["x", "x"], {"then": SAME}, ["y"]),
        Node("if", ["x"], {"then": SAME, "else": SAME}, ["y"]),
        Node("if", ["", "x"], {"then": SAME, "else": SAME}, ["y"]),
        Node("if", ["x", "x"], {"then": SAME, "else": SAME, "sizes": ("n",)}, ["y"]),
        Node("loop", ["x", ""], {"body": SAME, "empty": SAME}, ["y"]),
        Node("loop", [], {"body": 1, "carried": "all"}, ["y"]),
    ],
)
def test_a_malformed_branch_or_loop_is_refused_by_the_worker(capped, node):
    with pytest.raises(ow.InvalidArgument, match="do not fit it"):
        capped.run(Graph({"x": ow.Spec([], "int64")}, [node], ["y"]), [1])
