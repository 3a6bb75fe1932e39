"""The oracle for Paddle's products, reductions, norms and lattices."""

import itertools
import math

import numpy as np

from support.reference import (
    ANY,
    COMPLEX,
    FLOAT,
    INDEX,
    NUMBER,
    NUMERIC,
    REAL,
    WIDE,
    BadData,
    T,
    axes_of,
    axis_of,
    common,
    logsoft,
    need,
    op,
    sigmoid,
    split,
    stretch,
    tensor,
    typed,
)


def _exact(t):
    return t.f if t.dtype in FLOAT + COMPLEX else t.a


def _total_type(x, dtype):
    return dtype or (x.dtype if x.dtype in (*FLOAT, *COMPLEX, "uint64") else "int64")


@op
def matmul(x, y, transpose_x=False, transpose_y=False):
    typed(NUMERIC, x, y)
    need(min(x.ndim, y.ndim) >= 1, "inputs must have rank >= 1")
    a, b = (
        _exact(t).swapaxes(-1, -2) if flip and t.ndim > 1 else _exact(t)
        for t, flip in ((x, transpose_x), (y, transpose_y))
    )
    need(a.shape[-1] == b.shape[-min(2, b.ndim)], "inner dims differ")
    common(a.shape[:-2], b.shape[:-2])
    return tensor(x.dtype, a @ b)


@op
def byte_matmul(x, weight):
    typed(["uint8"], x)
    typed(["int8"], weight)
    need(x.ndim >= 1 and weight.ndim == 2, "x must have a dim, and weight two")
    need(x.shape[-1] == weight.shape[1], "inner dims differ")
    return tensor("int32", _exact(x).astype("int64") @ _exact(weight).astype("int64").T)


@op
def mv(x, vec):
    typed(FLOAT, x, vec)
    need((x.ndim, vec.ndim) == (2, 1), "x must have rank 2 and vec rank 1")
    return matmul(x, vec)


@op
def kron(x, y):
    typed(REAL, x, y)
    return tensor(x.dtype, np.kron(_exact(x), _exact(y)))


@op
def trace(x, offset=0, axis1=0, axis2=1):
    typed(REAL, x)
    return tensor(x.dtype, np.trace(_exact(x), offset, *axes_of([axis1, axis2], x.ndim)))


def _reduced(x, axis):
    if x.ndim == 0:
        axes_of(axis, 1)
        return ()
    return axes_of(axis, x.ndim) or tuple(range(x.ndim))


@op
def min_(x, axis=(), keepdim=False):
    typed(NUMBER, x)
    axes = _reduced(x, axis)
    need(all(x.shape[a] for a in axes), "a reduced dim is empty")
    return tensor(x.dtype, x.a.min(axes, keepdims=keepdim))


@op
def sum_(x, axis=(), dtype=None, keepdim=False):
    dtype = _total_type(x, dtype)
    need(dtype in NUMERIC, "unsupported dtype")
    return tensor(dtype, _exact(tensor(dtype, x.a)).sum(_reduced(x, axis), keepdims=keepdim))


@op
def mean(x, axis=(), keepdim=False):
    typed(FLOAT + COMPLEX, x)
    axes = _reduced(x, axis)
    return tensor(
        x.dtype, x.f.sum(axes, keepdims=keepdim) / np.float64(math.prod(x.shape[a] for a in axes))
    )


@op
def mean_all(x):
    return mean(x)


@op
def squeeze(x, axis=()):
    return tensor(x.dtype, x.a.squeeze(tuple(a for a in _reduced(x, axis) if x.shape[a] == 1)))


@op
def stack(*x, axis=0):
    need(len(x) > 0, "no inputs")
    typed(ANY, *x)
    need(len({t.shape for t in x}) == 1, "input shapes differ")
    return tensor(x[0].dtype, np.stack([t.a for t in x], axis_of(axis, x[0].ndim + 1)))


@op
def tile(x, repeat_times=()):
    need(all(r >= 0 for r in repeat_times), "negative repeat")
    return tensor(x.dtype, np.tile(x.a, repeat_times))


