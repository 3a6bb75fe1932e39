"""Every table and generator on the compiled kernels. This compiles hundreds of them."""

import numpy as np
import pytest

from opwire_ops.declaration.op import OPS
from opwire_ops.dtypes import ANY
from opwire_server.check.cases import random_graphs
from opwire_server.check.cases.primitives import corners
from opwire_server.check.cases.random_calls import GENERATORS, random_calls
from support.cases import VALUE_CASES, assert_same, check_case, each_case
from support.devices import (
    PLAIN,
    TUNED,
    assert_fused_is_unfused,
    assert_matches_plain,
    execute,
    executor,
)
from support.primitives import PRIMITIVES, primitive_call, rounding

pytestmark = pytest.mark.sweep


@each_case(VALUE_CASES)
def test_case(compiled, case):
    check_case(case, executor(compiled))


@pytest.mark.parametrize("op", GENERATORS)
def test_random_calls(compiled, op):
    # Each dtype and layout of these compiles several more kernels.
    is_generated = OPS[op].is_composite or op in ("sum", "prod", "min", "max")
    is_generated |= op.startswith("cumulative_")
    count = 6 if op.endswith("_norm") else 12 if is_generated else 100 if compiled is TUNED else 30
    for inputs, attrs in random_calls(op, count):
        assert_matches_plain(compiled, op, inputs, attrs)


@pytest.mark.parametrize("op", PRIMITIVES)
def test_primitives(compiled, op):
    for dtype in OPS[op].signature.inputs[-1].dtypes:
        if dtype not in ("bfloat16", "int16", "int32", "uint16", "uint32"):
            inputs, want = primitive_call(op, dtype)
            assert_same(execute(compiled, op, inputs, {}), [want], rounding(op, dtype), note=dtype)


@pytest.mark.parametrize("source", ["float64", "bfloat16", "int64"])
def test_casts(compiled, source):
    for target in ANY if source == "float64" else ANY[::3]:
        assert_matches_plain(compiled, "astype", [corners(source)], {"dtype": target})


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_give_the_same_fused_and_unfused(compiled, seed):
    assert_fused_is_unfused(compiled, *random_graphs.random_graph(seed, random_graphs.EXACT), PLAIN)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op", "ulps"),
    [("exp", 2), ("expm1", 4), ("log", 3), ("log1p", 3), ("tanh", 4), ("sin", 2), ("cos", 2)],
)
def test_vectorised_math_is_accurate(op, ulps, dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    anywhere = rng.integers(0, 256, 800_000, np.uint8).view(dtype)
    reach = -np.log(limits.smallest_subnormal) + 2
    ordinary = np.r_[rng.uniform(-reach, reach, 200_000), rng.uniform(-1, 2, 200_000)]
    x = np.r_[anywhere, ordinary.astype(dtype)]
    with np.errstate(all="ignore"):
        want = getattr(np, op)(x.astype(np.longdouble)).astype(dtype)
    [got] = execute(TUNED, op, [x], {})
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    np.testing.assert_array_max_ulp(got[finite], want[finite], ulps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("device", [PLAIN, TUNED], ids=["plain", "tuned"])
def test_erf_is_accurate(device, dtype):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 256, 400_000, np.uint8).view(dtype)
    x = np.r_[anywhere, np.r_[rng.uniform(-7, 7, 400_000), np.inf, -np.inf].astype(dtype)]
    with np.errstate(invalid="ignore"):
        want = PRIMITIVES["erf"](x)
    [got] = execute(device, "erf", [x], {})
    np.testing.assert_array_equal(np.isnan(got), np.isnan(x))
    np.testing.assert_array_max_ulp(got[x == x], want[x == x], 2)
