"""Weights, subgraphs, scalar inputs, and ops outside the default domain."""

import numpy as np
import onnx
import pytest

from support.onnx_models import Runner, build, check_shapes, random_feeds


def constant(name, *shape):
    return f"{name} = Constant<value = float{[*shape]} {{{', '.join(['1'] * np.prod(shape))}}}>()"


def choice(first, second):
    return (
        f"y = If<then_branch = t () => (a) {{ {first} }}, else_branch = e () => (a) "
        f"{{ {second} }}>(c)"
    )


def test_constant_nodes_are_weights(shapes):
    model = build("float[1, 32] x", f"{constant('w', 32, 32)} y = MatMul(x, w)")
    memory = shapes.infer_onnx(model, bind={}).memory
    assert (memory.weight_bytes, memory.peak_bytes, memory.exact) == (4096, 256, True)


def test_a_branchs_weights_and_tensors_count(shapes):
    wide, narrow = (f"{constant('w', 4, n)} h = MatMul(x, w) a = ReduceSum(h)" for n in (100, 10))
    model = build("float[8, 4] x, bool c", choice(wide, narrow))
    found = [
        shapes.infer_onnx(model, facts, bind={}).memory for facts in ([], ["c == 1"], ["c == 0"])
    ]
    assert {each.weight_bytes for each in found} == {4 * 4 * 110}
    assert [(each.peak_bytes, each.exact) for each in found] == [
        (3333, False),
        (3329, True),
        (449, True),
    ]


def test_the_values_in_subgraphs_are_reported(shapes):
    text = "[pick] " + choice("a = Concat<axis = 0>(x, x)", "at = NonZero(x) a = Compress(x, m)")
    found = shapes.infer_onnx(build("float[N] x, bool c, bool[N] m", text))
    [count] = {str(found.values["at"].dims[1])} & {each.name for each in found.symbols}
    assert str(found.values["a"]) == "float32[2 * N]"
    assert found.values["pick/else_branch/a"].dims[0] != found.values["a"].dims[0]
    assert shapes.ask(found, f"{count} <= N")


def test_a_loops_own_symbols_say_nothing_of_the_inputs(shapes):
    body = "body = b (int64 i, bool go, h) => (bool on, g) { on = Identity(go) g = Neg(h) }"
    found = shapes.infer_onnx(build("float[N] x", f'n = Size(x) y = Loop<{body}>(n, "", x)'))
    assert found.values["i"].values
    assert shapes.ask(found, "N >= 1").counterexample["N"] == 0


@pytest.mark.parametrize(("trips", "rank"), [(3, 2), (0, 0)])
def test_a_loop_that_runs_replaces_its_placeholder(shapes, trips, rank):
    body = "body = b (int64 i, bool go, old) => (bool on, new) { on = Identity(go) new = Relu(x) }"
    text = f'p = Constant<value = float {{0}}>() y = Loop<{body}>(n, "", p)'
    assert shapes.infer_onnx(build("float[N, 8] x", text, n=trips)).outputs[0].rank == rank


def test_a_scalar_input_can_be_assumed_or_bound(shapes):
    text = "c = Equal(sr, fast) " + choice("a = Concat<axis = 0>(x, x)", "a = Neg(x)")
    model = build("float[N] x, int64 sr", text, fast=16000)
    found = shapes.infer_onnx(model, ["sr == 16000"])
    assert (str(found.outputs[0]), found.diagnostics) == ("float32[2 * N]", [])
    assert str(shapes.infer_onnx(model, bind={"sr": 8000}).outputs[0]) == "float32[N]"


def test_an_op_with_no_rule_gives_no_counterexample(shapes):
    model = build("float[N, 2, 4] x", f"h = acme.Opaque(x) {constant('w', 2, 2, 1)} y = Conv(h, w)")
    found = shapes.infer_onnx(model)
    assert shapes.ask(found, f"{found.outputs[0].dims[0]} == N").verdict == "unknown"
    assert shapes.ask(found, "N <= 5").verdict == "no"


def test_residuals_around_unknown_ops_add_constraints_in_proportion(shapes):
    layers = " ".join(f"h{n} = acme.Opaque(x{n}) x{n + 1} = Add(x{n}, h{n})" for n in range(24))
    model = build("float[B, S, 8] x0", f"{layers} y = Identity(x24)")
    declared = (onnx.helper.make_tensor_value_info(f"h{n}", 1, [None, None, 8]) for n in range(24))
    model.graph.value_info.extend(declared)
    constraints = shapes.infer_onnx(model).constraints
    assert len(constraints) <= 2 * 24
    assert max(len(str(each)) for each in constraints) < 60


@pytest.mark.parametrize(
    "text",
    [
        "y = Imputer<imputed_value_floats = [0.0], replaced_value_float = 1.0>(x)",
        "y = OneHotEncoder<cats_int64s = [1, 2, 3]>(x)",
        'y = LabelEncoder<keys_floats = [1.0], values_strings = ["a"]>(x)',
        "y = FeatureVectorizer<inputdimensions = [2, 2]>(x, x)",
        "y, z = LinearClassifier<classlabels_ints = [0, 1], coefficients = [1.0, 2.0], "
        "intercepts = [0.0]>(x)",
        'y, z = LinearClassifier<classlabels_strings = ["a", "b", "c"], coefficients = [1.0, '
        "2.0, 3.0, 4.0, 5.0, 6.0], intercepts = [0.0, 0.0, 0.0]>(x)",
        "y = SVMRegressor<coefficients = [1.0, 2.0], rho = [0.0], kernel_params = [1.0, 0.0, "
        "1.0]>(x)",
        "y, z = SVMClassifier<classlabels_ints = [0, 1, 2, 3], vectors_per_class = [1, 1, 1, "
        "1], kernel_params = [1.0, 0.0, 1.0], "
        f"support_vectors = {[1.0] * 8}, coefficients = {[1.0] * 12}, rho = {[0.0] * 6}>(x)",
    ],
)
def test_classical_ops_have_true_and_exact_shapes(shapes, text):
    model = build("float[N, 2] x", text.replace("= ", "= ai.onnx.ml.", 1))
    feeds = random_feeds(model, {"N": 5}, np.random.default_rng(0))
    assert not check_shapes(shapes.infer_onnx(model), Runner(model)(feeds), {"N": 5})
