"""Ops that reshape, join and cut tensors."""

import math
from collections.abc import Sequence
from typing import Any

from opwire_shapes.lowering.operands import refuse_if
from opwire_shapes.readers.paddle.emitter import (
    Emitter,
    Var,
    constants,
    listed,
    translation,
)


@translation("reshape")
def reshape(g: Emitter, x: Var, shape: Var) -> str:
    return g("Reshape", x, g.ints(shape))


@translation("flatten")
def flatten(g: Emitter, x: Var, *, start_axis: int, stop_axis: int) -> str:
    start, stop = (axis % max(x.rank, 1) for axis in (start_axis, stop_axis))
    joined = g("ReduceProd", g("Shape", x, start=start, end=stop + 1))
    shape = g("Concat", g("Shape", x, end=start), joined, g("Shape", x, start=stop + 1), axis=0)
    return g("Reshape", x, shape, allowzero=1)


@translation("squeeze")
def squeeze(g: Emitter, x: Var, given: Var) -> str:
    axes = {axis % x.rank for axis in constants(given) or range(x.rank) if x.rank}
    # An axis of another size than 1 is left, and the declared rank says if a dynamic one goes.
    dropped = sorted((a for a in axes if abs(x.dims[a]) == 1), key=lambda axis: -x.dims[axis])
    out, count = x.name, x.rank - g.result.rank
    if kept := dropped[count:]:  # Paddle would drop these too, and later ops rely on the rank.
        is_one = g("Equal", g("Gather", g("Shape", x), kept), 1)
        message = "a dynamic dim is 1, which would change the saved rank. Name squeeze's axes."
        [out] = g.catalog("require", 1, x, g("Not", is_one), message=message)
    return g("Squeeze", out, dropped[:count]) if count else out


@translation("unsqueeze")
def unsqueeze(g: Emitter, x: Var, axes: Var) -> str:
    out = x.name
    for axis in constants(axes):  # Each counts in the result of the one before.
        out = g("Unsqueeze", out, [axis])
    return out


@translation("transpose")
def transpose(g: Emitter, x: Var, *, perm: Sequence[int]) -> str:
    return g("Transpose", x, perm=[axis % x.rank for axis in perm])


@translation("expand")
def expand(g: Emitter, x: Var, given: Var) -> str:
    shape = g.ints(given)
    return g("Expand", x, g("Where", g("Less", shape, 0), 1, shape))


@translation("expand_as")
def expand_as(g: Emitter, x: Var, y: Var | None, *, target_shape: Sequence[int]) -> Any:
    return g.catalog("expand_as", 1, x, y) if y else g("Expand", x, target_shape)


@translation("broadcast_tensors")
def broadcast_tensors(g: Emitter, inputs: Sequence[Var]) -> list[list[str]]:
    widest = inputs[0].name
    for each in inputs[1:]:
        widest = g("Expand", widest, g("Shape", each))
    return [[g("Expand", each, g("Shape", widest)) for each in inputs]]


@translation("meshgrid")
def meshgrid(g: Emitter, inputs: Sequence[Var]) -> list[list[str]]:
    shape = g("Concat", *(g("Shape", each) for each in inputs), axis=0)
    lines = (g("Reshape", x, [-1, *[1] * (len(inputs) - 1 - n)]) for n, x in enumerate(inputs))
    return [[g("Expand", line, shape) for line in lines]]


@translation("tile")
def tile(g: Emitter, x: Var, times: Var | Sequence[Var]) -> str:
    count = len(times) if isinstance(times, Sequence) else math.prod(times.dims)
    ones = [1] * (g.result.rank - count)
    return g("Tile", g("Expand", x, [1] * g.result.rank), g("Concat", ones, g.ints(times), axis=0))


@translation("concat")
def concat(g: Emitter, inputs: Sequence[Var], axis: Var) -> str:
    return g("Concat", *inputs, axis=int(constants(axis)[0]))


@translation("stack")
def stack(g: Emitter, inputs: Sequence[Var], *, axis: int) -> str:
    return g("Concat", *(g("Unsqueeze", each, [axis]) for each in inputs), axis=axis)


@translation("split")
def split(g: Emitter, x: Var, sections: Var, given: Var, *, declared: Sequence[Any]) -> list[Any]:
    axis, lengths = int(constants(given)[0]), g.ints(sections)
    if min(listed(sections) or [-1]) < 0:  # One of -1 takes the rest.
        rest = g("Sub", g.dim(x, axis), g("Add", g("ReduceSum", lengths), 1))
        lengths = g("Where", g("Less", lengths, 0), rest, lengths)
    return [g.outputs("Split", len(declared[0]), x, lengths, axis=axis)]


@translation("split_with_num")
def split_with_num(
    g: Emitter, x: Var, axis: Var, *, num: int, declared: Sequence[Any]
) -> list[Any]:
    return [g.catalog("split_with_num", len(declared[0]), x, num=num, axis=int(constants(axis)[0]))]


@translation("unbind", "unstack")
def unbind(g: Emitter, x: Var, *, axis: int, declared: Sequence[Any]) -> list[Any]:
    pieces = g.outputs("Split", count := len(declared[0]), x, [1] * count, axis=axis)
    return [[g("Squeeze", each, [axis]) for each in pieces]]


@translation("pad")
def pad(g: Emitter, x: Var, value: Var, *, paddings: Sequence[int]) -> str:
    return g("Pad", x, [*paddings[::2], *paddings[1::2]], g.scalar(value, x.dtype))


@translation("pad3d")
def pad3d(
    g: Emitter, x: Var, paddings: Var, *, mode: str, pad_value: float, data_format: str
) -> str:
    widths = g("Gather", g.ints(paddings), [4, 2, 0, 5, 3, 1])
    axes = [2, 3, 4] if data_format == "NCDHW" else [1, 2, 3]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return g("Pad", x, widths, g.like(pad_value, x), axes, mode=mode)


@translation("flip")
def flip(g: Emitter, x: Var, *, axis: Sequence[int]) -> Any:
    return g.catalog("flip", 1, x, axis=axis) if axis else x.name


@translation("roll")
def roll(g: Emitter, x: Var, shifts: Var, *, axis: Sequence[int]) -> str:
    out = x.name if axis else g("Reshape", x, [-1])
    for shift, along in zip(constants(shifts), axis or [0]):
        [out] = g.catalog("roll", 1, out, shift=shift, axis=along)
    return out if axis else g("Reshape", out, g("Shape", x), allowzero=1)


@translation("tril", "triu")
def triangle(g: Emitter, x: Var, *, op: str, diagonal: int) -> str:
    return g("Trilu", x, diagonal, upper=int(op == "triu"))


@translation("pixel_shuffle")
def pixel_shuffle(g: Emitter, x: Var, *, upscale_factor: int, data_format: str) -> str:
    refuse_if(data_format != "NCHW", f"in {data_format}")
    return g("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")
