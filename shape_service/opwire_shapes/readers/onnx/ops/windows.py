"""Convolutions and pools: ops that slide a window."""

from collections.abc import Sequence
from dataclasses import dataclass

from opwire_ops import dtypes
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, at_least, equal, maximum, minimum
from opwire_ops.symbolic.dims import product
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import on_axis, ops, refuse_if, sizes
from opwire_shapes.readers.onnx.registry import NONE, Lowered, Node, Result, lowering, rule

Ints = Sequence[int]


@dataclass(frozen=True)
class _Window:
    """One axis of a sliding window. `reach` is its extent, with dilation."""

    reach: Dim
    stride: int
    before: int
    after: int

    def room(self, size: Dim) -> Dim:
        return size + self.before + self.after - self.reach


def _per_axis(ctx: Context, given: Ints, count: int, least: int, name: str) -> Ints:
    given = given or [least] * count
    is_valid = len(given) == count and min(given, default=least) >= least
    ctx.require_attr(is_valid, f"{name} must have {count} entries of at least {least}", given)
    return given


def _windows(
    ctx: Context,
    kernel: Sequence[Dim],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "NOTSET",
) -> list[_Window]:
    count = len(kernel)
    is_known = auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    ctx.require_attr(is_known, "auto_pad must be one of ONNX's four", auto_pad)
    pads = _per_axis(ctx, () if auto_pad == "VALID" else pads, 2 * count, 0, "pads")
    strides = _per_axis(ctx, strides, count, 1, "strides")
    dilations = _per_axis(ctx, dilations, count, 1, "dilations")
    for size in kernel:
        ctx.require(at_least(size, 1), "the window must not be empty")
    return [
        _Window((size - 1) * dilation + 1, *rest)
        for size, dilation, *rest in zip(kernel, dilations, strides, pads, pads[count:])
    ]


def _ranked(ctx: Context, x: Spec, rank: int) -> Spec:
    """`x`, checked against or given the `rank` that another input or an attribute implies."""
    if x.dims is None:
        return Spec.of([ctx.fresh(f"axis {n} of the input") for n in range(rank)], x.dtype)
    ctx.require(x.rank == rank >= 3, f"the input must be [N, C, ...], with {rank} dims")
    return x


def _positions(ctx: Context, size: Dim, window: _Window, auto_pad: str) -> Dim:
    if auto_pad.startswith("SAME"):
        return (size + window.stride - 1) // window.stride
    room = window.room(size)
    requirement = f"a window of {window.reach} must fit in the padded size {room + window.reach}"
    ctx.require(at_least(room, 0), requirement, sizes=(size, window.reach))
    return room // window.stride + 1


