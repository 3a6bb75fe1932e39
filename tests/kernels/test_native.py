"""The CPU's generated products, convolutions, pools and attention, against their plain forms."""

# ruff: noqa: B023 (each lambda is called at once)

import ctypes
import itertools
import mmap

import numpy as np
import pytest
from llvmlite import binding as llvm

from opwire_kernels.cpu.native import (
    attention,
    bands,
    contraction,
    epilogue,
    jobs,
    nest_calls,
    planes,
    pools,
    recurrent,
)
from opwire_kernels.cpu.native.target import Target, host
from opwire_kernels.cpu.native.vector_math import FORMULAS
from opwire_kernels.cpu.routines import winograd
from opwire_kernels.cpu.routines.bands import plan_bands
from opwire_kernels.fusion.epilogue import Epilogue
from opwire_kernels.fusion.program import Fusion, Instruction
from opwire_kernels.ops.attention import Dropout, Gradients, Scoring, attend, attend_backward
from opwire_kernels.ops.byte_products import multiply_bytes
from opwire_kernels.ops.convolution import convolve, convolve_transposed, correlate
from opwire_kernels.ops.pooling import Pool, pool_max, pool_mean, pool_mean_transposed
from opwire_kernels.ops.recurrent import advance_states
from opwire_kernels.ops.windows import Window
from opwire_ops.dtypes import NUMPY, compute_type
from support.devices import PLAIN, TunedCpu, product

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

AVX2 = Target(host().triple, "haswell", "+avx,+avx2,+fma,+f16c")
AVX2_VNNI = AVX2._replace(features=f"{AVX2.features},+avxvnni")
SSE = Target(host().triple, "x86-64", "")
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
EDGES = [1, 2, 3, 4, 5, 6, 7, 15, 16, 17, 31, 48, 63, 64, 65, 97, 130]
_protect = ctypes.CDLL(None).mprotect


