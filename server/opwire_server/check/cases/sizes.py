"""A large call of each op, and calls on both sides of each size at which a kernel changes."""

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opwire_kernels.cpu.device import WORK_PER_THREAD, CpuDevice
from opwire_kernels.cuda.launcher import BLOCK, PINNED_BYTES, WARP
from opwire_kernels.cuda.routines import factorizations, fusion, lines, products, sorting, tiles
from opwire_kernels.ops import lapack
from opwire_kernels.reference import run_on
from opwire_kernels.routine import ROUTINES
from opwire_ops.dtypes import COMPLEX, NUMPY, HostArray
from opwire_server.check.cases.case import PLAIN, Case, call_case, program_of
from opwire_server.check.cases.routine_calls import ROUTINE_CALLS, Call, awkward, routine_call

Shape = int | Sequence[int]

_SQUARE = (768, 768)  # Even a copy of this many float32s is compiled, and gets two threads.


def exact(shape: Shape, dtype: str = "float32") -> HostArray:
    """Small values whose sums are exact, so that no order of terms is better."""
    real, imag = np.random.default_rng(0).integers(-6, 7, (2, *np.atleast_1d(shape)), "int8")
    values = real + 1j * imag[::-1] if dtype in COMPLEX else real
    return np.asarray(values.astype(NUMPY[dtype]))


def _noise(shape: Shape, dtype: str = "float32", seed: int = 0) -> HostArray:
    real, imag = np.random.default_rng(seed).normal(size=(2, *np.atleast_1d(shape)))
    return np.asarray((real + 1j * imag if dtype in COMPLEX else real).astype(NUMPY[dtype]))


def _ties(shape: Shape, dtype: str = "float32") -> HostArray:
    return awkward(np.random.default_rng(0), shape, dtype)


def _indices(shape: Shape, limit: int) -> HostArray:
    return np.random.default_rng(1).integers(0, limit, shape)


def _signs(shape: Shape) -> HostArray:
    return np.where(exact(shape) < 0, -1, 1).astype("float32")


def _definite(count: int, side: int, dtype: str = "float32") -> HostArray:
    """Symmetric matrices whose eigenvalues are far apart, and whose determinants are moderate."""
    x = _noise((count, side, side), "float64") / side**2
    return np.asarray(x + x.mT + np.diag(np.geomspace(0.5, 2, side))).astype(dtype)


