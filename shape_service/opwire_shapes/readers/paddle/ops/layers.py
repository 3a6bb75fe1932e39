"""The layers of neural networks, and their losses."""

from collections.abc import Sequence
from typing import Any

from opwire_shapes.lowering.operands import refuse_if
from opwire_shapes.readers.paddle.emitter import (
    Emitter,
    Operand,
    Var,
    constants,
    translation,
)


def _channels_first(g: Emitter, x: Var, data_format: str) -> str:
    is_last = data_format.endswith("C") and x.rank > 2
    return g("Transpose", x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]) if is_last else x.name


def _as_given(g: Emitter, out: str, x: Var, data_format: str) -> str:
    is_last = data_format.endswith("C") and x.rank > 2
    return g("Transpose", out, perm=[0, *range(2, x.rank), 1]) if is_last else out


def _padding(paddings: Sequence[int], algorithm: str, count: int) -> dict[str, Any]:
    if algorithm != "EXPLICIT":
        return {"auto_pad": "SAME_UPPER" if algorithm == "SAME" else algorithm}
    return {
        "pads": [*paddings] * 2 if len(paddings) == count else [*paddings[::2], *paddings[1::2]]
    }


@translation(
    *(
        f"{kind}{rank}d{end}"
        for kind in ("conv", "depthwise_conv")
        for rank in "23"
        for end in ("", "_transpose")
    )
)
def conv(
    g: Emitter,
    x: Var,
    w: Var,
    given: Var | None = None,
    *,
    op: str,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: str,
    dilations: Sequence[int],
    groups: int,
    data_format: str,
    output_padding: Sequence[int] = (),
    output_size: Sequence[int] = (),
) -> str:
    window = _padding(paddings, padding_algorithm, x.rank - 2) | {
        "strides": strides,
        "group": groups,
    }
    window["dilations"] = None if padding_algorithm == "SAME" else dilations
    source = _channels_first(g, x, data_format)
    if not op.endswith("transpose"):
        return _as_given(g, g("Conv", source, w, **window), x, data_format)
    refuse_if(padding_algorithm == "SAME", "with SAME padding")
    if not (wanted := constants(given) if given else output_size):
        out = g("ConvTranspose", source, w, output_padding=[*output_padding], **window)
    else:  # It is at most a stride longer than the size with no output padding.
        out = g("ConvTranspose", source, w, output_padding=[n - 1 for n in strides], **window)
        out = g("Slice", out, [0] * len(wanted), wanted, range(2, x.rank))
    return _as_given(g, out, x, data_format)