def fenced(values, at_end=True):
    """A copy that ends where an unreadable page starts, or starts where one ends."""
    page, size = mmap.PAGESIZE, -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for fence in (0, page + size):
        assert not _protect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0)
    start = page + (size - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


class FencedCpu(TunedCpu):
    """Its arrays end at a fence. On one thread, so does the scratch memory that is used."""

    def __init__(self):
        super().__init__(3)
        self._threads = itertools.cycle([1, 3, 2, 1, 3])

    def threads_for(self, work):
        return next(self._threads)

    def empty(self, shape, dtype):
        return fenced(np.full(shape, 77, NUMPY[dtype]))


class Draw:
    """Random sizes, and arrays in random layouts."""

    def __init__(self, target, dtype):
        self.rng, self.dtype, self.device = np.random.default_rng(0), dtype, FencedCpu()
        self.device.target = target

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def laid_out(self, values):
        kind, rank = self.pick("plain", "plain", "permuted", "stepped"), values.ndim
        order = self.rng.permutation(rank) if kind == "permuted" else range(rank)
        steps = [self.pick(1, 2, -1) if kind == "stepped" else 1 for _ in order]
        room = np.full([values.shape[n] * abs(step) for n, step in zip(order, steps)], np.nan)
        view = fenced(room.astype(values.dtype), self.pick(True, True, False))
        view = view[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
        view[...] = values
        return view

    def exact(self, *shape, spoiled=0.1):
        """Small integers, whose sums are exact. Now and then two are not finite."""
        values = self.rng.integers(-3, 4, shape).astype(NUMPY[self.dtype])
        if self.rng.random() < spoiled:
            values.flat[self.rng.integers(values.size, size=2)] = self.pick(np.nan, np.inf, -np.inf)
        return self.laid_out(values)

    def normal(self, *shape):
        return self.laid_out(self.rng.standard_normal(shape).astype(NUMPY[self.dtype]))

    def window(self, rank):
        options = ((1, 2, 3, 3, 5), (1, 1, 2, 3, 5), (1, 1, 2), (0, 0, 1, 3), (0, 0, 1, 3))
        return Window(*(tuple(self.pick(*each) for _ in range(rank)) for each in options))

    def image_for(self, window):
        """The lengths of an image, and the number of windows along each axis."""
        sizes = (1, 2, 3, 7, 16, 19, 40)[: {1: 7, 2: 7, 3: 4}[len(window.size)]]
        lengths, counts = [], []
        for size, stride, dilation, before, after in zip(*window):
            reach = (size - 1) * dilation + 1 - before - after
            lengths.append(max((self.pick(*sizes) - 1) * stride + reach + self.pick(0, 1), 1))
            counts.append((lengths[-1] - reach) // stride + 1)
        return lengths, counts

    def compare(self, routine, shapes, arguments, tolerance=0, dtypes=None):
        """Check and return the outputs, which `arguments` places among a routine's arguments."""
        results = []
        for device in (self.device, PLAIN):
            kinds = dtypes or [self.dtype] * len(shapes)
            results.append([*map(self.device.empty, shapes, kinds)])
            routine(device, *arguments(*results[-1]))
        for got, want in zip(*results):
            np.testing.assert_allclose(got.astype("f8"), want.astype("f8"), tolerance, tolerance)
        return results[1]

    @property
    def rounding(self):
        return {"float64": 1e-12, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}[self.dtype]


def _variant(name, target, dtype):
    runs_here = target == host() or host().has("avx2")
    marks = [pytest.mark.kernels, pytest.mark.skipif(not runs_here, reason="needs AVX2")]
    return pytest.param((target, dtype), id=f"{name}-{dtype}", marks=marks)


@pytest.fixture(
    params=[
        pytest.param((host(), "float32"), id="host-float32"),
        *(_variant("host", host(), dtype) for dtype in ("float64", "float16", "bfloat16")),
        *(_variant("avx2", AVX2, dtype) for dtype in ("float32", "float64")),
        _variant("sse", SSE, "float16"),
    ]
)
def draw(request):
    return Draw(*request.param)


def random_factors(draw):
    rows, columns = draw.pick(*EDGES, 1100), draw.pick(*EDGES)
    depth = draw.pick(*EDGES, 800 if rows < 1100 else 9)
    batches = draw.pick(((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,)))
    left = draw.exact(*draw.pick(*[(*batches[0], rows, depth)] * 7, (depth,)))
    right = draw.exact(*draw.pick(*[(*batches[1], depth, columns)] * 7, (depth,)))
    if left.ndim > 1 and draw.rng.random() < 0.1:
        left = np.broadcast_to(left[..., :1, :], left.shape)
    return left, right


def test_products(draw):
    for _ in range(150):
        left, right = random_factors(draw)
        want = np.asarray(left.astype("f8") @ right.astype("f8")).astype(left.dtype)
        np.testing.assert_array_equal(
            product(draw.device, left, right).astype("f8"), want.astype("f8")
        )


@pytest.mark.parametrize("target", [host(), AVX2, AVX2_VNNI], ids=["host", "avx2", "vnni"])
def test_products_of_bytes(target):
    if not all(host().has(each[1:]) for each in target.features.split(",") if each[:1] == "+"):
        pytest.skip("this processor lacks the instructions")
    draw = Draw(target, "int32")
    for _ in range(40):
        rows, columns, depth = draw.pick(*EDGES), draw.pick(*EDGES), draw.pick(*EDGES, 3300)
        x = fenced(draw.rng.integers(draw.pick(0, 255), 256, (rows, depth), "uint8"))
        weight = draw.rng.integers(-128, draw.pick(-127, 128), (columns, depth), "int8")
        for each in (fenced(weight), weight, weight, weight):  # The last two are packed.
            multiply_bytes(draw.device, out := draw.device.empty((rows, columns), "int32"), x, each)
            np.testing.assert_array_equal(out, x.astype("f8") @ weight.T.astype("f8"))


def bias_and_gate(draw, shape):
    """``max(out + a, scalar) * b``, where `a` and `b` broadcast to `shape` in any way."""
    shapes = ([draw.pick(n, n, 1) for n in shape[draw.pick(0, 0, 1) :]] for _ in range(2))
    inputs = [fenced(draw.rng.integers(-3, 4, each).astype(draw.dtype)) for each in shapes]
    steps = [("add", (0, 1)), ("maximum", (4, 3)), ("multiply", (5, 2))]
    fusion = Fusion(
        (draw.dtype,) * 3, (draw.dtype,), tuple(Instruction(*each, draw.dtype) for each in steps)
    )
    finish = Epilogue(fusion, inputs, [np.array(-2, draw.dtype)])
    return finish, lambda out: np.maximum(out + inputs[0], -2) * inputs[1]


def test_products_apply_epilogues():
    draw, applied = Draw(host(), "float32"), 0
    for _ in range(100):
        left, right = random_factors(draw)
        finish, expect = bias_and_gate(draw, (want := left @ right).shape)
        got = product(draw.device, left, right, finish)
        np.testing.assert_array_equal(got, expect(want) if finish.is_applied else want)
        applied += finish.is_applied
    assert applied > 70


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "op", [each for each in FORMULAS if "logical" not in each and each != "where"]
)
def test_an_epilogue_gives_the_bits_of_a_fused_loop(op, dtype):
    rng, device = np.random.default_rng(0), TunedCpu(1)
    corners = [0, np.inf, -np.inf, np.nan, 1e-40, 88.7, -103, 709.7, -745, 0.7, 1, 4, 20]
    x = np.r_[rng.standard_normal(4000) * 10.0 ** rng.integers(-3, 3, 4000), corners].astype(dtype)
    is_unary = op in ("abs", "negative", "sqrt", "exp", "expm1", "tanh", "erf", "isnan")
    is_test = op.startswith(("less", "greater", "equal", "not_equal", "isnan"))
    steps = [Instruction(op, (0,) if is_unary else (0, 1), "bool" if is_test else dtype)]
    steps += [
        Instruction("logical_not", (2,), "bool"),
        Instruction("where", (3, 0, 1), dtype),
    ] * is_test
    finish = Epilogue(Fusion((dtype, dtype), (), tuple(steps)), [np.roll(x, 1)], [])
    got = product(device, np.ones((5, 1), dtype), x[None], finish)
    assert finish.is_applied
    finish.apply(device, want := np.tile(x, (5, 1)))
    np.testing.assert_array_equal(got, want)


def random_winograd(draw):
    window = Window(
        (3, 3), (1, 1), (1, 1), *((draw.pick(0, 1, 1, 3), draw.pick(0, 1, 3)) for _ in range(2))
    )
    samples, *counts = draw.pick((5, 7, 7), (1, 6, 111), (2, 14, 13), (3, 20, 18))
    lengths = [n + 2 - before - after for n, before, after in zip(counts, *window[3:])]
    channels, filters = (draw.pick(32, 37, 70) for _ in range(2))
    if samples == 5 and draw.pick(True, False):
        channels, filters = 190, 195
    return (
        (samples, channels, *lengths),
        (filters, channels, 3, 3),
        (samples, filters, *counts),
        window,
    )


def random_convolution(draw):
    if draw.rng.random() < 0.2:
        return random_winograd(draw)
    rank, groups = draw.pick(1, 2, 2, 3), draw.pick(1, 1, 1, 2, 5)
    window, samples = draw.window(rank), draw.pick(1, 2, 4)
    if draw.rng.random() < 0.2:
        window = Window((1,) * rank, (draw.pick(1, 1, 2),) * rank, (1,) * rank, *[(0,) * rank] * 2)
    lengths, counts = draw.image_for(window)
    channels, filters = draw.pick(
        (1, 1), (1, 1), (1, 2), (4, 3), (6, 2), (3, 17), (18, 3), (5, 66 // groups), (17, 16)
    )
    x, weight = (samples, groups * channels, *lengths), (groups * filters, channels, *window.size)
    return x, weight, (samples, groups * filters, *counts), window


def test_convolutions(draw):
    for _ in range(60):
        *shapes, window = random_convolution(draw)
        x, weight, grad = (draw.exact(*each) for each in shapes)
        bias, shift = (draw.pick(None, draw.exact(each.shape[1])) for each in (grad, x))
        draw.compare(convolve, [grad.shape], lambda out: (out, x, weight, bias, window))
        draw.compare(convolve_transposed, [x.shape], lambda out: (out, grad, weight, shift, window))
        draw.compare(correlate, [weight.shape], lambda out: (out, x, grad, window))


def test_convolutions_in_many_bands(draw):
    banded = 0
    for _ in range(16):
        counts = draw.pick((3, 2500), (90, 70), (200, 5), (9000,))
        window, groups = draw.window(len(counts)), draw.pick(1, 2)
        window = window._replace(stride=(*window.stride[:-1], draw.pick(1, 2)))
        lengths = [
            max((n - 1) * stride + (size - 1) * step + 1 - before - after, 1)
            for n, size, stride, step, before, after in zip(counts, *window)
        ]
        channels, filters = draw.pick((3, 8), (9, 1), (5, 13), (2, 32))
        x = fenced(draw.exact(1, groups * channels, *lengths), draw.pick(True, False))
        weight = draw.exact(groups * filters, channels, *window.size)
        shape = (1, len(weight), *counts)
        [out] = draw.compare(convolve, [shape], lambda out: (out, x, weight, None, window))
        banded += bool(plan_bands(draw.device, out, x.astype("f4"), weight, window))
    assert banded > 12


def test_recurrent_steps(draw):
    for _ in range(20):
        count, batch, width = draw.pick(1, 2), draw.pick(1, 3, 400), draw.pick(*EDGES)
        real, columns = compute_type(draw.dtype), (count + 2) * width
        shapes = (count, 4, batch, width), (3, batch, columns), (batch, columns), (columns,)
        want, *others = (fenced(draw.rng.normal(0, 3, each).astype(real)) for each in shapes)
        got, t = fenced(want), draw.pick(0, 1, 2)
        advance_states(draw.device, got, t, *others)
        advance_states(PLAIN, want, t, *others)
        np.testing.assert_allclose(got, want, 0, 1e-5 if real == "float32" else 1e-13)


def test_winograd_rounds_no_worse_than_the_direct_form(monkeypatch):
    def errors():
        outs = [np.empty_like(each) for each in (grad, weight)]
        convolve(device, outs[0], x, weight, None, window, None)
        correlate(device, outs[1], x, grad, window)
        return np.array([np.std(got - want) for got, want in zip(outs, wanted)])

    rng, device = np.random.default_rng(0), TunedCpu(2)
    shapes = (2, 64, 28, 28), (64, 64, 3, 3), (2, 64, 28, 28)
    x, weight, grad = (rng.standard_normal(each, "float32") for each in shapes)
    x, window = np.maximum(x, 0), Window((3, 3), *[(1, 1)] * 4)
    wanted = [np.empty(each.shape) for each in (grad, weight)]
    convolve(PLAIN, wanted[0], x.astype("f8"), weight.astype("f8"), None, window, None)
    correlate(PLAIN, wanted[1], x.astype("f8"), grad.astype("f8"), window)
    transformed = errors()
    monkeypatch.setattr(winograd, "suits", lambda *_: False)
    direct = errors()
    assert (transformed != direct).all()
    assert (transformed < 1.25 * direct).all()


def test_convolutions_apply_epilogues():
    draw, applied = Draw(host(), "float32"), 0
    for _ in range(60):
        *shapes, window = random_convolution(draw)
        x, weight, bias = draw.exact(*shapes[0]), draw.exact(*shapes[1]), draw.exact(shapes[1][0])
        got, want = (draw.device.empty(shapes[2], "float32") for _ in range(2))
        finish, expect = bias_and_gate(draw, got.shape)
        convolve(draw.device, got, x, weight, bias, window, finish)
        convolve(PLAIN, want, x, weight, bias, window, None)
        np.testing.assert_array_equal(got, expect(want) if finish.is_applied else want)
        applied += finish.is_applied
    assert applied > 20  # The others' inputs are broadcast along only some of the pixels' axes.


def test_pools(draw):
    for _ in range(60):
        window, planes = (
            draw.window(draw.pick(1, 2, 2, 3)),
            (draw.pick(1, 2), draw.pick(1, 3, 16, 19)),
        )
        lengths, counts = draw.image_for(window)
        pool = Pool(draw.pick(window, window, None), draw.pick(True, False), draw.pick(0, 0, 3))
        if not pool.window:
            counts = [draw.pick(1, 2, 5, 9) for _ in counts]
        x, grad = draw.exact(*planes, *lengths, spoiled=0.5), draw.exact(*planes, *counts)
        kinds, shape = [draw.dtype, "int64"], grad.shape
        draw.compare(pool_max, [shape] * 2, lambda *outs: (*outs, x, pool), 0, kinds)
        draw.compare(pool_max, [shape], lambda out: (out, None, x, pool))
        draw.compare(pool_mean, [shape], lambda out: (out, x, pool), draw.rounding)
        draw.compare(pool_mean_transposed, [x.shape], lambda out: (out, grad, pool), draw.rounding)


def random_scoring(draw, shape, mask_kind, drops):
    mask = None
    if mask_kind:
        is_seen = draw.rng.random([draw.pick(n, n, 1) for n in shape]) < draw.pick(0.1, 0.8)
        biases = np.where(is_seen, draw.rng.standard_normal(is_seen.shape), -np.inf)
        mask = is_seen if mask_kind == "bool" else biases.astype(NUMPY[draw.dtype])
        mask = np.broadcast_to(draw.laid_out(mask), shape)
    offset = draw.pick(None, 0, shape[3] - shape[2], -min(shape[2], 70))
    return Scoring(
        0.2, mask, offset, Dropout(np.array(2**63 + 5, "uint64"), 2**22, 4 / 3) if drops else None
    )


@pytest.mark.parametrize(
    ("mask_kind", "drops"),
    [
        ("bool", False),
        *(
            pytest.param(*each, marks=pytest.mark.kernels)
            for each in ((None, False), ("float", True), ("float", False))
        ),
    ],
)
def test_attention(draw, mask_kind, drops):
    for _ in range(40):
        batch, groups, share = draw.pick(1, 2), draw.pick(1, 2), draw.pick(1, 1, 3)
        queries, keys = draw.pick(1, 1, 3, *EDGES), draw.pick(*EDGES, 200)
        features, values = (draw.pick(1, 7, 16, 64, 70) for _ in range(2))
        rows = (batch, groups * share, queries)
        query, grad = draw.normal(*rows, features), draw.normal(*rows, values)
        key, value = (draw.normal(batch, groups, keys, each) for each in (features, values))
        inputs, scoring = (query, key, value), random_scoring(draw, (*rows, keys), mask_kind, drops)
        shapes, kinds = [grad.shape, (*rows, 2)], [draw.dtype, compute_type(draw.dtype)]
        results = draw.compare(
            attend, shapes, lambda *outs: (*outs, *inputs, scoring), draw.rounding, kinds
        )
        others = (*inputs, *results, grad, scoring)
        shapes = [each.shape for each in inputs]
        draw.compare(
            attend_backward,
            shapes,
            lambda *outs: (Gradients(*outs, None), *others),
            3 * draw.rounding,
        )


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_attention_spreads_a_bad_key_only_to_the_queries_that_see_it(queries, poison):
    draw = Draw(host(), "float32")
    query, key, value = (abs(draw.normal(1, 2, n, 8)) for n in (queries, 150, 150))
    key[0, :, 100, 3] = poison
    is_seen = np.ones((1, 2, queries, 150), bool)
    is_seen[0, 1, :, 100] = False
    shapes, scoring = [query.shape, (1, 2, queries, 2)], Scoring(0.3, is_seen)
    out, _ = draw.compare(attend, shapes, lambda *outs: (*outs, query, key, value, scoring), 3e-5)
    assert np.isnan(out[0, 0]).all()
    assert np.isfinite(out[0, 1]).all()


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("function", "variant"),
    [
        (contraction.multiply_block, ["float32"]),
        (contraction.multiply_few_rows, ["float16"]),
        (bands.filter_band, ["float16", 2]),
        (recurrent.advance_rows, [4]),
        (planes.filter_planes, ["bfloat16", 2]),
        (pools.pool_maxima, ["float32", True]),
        (attention.attend_block, [attention.Variant("float32", "bool", True)]),
        (attention.attend_heads_backward, [attention.Variant("float32", None, False)]),
        (
            epilogue._apply,
            [Fusion(("float32",), (), (Instruction("erf", (0,), "float32"),)), (True,)],
        ),
        (nest_calls.call_nest, []),
        (jobs.own, []),
        (jobs.assist, []),
    ],
)
def test_code_compiles_for_neon(function, variant):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    code = function.compile(NEON, "float32", *variant)
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)  # EM_AARCH64
