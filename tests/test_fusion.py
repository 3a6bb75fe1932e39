"""Primitives, decompositions and the fuser."""

import math

import numpy as np
import pytest

from opwire import Spec
from opwire_kernels.fusion.fuser import FusedStep, fuse
from opwire_kernels.fusion.program import FORMULAS
from opwire_ops.builder import decompose
from opwire_ops.dtypes import ANY, FLOAT, INTEGER, NUMPY
from opwire_ops.op import OPS
from support.cases import assert_same
from support.devices import TUNED, assert_matches_plain, execute
from support.primitives import PRIMITIVES, corners, primitive_call

LOSS = "sigmoid_cross_entropy_with_logits"
ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 4e-7, "float64": 1e-15}


def test_every_elementwise_op_has_a_formula():
    assert {name for name, op in OPS.items() if op.elementwise} == {*FORMULAS, "astype"}


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitives_match_numpy(client, op):
    for dtype in OPS[op].signature.inputs[-1].dtypes:
        inputs, want = primitive_call(op, dtype)
        rtol = ROUNDING[dtype] if op in ("exp", "log1p") else 0
        assert_same(client.execute(op, inputs), [want], rtol)
        if dtype in ("float16", "float32", "uint8", "int64"):
            assert_same(execute(TUNED, op, inputs, {}), [want], rtol)


def converted(value, dtype):
    if dtype == "bool" or isinstance(value, int):
        return np.array(value).astype("float32" if dtype == "bfloat16" else dtype)
    if dtype in INTEGER:
        limits = np.iinfo(dtype)
        return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))
    return np.array(value).astype("float32" if dtype == "bfloat16" else dtype)


@pytest.mark.parametrize("source", ANY)
def test_astype(client, source):
    x = corners(source)
    for target in ANY:
        with np.errstate(all="ignore"):
            values = x.astype("float64").tolist() if source in FLOAT else x.tolist()
            want = np.array([converted(value, target) for value in values]).astype(NUMPY[target])
        assert_same(client.execute("astype", [x], {"dtype": target}), [want], note=target)
        if source == "float64" or (source in ("bfloat16", "int64") and target in ANY[::3]):
            assert_matches_plain(TUNED, "astype", [x], {"dtype": target})


def test_full_and_slice(client):
    attrs = {"shape": [2, 1], "fill_value": 2**62 + 1, "dtype": np.int64}
    assert_same(client.execute("full", [], attrs), [np.full((2, 1), 2**62 + 1)])
    x = np.arange(24).reshape(4, 6)
    attrs = {"axes": [-1, 0], "starts": [4, 1], "ends": [-99, 2**63 - 1], "steps": [-2, 2]}
    assert_same(client.execute("slice", [x], attrs), [x[1::2, 4::-2]])


def steps_of(op, specs, **attrs):
    graph, known = decompose(OPS[op], specs, attrs)
    assert not any(OPS[node.op].decompose for node in graph.nodes)
    return fuse(graph, known), known[graph.outputs[0]]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "kinds", "dims"),
    [
        ("lerp", [["N"], ["M"], []], {}, ["fused"], ["broadcast(N, M)"]),
        ("swiglu", [["B", "H"]], {}, ["slice", "slice", "fused"], ["B", "H // 2"]),
        (LOSS, [["N"]] * 3, {}, ["fused"], ["N"]),
        (LOSS, [["N"]] * 2, {"normalize": True}, ["fused", "sum", "fused"], ["N"]),
    ],
)
def test_composites_fuse_into_one_pass_even_on_symbols(op, shapes, attrs, kinds, dims):
    steps, out = steps_of(op, [Spec(shape, "float32") for shape in shapes], **attrs)
    assert ["fused" if isinstance(step, FusedStep) else step.op for step in steps] == kinds
    assert out == Spec(dims, "float32")


def test_scalars_and_sizes_are_not_part_of_a_kernel():
    [first], _ = steps_of(LOSS, [Spec([3], "float32")] * 2, ignore_index=-1)
    [second], _ = steps_of(LOSS, [Spec([5, 7], "float32")] * 2, ignore_index=255)
    assert first.fusion == second.fusion