@rule("Conv", "ConvInteger", "DeformConv", "QLinearConv", ranked=NONE)
def conv(
    ctx: Context,
    x: Spec,
    *others: Spec | None,
    op: str,
    auto_pad: str = "NOTSET",
    group: int = 1,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Result:
    w = others[2 if op == "QLinearConv" else 0]
    if w is None or w.dims is None:
        raise CannotInfer("the rank of the weights is unknown.")
    n, channels, *sizes = _ranked(ctx, x, max(w.rank, 3)).shape
    ctx.require(w.rank >= 3, "the weights must be [M, C / group, ...]")
    ctx.equal(channels, w.dims[1] * group, f"the input must have {w.dims[1] * group} channels")
    if op == "Conv" and len(others) > 1 and (bias := others[1]) and bias.dims is not None:
        ctx.same_shape(bias.dims, w.dims[:1], "the bias must have one entry for each filter")
    windows = _windows(ctx, w.dims[2:], strides, dilations, pads, auto_pad)
    return n, w.dims[0], *(_positions(ctx, *each, auto_pad) for each in zip(sizes, windows))


def _padding(
    lengths: Sequence[Dim],
    kernel: Sequence[Dim],
    auto_pad: str,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
) -> list[Dim]:
    """The catalog's padding: before and after, for one axis after another."""
    count, ones = len(kernel), [1] * len(kernel)
    if not auto_pad.startswith("SAME"):
        pads = pads if pads and auto_pad != "VALID" else [0] * (2 * count)
        return [width for pair in zip(pads, pads[count:]) for width in pair]
    widths: list[Dim] = []
    for length, size, stride, dilation in zip(lengths, kernel, strides or ones, dilations or ones):
        both = maximum(0, (size - 1) * dilation - (length - 1) % stride)
        widths += _halves(both, auto_pad)
    return widths


def _halves(both: Dim, auto_pad: str) -> list[Dim]:
    halves = [both // 2, both - both // 2]
    return halves if auto_pad == "SAME_UPPER" else halves[::-1]


def convolved(
    x: Value,
    w: Value,
    bias: Value | None,
    auto_pad: str,
    group: int,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
) -> Value:
    refuse_if(w.rank > 5, "over more than three axes")
    padding = _padding(x.shape[2:], w.shape[2:], auto_pad, strides, dilations, pads)
    window = {"stride": strides or [1], "dilation": dilations or [1], "padding": padding}
    return ops.conv(x, w, bias, groups=group, **window)


@lowering("Conv")
def lower_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Lowered:
    return convolved(x, w, bias, auto_pad, group, strides, dilations, pads)


@rule("ConvTranspose", ranked=NONE)
def conv_transpose(
    ctx: Context,
    x: Spec,
    w: Spec,
    bias: Spec | None = None,
    *,
    auto_pad: str,
    group: int,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Result:
    if w.dims is None:
        raise CannotInfer("the rank of the weights is unknown.")
    n, channels, *sizes = _ranked(ctx, x, max(w.rank, 3)).shape
    ctx.require(w.rank >= 3, "the weights must be [C, M / group, ...]")
    ctx.require_attr(group >= 1, "group must be positive", group)
    ctx.equal(channels, w.dims[0], f"the input must have {w.dims[0]} channels")
    windows = _windows(ctx, w.dims[2:], strides, dilations, pads, auto_pad)
    extra = _per_axis(ctx, output_padding, len(sizes), 0, "output_padding")
    out: Sequence[Dim]
    if output_shape:
        out = _per_axis(ctx, output_shape[-len(sizes) :], len(sizes), 0, "output_shape")
    elif auto_pad.startswith("SAME"):
        # The padding only ever takes away.
        out = [
            (size - 1) * each.stride + minimum(each.stride, each.reach + more)
            for size, each, more in zip(sizes, windows, extra)
        ]
    else:
        out = [
            _input_size(ctx, size, each, more) for size, each, more in zip(sizes, windows, extra)
        ]
    return n, w.dims[1] * group, *out


@lowering("ConvTranspose")
def lower_conv_transpose(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    output_padding: Sequence[Dim] = (),
    output_shape: Ints = (),
) -> Lowered:
    count = x.rank - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    extra = list(output_padding or [0] * count)
    padding = _padding(
        x.shape[2:], w.shape[2:], "NOTSET", (), (), () if auto_pad == "VALID" else pads
    )
    for axis in range(count if output_shape or auto_pad.startswith("SAME") else 0):
        length, reach = x.shape[2 + axis], (w.shape[2 + axis] - 1) * dilations[axis] + 1
        wanted = output_shape[axis - count] if output_shape else length * strides[axis]
        surplus = (length - 1) * strides[axis] + reach + extra[axis] - wanted
        padding[2 * axis : 2 * axis + 2] = _halves(maximum(0, surplus), auto_pad)
        extra[axis] += maximum(0, -surplus) if output_shape else 0
    window = {"stride": strides, "dilation": dilations, "padding": padding}
    return ops.conv_transpose(x, w, bias, groups=group, output_padding=extra, **window)


def _input_size(ctx: Context, size: Dim, window: _Window, extra: int = 0) -> Dim:
    """The input size in which the window has `size` positions, for transposed ops."""
    out = (size - 1) * window.stride + window.reach + extra - window.before - window.after
    ctx.require(at_least(out, 0), "the padding must not take more than there is", sizes=(size,))
    return out


@rule("AveragePool", "LpPool", "MaxPool", ranked=NONE)
def pool(
    ctx: Context,
    x: Spec,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    ceil_mode: int = 0,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Result:
    n, channels, *sizes = _ranked(ctx, x, max(len(kernel_shape) + 2, 3)).shape
    ctx.require_attr(bool(kernel_shape), "kernel_shape must have entries", kernel_shape)
    pairs = zip(sizes, _windows(ctx, kernel_shape, strides, dilations, pads, auto_pad))
    if auto_pad.startswith("SAME"):
        if ctx.solver.is_unconditional and max(dilations, default=1) > 1:
            # ONNX Runtime pads as if there were no dilation, and the specification does not.
            return n, channels, *(ctx.fresh("the number of windows") for _ in sizes)
        return n, channels, *(_positions(ctx, *each, auto_pad) for each in pairs)
    return n, channels, *(_pooled(ctx, size, each, bool(ceil_mode)) for size, each in pairs)


def _pooled(ctx: Context, size: Dim, window: _Window, rounds_up: bool) -> Dim:
    room, stride = window.room(size), window.stride
    room += (stride - 1) * rounds_up
    if not ctx.assume(at_least(room, 0), "the window fits in the padded input"):
        # Runtimes differ here, and some give a result.
        return ctx.fresh("the number of windows", upper=maximum(1, room // stride + 1))
    if not rounds_up:
        return room // stride + 1
    # A last window that would start in the padding after the input is left out.
    count = room // stride
    return maximum(count, minimum(count + 1, (size + window.before + stride - 1) // stride))


@lowering("AveragePool", "LpPool", "MaxPool")
def lower_pool(
    node: Node,
    x: Value,
    *,
    op: str,
    kernel_shape: Ints,
    auto_pad: str,
    ceil_mode: int = 0,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    count_include_pad: int = 0,
    storage_order: int = 0,
    p: float = 2,
) -> Lowered:
    refuse_if(x.rank > 5, "over more than three axes")
    window = {
        "kernel_size": kernel_shape,
        "stride": strides or [1],
        "dilation": dilations or [1],
        "padding": _padding(x.shape[2:], kernel_shape, auto_pad, strides, dilations, pads),
        "ceil_mode": bool(ceil_mode) and not auto_pad.startswith("SAME"),
    }
    if op == "AveragePool":
        is_disputed = ceil_mode and count_include_pad and max(dilations, default=1) > 1
        refuse_if(is_disputed, "with dilations, ceil_mode and count_include_pad together")
        return ops.avg_pool(x, count_include_pad=bool(count_include_pad), **window)
    if op == "LpPool":
        return ops.pow(ops.avg_pool(ops.pow(ops.abs(x.widened()), p), divisor=1, **window), 1 / p)
    x = x if x.dtype in dtypes.FLOAT else x.astype("float32")
    if not any(node.wanted[1:]):
        return ops.max_pool(x, **window)
    out, places = ops.max_pool_with_index.outputs(x, **window)
    if storage_order:  # Each plane is counted with its first axis fastest.
        by_column = node.builder.arange(product(x.shape[2:])).reshape(x.shape[:1:-1])
        places = ops.take(
            by_column.permute(range(x.rank - 3, -1, -1)).reshape([by_column.spec.count]), places
        )
    planes = node.builder.arange(product(x.shape[:2])).reshape((*x.shape[:2], *[1] * (x.rank - 2)))
    return [out, places + planes * product(x.shape[2:])]


@rule("MaxUnpool")
def max_unpool(
    ctx: Context,
    x: Spec,
    indices: Spec,
    output_shape: Spec | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
) -> Result:
    if output_shape:
        ctx.equal(output_shape.count, x.rank, "output_shape must have one entry for each axis")
        return ctx.shape_from(output_shape, "output_shape")
    n, channels, *sizes = _ranked(ctx, x, len(kernel_shape) + 2).shape
    windows = _windows(ctx, kernel_shape, strides, (), pads)
    return n, channels, *(_input_size(ctx, size, each) for size, each in zip(sizes, windows))


@lowering("MaxUnpool")
def lower_max_unpool(
    node: Node, x: Tensor, indices: Tensor, output_shape: Tensor | None = None
) -> Lowered:
    shape, count = sizes(output_shape) if output_shape else node.shape, x.spec.count
    zeros = node.builder.full([product(shape)], 0, x.dtype)
    return ops.put_along_axis(zeros, indices.reshape([count]), x.reshape([count])).reshape(shape)


@rule("Col2Im")
def col_to_im(ctx: Context, x: Spec, image_shape: Spec, block_shape: Spec) -> Result:
    ctx.require(x.rank == 3, "the input must be [N, C * block, L]")
    block = product(ctx.shape_from(block_shape, "block_shape"))
    ctx.require(at_least(block, 1), "the block must not be empty")
    channels = ctx.quotient(x.shape[1], block)
    ctx.require(
        equal(channels * block, x.shape[1]),
        "the block must divide axis 1",
        sizes=(x.shape[1], block),
    )
    return x.shape[0], channels, *ctx.shape_from(image_shape, "image_shape")


@lowering("Col2Im", widens=True)
def lower_col_to_im(
    node: Node,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Lowered:
    image, block, builder = sizes(image_shape), sizes(block_shape), node.builder
    count, ones = len(image), [1] * len(image)
    padding = _padding(image, block, "NOTSET", (), (), pads)
    padded = [size + padding[2 * n] + padding[2 * n + 1] for n, size in enumerate(image)]
    places = builder.full((), 0, "int64")
    for axis, (stride, dilation) in enumerate(zip(strides or ones, dilations or ones)):
        windows = (padded[axis] - (block[axis] - 1) * dilation - 1) // stride + 1
        within = on_axis(builder.arange(block[axis]), axis, 2 * count) * dilation
        starts = on_axis(builder.arange(windows), count + axis, 2 * count) * stride
        places = places * padded[axis] + within + starts
    planes, terms = (x.shape[0], x.shape[1] // product(block)), places.spec.count
    zeros = builder.full((*planes, product(padded)), 0, x.dtype)
    sums = ops.put_along_axis(
        zeros, places.reshape((1, 1, terms)), x.reshape((*planes, terms)), reduce="add"
    )
    ends = [start + size for start, size in zip(padding[::2], image)]
    return ops.slice(
        sums.reshape((*planes, *padded)), axes=range(2, 2 + count), starts=padding[::2], ends=ends
    )


@rule("CausalConvWithState")
def causal_conv(ctx: Context, x: Spec, w: Spec, *_: Spec | None, dilation: int = 1) -> Result:
    ctx.require(x.rank == w.rank == 3, "the input must be [N, C, L], and the weights [C, 1, k]")
    [window] = _windows(ctx, w.shape[2:], (), (dilation,), ())
    return [x.shape, (*x.shape[:2], window.reach - 1)]