@translation("pool2d", "pool3d")
def pool(
    g: Emitter,
    x: Var,
    given: Var | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    exclusive: bool,
    data_format: str,
    pooling_type: str,
    global_pooling: bool,
    adaptive: bool,
    padding_algorithm: str,
    kernel_size: Sequence[int] = (),
) -> str:
    kernel, source = constants(given) if given else kernel_size, _channels_first(g, x, data_format)
    name = {"max": "MaxPool", "avg": "AveragePool"}[pooling_type]
    if global_pooling or (adaptive and set(kernel) == {1}):
        out = g(f"Global{name}", source)
    elif adaptive:
        [out] = g.catalog(f"adaptive_{pooling_type}_pool", 1, source, output_size=kernel)
    else:
        window = _padding(paddings, padding_algorithm, x.rank - 2)
        # Paddle counts as much padding after the input as there is before it.
        pads = window.get("pads", [0, padding_algorithm == "SAME"])
        is_uneven = pads[: len(pads) // 2] != pads[len(pads) // 2 :]
        refuse_if(
            is_uneven and pooling_type == "avg" and not exclusive, "that counts uneven padding"
        )
        window["count_include_pad"] = int(not exclusive) if pooling_type == "avg" else None
        out = g(
            name, source, kernel_shape=kernel, strides=strides, ceil_mode=int(ceil_mode), **window
        )
    return _as_given(g, out, x, data_format)


@translation("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    g: Emitter,
    x: Var,
    *,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool = False,
    dilations: Sequence[int] = (1,),
) -> list[str]:
    window: dict[str, Any] = {
        "stride": strides,
        "padding": paddings,
        "dilation": dilations,
        "ceil_mode": ceil_mode,
    }
    if global_pooling or adaptive:
        kernel_size, window = [1] if global_pooling else kernel_size, {"adaptive": True}
    out, places = g.catalog("max_pool_with_index", 2, x, kernel_size=kernel_size, **window)
    return [out, g.cast(places, "int32")]


@translation("unpool3d")
def unpool(
    g: Emitter,
    x: Var,
    indices: Var,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    output_size: Sequence[int],
    data_format: str,
) -> list[str]:
    # Paddle computes the size from dynamic dims of -1, and saves the result.
    size = output_size if min(output_size) > 0 else [0] * 3
    window = {"ksize": ksize, "strides": strides, "paddings": paddings, "output_size": size}
    return g.catalog("unpool3d", 1, x, indices, data_format=data_format, **window)


@translation(
    *(f"{kind}_interp" for kind in ("nearest", "linear", "bilinear", "trilinear", "bicubic"))
)
def interpolate(
    g: Emitter,
    x: Var,
    out_size: Var | None,
    sizes: Sequence[Var] | None,
    factors: Var | None,
    *,
    op: str,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: Sequence[float],
    align_corners: bool,
    align_mode: int,
) -> str:
    source, count = _channels_first(g, x, data_format), x.rank - 2
    mode = {"nearest_interp": "nearest", "bicubic_interp": "cubic"}.get(op, "linear")
    is_centred = mode == "cubic" or (mode == "linear" and not align_mode)
    how = "align_corners" if align_corners else "pytorch_half_pixel" if is_centred else "asymmetric"
    scales: Operand = None
    wanted: Operand = [out_d, out_h, out_w][-count:]
    if given := sizes or out_size:
        wanted = g.ints(given)
    elif factors or scale:
        each = g.cast(factors, "float32") if factors else g.constant(scale, "float32")
        scales, wanted = g("Expand", each, [count]), None
        if align_corners:  # Only the sizes count then.
            lengths = g.cast(g("Shape", source, start=2), "float32")
            scales, wanted = None, g.cast(g("Mul", lengths, scales), "int64")
    attrs = {"coordinate_transformation_mode": how, "axes": [*range(2, x.rank)]}
    rounding = "round_prefer_ceil" if align_corners else "floor"
    out = g("Resize", source, None, scales, wanted, mode=mode, nearest_mode=rounding, **attrs)
    return _as_given(g, out, x, data_format)


@translation("grid_sample")
def grid_sample(
    g: Emitter, x: Var, grid: Var, *, mode: str, padding_mode: str, align_corners: bool
) -> str:
    mode = mode.removeprefix("bi")
    return g(
        "GridSample",
        x,
        grid,
        mode=mode,
        padding_mode=padding_mode,
        align_corners=int(align_corners),
    )


@translation("matmul", "bmm")
def matmul(
    g: Emitter, x: Var, y: Var, *, transpose_x: bool = False, transpose_y: bool = False
) -> list[str]:
    return g.catalog("matmul", 1, x, y, transpose_x=transpose_x, transpose_y=transpose_y)


@translation("linear_v2")
def linear(g: Emitter, x: Var, w: Var, bias: Var, *, transpose_weight: bool = False) -> str:
    return g("Add", *matmul(g, x, w, transpose_y=transpose_weight), bias)


@translation("einsum")
def einsum(g: Emitter, inputs: Sequence[Var], *, equation: str) -> str:
    return g("Einsum", *inputs, equation=equation)


@translation("softmax", "log_softmax")
def softmax(g: Emitter, x: Var, *, op: str, axis: int) -> str:
    return g("Softmax" if op == "softmax" else "LogSoftmax", x, axis=axis)


@translation("prelu")
def prelu(g: Emitter, x: Var, slope: Var, *, data_format: str, mode: str) -> str:
    trailing = 0 if data_format.endswith("C") else max(x.rank - 2, 0)
    return g("PRelu", x, g("Reshape", slope, [-1] + [1] * trailing) if mode == "channel" else slope)


@translation("dropout")
def dropout(g: Emitter, x: Var, seed: Var | None, share: Var, *, is_test: bool, mode: str) -> str:
    refuse_if(not is_test, "in training mode (call eval() before paddle.jit.save)")
    if mode == "upscale_in_train":
        return x.name
    return g("Mul", x, g("Sub", g.like(1, x), g.scalar(share, x.dtype)))


@translation("batch_norm")
def batch_norm(
    g: Emitter,
    x: Var,
    mean: Var,
    variance: Var,
    scale: Var | None,
    bias: Var | None,
    *,
    is_test: bool,
    use_global_stats: bool,
    trainable_statistics: bool,
    epsilon: float,
    data_format: str,
) -> str:
    is_fixed = use_global_stats or (is_test and not trainable_statistics)
    refuse_if(not is_fixed, "in training mode (call eval() before paddle.jit.save)")
    given = ((scale, 1), (bias, 0))
    affine = [each or g("Expand", g.like(blank, mean), g("Shape", mean)) for each, blank in given]
    source = _channels_first(g, x, data_format)
    out = g("BatchNormalization", source, *affine, mean, variance, epsilon=float(epsilon))
    return _as_given(g, out, x, data_format)


@translation("layer_norm", "instance_norm", "group_norm")
def norm(
    g: Emitter,
    *inputs: Var | None,
    op: str,
    epsilon: float,
    begin_norm_axis: int | None = None,
    groups: int | None = None,
    data_format: str | None = None,
) -> list[str]:
    layout = data_format and ("NHWC" if data_format.endswith("C") else "NCHW")
    attrs = {"begin_norm_axis": begin_norm_axis, "groups": groups, "data_format": layout}
    return g.catalog(
        op, 1, *inputs, epsilon=epsilon, **{k: v for k, v in attrs.items() if v is not None}
    )


def _plain_cell(
    g: Emitter,
    x: str,
    weights: Sequence[Var],
    first: str,
    lengths: Var | None,
    mode: str,
    reverse: bool,
) -> list[str]:
    tensors: Sequence[Operand] = (*weights[:2], g("Concat", *weights[2:], axis=0), first)
    w, r, bias, initial = (g("Unsqueeze", each, [0]) for each in tensors)
    attrs = {
        "activations": [mode.removeprefix("RNN_").title()],
        "direction": "reverse" if reverse else "forward",
    }
    out, last = g.outputs(
        "RNN", 2, x, w, r, bias, lengths and g.cast(lengths, "int32"), initial, **attrs
    )
    return [g("Squeeze", out, [1]), g("Squeeze", last, [0])]


@translation("rnn")
def rnn(
    g: Emitter,
    x: Var,
    states: Sequence[Var],
    weights: Sequence[Var],
    lengths: Var | None,
    *_: Var | None,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    is_test: bool,
    dropout_prob: float,
) -> list[Any]:
    refuse_if(dropout_prob and not is_test, "in training mode (call eval() before paddle.jit.save)")
    out, lasts, count, half = x.name, [], 1 + is_bidirec, len(weights) // 2
    for layer in range(min(num_layers, half)):
        outs = []
        for n in range(layer * count, (layer + 1) * count):
            own = [weights[start + 2 * n + side] for start in (0, half) for side in (0, 1)]
            first, reverse = [g("Gather", each, n) for each in states], bool(n % count)
            if mode in ("LSTM", "GRU"):
                results = g.catalog(
                    mode.lower(), 1 + len(first), out, *own, *first, lengths, reverse=reverse
                )
            else:
                results = _plain_cell(g, out, own, first[0], lengths, mode, reverse)
            outs.append(results[0])
            lasts.append([g("Unsqueeze", each, [0]) for each in results[1:]])
        out = g("Concat", *outs, axis=2)
    return [out, None, [g("Concat", *each, axis=0) for each in zip(*lasts)]]


@translation("sigmoid_cross_entropy_with_logits")
def sigmoid_loss(
    g: Emitter, *inputs: Var | None, op: str, normalize: bool, ignore_index: int
) -> list[str]:
    return g.catalog(op, 1, *inputs, normalize=normalize, ignore_index=ignore_index)


@translation("warpctc")
def warpctc(g: Emitter, *inputs: Var | None, blank: int, norm_by_times: bool) -> list[str]:
    return g.catalog("warpctc", 2, *inputs, blank=blank, norm_by_times=norm_by_times)
