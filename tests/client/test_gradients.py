"""vjp, grad and value_and_grad, through a real server."""

import threading

import numpy as np
import pytest

import opwire as ow
from opwire_ops.declaration.op import OPS
from opwire_server.check.cases import random_matrix_calls
from opwire_server.check.cases.draw import Draw
from opwire_server.check.cases.gradients import calls_of, of_some, smooth
from opwire_server.check.cases.random_calls import GENERATORS, random_calls
from support.cases import GRADIENT_CASES, arguments, array_of, assert_same, each_case
from support.differences import assert_matches_differences
from support.effort import share
from support.primitives import PRIMITIVES
from support.random_indices import random_index
from support.servers import requests

WITHOUT_GRADIENT = {
    "unique",
    "unique_consecutive",
    "viterbi_decode",
    "warprnnt_grad",
    "recurrence_grad",
}
NO_FLOAT_IN_AND_OUT = {
    *("all", "any", "arange", "argmax", "argmin", "argsort", "full", "isclose", "one_hot"),
    *("searchsorted", "shape", "isin", "repeat_indices", "byte_matmul"),
    *("random_integers", "random_normal", "random_uniform"),
}


@each_case(GRADIENT_CASES)
def test_case(client, case):
    inputs, attrs = arguments(case)
    chosen = [n for n, gradient in enumerate(case["grads"]) if gradient]
    function = of_some(case["op"], inputs, attrs, chosen)
    cotangents = [*map(array_of, case["cotangents"])]

    def gradients(*arrays):
        return ow.vjp(function, *arrays)[1](cotangents)

    arrays, want = [inputs[n] for n in chosen], [array_of(case["grads"][n]) for n in chosen]
    for compute in (gradients, ow.jit(gradients)):
        assert_same(ow.fetch(compute(*arrays)), want, case["rtol"], case["atol"])
    assert_same(
        client.run(ow.capture(gradients, *arrays), arrays), want, case["rtol"], case["atol"]
    )


DIFFERENTIABLE = sorted(
    {*GENERATORS, *(op for op in PRIMITIVES if "float64" in OPS[op].signature.inputs[-1].dtypes)}
    - WITHOUT_GRADIENT
    - NO_FLOAT_IN_AND_OUT
    - {"attention_forward", "attention_grad"}  # These are checked through attention.
    - {"stop_gradient", "bitcast"}
    - set(random_matrix_calls.GENERATORS)  # These are checked through the array API.
)


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_gradients_agree_with_finite_differences(client, op):
    rng, checked = np.random.default_rng(0), 0
    for inputs, attrs in calls_of(op, 30):
        inputs, attrs, chosen = smooth(op, inputs, attrs, rng)
        if op == "unpool3d" and inputs[1].size:  # Overwritten duplicates get a gradient too.
            count = np.prod(inputs[1].shape[2:])
            inputs[1] = np.broadcast_to(
                np.arange(count).reshape(inputs[1].shape[2:]), inputs[1].shape
            )
        whole = of_some(op, inputs, attrs, chosen)
        function = (lambda *xs, whole=whole: whole(*xs)[:1]) if op == "warpctc" else whole
        arrays = [inputs[n] for n in chosen]
        try:
            ow.evaluate(function(*arrays))
        except ow.InvalidArgument:
            continue
        checked += bool(chosen)
        assert_matches_differences(function, arrays, rng, (inputs, attrs))
    assert checked >= 3


@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if op in GENERATORS])
def test_gradients_over_symbols_are_those_over_sizes(client, op):
    rng, compared = np.random.default_rng(0), 0
    for seed, (inputs, attrs) in enumerate(random_calls(op, 25)):
        if seed >= share(25) and compared:
            break
        inputs, attrs, chosen = smooth(op, inputs, attrs, rng)
        present = [n for n, x in enumerate(inputs) if x is not None]

        def gradients(*arrays, op=op, attrs=attrs, inputs=inputs, present=present):
            outputs, pullback = ow.vjp(of_some(op, inputs, attrs, present), *arrays)
            return [each for each in pullback([y * 0.5 + 1 for y in outputs]) if each is not None]

        arrays = [inputs[n] for n in present]
        specs = [
            ow.Spec([f"d{n}_{axis}" for axis in range(x.ndim)], x.dtype)
            for n, x in enumerate(arrays)
        ]
        try:
            ow.evaluate(ow.call(op, *inputs, **attrs))
        except ow.InvalidArgument:
            continue
        try:
            graph = ow.capture(gradients, *specs)
        except ow.CannotInfer:
            assert op in ("reshape", "squeeze", "unbind")  # Their ranks or counts need sizes.
            graph = ow.capture(gradients, *(ow.Spec(x.shape, x.dtype) for x in arrays))
        want = ow.fetch(gradients(*arrays))
        compared += bool(chosen)
        assert_same(client.run(graph, arrays), want, 1e-12, 1e-12, (inputs, attrs))
        assert_same(
            client.run(client.decompose(graph), arrays), want, 1e-12, 1e-12, (inputs, attrs)
        )
    assert compared


