"""Calls of any size `n`, each of which leans on one tuned routine."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwire_ops.dtypes import NUMPY, HostArray

Call = tuple[str, list[Any], dict[str, Any]]


def normal(
    rng: np.random.Generator, shape: int | Sequence[int], dtype: str = "float32"
) -> HostArray:
    return (rng.standard_normal(shape) * 3).astype(NUMPY[dtype])


def awkward(rng: np.random.Generator, shape: int | Sequence[int], dtype: str) -> HostArray:
    """Floats with many ties, both zeros, both infinities and NaNs of both signs."""
    pool = np.r_[rng.standard_normal(50), 0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40]
    return rng.choice(pool, shape).astype(NUMPY[dtype])


def runs(rng: np.random.Generator, n: int) -> HostArray:
    return np.repeat(rng.integers(-3, 3, n), rng.integers(1, 4, n))[:n]


def ctc(rng: np.random.Generator, n: int, dtype: str) -> Call:
    logits, width = normal(rng, (n, 3, 70), dtype), 150
    logits[:, 0, 69] = -np.inf
    label = rng.integers(1, 69, (3, width), "int32")
    label[1] = label[1] % 3 + 1
    lengths = np.minimum([n // 2, n // 3, 0], width)
    return "warpctc", [logits, label, np.array([n, n - n // 4, n // 2]), lengths], {}


def unpool(rng: np.random.Generator, n: int) -> Call:
    shape = (1, 3, 1, 1, n)
    inputs = [normal(rng, shape), rng.integers(0, 2 * n, shape)]
    return "unpool3d", inputs, {"ksize": [1, 1, 2], "strides": [1, 1, 2]}


def sigmoid_loss(rng: np.random.Generator, n: int) -> Call:
    label = rng.choice(np.array([0, 0.3, 1, -100], "float32"), n)
    inputs = [normal(rng, n) * 10, label, rng.random(n, "float32")]
    return "sigmoid_cross_entropy_with_logits", inputs, {"normalize": True}


def set_value(rng: np.random.Generator, n: int) -> Call:
    region = {"axes": [1, 0], "starts": [-1, 1], "ends": [-99, 2**40], "steps": [-2, 1]}
    return "set_value_with_tensor", [normal(rng, (n, 6)), normal(rng, 3)], region


def weighted_take(rng: np.random.Generator, n: int, axis: int, taps: int) -> Call:
    tables = [rng.integers(-9, 9, (n, taps)), rng.random((n, taps), "float32")]
    return "weighted_take", [normal(rng, (9, 9)), *tables], {"axis": axis}


def recurrence(rng: np.random.Generator, n: int, states: int, is_gradient: bool = False) -> Call:
    steps, width, rows = 2, 9, (states + 2) * 9
    shapes = [(steps, n, rows), (rows, width), (rows,), (states, n, width)]
    if is_gradient:
        shapes = [
            (states, steps + 1, n, width),
            shapes[1],
            shapes[0],
            *[(steps, n, width)] * states,
        ]
    inputs = [normal(rng, shape) / 8 for shape in shapes]
    if is_gradient:
        return "recurrence_grad", inputs, {}
    return "recurrence", inputs, {"cell": ("gru", "lstm")[states - 1]}


def whole(rng: np.random.Generator, *shape: int) -> HostArray:
    """Small whole numbers, whose sums are exact."""
    return rng.integers(-3, 4, shape).astype("float32")


def attention(rng: np.random.Generator, n: int, is_gradient: bool = False) -> Call:
    inputs = [normal(rng, (1, 4, rows, 8)) / 3 for rows in (9, n, n)]
    if not is_gradient:
        return "attention", inputs, {}
    out, grad = (normal(rng, (1, 4, 9, 8)) / 3 for _ in range(2))
    return "attention_grad", [*inputs, out, np.full((1, 4, 9, 2), 3, "float32"), grad], {}


_POOL = {"kernel_size": 3, "stride": 2, "padding": 1}

ROUTINE_CALLS: dict[str, Callable[[np.random.Generator, int], Call]] = {
    "run_pass/lerp": lambda r, n: ("lerp", [normal(r, n), normal(r, n), normal(r, ())], {}),
    "run_pass/lerp_broadcast": lambda r, n: (
        "lerp",
        [normal(r, (n, 1, 5), "float16"), normal(r, (3, 1), "float16"), normal(r, (n, 3, 5))],
        {},
    ),
    "run_pass/swiglu": lambda r, n: ("swiglu", [normal(r, (n, 48), "bfloat16")], {}),
    "run_pass/sigmoid_loss": sigmoid_loss,
    "run_pass/pad": lambda r, n: (
        "pad",
        [normal(r, (n, 7), "float64")],
        {"paddings": [1, 2, 3, 1]},
    ),
    "run_pass/expand_as": lambda r, n: (
        "expand_as",
        [normal(r, (n, 1)), np.zeros((2, n, 8))],
        {},
    ),
    "run_pass/set_value": set_value,
    "copy_together/split": lambda r, n: (
        "split",
        [normal(r, (n, 301))],
        {"sections": [64, 170, 67], "axis": 1},
    ),
    "run_rows/rows": lambda r, n: ("sum", [normal(r, (n, 37))], {"axis": [1]}),
    "run_rows/columns": lambda r, n: (
        "max",
        [np.concatenate([awkward(r, (n, 1, 4), "float16"), normal(r, (n, 2, 4), "float16")], 1)],
        {"axis": [0, 2]},
    ),
    "run_rows/all": lambda r, n: ("sum", [r.integers(-(2**62), 2**62, (n, 3))], {}),
    "run_rows/softmax": lambda r, n: ("softmax", [normal(r, (n, 300))], {}),
    "run_rows/softmax_of_columns": lambda r, n: ("softmax", [normal(r, (9, n))], {"axis": 0}),
    "run_rows/layer_norm": lambda r, n: (
        "layer_norm",
        [normal(r, (n, 70), "float16"), *normal(r, (2, 70), "float16")],
        {},
    ),
    "run_rows/batch_norm": lambda r, n: (
        "batch_norm_training",
        [normal(r, (2, n, 40)), *abs(normal(r, (4, n)))],
        {},
    ),
    "run_rows/outer": lambda r, n: ("min", [normal(r, (n, 6), "float64")], {"axis": [0]}),
    "gather/rows": lambda r, n: (
        "take",
        [normal(r, (2, 50, 7)), r.integers(-50, 50, n)],
        {"axis": 1},
    ),
    "gather/cells": lambda r, n: (
        "take_along_axis",
        [normal(r, (1, 9, 4)), r.integers(-9, 9, (n, 3, 4))],
        {"axis": 1},
    ),
    "gather/last_axis": lambda r, n: (
        "take",
        [normal(r, (7, 50)), r.integers(-50, 50, n)],
        {"axis": 1},
    ),
    "copy_with_edges/reflect": lambda r, n: (
        "pad_edges",
        [normal(r, (n, 4, 9, 2))],
        {"paddings": [0, 0, 7, 1, 2, 3, 0, 0]},
    ),
    "sum_taps/rows": lambda r, n: weighted_take(r, n, 0, 5),
    "sum_taps/elements": lambda r, n: weighted_take(r, n, 1, 2),
    "advance_states/gru": lambda r, n: recurrence(r, n, 1),
    "advance_states/lstm": lambda r, n: recurrence(r, n, 2),
    "pull_back_states/gru": lambda r, n: recurrence(r, n, 1, True),
    "pull_back_states/lstm": lambda r, n: recurrence(r, n, 2, True),
    "scatter/last_wins": lambda r, n: (
        "put_along_axis",
        [normal(r, (n, 5)), r.integers(-5, 5, (n, 8)), normal(r, 8)],
        {},
    ),
    "scatter/add_elements": lambda r, n: (
        "put_along_axis",
        [r.integers(0, 9, (3, 20)), r.integers(-20, 20, (1, n)), r.integers(-9, 9, (3, n))],
        {"reduce": "add"},
    ),
    "scatter/add": lambda r, n: (
        "put_along_axis",
        [
            r.integers(0, 9, (3, 20, 2)),
            r.integers(-20, 20, (1, n, 1)),
            r.integers(-9, 9, (3, n, 2)),
        ],
        {"axis": 1, "reduce": "add"},
    ),
    "fill_prefixes/float": lambda r, n: (
        "sequence_mask",
        [awkward(r, n, "float32") * 9],
        {"max_len": 24, "out_dtype": "bfloat16"},
    ),
    "mark_classes/int32": lambda r, n: (
        "one_hot",
        [r.integers(0, 9, n, "int32")],
        {"num_classes": 9},
    ),
    "compress/half": lambda r, n: ("masked_select", [normal(r, n), r.random(n) < 0.5], {}),
    "search_rows/flat": lambda r, n: (
        "searchsorted",
        [np.sort(awkward(r, 1000, "float32")), awkward(r, n, "float32")],
        {"right": True},
    ),
    "search_rows/batched": lambda r, n: (
        "searchsorted",
        [np.sort(r.integers(0, 20, (n, 9))), r.integers(0, 20, (n, 3))],
        {},
    ),
    "scatter_last/repeats": unpool,
    "stable_order/wide_keys": lambda r, n: (
        "unique",
        [r.choice(np.r_[r.integers(-(2**63), 2**63 - 1, 500), -(2**63), 2**63 - 1, 0, 1], n)],
        {},
    ),
    "stable_order/float64": lambda r, n: ("unique", [awkward(r, n, "float64")], {}),
    "stable_order/bfloat16": lambda r, n: (
        "unique",
        [awkward(r, n, "bfloat16")],
        {"dtype": "int32"},
    ),
    "stable_order/argsort": lambda r, n: (
        "argsort",
        [awkward(r, n, "float32")],
        {"descending": True},
    ),
    "top_k_indices/ties": lambda r, n: ("topk", [awkward(r, (n, 200), "float32")], {"k": 7}),
    "top_k_indices/extremes": lambda r, n: (
        "topk",
        [r.choice([-(2**63), 2**63 - 1], (80, n), p=[0.03, 0.97])],
        {"k": 5, "axis": 0, "largest": False},
    ),
    "find_distinct/small_range": lambda r, n: ("unique", [r.integers(-40, 9, n, "int32")], {}),
    "gather/unique_slices": lambda r, n: (
        "unique",
        [r.integers(-2, 2, (3, n), "int32")],
        {"axis": 1},
    ),
    "find_runs/int64": lambda r, n: ("unique_consecutive", [runs(r, n)], {}),
    "multiply/rows": lambda r, n: ("matmul", [whole(r, n, 50), whole(r, 50, 70)], {}),
    "multiply/one_row": lambda r, n: ("matmul", [whole(r, 1, 299), whole(r, 299, n)], {}),
    "multiply_bytes/rows": lambda r, n: (
        "byte_matmul",
        [r.integers(0, 256, (n, 601), "uint8"), r.integers(-128, 128, (70, 601), "int8")],
        {},
    ),
    "convolve/dense": lambda r, n: (
        "conv",
        [whole(r, 2, 9, 5, n), whole(r, 20, 9, 3, 3), whole(r, 20)],
        {"padding": 1},
    ),
    "convolve/depthwise": lambda r, n: (
        "conv",
        [whole(r, 4, 24, 9, n), whole(r, 24, 1, 3, 3)],
        {"padding": 1, "groups": 24},
    ),
    "convolve_transposed/strided": lambda r, n: (
        "conv_transpose",
        [whole(r, 2, 9, 5, n), whole(r, 9, 20, 3, 3)],
        {"stride": 2},
    ),
    "correlate/dense": lambda r, n: (
        "conv_weight_grad",
        [whole(r, 4, 9, 5, n), whole(r, 4, 20, 5, n)],
        {"kernel_size": 3, "padding": 1},
    ),
    "pool_max/ties": lambda r, n: (
        "max_pool_with_index",
        [awkward(r, (n, 5, 9, 8), "float32")],
        _POOL,
    ),
    "pool_mean/padded": lambda r, n: ("avg_pool", [normal(r, (n, 5, 9, 8))], _POOL),
    "pool_mean_transposed/padded": lambda r, n: (
        "avg_pool_grad",
        [normal(r, (n, 5, 5, 4))],
        {**_POOL, "input_size": [9, 8]},
    ),
    "attend/keys": attention,
    "attend_backward/keys": lambda r, n: attention(r, n, True),
    "ctc/float32": lambda r, n: ctc(r, n, "float32"),
    "ctc/float64": lambda r, n: ctc(r, n, "float64"),
}


def routine_call(name: str, n: int) -> Call:
    return ROUTINE_CALLS[name](np.random.default_rng(n), n)