def _transducer(op: str, steps: int, slots: int) -> Call:
    lengths = [np.array([most, most // 2 + 1]) for most in (steps, slots - 1)]
    return op, [_noise((2, steps, slots, 9)), _indices((2, slots - 1), 8) + 1, *lengths], {}


def _viterbi(steps: int, tags: int) -> Call:
    lengths = np.array([steps, 1, steps // 2])
    return "viterbi_decode", [exact((3, steps, tags)), exact((tags, tags)), lengths], {}


def _convolution(op: str, dtype: str) -> Call:
    x, weight, grad = (exact(s, dtype) for s in ((4, 32, 39, 30), (48, 16, 3, 3), (4, 48, 19, 28)))
    attrs = {"stride": [2, 1], "padding": [0, 1, 2, 0], "dilation": [1, 2], "groups": 2}
    if op == "conv_weight_grad":
        return op, [x, grad], {**attrs, "kernel_size": 3}
    return op, [x, weight, exact(48, dtype)] if op == "conv" else [grad, weight], attrs


def _attention(op: str, dtype: str, **attrs: Any) -> Call:
    shapes = (2, 4, 70, 32), (2, 2, 1031, 32), (2, 2, 1031, 24), (4, 1, 1031)
    inputs = [*(_noise(shape, dtype, seed) for seed, shape in enumerate(shapes)), _SEED]
    if op == "attention_grad":
        out, logsumexp = run_on(PLAIN, *program_of(("attention_forward", inputs, attrs)))
        inputs[3:3] = out, logsumexp, _noise(out.shape, dtype)
    return op, inputs, attrs


def _recurrent(op: str, gates: int) -> Call:
    weights = [_noise((gates * 40, 40), seed=seed) / 8 for seed in (1, 2)]
    absent = [None] * gates  # The biases and the first states.
    return op, [_noise((30, 120, 40)), *weights, *absent, _indices(120, 31)], {"reverse": True}


def _on_square(op: str, count: int = 1, /, **attrs: Any) -> Callable[[], Call]:
    return lambda: (op, [_noise(_SQUARE, seed=seed) for seed in range(count)], attrs)


_OF_ONE = """
argmax argmin argsort diagonal elu expand_dims flip layer_norm leaky_relu log_softmax max mean
mean_all min relu shape sigmoid sign softmax sort square squared_l2_norm squeeze stop_gradient sum
swish trace tril triu unbind var std l2_norm gelu rms_norm batch_norm_training
"""
_SEED, _HALF_OF_ROWS = np.array(7), {"axes": [0], "starts": [1], "ends": [768], "steps": [2]}
_POOL = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}

# With the routines' own calls, every op has one that is compiled on the CPU and spans many blocks.
LARGE_CALLS: list[Callable[[], Call]] = [
    *map(_on_square, _OF_ONE.split()),
    *(_on_square(op, 2) for op in ("concat", "isclose", "logaddexp", "stack")),
    _on_square("bitcast", dtype="int64"),
    _on_square("interpolate", sizes=[500, 900], mode="cubic"),
    _on_square("pad_edges", paddings=[3, 800, 767, 1]),
    lambda: _recurrent("gru", 3),
    lambda: _recurrent("lstm", 4),
    _on_square("permute_dims", axes=[1, 0]),
    _on_square("reshape", shape=[-1, 3]),
    _on_square("roll", shift=5, axis=1),
    _on_square("set_value", **_HALF_OF_ROWS, values=[7]),
    _on_square("slice", axes=[1], starts=[-1], ends=[0], steps=[-1]),
    _on_square("split_with_num", num=3, axis=1),
    _on_square("tile", repeat_times=[1, 2]),
    _on_square("rfftn", axes=[0, 1], norm="ortho"),
    lambda: ("all", [exact((1 << 16, 9)) > -6], {"axis": [1]}),
    lambda: ("any", [exact((9, 1 << 16)) > 5], {"axis": [0]}),
    lambda: ("adaptive_avg_pool", [_noise((4, 16, 90, 70))], {"output_size": [7, 9]}),
    lambda: ("adaptive_max_pool", [_ties((4, 16, 9, 30, 20))], {"output_size": 4}),
    lambda: _attention("attention", "float32", is_causal=True),
    lambda: _attention("attention_forward", "bfloat16", dropout_p=0.25),
    lambda: _attention("attention_grad", "float32", is_causal=True, causal_offset=37),
    lambda: ("avg_pool", [_noise((4, 16, 90, 70))], _POOL),
    lambda: ("avg_pool_grad", [_noise((4, 16, 46, 36))], {**_POOL, "input_size": [90, 70]}),
    lambda: ("max_pool", [_ties((4, 16, 90, 70), "float16")], _POOL),
    lambda: ("max_pool_with_index", [_ties((4, 16, 90, 70))], _POOL),
    *(
        functools.partial(_convolution, op, dtype)
        for op in ("conv", "conv_transpose", "conv_weight_grad")
        for dtype in ("float16", "float32")
    ),
    lambda: ("arange", [], {"start": -5, "stop": 1 << 20, "step": 3, "dtype": "float64"}),
    lambda: ("batch_norm", [_noise((8, 32, 1024)), _noise(32), abs(_noise(32))], {}),
    lambda: ("byte_matmul", [exact((3, 1536), "uint8"), exact((200, 1536), "int8")], {}),
    lambda: ("byte_matmul", [exact((2, 90, 1024), "uint8"), exact((130, 1024), "int8")], {}),
    lambda: ("broadcast_to", [_noise(768)], {"shape": _SQUARE}),
    lambda: ("cumulative_prod", [_signs(_SQUARE)], {"axis": 0}),
    lambda: ("cumulative_sum", [exact(1 << 19, "int32")], {}),
    lambda: ("fftn", [_noise((128, 1031), "complex64")], {}),
    lambda: ("full", [], {"shape": _SQUARE, "fill_value": 0.1, "dtype": "float64"}),
    lambda: ("group_norm", [_noise((8, 32, 1024))], {"groups": 4}),
    lambda: ("ifftn", [_noise((300, 500), "complex128")], {"axes": [0], "s": [512]}),
    lambda: ("instance_norm", [_noise((8, 32, 1024))], {}),
    lambda: ("isin", [_indices(1 << 18, 5000), _indices(900, 4000)], {}),
    lambda: ("kron", [_noise((24, 24)), _noise((32, 32))], {}),
    lambda: ("log_loss", [(exact((1 << 18, 1)) + 7) / 14, (_signs((1 << 18, 1)) + 1) / 2], {}),
    lambda: ("mv", [exact(_SQUARE), exact(768)], {}),
    lambda: ("prod", [_signs(_SQUARE)], {"axis": [1]}),
    lambda: ("random_integers", [_SEED, np.array(-9), np.array(2**40)], {"shape": _SQUARE}),
    lambda: ("random_normal", [_SEED], {"shape": _SQUARE, "dtype": "float32"}),
    lambda: ("random_uniform", [_SEED], {"shape": _SQUARE}),
    lambda: ("reduce_as", [exact(_SQUARE), exact(768)], {}),
    lambda: ("repeat_indices", [_indices(1 << 17, 4)], {}),
    lambda: ("require", [_noise(768), np.ones(_SQUARE, bool)], {}),
    lambda: ("slice_scatter", [_noise(_SQUARE), _noise(768)], _HALF_OF_ROWS),
    lambda: ("solve", [_definite(1, 400), _noise((400, 3))], {}),
    lambda: ("sum", [exact(_SQUARE, "complex64")], {"axis": [1]}),
    lambda: _transducer("warprnnt", 30, BLOCK + 9),
    lambda: _transducer("warprnnt_grad", 30, BLOCK + 9),
    lambda: _viterbi(170, BLOCK + 9),
    *(
        functools.partial(lambda op, shape: (op, [_definite(*shape)], {}), op, shape)
        for op in ("cholesky", "det", "eig", "eigh", "inv", "qr", "slogdet", "svd")
        for shape in ((1, 100), (2048, 8))
    ),
    *(
        functools.partial(
            lambda d: ("matmul", [exact((3, 200, 256), d), exact((256, 90), d)], {}), d
        )
        for d in ("bfloat16", "float16", "float32", "float64", "complex64", "int8", "int64")
    ),
    lambda: (
        "matmul",
        [exact((4, 1, 96, 80)), exact((5, 72, 96))],
        {"transpose_x": True, "transpose_y": True},
    ),
    # These are known to go wrong in CuPy's own kernels, or in cuFFT.
    lambda: ("matmul", [exact((8_400_000, 2), "int8"), exact(2, "int8")], {}),
    lambda: ("irfftn", [_noise((16, 4097), "complex64")], {"norm": "forward"}),
    lambda: ("irfftn", [_noise((16, 8193), "complex64")], {"norm": "forward"}),
    lambda: ("argmax", [np.array([[0, 1e-40], [-1e-40, 0]], "float32")], {"axis": 1}),
    lambda: (
        "put_along_axis",
        [exact(8) * 1e-40, _indices(99, 8), exact(99) * 1e-41],
        {"reduce": "add"},
    ),
    lambda: ("cholesky", [np.array([[1, 1], [1, 1 + 2**-23]], "float32") * 3], {}),
]

# The first size on the far side of each threshold that is no routine's, and a call of any size.
THRESHOLDS: list[tuple[str, int, Callable[[int], Call]]] = [
    ("pinned transfers", PINNED_BYTES.start, lambda n: ("flip", [exact(n, "int8")], {})),
    ("a block", BLOCK + 1, lambda n: ("unique", [_indices(n, 99)], {})),
    ("a tile", tiles.TILE + 1, lambda n: ("masked_select", [_noise(n), exact(n) > 0], {})),
    (
        "a warp for each sum",
        fusion.FEWEST_TERMS_FOR_A_WARP,
        lambda n: ("sum", [exact((99, n))], {"axis": [1]}),
    ),
    (
        "a block for each row",
        fusion.FEWEST_TERMS_FOR_A_BLOCK,
        lambda n: ("log_softmax", [_noise((3, n))], {}),
    ),
    ("sums in parts", 2 * lines.LEAST_STEPS * WARP, lambda n: ("sum", [exact(n)], {})),
    *(
        (
            name,
            size,
            functools.partial(
                lambda op, make, shape, n: (op, [make((3, n, *shape))], {"axis": 1}),
                op,
                make,
                shape,
            ),
        )
        for op, make in (("cumulative_sum", exact), ("argmin", _noise), ("argmax", _ties))
        for name, size, shape in (
            ("a warp for each line", WARP, ()),
            ("rows in parts", 2 * lines.LEAST_STEPS * WARP, ()),
            ("columns in parts", 2 * lines.LEAST_STEPS, (5,)),
        )
    ),
    ("two passes", WARP + 1, lambda k: ("topk", [_ties((5, 5000))], {"k": k})),
    (
        "selections in parts",
        2 * lines.LEAST_STEPS * WARP,
        lambda n: ("topk", [_noise((5, n))], {"k": 3}),
    ),
    ("whole sorts", sorting.SELECTED_UP_TO + 1, lambda k: ("topk", [_ties((5, 999))], {"k": k})),
    ("whole sorts", sorting.SELECTED_UP_TO + 1, lambda n: ("argsort", [_ties((5, n))], {})),
    (
        "ranked columns",
        sorting.SORTED_COLUMNS + 1,
        lambda n: ("unique", [_indices((900, n), 2)], {"axis": 0}),
    ),
    ("batches in pieces", products.BLAS_BATCHES, lambda n: ("matmul", [exact((n, 2, 2))] * 2, {})),
    (
        "stacks in pieces",
        factorizations.MOST_MATRICES + 1,
        lambda n: ("inv", [_definite(n, 2)], {}),
    ),
    ("batched SVDs", 33, lambda n: ("svd", [_definite(3, n)], {})),
    (
        "cuSOLVER for stacks",
        factorizations.ON_HOST_UP_TO + 1,
        lambda n: ("qr", [_definite(2, n)], {}),
    ),
    ("determinants by QR", lapack.LONG_DETERMINANT, lambda n: ("slogdet", [_definite(1, n)], {})),
    (
        "SVDs by blocks",
        1 << 16,
        lambda n: ("svd", [_noise((n, 4)) * np.arange(1, 5, dtype="f4")], {}),
    ),
    ("products on threads", 129, lambda n: ("matmul", [exact((n, 128)), exact((128, 128))], {})),
    ("a search tree", 1 << 14, lambda n: ("searchsorted", [np.sort(_ties(999)), _ties(n)], {})),
    ("streamed stores", 2048, lambda n: ("broadcast_to", [_noise(4096)], {"shape": [n, 4096]})),
    (
        "copies around a region",
        256,
        lambda n: ("slice_scatter", [_noise((n, 1024)), _noise(1024)], _HALF_OF_ROWS),
    ),
]


class _Probe(CpuDevice):
    """Runs plain forms, and notes the most work that routines with one threshold were given."""

    def __init__(self, threshold: int) -> None:
        super().__init__(1)
        self.threshold, self.most = threshold, 0

    def prefers_tuned(self, work: int, threshold: int) -> bool:
        if threshold == self.threshold:
            self.most = max(self.most, work)
        return False


@functools.cache
def first_compiled_size(name: str) -> int:
    """The least `n` at which the CPU compiles the routine that one of ROUTINE_CALLS is for."""
    [threshold] = [each.threshold for each in ROUTINES if name.startswith(f"{each.name}/")]

    def is_compiled(n: int) -> bool:
        run_on(probe := _Probe(threshold), *program_of(routine_call(name, n)))
        return probe.most >= threshold

    ceiling = next(n for n in (2**power for power in range(2, 24)) if is_compiled(n))
    return bisect.bisect_left(range(ceiling), True, lo=ceiling // 2, key=is_compiled)


def _routine_cases(name: str) -> Iterator[Case]:
    [threshold] = [each.threshold for each in ROUTINES if name.startswith(f"{each.name}/")]
    # Some routines count work in other units than threads are given out by.
    for_threads = min(max(2 * WORK_PER_THREAD // threshold, 2) + 1, 17)
    sizes: dict[str, Callable[[int], int]] = {
        "below compiling": lambda n: n - 1,
        "compiled": lambda n: n,
        "on threads": lambda n: for_threads * n,
    }

    def make(size: Callable[[int], int]) -> Call:
        return routine_call(name, size(first_compiled_size(name)))

    for about, size in sizes.items():
        yield call_case(routine_call(name, 4)[0], about, functools.partial(make, size))


def cases() -> Iterator[Case]:
    for name in ROUTINE_CALLS:
        yield from _routine_cases(name)
    for make in LARGE_CALLS:
        yield call_case(make()[0], "", make)
    for name, first, make_sized in THRESHOLDS:
        op = make_sized(4)[0]
        yield call_case(op, f"below {name}", functools.partial(make_sized, first - 1))
        yield call_case(op, name, functools.partial(make_sized, first))
