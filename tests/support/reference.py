"""The ops in plain NumPy, float64 inside and slow on purpose: the tests' oracle.

It shares no code with the product. `run` is the entry point.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

HALF = ("float16", "bfloat16")
WIDE = ("float32", "float64")
INDEX = ("int32", "int64")
FLOAT = HALF + WIDE
REAL = FLOAT + INDEX
COMPLEX = ("complex64", "complex128")
NUMBER = (*REAL, "uint8", "uint16", "uint32", "uint64", "int8", "int16")
NUMERIC = NUMBER + COMPLEX
ANY = (*NUMERIC, "bool")


class Refused(Exception):
    """Invalid from dtypes, shapes, attributes or a size-carrying scalar input."""


class BadData(Refused):
    """Invalid only because of tensor contents; shape inference cannot see it."""


class T(NamedTuple):
    dtype: str
    a: np.ndarray  # bfloat16 is held as already rounded float32

    @property
    def shape(self):
        return self.a.shape

    @property
    def ndim(self):
        return self.a.ndim

    @property
    def f(self):
        return self.a.astype(np.complex128 if self.dtype in COMPLEX else np.float64)

    @property
    def work(self):
        """Half types compute in float32, everything else in float64."""
        return self.a.astype(np.float32) if self.dtype in HALF else self.f


def tensor(dtype, data):
    if np.iscomplexobj(data) and dtype in NUMBER:
        data = np.real(data)
    if dtype != "bfloat16":
        return T(dtype, np.array(data).astype(dtype))
    a = np.array(data, np.float32)
    bits = a.reshape(-1).view(np.uint32).astype(np.uint64)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000  # nearest, ties to even
    return T(
        dtype, np.where(np.isnan(a), a, bits.astype(np.uint32).view(np.float32).reshape(a.shape))
    )


OPS = {}


def op(fn):
    OPS[fn.__name__.rstrip("_")] = fn
    return fn


def run(name, inputs, attrs):
    with np.errstate(all="ignore"):
        out = OPS[name](*inputs, **attrs)
    return [out] if isinstance(out, T) else list(out)


def need(ok, why, kind=Refused):
    if not ok:
        raise kind(why)


def typed(allowed, *ts):
    kinds = {t.dtype for t in ts if t is not None}
    need(len(kinds) <= 1, "input dtypes differ")
    need(kinds <= set(allowed), "unsupported dtype")


def axis_of(axis, rank):
    need(-rank <= axis < rank, "axis out of range")
    return axis % rank


def axes_of(axes, rank):
    out = tuple(axis_of(a, rank) for a in axes)
    need(len(set(out)) == len(out), "repeated axis")
    return out


def common(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Refused("shapes do not broadcast") from None


def stretch(a, shape):
    need(a.ndim <= len(shape), "rank is larger than the target's")
    need(
        all(d in (1, t) for d, t in zip(a.shape[::-1], shape[::-1])),
        "does not broadcast to the target shape",
    )
    return np.broadcast_to(a, shape)


def size_from(t, attr, name):
    if t is None:
        return attr
    typed(INDEX, t)
    need(t.ndim <= 1 and t.a.size == 1, f"{name} must hold exactly one element")
    need(t.a.item() >= 0, f"{name} is negative")
    return t.a.item()


def scalar(dtype, v):
    v = float(v) if isinstance(v, str) else v
    if dtype not in (*FLOAT, *COMPLEX, "bool"):
        need(
            math.isfinite(v) and np.iinfo(dtype).min <= int(v) <= np.iinfo(dtype).max,
            "scalar does not fit the dtype",
        )
        return int(v)
    return v


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1 / (1 + e), e / (1 + e))


def logsoft(x, axis=-1):
    z = x - x.max(axis, keepdims=True, initial=-np.inf)
    return z - np.log(np.exp(z).sum(axis, keepdims=True))


def order_key(v):
    if isinstance(v, complex):
        return order_key(v.real), order_key(v.imag)
    return (1, 0) if v != v else (0, v)


@op
def sequence_mask(x, max_len_tensor=None, max_len=-1, out_dtype="int64"):
    typed(WIDE + INDEX, x)
    need(out_dtype in (*NUMBER, "bool"), "unknown out_dtype")
    n = size_from(max_len_tensor, max_len, "max_len_tensor")
    if n < 0:
        need(np.isfinite(x.f).all(), "cannot derive max_len from a non-finite length", BadData)
        n = int(x.a.max(initial=0))
    return tensor(out_dtype, np.arange(n) < x.a[..., None])


@op
def lerp(x, y, weight):
    if not {x.dtype, y.dtype, weight.dtype} <= {*HALF, "float32"}:
        typed(FLOAT, x, y, weight)
    common(x.shape, y.shape, weight.shape)
    return tensor(x.dtype, x.work + weight.work * (y.work - x.work))


@op
def masked_select(x, mask):
    need(mask.dtype == "bool", "mask must be bool")
    s = common(x.shape, mask.shape)
    return tensor(x.dtype, np.broadcast_to(x.a, s).ravel()[np.broadcast_to(mask.a, s).ravel()])


@op
def searchsorted(sorted_sequence, values, out_int32=False, right=False):
    s, v = sorted_sequence, values
    typed(NUMBER, s)
    typed(NUMBER, v)
    need(s.ndim >= 1, "sorted_sequence must have rank >= 1")
    side = "right" if right else "left"
    if s.ndim == 1:
        out = np.searchsorted(s.a, v.a, side)
    else:
        need(s.ndim == v.ndim and s.shape[:-1] == v.shape[:-1], "leading dims differ")
        out = np.zeros(v.shape, np.int64)
        for i in np.ndindex(s.shape[:-1]):
            out[i] = np.searchsorted(s.a[i], v.a[i], side)
    return tensor("int32" if out_int32 else "int64", out)


@op
def expand_as(x, y):
    return tensor(x.dtype, stretch(x.a, y.shape))


@op
def pad(x, paddings, pad_value=0):
    need(len(paddings) == 2 * x.ndim, "paddings must have 2 * rank entries")
    need(all(p >= 0 for p in paddings), "negative padding")
    lo, hi = paddings[::2], paddings[1::2]
    out = np.full(
        [a + d + b for a, d, b in zip(lo, x.shape, hi)], scalar(x.dtype, pad_value), x.a.dtype
    )
    out[tuple(slice(a, a + d) for a, d in zip(lo, x.shape))] = x.a
    return tensor(x.dtype, out)


@op
def split(x, sections, axis=0):
    axis = axis_of(axis, x.ndim)
    need(len(sections) > 0, "sections is empty")
    need(min(sections) >= -1, "negative section")
    need(sections.count(-1) <= 1, "more than one -1 in sections")
    rest = x.shape[axis] - sum(s for s in sections if s >= 0)
    need(rest >= 0 if -1 in sections else rest == 0, "sections do not add up to the dim")
    cuts = np.cumsum([rest if s < 0 else s for s in sections])[:-1]
    return [tensor(x.dtype, p) for p in np.split(x.a, cuts, axis)]


@op
def unbind(input, axis=0):
    return [tensor(input.dtype, p) for p in np.moveaxis(input.a, axis_of(axis, input.ndim), 0)]


def _items(x, axis, dtype):
    need(dtype in INDEX, "dtype must be int32 or int64")
    a, axis = (x.a.reshape(-1), 0) if axis is None else (x.a, axis_of(axis, x.ndim))
    return a, axis, [np.ravel(r) for r in np.moveaxis(a, axis, 0)]


@op
def unique(x, axis=None, dtype="int64"):
    a, axis, rows = _items(x, axis, dtype)
    first, counts, inverse = [], [], [0] * len(rows)
    for i in sorted(range(len(rows)), key=lambda i: [order_key(v) for v in rows[i].tolist()]):
        if not first or not (rows[i] == rows[first[-1]]).all():
            first.append(i)
            counts.append(0)
        counts[-1] += 1
        inverse[i] = len(first) - 1
    return [tensor(x.dtype, a.take(np.array(first, int), axis))] + [
        tensor(dtype, v) for v in (first, inverse, counts)
    ]


@op
def unique_consecutive(x, axis=None, dtype="int64"):
    a, axis, rows = _items(x, axis, dtype)
    new = np.array([i == 0 or not (rows[i] == rows[i - 1]).all() for i in range(len(rows))], bool)
    first = np.flatnonzero(new)
    return [
        tensor(x.dtype, a.take(first, axis)),
        tensor(dtype, np.cumsum(new) - 1),
        tensor(dtype, np.diff(np.append(first, len(rows)))),
    ]


@op
def swiglu(x, y=None):
    typed(FLOAT, x, y)
    if y is None:
        need(x.ndim >= 1 and x.shape[-1] % 2 == 0, "x needs an even last dim")
        a, b = np.split(x.work, 2, -1)
    else:
        need(x.shape == y.shape, "x and y shapes differ")
        a, b = x.work, y.work
    return tensor(x.dtype, a * sigmoid(a) * b)


@op
def sigmoid_cross_entropy_with_logits(
    x, label, pos_weight=None, normalize=False, ignore_index=-100
):
    typed(WIDE, x, label, pos_weight)
    need(x.shape == label.shape, "x and label shapes differ")
    need(pos_weight is None or pos_weight.shape == x.shape, "x and pos_weight shapes differ")
    z, keep = label.f, label.f != ignore_index
    p = 1 if pos_weight is None else pos_weight.f
    out = np.where(keep, p * z * np.logaddexp(0, -x.f) + (1 - z) * np.logaddexp(0, x.f), 0)
    return tensor(x.dtype, out / max(1, keep.sum()) if normalize else out)


@op
def set_value_with_tensor(
    x, values, starts=(), ends=(), steps=(), axes=(), decrease_axes=(), none_axes=()
):
    typed(ANY, x, values)
    need(x.ndim <= 6, "rank above 6")
    steps = steps or [1] * len(axes)
    need(
        len(starts) == len(ends) == len(steps) == len(axes),
        "starts, ends, steps and axes lengths differ",
    )
    need(0 not in steps, "step is 0")
    axes, dropped = axes_of(axes, x.ndim), axes_of(decrease_axes, x.ndim)
    need(set(dropped) <= set(axes), "decrease_axes must be among axes")
    need(all(0 <= a <= x.ndim for a in none_axes), "none_axes out of range")
    index = [slice(None)] * x.ndim
    for a, *s in zip(axes, starts, ends, steps):
        index[a] = slice(*s)
    out = x.a.copy()
    region = out[(*index, ...)]
    need(
        all(region.shape[a] == 1 for a in dropped),
        "a decreased axis must select exactly one element",
    )
    target = []
    for a in range(x.ndim + 1):
        target += [1] * list(none_axes).count(a)
        if a < x.ndim and a not in dropped:
            target.append(region.shape[a])
    v = values.a
    while v.ndim > len(target) and v.shape[0] == 1:
        v = v.reshape(v.shape[1:])
    region[...] = stretch(v, target).reshape(region.shape)
    return T(x.dtype, out)


@op
def set_value(x, values, shape=(), **where):
    need(
        all(d >= 0 for d in shape) and math.prod(shape) == len(values),
        "values does not match shape",
    )
    v = np.array([scalar(x.dtype, e) for e in values], x.a.dtype).reshape(shape)
    return set_value_with_tensor(x, tensor(x.dtype, v), **where)


def _ctc(logits, label, blank):
    """Loss and its derivative for one sequence, by the forward-backward recursion."""
    steps = len(logits)
    if steps == 0:
        return (np.inf if len(label) else 0.0), 0
    lp = logsoft(logits)
    ext = np.full(2 * len(label) + 1, blank)
    ext[1::2] = label

    def sweep(lp, ext):
        al = np.full((steps, len(ext)), -np.inf)
        al[0, :2] = lp[0, ext[:2]]
        for t, s in itertools.product(range(1, steps), range(len(ext))):
            back = 2 if s >= 2 and ext[s] != ext[s - 2] else 1
            al[t, s] = np.logaddexp.reduce(al[t - 1, max(0, s - back) : s + 1]) + lp[t, ext[s]]
        return al

    al, be = sweep(lp, ext), sweep(lp[::-1], ext[::-1])[::-1, ::-1]
    total = np.logaddexp.reduce(al[-1, -2:])
    if total == -np.inf:
        return np.inf, 0
    grad = np.exp(lp)
    for s, c in enumerate(ext):
        grad[:, c] -= np.exp(al[:, s] + be[:, s] - lp[:, c] - total)
    return -total, grad


@op
def warpctc(
    logits,
    label,
    logits_length=None,
    labels_length=None,
    blank=0,
    norm_by_times=False,
    logits_offsets=None,
    label_offsets=None,
):
    typed(WIDE, logits)
    typed(INDEX, label)
    given = [v is not None for v in (logits_length, labels_length, logits_offsets, label_offsets)]
    need(given in ([1, 1, 0, 0], [0, 0, 1, 1]), "give both lengths or both offsets")
    if given[0]:
        typed(INDEX, logits_length)
        typed(INDEX, labels_length)
        need(logits.ndim == 3 and label.ndim == 2, "logits must have rank 3 and label rank 2")
        steps, batch, width = logits.shape
        need(
            label.shape[:1] == logits_length.shape == labels_length.shape == (batch,),
            "batch sizes differ",
        )
        need(0 <= blank < width, "blank out of range")
        need(all(0 <= n <= steps for n in logits_length.a), "logits_length out of range", BadData)
        need(
            all(0 <= n <= label.shape[1] for n in labels_length.a),
            "labels_length out of range",
            BadData,
        )
        seqs = [
            (logits.f[: logits_length.a[b], b], label.a[b, : labels_length.a[b]])
            for b in range(batch)
        ]
    else:
        need(
            logits.ndim >= 2 and label.shape[1:] == (1,),
            "packed logits need rank >= 2 and label shape [S, 1]",
        )
        need(len(logits_offsets) == len(label_offsets) >= 1, "offset lists differ in length")
        for off, t in ((logits_offsets, logits), (label_offsets, label)):
            need(
                off[0] == 0 and off[-1] == t.shape[0] and off == sorted(off),
                "offsets must rise from 0 to the row count",
            )
        width, batch = math.prod(logits.shape[1:]), len(logits_offsets) - 1
        steps = int(np.diff(logits_offsets).max(initial=0))
        need(0 <= blank < width, "blank out of range")
        flat = logits.f.reshape(logits.shape[0], width)
        seqs = [
            (flat[slice(*logits_offsets[b : b + 2])], label.a[slice(*label_offsets[b : b + 2]), 0])
            for b in range(batch)
        ]
    loss, grad = np.zeros((batch, 1)), np.zeros((steps, batch, width))
    for b, (z, y) in enumerate(seqs):
        need(
            all(0 <= c < width and c != blank for c in y), "label is blank or out of range", BadData
        )
        loss[b], grad[: len(z), b] = _ctc(z, y, blank)
    return tensor(logits.dtype, loss), tensor(logits.dtype, grad)


@op
def one_hot(x, num_classes_tensor=None, num_classes=-1):
    typed(INDEX, x)
    n = size_from(num_classes_tensor, num_classes, "num_classes_tensor")
    need(n >= -1, "num_classes below -1")
    if n == -1:
        n = int(x.a.max(initial=-1)) + 1
    need(((x.a >= 0) & (x.a < n)).all(), "class index out of range", BadData)
    return tensor("float32", x.a[..., None] == np.arange(n))


@op
def unpool3d(
    x,
    indices,
    ksize,
    strides=(1, 1, 1),
    paddings=(0, 0, 0),
    output_size=(0, 0, 0),
    data_format="NCDHW",
):
    typed((*WIDE, "int64"), x)
    typed(INDEX, indices)
    need(data_format == "NCDHW", "data_format must be NCDHW")
    need(x.ndim == 5, "x must have rank 5")
    need(x.shape == indices.shape, "x and indices shapes differ")
    need(
        all(len(v) == 3 for v in (ksize, strides, paddings, output_size)),
        "list attributes need 3 entries",
    )
    need(
        min(*ksize, *strides) >= 1 and min(paddings) >= 0, "ksize, strides or paddings out of range"
    )
    size = (
        output_size
        if any(output_size)
        else [(d - 1) * s - 2 * p + k for d, s, p, k in zip(x.shape[2:], strides, paddings, ksize)]
    )
    need(min(size) >= 1, "output dims must be positive")
    need(((indices.a >= 0) & (indices.a < math.prod(size))).all(), "index out of range", BadData)
    out = np.zeros((*x.shape[:2], math.prod(size)), x.a.dtype)
    for i in np.ndindex(x.shape):
        out[i[0], i[1], indices.a[i]] = x.a[i]
    return T(x.dtype, out.reshape(*x.shape[:2], *size))
