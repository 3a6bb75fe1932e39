"""Seeded random calls of every op with a reference. Most are valid, and some just miss."""

import math
import random

import numpy as np

from opwire_ops.dtypes import ANY, FLOAT, INDEX, NUMPY, REAL, WIDE

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan]


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def size(self):
        return self.choices([0, 1, 2, 3, 4, 5, 8], [1, 4, 5, 5, 3, 2, 2])[0]

    def shape(self, least=0, most=3):
        return [self.size() for _ in range(self.randint(least, most))]

    def nearly(self, shape):
        """`shape`, but now and then with one dim or the rank wrong."""
        shape = list(shape)
        if self.chance(0.03):
            shape.insert(0, self.size())
        elif shape and self.chance(0.06):
            shape[self.randrange(len(shape))] = self.size()
        return shape

    def stretchable(self, shape):
        kept = shape[self.randint(0, len(shape)) :] if self.chance(0.4) else shape
        return self.nearly(1 if self.chance(0.25) else size for size in kept)

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank and self.chance(0.95) else rank

    def integers(self, shape, low, high, dtype=None):
        values = [self.randint(low, max(low, high)) for _ in range(math.prod(shape))]
        return np.array(values).astype(NUMPY[dtype or self.choice(INDEX)]).reshape(shape)

    def array(self, shape, dtype, ties=False):
        if dtype not in FLOAT:
            limits = np.iinfo("uint8" if dtype == "bool" else dtype)
            pool = [0, 1, 0, 2] + [limits.min, limits.max, limits.max - 1] * self.chance(0.4)
            values = [self.choice(pool) for _ in range(math.prod(shape))]
            return np.array(values, "int64").astype(dtype).reshape(shape)
        special = 0.2 * self.chance(0.4)
        usual = (lambda: self.randint(-2, 2) / 2) if ties else (lambda: self.gauss(0, 3))
        values = [
            self.choice(SPECIAL) if self.chance(special) else usual()
            for _ in range(math.prod(shape))
        ]
        return np.array(values).astype(NUMPY[dtype]).reshape(shape)

    def scalar(self):
        return self.choice([0, 1, True, -2.7, 100, 0.1, 2**53 + 1 if self.chance(0.3) else 3])

    def size_tensor(self):
        return (
            self.integers(self.choice([[], [1]]), -self.chance(0.1), 6)
            if self.chance(0.3)
            else None
        )


def sequence_mask(draw):
    x = draw.array(draw.shape(), draw.choice(WIDE))
    if draw.chance(0.6):
        x = draw.integers(x.shape, -2, 9)
    attrs = {"max_len": draw.choice([-1, -1, -5, 0, 3, 16]), "out_dtype": draw.choice(ANY)}
    return [x, draw.size_tensor()], attrs


def one_hot(draw):
    x = draw.integers(draw.shape(), -draw.chance(0.05), 3)
    return [x, draw.size_tensor()], {"num_classes": draw.choice([-1, -1, 3, 4, 4, 9])}


def lerp(draw):
    shape, dtype = draw.shape(), draw.choice(FLOAT)
    dtypes = [dtype, dtype, dtype if draw.chance(0.8) else draw.choice(FLOAT)]
    return [draw.array(draw.stretchable(shape), each) for each in dtypes], {}


def masked_select(draw):
    shape = draw.shape()
    return [draw.array(draw.stretchable(shape), each) for each in (draw.choice(ANY), "bool")], {}


def searchsorted(draw):
    shape, dtype = draw.shape(1), draw.choice(REAL)
    sequence = draw.array(shape, dtype, ties=True)
    sequence = np.sort(sequence.astype("float64" if dtype in FLOAT else dtype)).astype(NUMPY[dtype])
    sought = draw.nearly([*shape[:-1], draw.size()]) if len(shape) > 1 else draw.shape()
    values = draw.array(sought, dtype if draw.chance(0.6) else draw.choice(REAL), ties=True)
    return [sequence, values], {"right": draw.chance(0.5), "out_int32": draw.chance(0.3)}


def expand_as(draw):
    shape = draw.shape()
    return [draw.array(s, draw.choice(ANY)) for s in (draw.stretchable(shape), shape)], {}


def pad(draw):
    x = draw.array(draw.shape(), draw.choice(ANY))
    paddings = [draw.randint(-draw.chance(0.05), 2) for _ in range(2 * x.ndim)]
    return [x], {"paddings": paddings, "pad_value": draw.scalar()}


def split(draw):
    x = draw.array(draw.shape(1), draw.choice(ANY))
    axis = draw.axis(x.ndim)
    size = draw.nearly([x.shape[axis % x.ndim]])[0]
    cuts = sorted(draw.randint(0, size) for _ in range(draw.randint(0, 3)))
    sections = np.diff([0, *cuts, size]).tolist()
    if draw.chance(0.4):
        sections[draw.randrange(len(sections))] = -1
    return [x], {"sections": sections, "axis": axis}