@op
def topk(x, k=1, axis=-1, largest=True, sorted=True):
    typed(REAL, x)
    a = np.atleast_1d(x.a)
    axis = axis_of(axis, a.ndim)
    need(0 <= k <= a.shape[axis] and (x.ndim or k == 1), "k out of range")
    if largest:
        idx = a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, kind="stable"), axis)
    else:
        idx = np.argsort(a, axis, kind="stable")
    idx = idx[(slice(None),) * axis + (slice(k),)]
    shape = idx.shape if x.ndim else ()
    return tensor(x.dtype, np.take_along_axis(a, idx, axis).reshape(shape)), tensor(
        "int64", idx.reshape(shape)
    )


@op
def take_along_axis(arr, indices, axis=-1):
    typed(INDEX, indices)
    need(arr.ndim == indices.ndim, "ranks differ")
    axis = axis_of(axis, arr.ndim)
    common(*(s[:axis] + s[axis + 1 :] for s in (arr.shape, indices.shape)))
    need(
        ((indices.a >= -arr.shape[axis]) & (indices.a < arr.shape[axis])).all(),
        "index out of range",
        BadData,
    )
    return tensor(arr.dtype, np.take_along_axis(arr.a, indices.a, axis))


@op
def isclose(x, y, rtol=1e-5, atol=1e-8, equal_nan=False):
    typed(FLOAT, x, y)
    common(x.shape, y.shape)
    return tensor("bool", np.isclose(x.f, y.f, rtol, atol, equal_nan))


