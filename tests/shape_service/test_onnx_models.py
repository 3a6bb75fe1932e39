"""Whole models, against the shapes that ONNX Runtime gives."""

import onnx
import pytest

import opwire as ow
from support.annotations import check_annotations
from support.onnx_models import MODELS, Runner, broken, check_shapes, feeds_for, path_of, symbols_of
from support.published_models import PUBLISHED, published

BY_NAME = {entry["id"]: entry for entry in MODELS}


def named(*names):
    marked = (pytest.param(n, marks=[pytest.mark.models] * ("hub" in BY_NAME[n])) for n in names)
    return pytest.mark.parametrize("name", list(marked))


@named(*BY_NAME)
def test_every_shape_is_exact_but_for_data(shapes, name, tmp_path):
    entry, out = BY_NAME[name], tmp_path / "annotated.onnx"
    inference = shapes.infer_onnx(path_of(entry), out=out)
    assert not inference.diagnostics
    model, annotated = onnx.load(path_of(entry)), onnx.load(out)
    outer = [inference.values[name] for node in model.graph.node for name in node.output if name]
    used = {name for spec in outer for dim in spec.dims or () for name in symbols_of(dim)}
    has_loop = any(node.op_type == "Loop" for node in model.graph.node)
    fresh = [s for s in inference.symbols if s.data_dependent and (s.name in used or not has_loop)]
    assert len(fresh) == entry.get("fresh", 0)
    run = Runner(model)
    for binding in entry["bindings"] + entry.get("loose_bindings", []):
        assert not broken(inference, binding)
        arrays = run(feeds_for(entry, binding))
        assert len(check_shapes(inference, arrays, binding)) == entry.get("open", 0)

    # Kokoro fails the full check as published: the signal of its STFT has two dims.
    onnx.checker.check_model(out, full_check=name != "kokoro")
    claims = {
        each.name: each.type.tensor_type
        for each in (*annotated.graph.value_info, *annotated.graph.output)
    }
    check_annotations(annotated, arrays, binding)
    for tensor in arrays:
        dims = [d.dim_param or str(d.dim_value) for d in claims[tensor].shape.dim]
        inferred = [*map(str, inference.values[tensor].dims)]
        # What rests on an assumption is reported, but not written.
        assert len(dims) == len(inferred)
        assert dims == inferred or any(each.assumed for each in inference.constraints)
    for each in (model, annotated):
        del each.graph.value_info[:], each.graph.output[:]
    assert annotated == model


@pytest.mark.models
@pytest.mark.parametrize("name", PUBLISHED)
def test_every_tensor_of_a_published_model_has_a_true_shape(shapes, name):
    entry, inference = PUBLISHED[name], shapes.infer_onnx(published(name))
    run = Runner(onnx.load(published(name)))
    for binding in entry["bindings"]:
        assert not broken(inference, binding)
        arrays = run(feeds_for(entry, binding))
        check_shapes(inference, arrays, binding)
        specs = [inference.values[tensor] for tensor in arrays]
        assert all(spec.dims is not None and spec.dtype != "unknown" for spec in specs)


CONTRACTS = {
    "minilm": ["sequence_length <= 512"],
    "gpt2_ts": ["seq >= 1", "past + seq <= 64", "batch >= 1", "total == 1 or past + seq == total"],
    "llama_ts": ["batch >= 1", "seq >= 1", "total == 1 or total >= past + seq"],
    "vit_dynamo": ["height >= 8", "width >= 8"],
}


@named(*CONTRACTS)
def test_the_input_contract(shapes, name):
    model = onnx.load(path_of(BY_NAME[name]))
    constraints = shapes.infer_onnx(model).constraints
    assert [*map(str, constraints)] == CONTRACTS[name]
    assert {each.node for each in constraints} <= {node.name for node in model.graph.node}


@named("gpt2_dynamo", "llama_ts", "yolo_ts")
def test_the_contract_is_met_exactly_where_the_model_runs(shapes, name):
    entry = BY_NAME[name]
    inference, run = shapes.infer_onnx(path_of(entry)), Runner(onnx.load(path_of(entry)))
    outcomes = set()
    for symbol in entry["bindings"][0]:
        for size in (*range(1, 18), 61, 62, 64):
            binding = {**entry["bindings"][0], symbol: size}
            try:
                runs = bool(run(feeds_for(entry, binding)))
            except Exception:
                runs = False
            assert runs == (broken(inference, binding) is None), binding
            outcomes.add(runs)
    assert outcomes == {True, False}


def test_a_fact_ties_the_mask_to_the_cache(shapes):
    path, facts = (
        path_of(BY_NAME["llama_ts"]),
        ["total == past + seq", "1 <= seq <= 32", "batch >= 1"],
    )
    inference = shapes.infer_onnx(path, facts)
    assert inference == shapes.infer_onnx(path, facts[::-1])
    assert inference.values["attention_mask"] == ow.Spec(["batch", "past + seq"], "int64")
    assert not inference.constraints
    assert not any(word in str(inference.values) for word in ("min(", "broadcast(", "total"))


def test_strided_convolutions_have_short_sizes(shapes):
    path = path_of(BY_NAME["resnet_ts"])
    assert "(height + 15) // 16" in str(shapes.infer_onnx(path).values)
    assert "+ 15" not in str(
        shapes.infer_onnx(path, ["height % 16 == 0", "width % 32 == 0"]).values
    )


def test_a_size_past_the_contract_is_explained(shapes):
    with pytest.raises(ow.ShapeError, match=r"wpe/Gather.*index 64 .* size 64") as caught:
        shapes.infer_onnx(path_of(BY_NAME["gpt2_ts"]), bind={"batch": 1, "past": 60, "seq": 5})
    assert caught.value.node == "/model/transformer/wpe/Gather"