def test_the_ops_without_a_gradient_are_known():
    lacking = {name for name, op in OPS.items() if not (op.differentiate or op.is_composite)}
    assert lacking - set(PRIMITIVES) - NO_FLOAT_IN_AND_OUT == WITHOUT_GRADIENT


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("unique", lambda x: ow.unique(x)[0].sum()),
        ("unique_consecutive", lambda x: ow.unique_consecutive(x)[0].sum()),
        ("viterbi_decode", lambda x: ow.viterbi_decode(x[None], x, [2])[0].sum()),
        (
            "warpctc",
            lambda x: ow.grad(lambda z: ow.warpctc(z[:, None], [[1]], [2], [1])[0])(x).sum(),
        ),
    ],
)
def test_an_op_without_a_gradient_says_so(client, op, function):
    with pytest.raises(ow.NoGradient, match=f"^{op} has no ") as caught:
        ow.grad(function)(np.eye(2))
    assert caught.value.node == op
    guarded = ow.grad(lambda x: function(ow.stop_gradient(x)) * 0 + x.sum())
    assert guarded(np.eye(2)).tolist() == [[1, 1]] * 2


def test_indexing_and_assignment(client):
    rng = np.random.default_rng(0)
    for seed in range(150):
        draw = Draw(seed)
        x = rng.normal(size=[draw.randint(1, 4) for _ in range(draw.randint(0, 3))])
        index = random_index(draw, x.shape, mistakes=False)
        sent = tuple(ow.asarray(i) if isinstance(i, np.ndarray) and seed % 2 else i for i in index)

        def function(x, new, sent=sent):
            x = ow.asarray(x)
            read = x[sent]
            x[sent] = new
            return read, x

        assert_matches_differences(function, [x, rng.normal(size=x[index].shape)], rng, index)


def test_operators_and_higher_orders(client):
    def function(x, y):
        z = (x @ y.T / 3 - 1) ** 2 % 5 + abs(-x).mean() * (2**y).max() + ow.layer_norm(x)[0, 1]
        z *= ow.log_softmax(z).prod(0) + ow.sin(x)[x > 0].mean()
        return z.sum()

    def second(x, y):
        return (ow.grad(function)(x, y) ** 2).sum()

    rng = np.random.default_rng(0)
    arrays = [*rng.normal(size=(2, 2, 3))]
    for each in (function, second, ow.grad(second, 1), ow.jit(ow.grad(function))):
        assert_matches_differences(lambda x, y, each=each: [each(x, y)], arrays, rng)


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (ow.abs, [0, -2], [0, -1]),
        (ow.max, [3, 3, 1], [0.5, 0.5, 0]),
        (lambda x: ow.maximum(x, 1), [1, 2], [0.5, 1]),
        (ow.sigmoid, [0, 1e4, -1e4], [0.25, 0, 0]),
        (ow.swish, [0, 1e4, -1e4], [0.5, 1, 0]),
        (ow.elu, [1e4, 0], [1, 1]),
        (ow.relu, [0, 1], [0, 1]),
        (ow.prod, [0, 2, 3], [6, 0, 0]),
        (ow.prod, [0, 0, 3], [0, 0, 0]),
        (lambda x: x**0.0 + 0.0**x, [0, 1], [0, 0]),
        (lambda x: ow.log_softmax(x)[0], [1, -np.inf], [0, 0]),
        (lambda x: ow.sigmoid_cross_entropy_with_logits(x, [-100, 1]), [np.nan, 0], [0, -0.5]),
    ],
)
def test_kinks_and_extremes(client, function, x, want):
    assert ow.grad(lambda x: function(x).sum())(np.array(x, float)).tolist() == want


@pytest.mark.parametrize("packed", [False, True])
def test_ctc_can_normalise_its_gradient_by_times(client, packed):
    logits = np.random.default_rng(0).normal(size=(5, 4) if packed else (3, 3, 4))
    frames = np.array([3, 0, 2])
    inputs = [[[1], [2]]] if packed else [[[1], [1], [2]], frames, [1, 0, 1]]
    attrs = {"logits_offsets": [0, 3, 3, 5], "label_offsets": [0, 1, 1, 2]} if packed else {}
    plain, normed = (
        np.asarray(
            ow.grad(lambda x, by=by: ow.warpctc(x, *inputs, **attrs, norm_by_times=by)[0].sum())(
                logits
            )
        )
        for by in (False, True)
    )
    counts = np.repeat(frames, frames) if packed else np.maximum(frames, 1)
    np.testing.assert_allclose(normed, plain / counts[:, None])