@op
def split_with_num(x, num, axis=0):
    n = x.shape[axis_of(axis, x.ndim)]
    need(num >= 1 and n % num == 0, "num must be positive and divide the dim")
    return split(x, [n // num] * num, axis)


@op
def squared_l2_norm(x):
    typed(FLOAT, x)
    return tensor(x.dtype, [(x.f**2).sum()])


@op
def reduce_as(x, target):
    typed(REAL, x, target)
    stretch(target.a, x.shape)
    full = (1,) * (x.ndim - target.ndim) + target.shape
    axes = tuple(a for a, d in enumerate(full) if d == 1)
    return tensor(
        x.dtype if x.dtype in FLOAT else "int64", _exact(x).sum(axes).reshape(target.shape)
    )


@op
def sign(x):
    typed(NUMBER, x)
    return tensor(x.dtype, np.sign(x.a))


@op
def swish(x):
    typed(FLOAT, x)
    return tensor(x.dtype, x.work * sigmoid(x.work))


@op
def elu(x, alpha=1.0):
    typed(FLOAT, x)
    return tensor(x.dtype, np.where(x.f > 0, x.f, alpha * np.expm1(x.f)))


@op
def leaky_relu(x, negative_slope=0.01):
    typed(FLOAT, x)
    return tensor(x.dtype, np.where(x.f > 0, x.f, negative_slope * x.f))


@op
def log_loss(input, label, epsilon=1e-4):
    typed(WIDE, input, label)
    need(
        input.shape == label.shape and input.shape[1:] == (1,), "both inputs must have shape [N, 1]"
    )
    return tensor(
        input.dtype,
        -label.f * np.log(input.f + epsilon) - (1 - label.f) * np.log(1 - input.f + epsilon),
    )


@op
def log_softmax(x, axis=-1):
    typed(FLOAT, x)
    return tensor(
        x.dtype, logsoft(np.atleast_1d(x.f), axis_of(axis, max(1, x.ndim))).reshape(x.shape)
    )


def _norm(x, rows, scale, bias, count, layout, epsilon):
    """Standardise x viewed as `rows` rows, then apply scale and bias of `count` elements."""
    typed(FLOAT, x, scale, bias)
    need(
        all(p is None or p.shape == (count,) for p in (scale, bias)),
        "scale or bias has the wrong shape",
    )
    if x.a.size == 0:
        return x
    a = x.f.reshape(rows, -1)
    a = ((a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + epsilon)).reshape(
        x.shape
    )
    a = a if scale is None else a * scale.f.reshape(layout)
    return tensor(x.dtype, a if bias is None else a + bias.f.reshape(layout))


@op
def layer_norm(x, scale=None, bias=None, epsilon=1e-5, begin_norm_axis=1):
    k = axis_of(begin_norm_axis, x.ndim)
    return _norm(
        x, math.prod(x.shape[:k]), scale, bias, math.prod(x.shape[k:]), x.shape[k:], epsilon
    )


@op
def group_norm(x, scale=None, bias=None, epsilon=1e-5, groups=1, data_format="NCHW"):
    need(x.ndim >= 2, "x must have rank >= 2")
    need(data_format in ("NCHW", "NHWC"), "unknown data_format")
    if data_format == "NHWC":
        out = group_norm(T(x.dtype, np.moveaxis(x.a, -1, 1)), scale, bias, epsilon, groups)
        return T(x.dtype, np.moveaxis(out.a, 1, -1))
    n, c = x.shape[:2]
    need(groups >= 1 and c % groups == 0, "groups must be positive and divide the channels")
    return _norm(x, n * groups, scale, bias, c, (c,) + (1,) * (x.ndim - 2), epsilon)


@op
def instance_norm(x, scale=None, bias=None, epsilon=1e-5):
    need(2 <= x.ndim <= 5, "x must have rank 2 to 5")
    return group_norm(x, scale, bias, epsilon, max(1, x.shape[1]))


@op
def viterbi_decode(potentials, transition_params, lengths, include_bos_eos_tag=True):
    typed(WIDE, potentials, transition_params)
    typed(INDEX, lengths)
    need(potentials.ndim == 3, "potentials must have rank 3")
    batch, steps, tags = potentials.shape
    need(
        transition_params.shape == (tags, tags) and lengths.shape == (batch,),
        "transition_params or lengths has the wrong shape",
    )
    need(tags >= (2 if include_bos_eos_tag else 1), "too few tags")
    need(all(1 <= n <= steps for n in lengths.a), "length out of range", BadData)
    e, tr = potentials.f, transition_params.f
    scores, paths = np.zeros(batch), np.zeros((batch, lengths.a.max(initial=0)), int)
    for b, n in enumerate(lengths.a):

        def score(p, b=b, n=n):
            s = e[b, range(n), p].sum() + sum(tr[i, j] for i, j in itertools.pairwise(p))
            return s + (tr[-1, p[0]] + tr[-2, p[-1]] if include_bos_eos_tag else 0)

        best = max(
            (p[::-1] for p in itertools.product(range(tags), repeat=n)), key=score
        )  # every path
        scores[b], paths[b, :n] = score(best), best
    return tensor(potentials.dtype, scores), tensor("int64", paths)


@op
def warprnnt(input, label, input_lengths, label_lengths, blank=0, fastemit_lambda=0.0):
    typed(WIDE, input)
    for t in (label, input_lengths, label_lengths):
        typed(INDEX, t)
    need(input.ndim == 4, "input must have rank 4")
    batch, steps, slots, width = input.shape
    need(
        label.shape == (batch, slots - 1)
        and input_lengths.shape == label_lengths.shape == (batch,),
        "label or lengths has the wrong shape",
    )
    need(0 <= blank < width, "blank out of range")
    loss = np.zeros(batch)
    for b, (lp, y, n, m) in enumerate(zip(input.f, label.a, input_lengths.a, label_lengths.a)):
        need(1 <= n <= steps and 0 <= m < slots, "length out of range", BadData)
        need(
            all(0 <= c < width and c != blank for c in y[:m]),
            "label is blank or out of range",
            BadData,
        )
        al = np.zeros((n, m + 1))
        for t, u in list(np.ndindex(al.shape))[1:]:
            al[t, u] = np.logaddexp(
                al[t - 1, u] + lp[t - 1, u, blank] if t else -np.inf,
                al[t, u - 1] + lp[t, u - 1, y[u - 1]] if u else -np.inf,
            )
        loss[b] = -(al[-1, -1] + lp[n - 1, m, blank])
    return tensor(input.dtype, loss)


@op
def warprnnt_grad(input, *integers, blank=0, fastemit_lambda=0.0):
    """By central differences."""
    loss = warprnnt(input, *integers, blank).f
    scores, grad = input.f, np.zeros(input.shape)
    for index in np.ndindex(input.shape[1:]):
        step = np.zeros(input.shape)
        step[:, *index] = 1e-5
        up, down = (warprnnt(T("float64", scores + s), *integers, blank).a for s in (step, -step))
        grad[:, *index] = (up - down) / 2e-5 * (1 if index[-1] == blank else 1 + fastemit_lambda)
    grad[loss == np.inf] = 0
    return tensor(input.dtype, grad)
