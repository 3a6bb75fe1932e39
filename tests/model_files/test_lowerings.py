"""Small graphs with symbolic dims, each at several sizes against ONNX Runtime."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import opwire as ow
from support.onnx_models import assert_same, build, peer, random_feeds

SIZES = [{"N": 3, "M": 5}, {"N": 1, "M": 1}, {"N": 6, "M": 2}]
WITH_EMPTY = [*SIZES, {"N": 0, "M": 4}]
MATRIX = "float[N, M] x"
ZERO = "z = Constant<value = float {0}>()"
POSITIVE = f"{ZERO} p = Greater(x, z) at = NonZero(p) k = Shape<start = 1>(at)"


def body(inputs, outputs, nodes):
    return f"body = b (int64 i, bool go, {inputs}) => (bool on, {outputs}) {{ {nodes} }}"


def branches(first, second):
    return f"then_branch = t () => (a) {{ {first} }}, else_branch = e () => (b) {{ {second} }}"


def check(client, model, sizes, change=lambda feeds, binding: {}, tolerance=1e-4):
    for name in ("y2", "y3"):
        if any(name in node.output for node in model.graph.node):
            model.graph.output.add(name=name)
    loaded, judge = client.load(model), peer(model)
    for seed, binding in enumerate(sizes):
        feeds = random_feeds(model, binding, np.random.default_rng(seed))
        feeds |= {k: np.asarray(v, feeds[k].dtype) for k, v in change(feeds, binding).items()}
        assert_same(loaded.run(feeds), judge(feeds), tolerance)
    return loaded


SIZES_FROM_DATA = {
    "expand": f"{POSITIVE} s = Concat<axis = 0>(k, one, one) y = Expand(x, s)",
    "range": f"{POSITIVE} n = Squeeze(k) y = Range(n, nine, two)",
    "slice": f"{ZERO} p = Greater(x, z) c = Cast<to = 7>(p) n = ReduceSum(c) m = Reshape(n, one) "
    "b = Sub(m, three) y = Slice(x, b, m, one) y2 = Slice(x, m, b, one, back)",
    "squeeze": (
        f"{ZERO} w = Concat<axis = 0>(x, x) p = Greater(w, z) f = Reshape(p, back) "
        "at = NonZero(f) y = Squeeze(at)"
    ),
    "pad": f"{POSITIVE} w = Concat<axis = 0>(k, one, one, k) y = Pad(x, w)",
    "tile": f"{POSITIVE} w = Concat<axis = 0>(k, one) y = Tile(x, w)",
}
CONTROL_FLOW = {
    "a branch on data": f"{ZERO} s = ReduceSum<keepdims = 0>(x) c = Greater(s, z) "
    f"h = If<{branches('a = Concat<axis = 0>(x, x)', 'b = Neg(x)')}>(c) y = Flatten<axis = 0>(h)",
    "a branch on a size": "n = Size(x) c = Greater(n, nine) "
    f"y = If<{branches('a = Transpose(x)', 's = Shape(x) b = Expand(x, s)')}>(c)",
    "a state that grows": "n = Shape<end = 1>(x) y, y2 = Loop<"
    + body("h", "g, row", "on = Identity(go) row = Gather(x, i) g = Concat<axis = 0>(h, x)")
    + '>(n, "", x)',
    "a loop that data ends": "t = Constant<value = bool {1}>() y = Loop<"
    + body(
        "h",
        "g",
        "g = Add(h, h) m = ReduceL1<keepdims = 0>(g) l = Constant<value = float {99}>() "
        "on = Less(m, l)",
    )
    + ">(nine, t, x)",
    "nested loops that read outer sizes": "y = Loop<"
    + body(
        "h",
        "g",
        "on = Identity(go) g = Loop<body = c (int64 j, bool a, u) => (bool d, v) { d = Identity(a) "
        's = Shape(x) f = Reshape(u, back) w = Reshape(f, s) v = Add(w, x) }>(i, "", h)',
    )
    + '>(three, "", x)',
    "a list that a loop fills": "e = SequenceEmpty() l = Loop<"
    + body("seq(float) h", "seq(float) g", "on = Identity(go) g = SequenceInsert(h, x)")
    + '>(two, "", e) y = ConcatFromSequence<axis = 1>(l) y2 = SequenceAt(l, last)',
    "a reversed scan": "s = ReduceSum<keepdims = 0>(x, one) y, y2 = Scan<num_scan_inputs = 1, "
    "scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1], "
    "body = b (h, c) => (g, o) { g = Add(h, c) o = Mul(g, c) }>(s, x)",
}
CONSTANTS = {"one": [1], "three": [3], "back": [-1], "two": 2, "nine": 9, "last": -1}


@pytest.mark.parametrize("name", SIZES_FROM_DATA)
def test_sizes_from_data(client, name):
    loaded = check(client, build(MATRIX, SIZES_FROM_DATA[name], **CONSTANTS), WITH_EMPTY)
    assert not loaded._source._specialized


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow(client, name):
    loaded = check(client, build(MATRIX, CONTROL_FLOW[name], **CONSTANTS), SIZES)
    assert not loaded._source._specialized


def test_a_loop_with_no_pass_stacks_nothing(client):
    loop = body("h", "g, row", "on = Identity(go) g = Neg(h) row = Identity(g)")
    model = client.load(build(f"{MATRIX}, int64 n", f'z, y = Loop<{loop}>(n, "", x)'))
    shapes = [model.run({"x": np.ones((2, 3), "float32"), "n": n})[0].shape for n in (2, 0, -1)]
    assert shapes == [(2, 2, 3), (0, 2, 3), (0, 2, 3)]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("inputs", [MATRIX, "float[3, 5] x"])
@pytest.mark.parametrize(
    "scales", ["1, 1.125", "1.25, 1.125", "1.1, 1.1", "1.5, 1.125", "2, 1.125", "2.25, 2.125"]
)
def test_a_resize_whose_sizes_lose_the_fraction_of_a_scale(client, mode, inputs, scales):
    text = f's = Constant<value = float[2] {{{scales}}}>() y = Resize<mode = "{mode}">(x, "", s)'
    check(client, build(inputs, text), [*SIZES, {"N": 1, "M": 7}, {"N": 3, "M": 11}])


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("y = ReduceMean(x, one)", [[], []]),
        *(
            (f"y = {op}", [[1, np.nan, 3, 0], [np.nan, 1, 3, 0], [1, 3, 0, np.nan]])
            for op in ("ArgMax<axis = 1>(x)", "ArgMin<axis = 1>(x)", "ReduceMax(x, one)")
        ),
    ],
)
def test_reductions_of_nan_or_of_nothing_follow_onnxs_reference(client, text, x):
    model, feeds = build(MATRIX, text, one=[1]), {"x": np.float32(x)}
    with warnings.catch_warnings(action="ignore"):
        wanted = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_equal(client.load(model).run(feeds), wanted)


def test_a_local_function(client):
    function = '<domain: "acme", opset_import: ["" : 19]> Leak<slope>(a) => (b) '
    function += "{ b = LeakyRelu<alpha: float = @slope>(a) }"
    text = "h = acme.Leak<slope = 0.5>(x) y = acme.Leak<slope = 0.1>(h)"
    check(client, build(MATRIX, text, more=function), WITH_EMPTY)


SEQUENCE = "float[M, N, 4] x, float[2, {0}, 4] w, float[2, {0}, 3] r, float[2, {1}] b, int32[N] n"
RECURRENT = {
    "LSTM": "",
    "LSTM ": ", clip = 0.7, input_forget = 1",
    "LSTM  ": ', activations = ["HardSigmoid", "Relu", "Tanh", "Sigmoid", "Softsign", "Tanh"], '
    "activation_alpha = [0.3], activation_beta = [0.4]",
    "GRU": "",
    "GRU ": ", linear_before_reset = 1",
    "RNN": "",
}


@pytest.mark.parametrize(("op", "attrs"), [(op.strip(), a) for op, a in RECURRENT.items()])
def test_recurrent_layers_on_uneven_sequences(client, op, attrs):
    rows = {"LSTM": 12, "GRU": 9, "RNN": 3}[op]
    text = f'y, y2 = {op}<hidden_size = 3, direction = "bidirectional"{attrs}>(x, w, r, b, n)'
    model = build(SEQUENCE.format(rows, 2 * rows), text)
    check(client, model, SIZES, lambda _, s: {"n": np.arange(1, s["N"] + 1) % (s["M"] + 1)}, 1e-3)


@pytest.mark.parametrize("scales", [(2,), (2, 12)])
def test_a_quantized_lstm(client, scales):
    text = 'y, y2, y3 = com.microsoft.DynamicQuantizeLSTM<hidden_size = 3, direction = "{}">'
    text = text.format("bidirectional") + '(x, w, r, b, "", "", "", "", s, z, s, z)'
    model, rng = build("float[M, 1, 4] x, float[2, 24] b", text), np.random.default_rng(0)
    weights = {
        "w": rng.integers(-60, 60, (2, 4, 12), "int8"),
        "r": rng.integers(-60, 60, (2, 3, 12), "int8"),
        "s": rng.uniform(0.01, 0.02, scales).astype("float32"),
        "z": np.zeros(scales, "int8"),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    check(client, model, SIZES)


HIDDEN = "float[N, M, 8] x"
VECTORS = f"{HIDDEN}, float[N, M, 8] s, float[8] g, float[8] b"
QUANTIZED = "float scale, uint8 zero"
MICROSOFT = {
    "BiasGelu": (VECTORS, "y = {}(x, b)"),
    "FastGelu": (VECTORS, "y = {}(x, b)"),
    "Gelu": (HIDDEN, "y = {}(x)"),
    "QuickGelu": (HIDDEN, "y = {}<alpha = 1.5>(x)"),
    "SkipLayerNormalization": (VECTORS, 'y, "", "", y2 = {}(x, s, g, b, g)'),
    "SkipSimplifiedLayerNormalization": (VECTORS, 'y, "", "", y2 = {}<epsilon = 0.1>(x, s, g, b)'),
    "FusedMatMul": (
        VECTORS,
        "y = {0}<alpha = 0.5, transB = 1>(x, s) y2 = {0}<transA = 1, transBatchA = 1, "
        "transBatchB = 1>(x, s)",
    ),
    "FusedGemm": (
        "float[N, M] x, float[4, M] w",
        'y = {}<transB = 1, activation = "LeakyRelu", activation_alpha = 0.3>(x, w)',
    ),
    "FusedConv": (
        "float[N, 2, M, 4] x, float[2, 2, 3, 3] w, float[2] b",
        'y = {}<pads = [1, 1, 1, 1], activation = "HardSigmoid", activation_params = [0.1, '
        "0.4]>(x, w, b, x)",
    ),
    "Attention": (
        f"{HIDDEN}, float[8, 24] w, float[24] b, int32[N] n, int32[N, M] mask",
        "y = {0}<num_heads = 2>(x, w, b, n) y2 = {0}<num_heads = 4, unidirectional = 1>(x, "
        "w, b, mask)",
    ),
    "MultiHeadAttention": (
        f"{VECTORS}, float[24] bias, float[N, 2, 3, 4] past",
        'y, y2, y3 = {}<num_heads = 2>(x, s, s, bias, "", "", past, past)',
    ),
    "RotaryEmbedding": (
        f"{HIDDEN}, int64[N, M] mask, float[9, 2] c, float[9, 2] s",
        "y = {0}(x, mask, c, s) y2 = {0}<interleaved = 1>(x, mask, c, s)",
    ),
    "GroupQueryAttention": (
        "float[1, M, 32] x, float[1, M, 16] k, float[1, 1, N, 16] past, int32[1] last, "
        "int32 total, "
        "float[9, 8] c, float[9, 8] s",
        "y, y2, y3 = {}<num_heads = 2, kv_num_heads = 1, do_rotary = 1>(x, k, k, past, past, "
        "last, total, c, s)",
    ),
    "EmbedLayerNormalization": (
        "int32[N, M] mask, float[9, 8] w, float[8] g",
        "y, y2 = {}(mask, mask, w, w, w, g, g, mask)",
    ),
    "DynamicQuantizeMatMul": (f"{HIDDEN}, uint8[8, 3] w, {QUANTIZED}", "y = {}(x, w, scale, zero)"),
    "MatMulIntegerToFloat": (
        f"uint8[N, 8] x, uint8[8, 3] w, float[3] b, {QUANTIZED}",
        "y = {}(x, w, scale, b, zero, zero, b)",
    ),
    "MatMulNBits": (
        "float[N, 40] x, uint8[3, 3, 8] w, float[9] s, uint8[6] z",
        "y = {0}<K = 40, N = 3, block_size = 16>(x, w, s) y2 = {0}<K = 40, N = 3, "
        "block_size = 16>(x, w, s, z)",
    ),
    **dict.fromkeys(
        ("QLinearAdd", "QLinearMul"),
        (f"uint8[N, M] x, {QUANTIZED}", "y = {}(x, scale, zero, x, scale, zero, scale, zero)"),
    ),
    **dict.fromkeys(
        ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"),
        (f"uint8[N, M, 3, 3] x, {QUANTIZED}", "y = {}(x, scale, zero, scale, zero)"),
    ),
}


def plausible(feeds, binding):
    rng, total = np.random.default_rng(0), binding["N"] + binding["M"]
    chosen = {
        name: rng.integers(0, 256, x.shape) for name, x in feeds.items() if x.dtype == "uint8"
    }
    chosen |= {"n": np.arange(binding["N"]) % binding["M"] + 1, "last": [total - 1], "total": total}
    chosen |= {"mask": np.tri(binding["N"], binding["M"]), "scale": 0.0137}
    return {name: value for name, value in chosen.items() if name in feeds}


@pytest.mark.parametrize("op", MICROSOFT)
def test_microsoft_ops(client, op):
    inputs, text = MICROSOFT[op]
    check(client, build(inputs, text.format(f"com.microsoft.{op}")), SIZES, plausible)


@pytest.mark.parametrize(
    "text",
    [
        "y = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(x)",
        *(f'y = ai.onnx.ml.Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")),
        "y = ai.onnx.ml.LinearRegressor<targets = 2, coefficients = [1.0, 2.0, 3.0, 4.0], "
        "intercepts = [1.0, 0.5]>(x)",
        "g = Constant<value = float[2] {2, 3}>() y = SimplifiedLayerNormalization<axis = -1, "
        "epsilon = 0.1>(x, g)",
    ],
)
def test_other_ops_with_no_node_tests(client, text):
    check(client, build("float[N, 2] x", text), SIZES)


@pytest.mark.parametrize("depth", [4, 5, 300, 1500])
@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")])
def test_integer_products_are_exact_at_their_extremes(client, depth, dtypes):
    inputs = "{0}[N, {2}] a, {1}[{2}, 70] b, {0} az, {1}[70] bz".format(*dtypes, depth)
    model, rng = (
        client.load(build(inputs, "y = MatMulInteger(a, b, az, bz)")),
        np.random.default_rng(0),
    )
    for rows in (1, 40):
        left, right = (np.iinfo(dtype) for dtype in dtypes)
        a = rng.integers(left.max - 3, left.max + 1, (rows, depth)).astype(left.dtype)
        b = rng.integers(right.min, right.min + 4, (depth, 70)).astype(right.dtype)
        az, bz = np.array(left.min, left.dtype), (right.max - np.arange(70)).astype(right.dtype)
        wanted = (a.astype("int64") - az) @ (b.astype("int64") - bz)
        assert_same(model.run([a, b, az, bz]), [wanted.astype("int32")])


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["uint8", "int8"])
@pytest.mark.parametrize(
    "shapes",
    [
        {"a": (3, 9), "b": (9, 4)},
        {"a": (3, 9), "b": (9, 4), "az": (3,)},
        {"a": (2, 3, 9), "b": (9, 4), "az": (2, 3, 1), "bz": (4,)},
        {"a": (2, 3, 9), "b": (2, 9, 4), "az": (1,), "bz": (2, 1, 4)},
        {"a": (9,), "b": (9, 4), "az": (), "bz": ()},
    ],
)
def test_integer_products_take_each_kind_of_zero_point(client, left, right, shapes):
    rng, dtypes = np.random.default_rng(0), {"a": left, "b": right}
    feeds = {n: rng.integers(0, 256, shape).astype(dtypes[n[0]]) for n, shape in shapes.items()}
    inputs = ", ".join(f"{x.dtype}{[*x.shape] or ''} {name}" for name, x in feeds.items())
    model = client.load(build(inputs, f"y = MatMulInteger({', '.join(feeds)})"))
    a, b, az, bz = (np.int32(feeds.get(name, 0)) for name in ("a", "b", "az", "bz"))
    assert_same(model.run(feeds), [(a - (az[:, None] if az.ndim == 1 else az)) @ (b - bz)])


def test_random_ops_differ_by_run_node_and_pass(client):
    loop = body("h", "g, drawn", "on = Identity(go) g = Identity(h) drawn = RandomUniformLike(h)")
    text = (
        f'a = RandomUniformLike(x) z, b = Loop<{loop}>(two, "", x) c = Unsqueeze(a, zero) '
        "y = Concat<axis = 0>(b, c)"
    )
    model = client.load(build("float[N] x", text, two=2, zero=[0]))
    draws = np.concatenate([model.run([np.zeros(4000, "float32")])[0] for _ in range(2)])
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.1
    assert np.abs(draws.mean(axis=1) - 0.5).max() < 0.03
    chances = np.repeat(np.float32([[0.1], [0.7]]), 8000, axis=1)
    [coins] = client.load(build(MATRIX, "y = Bernoulli(x)")).run([chances])
    assert np.abs(coins.mean(axis=1) - (0.1, 0.7)).max() < 0.04


def test_a_sparse_weight(client):
    model = build(MATRIX, "y = Identity(w)")
    parts = map(
        onnx.numpy_helper.from_array, (np.float32([7, 8]), np.int64([[0, 1], [1, 2]])), "wi"
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    assert client.load(model).run([[[0.0]]])[0].tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize(
    "text",
    [
        "a = Slice(x, zero, n) y = MatMul(a, x)",
        "a = ConstantOfShape(n) y = MatMul(a, x)",
        "z = Squeeze(zero) m = Squeeze(n) o = Size(n) r = Range(z, m, o) a = Cast<to = 1>(r) "
        "y = MatMul(a, x)",
    ],
)
def test_a_later_requirement_does_not_replace_a_size_from_data(client, text):
    model = client.load(build("float[3] x, int64[1] n", text, zero=[0]))
    assert model.run([[1, 2, 3], [3]])[0].shape == ()
    with pytest.raises(ow.ShapeError, match="MatMul"):
        model.run([[1, 2, 3], [2]])


def test_half_floats_are_compared_as_they_are_stored(client):
    text = "a = Sigmoid(x) b = MaxPool<kernel_shape = [3], pads = [1, 1]>(a) y = Equal(a, b)"
    model = client.load(build("float16[1, 1, N] x", text))
    assert model.run([[[[0.1, 0.7, 0.3]]]])[0].tolist() == [[[False, True, False]]]


def test_a_seed_gives_the_same_run_but_other_passes(client):
    loop = body(
        "h", "g, r", "on = Identity(go) g = Identity(h) r = RandomUniformLike<seed = 1.0>(h)"
    )
    model = client.load(build("float x", f'z, y = Loop<{loop}>(n, "", x)', n=3))
    first, second = (model.run([0])[0].tolist() for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


GUARD = "n = IsNaN(p) w = Where(n, z, p)"
# The scores, the softmax's axis, the weights, and whether that is attention.
SPELLED_OUT = [
    ("s = Identity(qk)", -1, "w = Identity(p)", True),
    ("h = Mul(qk, c) s = Add(h, mask)", 3, "w = Identity(p)", True),
    ("h = Div(qk, c) s = Add(h, mask)", -1, GUARD, True),
    ("s = Mul(qk, mask)", -1, "w = Identity(p)", False),
    ("s = Div(c, qk)", -1, "w = Identity(p)", False),
    ("s = Identity(qk)", 2, "w = Identity(p)", False),
    ("s = Add(qk, mask)", -1, "n = IsNaN(p) w = Where(n, c, p)", False),
]


@pytest.mark.parametrize(("scores", "axis", "weights", "is_attention"), SPELLED_OUT)
def test_attention_that_is_spelled_out(client, scores, axis, weights, is_attention):
    inputs = "float[2, 3, N, 4] q, float[2, 3, 4, M] k, float[2, 3, M, 5] v, float[2, 1, N, M] mask"
    text = f"{ZERO} c = Constant<value = float {{0.7}}>() qk = MatMul(q, k) {scores} "
    model = build(inputs, f"{text} p = Softmax<axis = {axis}>(s) {weights} y = MatMul(w, v)")
    loaded, judge = client.load(model), peer(model)
    for hidden in (0, -np.inf, np.finfo("float32").min) if "Add" in scores else [0]:
        feeds = random_feeds(model, SIZES[0], np.random.default_rng(0))
        feeds["mask"][0, 0, 0] = feeds["mask"][1, 0, 1, 1:] = hidden
        with ow.profile() as profile:
            [got] = loaded.run(feeds)
        np.testing.assert_allclose(got, judge(feeds)[0], rtol=1e-4, atol=1e-5)
    names = {span.name for trip in profile.round_trips for span in trip.spans}
    assert ("attention" in names) == is_attention


@pytest.mark.parametrize("weights", [GUARD, "w = Identity(p)"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_spelled_out_attention_on_values_that_are_not_finite(client, name, poison, weights):
    inputs = "float[2, 3, N, 4] q, float[2, 3, 4, M] k, float[2, 3, M, 5] v, float[2, 1, N, M] mask"
    text = f"{ZERO} qk = MatMul(q, k) s = Add(qk, mask) p = Softmax(s) {weights} y = MatMul(w, v)"
    model = build(inputs, text)
    loaded = client.load(model)
    for size in (3, 70):
        feeds = random_feeds(model, {"N": size, "M": size + 1}, np.random.default_rng(0))
        feeds = {n: x / 4 for n, x in feeds.items()}
        feeds[name][1, 0, 1, 2] = poison
        with np.errstate(invalid="ignore"):
            [wanted] = ReferenceEvaluator(model).run(None, feeds)
        np.testing.assert_allclose(loaded.run(feeds)[0], wanted, rtol=1e-4, atol=1e-5)