def unbind(draw):
    x = draw.array(draw.shape(1), draw.choice(ANY))
    return [x], {"axis": draw.axis(x.ndim)}


def unique(draw):
    x = draw.array(draw.shape(), draw.choice(REAL), ties=True)
    axis = draw.axis(x.ndim) if draw.chance(0.5) else None
    return [x], {"axis": axis, "dtype": draw.choice(INDEX)}


def swiglu(draw):
    shape, dtype = draw.shape(), draw.choice(FLOAT)
    if draw.chance(0.5):
        return [draw.array(shape, dtype), draw.array(draw.nearly(shape), dtype)], {}
    return [draw.array(draw.nearly([*shape[:2], 2 * draw.size()]), dtype)], {}


def sigmoid_loss(draw):
    shape, dtype = draw.shape(), draw.choice(WIDE)
    label = draw.integers(draw.nearly(shape), 0, 4, dtype) / np.array(4, dtype)
    weight = draw.integers(draw.nearly(shape), 1, 3, dtype) if draw.chance(0.5) else None
    attrs = {"normalize": draw.chance(0.4), "ignore_index": draw.choice([-100, 0, 1])}
    return [draw.array(shape, dtype), np.asarray(label), weight], attrs


def _region(draw, shape):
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


def set_value_with_tensor(draw):
    x = draw.array(draw.shape(), draw.choice(ANY))
    attrs, shape = _region(draw, x.shape)
    return [x, draw.array(shape, x.dtype.name)], attrs


def set_value(draw):
    x = draw.array(draw.shape(), draw.choice(ANY))
    attrs, shape = _region(draw, x.shape)
    values = [
        draw.choice([draw.randint(0, 99), draw.random() * 9]) for _ in range(math.prod(shape))
    ]
    return [x], {**attrs, "shape": shape, "values": values}


def warpctc(draw):
    steps, batch, width, classes = (
        2 * draw.size(),
        draw.size(),
        draw.randint(0, 4),
        draw.randint(2, 5),
    )
    blank, dtype = draw.randrange(classes), draw.choice(WIDE)
    frames, lengths = draw.integers([batch], 0, steps), draw.integers([batch], 0, width)
    padded = draw.chance(0.6)
    shape = [steps, batch, classes] if padded else [int(frames.sum()), classes]
    logits = draw.integers(shape, -400, 400, dtype) / np.array(draw.choice([100, 5]), dtype)
    label = draw.integers([batch, width] if padded else [int(lengths.sum()), 1], 0, classes - 2)
    label += (label >= blank) & draw.chance(0.95)
    if not padded:
        offsets = ([0, *np.cumsum(each).tolist()] for each in (frames, lengths))
        attrs = dict(zip(("logits_offsets", "label_offsets"), offsets))
        return [logits, label], {"blank": blank, **attrs}
    frames += draw.chance(0.05)
    logits[np.arange(steps)[:, None] >= frames] = math.nan
    label[np.arange(width) >= lengths[:, None]] = -7
    frames = np.resize(frames, draw.nearly([batch]))
    return [logits, label, frames, lengths], {"blank": blank}


def unpool3d(draw):
    shape = [min(draw.size(), 3) for _ in range(5)]
    attrs = {
        "ksize": [draw.randint(1, 3) for _ in range(3)],
        "strides": [draw.randint(1, 2) for _ in range(3)],
        "paddings": [int(draw.chance(0.1)) for _ in range(3)],
        "output_size": [2, 3, 2] if draw.chance(0.4) else [0, 0, 0],
    }
    indices = draw.integers(draw.nearly(shape), -draw.chance(0.05), draw.choice([1, 5, 11, 12]))
    return [draw.array(shape, draw.choice([*WIDE, "int64"])), indices], attrs


def sum_(draw):
    x = draw.integers(draw.shape(), 0, 9, draw.choice(ANY))
    axes = [draw.axis(max(x.ndim, 1)) for _ in range(draw.choice([0, 1, 1, 2]))]
    return [x], {"axis": axes, "keepdim": draw.chance(0.5), "dtype": draw.choice([None, *REAL])}


GENERATORS = {
    "expand_as": expand_as,
    "lerp": lerp,
    "masked_select": masked_select,
    "one_hot": one_hot,
    "pad": pad,
    "searchsorted": searchsorted,
    "sequence_mask": sequence_mask,
    "set_value": set_value,
    "set_value_with_tensor": set_value_with_tensor,
    "sigmoid_cross_entropy_with_logits": sigmoid_loss,
    "split": split,
    "sum": sum_,
    "swiglu": swiglu,
    "unbind": unbind,
    "unique": unique,
    "unique_consecutive": unique,
    "unpool3d": unpool3d,
    "warpctc": warpctc,
}


def random_calls(op, count):
    """The inputs and attributes of `count` calls, the same on every run."""
    for seed in range(count):
        yield GENERATORS[op](Draw(f"{op}/{seed}"))
