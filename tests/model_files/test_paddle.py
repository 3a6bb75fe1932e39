"""Paddle's saved programs, against its own outputs and its own shapes."""

import json
import re
import shutil

import pytest

import opwire as ow
from support.onnx_models import assert_same, broken, check_shapes, symbols_of
from support.paddle_programs import PROGRAMS, case_of
from support.servers import opwire


@pytest.mark.parametrize("name", PROGRAMS)
def test_outputs_and_their_shapes_are_paddles(client, name):
    model, inference = client.load(PROGRAMS[name]), client.infer_paddle(PROGRAMS[name])
    assert not inference.diagnostics
    for feeds, wanted in (case_of(name, 0), case_of(name, 1)):
        assert_same(model.run(feeds), wanted)
        dims = (zip(spec.dims, feeds[key].shape) for key, spec in model.inputs.items())
        binding = {str(dim): size for pairs in dims for dim, size in pairs if symbols_of(dim)}
        assert not broken(inference, binding)
        check_shapes(inference, {**feeds, **dict(zip(inference.output_names, wanted))}, binding)
    assert not model._source._specialized


@pytest.mark.parametrize(
    "name", [n for n, p in PROGRAMS.items() if p.with_name("paddle_shapes.json").exists()]
)
def test_shapes_are_at_least_as_exact_as_paddles(shapes, name):
    inference = shapes.infer_paddle(PROGRAMS[name])
    theirs = json.loads(PROGRAMS[name].with_name("paddle_shapes.json").read_text())
    of_inputs = set(re.findall(r"S\d+", " ".join(theirs.get(n, "") for n in inference.input_names)))
    of_data = {symbol.name for symbol in inference.symbols if symbol.data_dependent}
    by_their_text = {}
    for value in theirs.keys() & inference.values.keys():
        texts = re.split(
            r", (?![^()]*\))",
            re.sub(r"\([^()]*\(.*\)", lambda m: m[0].replace(",", ";"), theirs[value]),
        )
        for text, dim in zip(texts, inference.values[value].dims):
            if text.isdigit():
                assert dim == int(text), value
            elif text != "-1" and set(re.findall(r"S\d+", text)) <= of_inputs:
                assert of_data.isdisjoint(symbols_of(dim)), (value, text, dim)
                assert by_their_text.setdefault(text, dim) == dim, (value, text)
    assert by_their_text


def test_a_squeeze_that_would_change_the_saved_rank_is_refused(client):
    feeds, _ = case_of("kept_shapes", 0)
    with pytest.raises(ow.InvalidArgument, match="a dynamic dim is 1"):
        client.load(PROGRAMS["kept_shapes"]).run([feeds["x"][:1]])


def test_any_file_name_will_do(client, tmp_path):
    source, (feeds, wanted) = PROGRAMS["lenet"], case_of("lenet", 0)
    text = source.read_text()
    for name, encoding in (("inference.v2.json", "utf-8"), ("net", "utf-8-sig"), ("a.b", "utf-16")):
        (tmp_path / name).write_text(text, encoding)
        shutil.copy(source.with_suffix(".pdiparams"), (tmp_path / name).with_suffix(".pdiparams"))
        assert_same(client.load(tmp_path / name).run(feeds), wanted)
    assert_same(
        client.load(source.read_bytes(), weights=source.with_suffix(".pdiparams")).run(feeds),
        wanted,
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (None, "model.pdiparams is missing"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:7], "cut short"),
        (lambda data: b"\x80\x04cos\nsystem\n" + data, "not a .pdiparams"),
        (
            lambda data: PROGRAMS["resnet"].with_suffix(".pdiparams").read_bytes(),
            "do not fit the model",
        ),
    ],
)
def test_bad_weights_are_named(client, tmp_path, weights, message):
    path = shutil.copy(PROGRAMS["lenet"], tmp_path)
    if weights:
        data = PROGRAMS["lenet"].with_suffix(".pdiparams").read_bytes()
        (tmp_path / "model.pdiparams").write_bytes(weights(data))
    assert client.infer_paddle(path).outputs
    with pytest.raises(ow.InvalidArgument, match=message):
        client.load(path)


def test_an_old_program_is_told_how_to_export_again(client, tmp_path):
    (path := tmp_path / "inference.pdmodel").write_bytes(b"\n\x10\x08\x00\x10\xff")
    for read in (client.load, client.infer_paddle):
        with pytest.raises(ow.InvalidArgument, match=r"Export it again.*paddle\.jit\.save"):
            read(path)


def test_all_unknown_ops_are_listed_and_cost_only_their_own_shapes(client):
    text = (
        PROGRAMS["masks"]
        .read_text()
        .replace("1.lerp", "1.blend")
        .replace("1.masked_select", "1.pick")
    )
    inference = client.infer_paddle(text.encode())
    assert [spec.dims is None for spec in inference.outputs] == [False, False, True, True, True]
    with pytest.raises(ow.InvalidArgument, match=r"blend of pd_op \(at blend %13\); pick of pd_op"):
        client.load(text.encode())


def test_the_shape_command(server):
    flags = ("--server", server.address, "--bind", "image_dim0=2", "--json")
    found = json.loads(opwire("shape", PROGRAMS["lenet"], *flags).stdout)
    assert found["outputs"][0]["dims"] == [2, 10]
    stored = PROGRAMS["lenet"].with_suffix(".pdiparams").stat().st_size
    assert abs(found["memory"]["weight_bytes"] - stored) < 1000
