"""Random calls of the ops for arrays and models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwire_ops.dtypes import (
    ANY,
    COMPLEX,
    FLOAT,
    INTEGER,
    NUMBER,
    NUMERIC,
    NUMPY,
    REAL,
    UNSIGNED,
    WIDE,
    HostArray,
)
from opwire_server.check.cases.draw import Arguments, Draw, Generator

TOTAL_TYPES = [None] * 4 + [*NUMERIC]


def region(draw: Draw, shape: Sequence[int]) -> tuple[dict[str, Any], list[int]]:
    """Attributes that choose a region, and a shape of new data that suits it."""
    rank = len(shape)
    axes = draw.sample(range(rank), draw.randint(0, rank))
    slices, dropped = {}, []
    for axis in axes:
        if draw.chance(0.25):
            at = draw.randint(-2, 1)
            slices[axis] = slice(at, at + 1 or 2**31 - 1, 1)
            dropped.append(axis)
        else:
            bounds = [*range(-6, 7), 2**31 - 1, 1 - 2**31, 2**63 - 1, -(2**63)]
            step = draw.choice([1, 1, 2, 3, -1, -2, 2**63 - 1, -(2**63)])
            slices[axis] = slice(draw.choice(bounds), draw.choice(bounds), step)
    added = [draw.randint(0, rank) for _ in range(draw.choice([0, 0, 1, 2]))]
    target = []
    for axis in range(rank + 1):
        target += [1] * added.count(axis)
        if axis < rank and axis not in dropped:
            target.append(len(range(shape[axis])[slices.get(axis, slice(None))]))
    attrs = {
        "axes": [axis - rank * draw.chance(0.3) for axis in axes],
        "starts": [each.start for each in slices.values()],
        "ends": [each.stop for each in slices.values()],
        "steps": [each.step for each in slices.values()],
        "decrease_axes": dropped,
        "none_axes": added,
    }
    return attrs, [1] * draw.chance(0.2) + draw.stretchable(target)


def moderate(draw: Draw, shape: Sequence[int], dtype: str) -> HostArray:
    """Finite values whose sums and products are exact, so that no order of terms is better."""
    if dtype in COMPLEX:
        real, imag = moderate(draw, [2, *shape], "float64")
        return np.asarray(real + 1j * imag, dtype)
    quarters = draw.integers(shape, -6 * (dtype not in UNSIGNED), 6, "int64")
    return np.asarray(quarters / 4 if dtype in FLOAT else quarters).astype(NUMPY[dtype])


def unary(dtypes: Sequence[str], **choices: Sequence[Any]) -> Generator:
    """A generator of calls on one random tensor, with attributes drawn from `choices`."""

    def generate(draw: Draw) -> Arguments:
        x = draw.array(draw.shape(), draw.choice(dtypes))
        return [x], {name: draw.choice(values) for name, values in choices.items()}

    return generate


def along_axis(
    dtypes: Sequence[str], ties: bool = True, nullable: bool = False, **choices: Sequence[Any]
) -> Generator:
    def generate(draw: Draw) -> Arguments:
        x = draw.array(draw.shape(), draw.choice(dtypes), ties)
        axis = None if nullable and draw.chance(0.3) else draw.axis(max(x.ndim, 1))
        return [x], {"axis": axis, **{name: draw.choice(each) for name, each in choices.items()}}

    return generate


def axes(draw: Draw, rank: int) -> list[int]:
    return [draw.axis(rank) for _ in range(draw.choice([0, 1, 1, 2]))]


def reduction(dtypes: Sequence[str], exact: bool = False, **choices: Sequence[Any]) -> Generator:
    def generate(draw: Draw) -> Arguments:
        shape, dtype = draw.shape(), draw.choice(dtypes)
        x = draw.integers(shape, 0, 3, dtype) if exact else draw.array(shape, dtype, ties=True)
        attrs = {"axis": axes(draw, max(x.ndim, 1)), "keepdim": draw.chance(0.5)}
        return [x], {**attrs, **{name: draw.choice(each) for name, each in choices.items()}}

    return generate


def scan(most: int) -> Generator:
    def generate(draw: Draw) -> Arguments:
        x = draw.integers(draw.shape(1), 0, most, draw.choice(ANY))
        return [x], {"axis": draw.axis(x.ndim), "dtype": draw.choice(TOTAL_TYPES)}

    return generate


def matmul(draw: Draw) -> Arguments:
    batch, dtype, inner = draw.shape(0, 2), draw.choice(NUMERIC), draw.size()
    attrs = {"transpose_x": draw.chance(0.4), "transpose_y": draw.chance(0.4)}

    def factor(is_inner_last: bool) -> HostArray:
        if draw.chance(0.2):
            return moderate(draw, draw.nearly([inner]), dtype)
        matrix = [draw.size(), inner] if is_inner_last else [inner, draw.size()]
        return moderate(draw, [*draw.stretchable(batch), *draw.nearly(matrix)], dtype)

    return [factor(not attrs["transpose_x"]), factor(attrs["transpose_y"])], attrs


def mv(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(2, 2), draw.choice(FLOAT)
    return [moderate(draw, draw.nearly(each), dtype) for each in (shape, shape[1:])], {}


def byte_matmul(draw: Draw) -> Arguments:
    shape = draw.shape(1, 3)
    weight = draw.integers(draw.nearly([draw.size(), shape[-1]]), -128, 127, "int8")
    return [draw.integers(draw.nearly(shape), 0, 255, "uint8"), weight], {}


def kron(draw: Draw) -> Arguments:
    dtype = draw.choice(REAL)
    return [draw.array(draw.shape(0, 2), dtype) for _ in range(2)], {}


def trace(draw: Draw) -> Arguments:
    x = moderate(draw, draw.shape(2, 4), draw.choice(REAL))
    first, second = draw.sample(range(x.ndim), 2)
    offset = draw.choice([0, 0, 1, -1, 2, -3, 9])
    return [x], {"offset": offset, "axis1": first - x.ndim, "axis2": second + draw.chance(0.05)}


def squeeze(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(0, 4), draw.choice(ANY))
    return [x], {"axis": axes(draw, max(x.ndim, 1))}


def stack(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(), draw.choice(ANY)
    pieces = [draw.array(draw.nearly(shape), dtype) for _ in range(draw.randint(1, 3))]
    return pieces, {"axis": draw.axis(len(shape) + 1)}


def resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if at == axis % len(shape) else dim for at, dim in enumerate(shape)]


def concat(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(1), draw.choice(ANY)
    axis = draw.axis(len(shape))
    shapes = [draw.nearly(resized(shape, axis, draw.size())) for _ in range(draw.randint(1, 3))]
    return [draw.array(each, dtype) for each in shapes], {"axis": axis}


def tile(draw: Draw) -> Arguments:
    repeats = [draw.randint(-draw.chance(0.05), 3) for _ in range(draw.randint(0, 3))]
    return [draw.array(draw.shape(), draw.choice(ANY))], {"repeat_times": repeats}


def split_with_num(draw: Draw) -> Arguments:
    shape, num = draw.shape(1), draw.randint(1, 3)
    axis = draw.axis(len(shape))
    x = draw.array(draw.nearly(resized(shape, axis, num * draw.size())), draw.choice(ANY))
    return [x], {"num": num, "axis": axis}


def indices(draw: Draw, shape: Sequence[int], size: int) -> HostArray:
    return draw.integers(shape, -size - draw.chance(0.03), size - 1 + draw.chance(0.03))


def take(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(1), draw.choice(ANY))
    axis = draw.axis(x.ndim)
    return [x, indices(draw, draw.shape(0, 2), x.shape[axis % x.ndim])], {"axis": axis}


def some_ones(draw: Draw, shape: Sequence[int]) -> list[int]:
    return draw.nearly(1 if draw.chance(0.25) else size for size in shape)


def take_along_axis(draw: Draw) -> Arguments:
    shape = draw.shape(1)
    axis, size = draw.axis(len(shape)), draw.size()
    arr = draw.array(resized(some_ones(draw, shape), axis, size), draw.choice(ANY))
    return [arr, indices(draw, some_ones(draw, shape), size)], {"axis": axis}


def put_along_axis(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(1), draw.choice(ANY)
    axis = draw.axis(len(shape))
    target = resized(shape, axis, draw.size())
    places = indices(
        draw,
        resized(some_ones(draw, target), axis, target[axis % len(shape)]),
        shape[axis % len(shape)],
    )
    inputs = [moderate(draw, shape, dtype), places, moderate(draw, draw.stretchable(target), dtype)]
    return inputs, {"axis": axis, "reduce": draw.choice(["assign", "add"])}


def isclose(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(), draw.choice(FLOAT)
    attrs = {
        "rtol": draw.choice([0, 0.5]),
        "atol": draw.choice([1e-8, 0.5]),
        "equal_nan": draw.chance(0.5),
    }
    return [draw.array(draw.stretchable(shape), dtype, ties=True) for _ in range(2)], attrs


def reduce_as(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(), draw.choice(REAL)
    return [moderate(draw, each, dtype) for each in (shape, draw.stretchable(shape))], {}


def log_loss(draw: Draw) -> Arguments:
    shape, dtype = [draw.size(), 1], draw.choice(WIDE)
    inputs = [draw.integers(draw.nearly(shape), 1, 7, dtype) / np.array(8, dtype) for _ in range(2)]
    return inputs, {"epsilon": draw.choice([1e-4, 0.1])}


def norm(draw: Draw, shape: Sequence[int], count: int, **attrs: Any) -> Arguments:
    dtype = draw.choice(FLOAT)
    extras = [
        moderate(draw, draw.nearly([count]), dtype) if draw.chance(0.6) else None for _ in range(2)
    ]
    return [draw.array(shape, dtype), *extras], {"epsilon": draw.choice([1e-5, 0.1]), **attrs}


def layer_norm(draw: Draw) -> Arguments:
    shape = draw.shape(1)
    axis = draw.axis(len(shape))
    return norm(draw, shape, math.prod(shape[axis:]), begin_norm_axis=axis)


def group_norm(draw: Draw) -> Arguments:
    groups, layout = draw.randint(1, 3), draw.choice(["NCHW", "NHWC"])
    channels = groups * draw.randint(0, 3) + draw.chance(0.05)
    shape = resized(draw.shape(2, 4), 1 if layout == "NCHW" else -1, channels)
    return norm(draw, shape, channels, groups=groups, data_format=layout)


def instance_norm(draw: Draw) -> Arguments:
    shape = draw.shape(2, 4)
    return norm(draw, shape, shape[1])


def viterbi_decode(draw: Draw) -> Arguments:
    batch, steps, tags, dtype = (
        draw.size(),
        draw.randint(1, 4),
        draw.randint(1, 3),
        draw.choice(WIDE),
    )
    scores = [
        moderate(draw, each, dtype) for each in ([batch, steps, tags], draw.nearly([tags] * 2))
    ]
    lengths = draw.integers(draw.nearly([batch]), 1, steps + draw.chance(0.05))
    return [*scores, lengths], {"include_bos_eos_tag": draw.chance(0.5)}


def warprnnt(draw: Draw) -> Arguments:
    batch, steps, width, classes = (
        draw.randint(*ends) for ends in ((0, 3), (1, 3), (0, 2), (2, 3))
    )
    blank = draw.randrange(classes)
    scores = moderate(draw, [batch, steps, width + 1, classes], draw.choice(WIDE))
    label = draw.integers([batch, width], 0, classes - 2)
    label += (label >= blank) & draw.chance(0.95)
    frames, lengths = draw.integers([batch], 1, steps), draw.integers([batch], 0, width)
    scores[np.arange(steps) >= frames[:, None]] = math.nan
    label[np.arange(width) >= lengths[:, None]] = -7
    frames = np.resize(frames + draw.chance(0.05), draw.nearly([batch]))
    return [scores, label, frames, lengths], {"blank": blank}


def warprnnt_grad(draw: Draw) -> Arguments:
    (scores, *integers), attrs = warprnnt(draw)
    return [np.nan_to_num(scores), *integers], {**attrs, "fastemit_lambda": draw.choice([0, 0.5])}


def full(draw: Draw) -> Arguments:
    shape = [size - draw.chance(0.05) for size in draw.shape()]
    return [], {"shape": shape, "fill_value": draw.scalar(), "dtype": draw.choice(ANY)}


def arange(draw: Draw) -> Arguments:
    ends = {name: draw.randint(-5, 9) for name in ("start", "stop")}
    return [], {**ends, "step": draw.choice([1, 1, 2, -1, -3, 0]), "dtype": draw.choice(NUMBER)}


def reshape(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(), draw.choice(ANY))
    dims = draw.sample(x.shape, x.ndim) + [1] * draw.chance(0.3)
    dims = draw.nearly([math.prod(dims[:2]), *dims[2:]] if draw.chance(0.5) else dims)
    if dims and draw.chance(0.4):
        dims[draw.randrange(len(dims))] = -1
    return ([x, np.array(dims, "int64")], {}) if draw.chance(0.2) else ([x], {"shape": dims})


def permute_dims(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(0, 4), draw.choice(ANY))
    return [x], {
        "axes": draw.nearly(
            a - x.ndim * draw.chance(0.3) for a in draw.sample(range(x.ndim), x.ndim)
        )
    }


def broadcast_to(draw: Draw) -> Arguments:
    shape = draw.shape()
    return [draw.array(draw.stretchable(shape), draw.choice(ANY))], {"shape": shape}


def expand_dims(draw: Draw) -> Arguments:
    x, count = draw.array(draw.shape(), draw.choice(ANY)), draw.randint(0, 2)
    return [x], {"axis": [draw.axis(x.ndim + count) for _ in range(count)]}


def flip(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(), draw.choice(ANY))
    return [x], {"axis": axes(draw, x.ndim)}


def slice_(draw: Draw) -> Arguments:
    x = draw.array(draw.shape(), draw.choice(ANY))
    attrs, _ = region(draw, x.shape)
    return [x], {name: attrs[name] for name in ("axes", "starts", "ends", "steps")}


def slice_scatter(draw: Draw) -> Arguments:
    [x], attrs = slice_(draw)
    shape = list(x.shape)
    for axis, *bounds in zip(*attrs.values()):
        shape[axis] = len(range(shape[axis])[slice(*bounds)])
    return [x, draw.array(draw.stretchable(shape), x.dtype.name)], attrs


def logaddexp(draw: Draw) -> Arguments:
    shape, dtype = draw.shape(), draw.choice(FLOAT)
    return [draw.array(draw.stretchable(shape), dtype) for _ in range(2)], {}


def isin(draw: Draw) -> Arguments:
    dtype = draw.choice(ANY)
    return [draw.array(draw.shape(0, 2), dtype, ties=True) for _ in range(2)], {}


def repeat_indices(draw: Draw) -> Arguments:
    return [draw.integers(draw.nearly([draw.size()]), -draw.chance(0.05), 3)], {}


def require(draw: Draw) -> Arguments:
    condition = draw.integers(draw.shape(0, 2), int(draw.chance(0.9)), 3).astype(bool)
    return [draw.array(draw.shape(), draw.choice(ANY)), condition], {}


def seed_and_shape(draw: Draw) -> tuple[HostArray, list[int]]:
    seed = draw.integers(draw.nearly([]), -5, draw.choice([5, 2**62]), draw.choice(INTEGER))
    return seed, [size - draw.chance(0.03) for size in draw.shape()]


def random_floats(draw: Draw) -> Arguments:
    seed, shape = seed_and_shape(draw)
    return [seed], {"shape": shape, "dtype": draw.choice(FLOAT)}


def random_integers(draw: Draw) -> Arguments:
    (seed, shape), dtype = seed_and_shape(draw), draw.choice(INTEGER)
    bounds = (draw.array(draw.stretchable([*map(abs, shape)]), dtype) for _ in range(2))
    return [seed, *bounds], {"shape": shape}


FLAG = [False, True]

GENERATORS: dict[str, Generator] = {
    "all": reduction(ANY),
    "any": reduction(ANY),
    "arange": arange,
    "argmax": along_axis(NUMBER, nullable=True, keepdim=FLAG),
    "argmin": along_axis(NUMBER, nullable=True, keepdim=FLAG),
    "argsort": along_axis(NUMBER, descending=FLAG),
    "broadcast_to": broadcast_to,
    "concat": concat,
    "byte_matmul": byte_matmul,
    "cumulative_prod": scan(2),
    "cumulative_sum": scan(9),
    "elu": unary(FLOAT, alpha=[1.0, 0.2, -3]),
    "expand_dims": expand_dims,
    "flip": flip,
    "full": full,
    "group_norm": group_norm,
    "instance_norm": instance_norm,
    "isclose": isclose,
    "isin": isin,
    "kron": kron,
    "layer_norm": layer_norm,
    "leaky_relu": unary(FLOAT, negative_slope=[0.01, 2, -0.5]),
    "log_loss": log_loss,
    "log_softmax": along_axis(FLOAT, ties=False),
    "logaddexp": logaddexp,
    "matmul": matmul,
    "max": reduction(NUMBER, initial=[None, None, 0.5, -7]),
    "mean": reduction(FLOAT + COMPLEX),
    "mean_all": unary(FLOAT),
    "min": reduction(NUMBER),
    "mv": mv,
    "permute_dims": permute_dims,
    "prod": reduction(ANY, exact=True, dtype=TOTAL_TYPES),
    "put_along_axis": put_along_axis,
    "random_integers": random_integers,
    "random_normal": random_floats,
    "random_uniform": random_floats,
    "reduce_as": reduce_as,
    "relu": unary(FLOAT),
    "repeat_indices": repeat_indices,
    "require": require,
    "reshape": reshape,
    "roll": along_axis(ANY, shift=[0, 1, -1, 3, -10, 2**63 - 1, -(2**63)]),
    "shape": unary(ANY),
    "sigmoid": unary(FLOAT),
    "sign": unary(NUMBER),
    "slice": slice_,
    "slice_scatter": slice_scatter,
    "softmax": along_axis(FLOAT, ties=False),
    "sort": along_axis(NUMBER, descending=FLAG),
    "split_with_num": split_with_num,
    "square": unary(NUMERIC),
    "squared_l2_norm": unary(FLOAT),
    "squeeze": squeeze,
    "stack": stack,
    "stop_gradient": unary(ANY),
    "sum": reduction(ANY, exact=True, dtype=TOTAL_TYPES),
    "swish": unary(FLOAT),
    "take": take,
    "take_along_axis": take_along_axis,
    "tile": tile,
    "topk": along_axis(REAL, k=[0, 1, 1, 2, 3], largest=FLAG),
    "trace": trace,
    "l2_norm": reduction(FLOAT),
    "std": reduction(FLOAT, correction=[0, 0, 1, 1.5]),
    "var": reduction(FLOAT, correction=[0, 0, 1, 1.5]),
    "viterbi_decode": viterbi_decode,
    "warprnnt": warprnnt,
    "warprnnt_grad": warprnnt_grad,
}