def test_trees_argnums_and_extras(client):
    def loss(params, scale, x, *, shift):
        return ((params["w"] * x + params["b"][0]) * scale).sum() + shift, {"seen": x}

    params = {"w": np.float32([1, 2]), "b": [ow.asarray(np.float32(3))], "unused": np.float16([1])}
    x, before = np.float32([5, 7]), requests(client)
    (value, extra), (by_params, by_scale) = ow.fetch(
        ow.value_and_grad(loss, (0, 1), has_aux=True)(params, 2.0, x, shift=1)
    )
    assert requests(client) == before + 1
    assert (value, value.dtype, by_scale, extra["seen"] is x) == (51, np.float32, 25, True)
    got = [by_params["w"], *by_params["b"], by_params["unused"]]
    assert_same(got, [np.float32([10, 14]), np.array(4, "float32"), np.float16([0])])


def test_a_pullback_can_be_reused_and_sees_each_argument_apart(client):
    x = ow.asarray([1.0, 2.0])
    outputs, pullback = ow.vjp(
        lambda a, b, n: {"y": a * b * b * x * n, "n": n}, x, x, ow.asarray(2)
    )
    x[:] = 0
    assert outputs["y"].tolist() == [2, 32]
    for scale in (1, 3):
        by_a, by_b, by_n = pullback({"n": None, "y": np.ones(2) * scale})
        assert (by_a.tolist(), by_b.tolist(), by_n) == (
            [2 * scale, 16 * scale],
            [4 * scale, 32 * scale],
            None,
        )


def test_python_may_read_values_and_use_threads_while_differentiating(client):
    def function(x):
        results = []
        thread = threading.Thread(target=lambda: results.append(x * x if x > 0 else -x))
        thread.start()
        thread.join()
        return results[0]

    assert [float(ow.grad(function)(x)) for x in (3.0, -3.0)] == [6, -1]


def test_gradients_flow_through_lists_and_scalar_attributes(client):
    def assigned(a):
        z = ow.zeros(2)
        z[:] = [a, 1]
        return z.sum()

    x = ow.asarray([1.0, 2.0])
    assert ow.fetch(ow.grad(lambda pair: ow.square(pair).sum())([1.0, 2.0])) == [2, 4]
    for function, want in [
        (lambda a: (x * [a, a * a]).sum(), 13),
        (assigned, 1),
        (lambda a: ow.leaky_relu(-x, negative_slope=a).sum(), -3),
        (lambda a: ow.pad(x, paddings=[2, 1], pad_value=a).sum() + ow.full(4, a).sum(), 7),
    ]:
        assert float(ow.grad(function)(3.0)) == want
    with pytest.raises(ow.NoGradient, match="max has no gradient by its attribute initial"):
        ow.grad(lambda a: ow.max(x, initial=a))(3.0)


@pytest.mark.parametrize(
    ("function", "x", "dtype", "want"),
    [
        (lambda x: ow.swiglu(x, [1e37]), [-200], "float32", [0]),
        (lambda x: ow.swish(x) * 1e10, [-1e30, 1e30], "float32", [0, 1e10]),
        (ow.sigmoid, [-20, 20], "float32", [2.06e-9] * 2),
        (ow.sigmoid, [7], "bfloat16", [9.1e-4]),
        (lambda x: ow.log_softmax(x) + 2**-9 * x, [0] * 1000, "bfloat16", [2**-9] * 1000),
    ],
)
def test_gradients_neither_overflow_nor_use_rounded_outputs(client, function, x, dtype, want):
    [gradient] = ow.vjp(function, ow.asarray(x, dtype))[1](1)
    np.testing.assert_allclose(np.asarray(gradient, "float64"), want, 1e-2)


def test_half_types_get_gradients_of_their_own_dtype(client):
    x, y, weight = np.float16([-60000]), np.float32([60000]), np.float16([0.5, 0.25])
    gradients = ow.grad(lambda *xs: ow.lerp(*xs).sum() / 4, (0, 1, 2))(x, y, weight)
    assert_same(
        ow.fetch(gradients), [np.float16([0.3125]), np.float32([0.1875]), np.float16([30000] * 2)]
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ow.grad(lambda x: x)(np.ones(2)), "one float.*Sum it"),
        (lambda: ow.grad(lambda x: (x, 1))(1.0), "has_aux"),
        (lambda: ow.grad(lambda x: x, has_aux=True)(1.0), "must return a pair"),
        (lambda: ow.grad(lambda x: x.sum())(np.arange(2)), "only by floats"),
        (lambda: ow.grad(lambda x: x, 1)(1.0), "argnums is 1"),
        (lambda: ow.vjp(ow.exp, np.ones(2))[1](np.ones(3)), "shaped like its output"),
        (lambda: ow.vjp(lambda x: [x, x], np.ones(2))[1]([np.ones(2)]), "a sequence of 2"),
    ],
)
def test_mistakes(client, mistake, message):
    with pytest.raises(ow.InvalidArgument, match=message):
        mistake()
