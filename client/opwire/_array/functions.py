"""One function for each op. `make generate` writes this file from the ops' declarations."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from opwire._array.array import Array, call

__all__ = [
    "abs",
    "acos",
    "acosh",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "attention_forward",
    "attention_grad",
    "avg_pool",
    "avg_pool_grad",
    "batch_norm",
    "batch_norm_training",
    "bitcast",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "broadcast_to",
    "byte_matmul",
    "ceil",
    "cholesky",
    "complex",
    "concat",
    "conj",
    "conv",
    "conv_transpose",
    "conv_weight_grad",
    "copysign",
    "cos",
    "cosh",
    "cumulative_prod",
    "cumulative_sum",
    "det",
    "diagonal",
    "divide",
    "eig",
    "eigh",
    "elu",
    "equal",
    "erf",
    "exp",
    "expand_as",
    "expand_dims",
    "expm1",
    "fftn",
    "flip",
    "floor",
    "floor_divide",
    "gelu",
    "greater",
    "greater_equal",
    "group_norm",
    "gru",
    "hypot",
    "ifftn",
    "imag",
    "instance_norm",
    "interpolate",
    "inv",
    "irfftn",
    "isclose",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "kron",
    "l2_norm",
    "layer_norm",
    "leaky_relu",
    "lerp",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_loss",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lstm",
    "masked_select",
    "matmul",
    "max",
    "max_pool",
    "max_pool_with_index",
    "maximum",
    "mean",
    "mean_all",
    "min",
    "minimum",
    "multiply",
    "mv",
    "negative",
    "nextafter",
    "not_equal",
    "one_hot",
    "pad",
    "pad_edges",
    "permute_dims",
    "pow",
    "prod",
    "put_along_axis",
    "qr",
    "random_integers",
    "random_normal",
    "random_uniform",
    "real",
    "recurrence",
    "recurrence_grad",
    "reduce_as",
    "relu",
    "remainder",
    "repeat_indices",
    "require",
    "reshape",
    "rfftn",
    "rms_norm",
    "roll",
    "round",
    "searchsorted",
    "sequence_mask",
    "set_value",
    "set_value_with_tensor",
    "shape",
    "sigmoid",
    "sigmoid_cross_entropy_with_logits",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "slice",
    "slice_scatter",
    "slogdet",
    "softmax",
    "solve",
    "sort",
    "split",
    "split_with_num",
    "sqrt",
    "square",
    "squared_l2_norm",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "svd",
    "swiglu",
    "swish",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tile",
    "topk",
    "trace",
    "tril",
    "triu",
    "trunc",
    "unbind",
    "unique",
    "unique_consecutive",
    "unpool3d",
    "var",
    "viterbi_decode",
    "warpctc",
    "warprnnt",
    "warprnnt_grad",
    "weighted_take",
    "where",
]


def abs(x: ArrayLike) -> Array:
    """The magnitude of `x`.

    Args:
        x (any but bool): The operand.

    Returns:
        out: Has the shape of `x`, and its dtype, or that of its parts.
    """
    return call("abs", x)[0]


def acos(x: ArrayLike) -> Array:
    """The inverse cosine of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("acos", x)[0]


def acosh(x: ArrayLike) -> Array:
    """The inverse hyperbolic cosine of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("acosh", x)[0]


def adaptive_avg_pool(x: ArrayLike, *, output_size: int | Sequence[int]) -> Array:
    """The mean of each of a given number of windows, in 1-D, 2-D or 3-D.

    Of `n` windows on an axis of size `d`, window `i` is
    `floor(i * d / n):ceil((i + 1) * d / n)`.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes, none of them empty.
        output_size: The number of windows.

    Returns:
        out: `[N, C]`, and `output_size`.
    """
    return call("adaptive_avg_pool", x, output_size=output_size)[0]


def adaptive_max_pool(x: ArrayLike, *, output_size: int | Sequence[int]) -> Array:
    """The greatest element of each of a given number of windows, in 1-D, 2-D or 3-D.

    Of `n` windows on an axis of size `d`, window `i` is
    `floor(i * d / n):ceil((i + 1) * d / n)`.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes, none of them empty.
        output_size: The number of windows.

    Returns:
        out: `[N, C]`, and `output_size`.
    """
    return call("adaptive_max_pool", x, output_size=output_size)[0]


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """`x + y`. Integers wrap around.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("add", x, y)[0]


def all(x: ArrayLike, *, axis: int | Sequence[int] = (), keepdim: bool = False) -> Array:
    """Whether every element of `x` is non-zero, over some axes or all of them.

    Over no elements it is true. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("all", x, axis=axis, keepdim=keepdim)[0]


def any(x: ArrayLike, *, axis: int | Sequence[int] = (), keepdim: bool = False) -> Array:
    """Whether any element of `x` is non-zero, over some axes or all of them.

    Over no elements it is false. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("any", x, axis=axis, keepdim=keepdim)[0]


def argmax(x: ArrayLike, *, axis: int | None = None, keepdim: bool = False) -> Array:
    """The position of the greatest element along an axis.

    Ties go to the lower index. NaN beats every number. An empty axis is an error.

    Args:
        x (any float or integer): The tensor to search.
        axis: The axis to search. By default, `x` is flattened.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: int64, with the dims that are not searched.
    """
    return call("argmax", x, axis=axis, keepdim=keepdim)[0]


def argmin(x: ArrayLike, *, axis: int | None = None, keepdim: bool = False) -> Array:
    """The position of the least element along an axis.

    Ties go to the lower index. NaN beats every number. An empty axis is an error.

    Args:
        x (any float or integer): The tensor to search.
        axis: The axis to search. By default, `x` is flattened.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: int64, with the dims that are not searched.
    """
    return call("argmin", x, axis=axis, keepdim=keepdim)[0]


def argsort(x: ArrayLike, *, axis: int = -1, descending: bool = False) -> Array:
    """The positions that sort `x` along an axis.

    Ties keep their order, the two zeros tie, and NaN ranks above +inf.

    Args:
        x (any float or integer): The tensor to sort.
        axis: The axis to sort along.
        descending: Put the greatest first.

    Returns:
        out: int64, shaped like `x`.
    """
    return call("argsort", x, axis=axis, descending=descending)[0]


def asin(x: ArrayLike) -> Array:
    """The inverse sine of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("asin", x)[0]


def asinh(x: ArrayLike) -> Array:
    """The inverse hyperbolic sine of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("asinh", x)[0]


def astype(x: ArrayLike, *, dtype: DTypeLike) -> Array:
    """`x` converted to another dtype.

    A float becomes an integer by truncation toward zero. Beyond the integer's range it
    saturates, and NaN gives 0. An integer that does not fit a narrower one wraps around. A
    complex number loses its imaginary part, except to bool.

    Args:
        x (any): The tensor to convert.
        dtype: The dtype of the result.

    Returns:
        out: Has the shape of `x`.
    """
    return call("astype", x, dtype=dtype)[0]


def atan(x: ArrayLike) -> Array:
    """The inverse tangent of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("atan", x)[0]


def atan2(x: ArrayLike, y: ArrayLike) -> Array:
    """The angle, in radians, whose tangent is `x / y`, in its quadrant.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("atan2", x, y)[0]


def atanh(x: ArrayLike) -> Array:
    """The inverse hyperbolic tangent of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("atanh", x)[0]


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    seed: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int = 0,
    dropout_p: float = 0.0,
) -> Array:
    """Scaled dot-product attention: `softmax(scale * query @ key.mT + mask) @ value`.

    The dims before the heads broadcast, and inputs of rank 2 have one head. Each run of `H / G`
    query heads shares one head of `key` and `value`. A query that sees no key gives zeros, and has
    no gradient. Hidden keys and values must still be finite.

    Dropout zeroes each weight where a float32 `random_uniform` of `seed` with the scores' shape is
    below `dropout_p`, and divides the others by `1 - dropout_p`.

    The scores are computed in blocks, also for the gradient, so memory grows with `L + S`. Only a
    second derivative holds them all.

    Args:
        query (any float): `[..., H, L, E]`.
        key (any float): `[..., G, S, E]`, where `G` divides `H`.
        value (any float): `[..., G, S, V]`.
        mask (float16, bfloat16, float32, float64, bool, optional): Stretches to `[..., H, L, S]`.
            False hides a key, and a float is added to its score.
        seed (any integer, optional): Has rank 0. Dropout needs it.
        scale: Multiplies the products. `1 / sqrt(E)` if null.
        is_causal: Query `i` sees only the keys up to `i + causal_offset`.
        causal_offset: The number of keys before the first query's, as in a cache.
        dropout_p: The chance that a weight is dropped.

    Returns:
        out: `[..., H, L, V]`.
    """
    return call(
        "attention",
        query,
        key,
        value,
        mask,
        seed,
        scale=scale,
        is_causal=is_causal,
        causal_offset=causal_offset,
        dropout_p=dropout_p,
    )[0]


def attention_forward(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    seed: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int = 0,
    dropout_p: float = 0.0,
) -> tuple[Array, Array]:
    """`attention` on inputs of rank 4 with one batch size, and what its gradient needs.

    The log-sum-exp is in two parts, since a very negative mask would round the second away. It has
    no gradient.

    Args:
        query (any float): `[..., H, L, E]`.
        key (any float): `[..., G, S, E]`, where `G` divides `H`.
        value (any float): `[..., G, S, V]`.
        mask (float16, bfloat16, float32, float64, bool, optional): Stretches to `[..., H, L, S]`.
            False hides a key, and a float is added to its score.
        seed (any integer, optional): Has rank 0. Dropout needs it.
        scale: Multiplies the products. `1 / sqrt(E)` if null.
        is_causal: Query `i` sees only the keys up to `i + causal_offset`.
        causal_offset: The number of keys before the first query's, as in a cache.
        dropout_p: The chance that a weight is dropped.

    Returns:
        out: `[..., H, L, V]`.
        logsumexp: `[B, H, L, 2]`, in float32 for half types: each query's greatest score `m`, and
            `log(sum(exp(scores - m)))`. Both are 0 if it sees no key.
    """
    out, logsumexp = call(
        "attention_forward",
        query,
        key,
        value,
        mask,
        seed,
        scale=scale,
        is_causal=is_causal,
        causal_offset=causal_offset,
        dropout_p=dropout_p,
    )
    return out, logsumexp


def attention_grad(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    out: ArrayLike,
    logsumexp: ArrayLike,
    out_grad: ArrayLike,
    mask: ArrayLike | None = None,
    seed: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    causal_offset: int = 0,
    dropout_p: float = 0.0,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `attention_forward`, given its inputs, attributes and outputs.

    Args:
        query (any float): `[..., H, L, E]`.
        key (any float): `[..., G, S, E]`, where `G` divides `H`.
        value (any float): `[..., G, S, V]`.
        out (any float): The first output of `attention_forward`.
        logsumexp (any float): Its second output.
        out_grad (any float): The gradient by `out`.
        mask (float16, bfloat16, float32, float64, bool, optional): Stretches to `[..., H, L, S]`.
            False hides a key, and a float is added to its score.
        seed (any integer, optional): Has rank 0. Dropout needs it.
        scale: Multiplies the products. `1 / sqrt(E)` if null.
        is_causal: Query `i` sees only the keys up to `i + causal_offset`.
        causal_offset: The number of keys before the first query's, as in a cache.
        dropout_p: The chance that a weight is dropped.

    Returns:
        query_grad: Has the shape of `query`.
        key_grad: Has the shape of `key`.
        value_grad: Has the shape of `value`.
        mask_grad: Has the shape and dtype of a float mask. Otherwise it is empty.
    """
    query_grad, key_grad, value_grad, mask_grad = call(
        "attention_grad",
        query,
        key,
        value,
        out,
        logsumexp,
        out_grad,
        mask,
        seed,
        scale=scale,
        is_causal=is_causal,
        causal_offset=causal_offset,
        dropout_p=dropout_p,
    )
    return query_grad, key_grad, value_grad, mask_grad


def avg_pool(
    x: ArrayLike,
    *,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    adaptive: bool = False,
) -> Array:
    """The mean of each window, in 1-D, 2-D or 3-D.

    The windows are those of `conv`, and the padding is zeros. What `ceil_mode` adds past the
    padding is never counted. A window with nothing to count gives 0.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes, none of them empty.
        kernel_size: The size of a window.
        stride: The distance between windows. `kernel_size` if null.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last partial window, unless it starts past `x`.
        count_include_pad: Count the padding among a window's elements.
        divisor: Divide by this, and not by the number of elements.
        adaptive: Use the windows of `adaptive_avg_pool`. `kernel_size` is then their number.

    Returns:
        out: `[N, C]`, and the number of windows along each axis.
    """
    return call(
        "avg_pool",
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor=divisor,
        adaptive=adaptive,
    )[0]


def avg_pool_grad(
    out_grad: ArrayLike,
    *,
    input_size: Sequence[int],
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
    adaptive: bool = False,
) -> Array:
    """The gradient of `avg_pool` by its input.

    Args:
        out_grad (any float): The gradient by the result of `avg_pool`.
        input_size: The spatial size of its input.
        kernel_size: The size of a window.
        stride: The distance between windows. `kernel_size` if null.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last partial window, unless it starts past `x`.
        count_include_pad: Count the padding among a window's elements.
        divisor: Divide by this, and not by the number of elements.
        adaptive: Use the windows of `adaptive_avg_pool`. `kernel_size` is then their number.

    Returns:
        out: `[N, C]`, and `input_size`.
    """
    return call(
        "avg_pool_grad",
        out_grad,
        input_size=input_size,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor=divisor,
        adaptive=adaptive,
    )[0]


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    variance: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
    data_format: str = "NCHW",
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, for each channel.

    This is the form for inference. float16, bfloat16 and float32 inputs may mix.

    Args:
        x (any float): The tensor to normalise, with at least two dims.
        mean (any float): `[C]`.
        variance (any float): `[C]`.
        scale (any float, optional): `[C]`. 1 if absent.
        bias (any float, optional): `[C]`. 0 if absent.
        epsilon: Added to the variance.
        data_format: Whether the channels are axis 1 or the last axis, at any rank.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call(
        "batch_norm", x, mean, variance, scale, bias, epsilon=epsilon, data_format=data_format
    )[0]


def batch_norm_training(
    x: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
    data_format: str = "NCHW",
    momentum: float = 0.1,
    unbiased: bool = True,
) -> tuple[Array, Array, Array]:
    """`batch_norm` by the batch's own mean and biased variance, with new running statistics.

    Each becomes `(1 - momentum) * running + momentum * batch`, as in PyTorch. ONNX's and Paddle's
    momentum is 1 minus this one, and their variance is the biased one.

    Args:
        x (any float): The tensor to normalise, with at least two dims.
        mean (any float, optional): `[C]`, the running mean.
        variance (any float, optional): `[C]`, the running variance.
        scale (any float, optional): `[C]`. 1 if absent.
        bias (any float, optional): `[C]`. 0 if absent.
        epsilon: Added to the variance.
        data_format: Whether the channels are axis 1 or the last axis, at any rank.
        momentum: The batch's share of the new statistics.
        unbiased: `new_variance` divides by the count minus 1.

    Returns:
        out: Has the shape and dtype of `x`.
        new_mean: Like `mean`. Without that, the batch's, in at least float32.
        new_variance: The same for `variance`.
    """
    out, new_mean, new_variance = call(
        "batch_norm_training",
        x,
        mean,
        variance,
        scale,
        bias,
        epsilon=epsilon,
        data_format=data_format,
        momentum=momentum,
        unbiased=unbiased,
    )
    return out, new_mean, new_variance


def bitcast(x: ArrayLike, *, dtype: DTypeLike) -> Array:
    """The bytes of `x`, little-endian, read as another dtype.

    If the widths differ, the last dim changes to hold the same bytes, as in NumPy's `view`. It has
    a gradient only between complex numbers and their parts.

    Args:
        x (any): The tensor to read.
        dtype: The dtype of the result.

    Returns:
        out: Has the rank of `x`.
    """
    return call("bitcast", x, dtype=dtype)[0]


def bitwise_and(x: ArrayLike, y: ArrayLike) -> Array:
    """`x & y`.

    Args:
        x (any integer or bool): The left operand.
        y (any integer or bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("bitwise_and", x, y)[0]


def bitwise_invert(x: ArrayLike) -> Array:
    """`~x`.

    Args:
        x (any integer): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("bitwise_invert", x)[0]


def bitwise_left_shift(x: ArrayLike, y: ArrayLike) -> Array:
    """`x << y`. A count out of range gives 0.

    Args:
        x (any integer): The left operand.
        y (any integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("bitwise_left_shift", x, y)[0]


def bitwise_or(x: ArrayLike, y: ArrayLike) -> Array:
    """The bits that are set in `x` or `y`.

    Args:
        x (any integer or bool): The left operand.
        y (any integer or bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("bitwise_or", x, y)[0]


def bitwise_right_shift(x: ArrayLike, y: ArrayLike) -> Array:
    """`x >> y`. A count out of range leaves only the sign.

    Args:
        x (any integer): The left operand.
        y (any integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("bitwise_right_shift", x, y)[0]


def bitwise_xor(x: ArrayLike, y: ArrayLike) -> Array:
    """`x ^ y`.

    Args:
        x (any integer or bool): The left operand.
        y (any integer or bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("bitwise_xor", x, y)[0]


def broadcast_to(x: ArrayLike, *, shape: int | Sequence[int]) -> Array:
    """`x` stretched to a shape.

    Counting from the last, each dim of `x` is 1 or equals its partner.

    Args:
        x (any): The tensor to repeat.
        shape: The shape of the result.

    Returns:
        out: Has that shape.
    """
    return call("broadcast_to", x, shape=shape)[0]


def byte_matmul(x: ArrayLike, weight: ArrayLike) -> Array:
    """The product of quantized activations and weights, `x @ weight.T`, as int32.

    The sums are exact, and wrap if they do not fit.

    Args:
        x (uint8): `[..., K]`.
        weight (int8): `[N, K]`.

    Returns:
        out: `[..., N]`.
    """
    return call("byte_matmul", x, weight)[0]


def ceil(x: ArrayLike) -> Array:
    """`x` rounded up.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("ceil", x)[0]


def cholesky(x: ArrayLike) -> Array:
    """The lower triangular `L` for which `L @ conj(L).mT` is `x`.

    Only the lower triangle of `x` is read. A matrix that is not positive definite is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("cholesky", x)[0]


def complex(real: ArrayLike, imag: ArrayLike) -> Array:
    """The complex numbers with these parts.

    Args:
        real (float32, float64): The real parts.
        imag (float32, float64): The imaginary parts.

    Returns:
        out: Has the broadcast shape, and twice the width.
    """
    return call("complex", real, imag)[0]


def concat(*x: ArrayLike | Sequence[ArrayLike], axis: int = 0) -> Array:
    """Tensors joined along an existing axis.

    Args:
        x (any): One or more, whose other dims are equal.
        axis: The axis to join along.

    Returns:
        out: Its size along the axis is the sum of theirs.
    """
    return call("concat", *x, axis=axis)[0]


def conj(x: ArrayLike) -> Array:
    """The complex conjugate of `x`.

    Args:
        x (complex64, complex128): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("conj", x)[0]


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = (1,),
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    groups: int = 1,
) -> Array:
    """A 1-D, 2-D or 3-D convolution, with channels first.

    The filters are not flipped, as in other neural network libraries, and the padding is zeros.
    An axis of size `d` with a filter of size `k` gives
    `(d + before + after - dilation * (k - 1) - 1) // stride + 1` results.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes.
        weight (any float): `[M, C / groups, ...]`: the filters.
        bias (any float, optional): `[M]`: added to each channel of the result.
        stride: The distance between windows.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        groups: The number of independent groups of channels.

    Returns:
        out: `[N, M, ...]`.
    """
    return call(
        "conv", x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )[0]


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Sequence[int] = (1,),
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    groups: int = 1,
    output_padding: int | Sequence[int] = (0,),
) -> Array:
    """A transposed convolution: the gradient of `conv` by its input.

    Each element of `x` adds a scaled filter to the result, and `padding` is then cut off. An axis
    of size `d` with a filter of size `k` gives
    `(d - 1) * stride + dilation * (k - 1) + 1 - before - after + output_padding` results.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes.
        weight (any float): `[C, M / groups, ...]`: the filters.
        bias (any float, optional): `[M]`: added to each channel of the result.
        stride: The distance between windows.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        groups: The number of independent groups of channels.
        output_padding: Extends the end of each axis.

    Returns:
        out: `[N, M, ...]`.
    """
    return call(
        "conv_transpose",
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        output_padding=output_padding,
    )[0]


def conv_weight_grad(
    x: ArrayLike,
    out_grad: ArrayLike,
    *,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = (1,),
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    groups: int = 1,
) -> Array:
    """The gradient of `conv` by its weight.

    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes.
        out_grad (any float): `[N, M, ...]`: the gradient by the result of `conv`.
        kernel_size: The size of the filters.
        stride: The distance between windows.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        groups: The number of independent groups of channels.

    Returns:
        out: `[M, C / groups, ...]`.
    """
    return call(
        "conv_weight_grad",
        x,
        out_grad,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )[0]


def copysign(x: ArrayLike, y: ArrayLike) -> Array:
    """The magnitude of `x` with the sign bit of `y`.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("copysign", x, y)[0]


def cos(x: ArrayLike) -> Array:
    """The cosine of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("cos", x)[0]


def cosh(x: ArrayLike) -> Array:
    """The hyperbolic cosine of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("cosh", x)[0]


def cumulative_prod(x: ArrayLike, *, axis: int = -1, dtype: DTypeLike | None = None) -> Array:
    """The running products of `x` along an axis.

    Args:
        x (any): The factors.
        axis: The axis to run along.
        dtype: Elements are cast to this first. By default bools and narrower integers use int64.

    Returns:
        out: Has the shape of `x`.
    """
    return call("cumulative_prod", x, axis=axis, dtype=dtype)[0]


def cumulative_sum(x: ArrayLike, *, axis: int = -1, dtype: DTypeLike | None = None) -> Array:
    """The running sums of `x` along an axis.

    Args:
        x (any): The terms.
        axis: The axis to run along.
        dtype: Elements are cast to this first. By default bools and narrower integers use int64.

    Returns:
        out: Has the shape of `x`.
    """
    return call("cumulative_sum", x, axis=axis, dtype=dtype)[0]


def det(x: ArrayLike) -> Array:
    """The determinant of each matrix.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        out: Has the batch dims.
    """
    return call("det", x)[0]


def diagonal(x: ArrayLike, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The cells whose `axis2` index is their `axis1` index plus `offset`.

    An offset off the matrix gives none.

    Args:
        x (any): Has at least two dims.
        offset: How far above the main diagonal.
        axis1: The axis of the rows.
        axis2: The axis of the columns.

    Returns:
        out: Has the other dims, and then the length of the diagonal.
    """
    return call("diagonal", x, offset=offset, axis1=axis1, axis2=axis2)[0]


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`.

    Args:
        x (any float or complex): The left operand.
        y (any float or complex): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("divide", x, y)[0]


def eig(x: ArrayLike) -> tuple[Array, Array]:
    """The eigenvalues and right eigenvectors of square matrices.

    An element that is not finite is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        eigenvalues: `[..., N]`, complex and in no particular order.
        eigenvectors: `[..., N, N]`, complex, with one of length 1 in each column.
    """
    eigenvalues, eigenvectors = call("eig", x)
    return eigenvalues, eigenvectors


def eigh(x: ArrayLike) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of Hermitian matrices.

    Only the lower triangle of `x` is read. An element that is not finite is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        eigenvalues: `[..., N]`, real and ascending.
        eigenvectors: `[..., N, N]`, one in each column.
    """
    eigenvalues, eigenvectors = call("eigh", x)
    return eigenvalues, eigenvectors


def elu(x: ArrayLike, *, alpha: float = 1.0) -> Array:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x (any float): The operand.
        alpha: The depth of the negative side.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("elu", x, alpha=alpha)[0]


def equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x == y`. NaN equals nothing.

    Args:
        x (any): The left operand.
        y (any): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("equal", x, y)[0]


def erf(x: ArrayLike) -> Array:
    """The error function of `x`.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("erf", x)[0]


def exp(x: ArrayLike) -> Array:
    """`e` to the power `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("exp", x)[0]


def expand_as(x: ArrayLike, y: ArrayLike) -> Array:
    """`x` stretched to the shape of `y`.

    Counting from the last, each dim of `x` is 1 or equals its partner.

    Args:
        x (any): The tensor to repeat.
        y (any): Only its shape is used.

    Returns:
        out: Has the shape of `y` and the dtype of `x`.
    """
    return call("expand_as", x, y)[0]


def expand_dims(x: ArrayLike, *, axis: int | Sequence[int] = (0,)) -> Array:
    """`x` with new dims of size 1.

    Args:
        x (any): The tensor to rearrange.
        axis: Their places in the result.

    Returns:
        out: Has one more dim for each entry of `axis`.
    """
    return call("expand_dims", x, axis=axis)[0]


def expm1(x: ArrayLike) -> Array:
    """`exp(x) - 1`, accurate for small `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("expm1", x)[0]


def fftn(
    x: ArrayLike,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] = (-1,),
    norm: str = "backward",
) -> Array:
    """The discrete Fourier transform over some axes.

    Each axis of `x` is cut, or padded with zeros, to what `s` calls for.
    By default it keeps its length.

    Args:
        x (complex64, complex128): The tensor to transform.
        s: The length of the signal on each of `axes`.
        axes: The axes to transform. At least one.
        norm: Which direction divides by the length. With `ortho`, both divide by its root.

    Returns:
        out: Complex.
    """
    return call("fftn", x, s=s, axes=axes, norm=norm)[0]


def flip(x: ArrayLike, *, axis: int | Sequence[int] = ()) -> Array:
    """`x` reversed along some axes.

    Args:
        x (any): The tensor to reverse.
        axis: The axes to reverse. Empty means all.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("flip", x, axis=axis)[0]


def floor(x: ArrayLike) -> Array:
    """`x` rounded down.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("floor", x)[0]


def floor_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x // y`. An integer divided by 0 gives 0.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("floor_divide", x, y)[0]


def gelu(x: ArrayLike, *, approximate: str = "none") -> Array:
    """`x * (1 + erf(x / sqrt(2))) / 2`.

    The approximation has `tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))` in place of the `erf`.

    Args:
        x (any float): The operand.
        approximate: Which formula to use.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("gelu", x, approximate=approximate)[0]


def greater(x: ArrayLike, y: ArrayLike) -> Array:
    """`x > y`.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("greater", x, y)[0]


def greater_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x >= y`.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("greater_equal", x, y)[0]


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Array:
    """`layer_norm`'s formula, for each sample and each block of adjacent channels.

    `x` has at least two dims, and axis 0 counts the samples.

    Args:
        x (any float): The tensor to normalise.
        scale (any float, optional): 1-D, with an entry for each channel. 1 if absent.
        bias (any float, optional): 1-D, with an entry for each channel. 0 if absent.
        epsilon: Added to the variance.
        groups: The number of blocks. It must divide the channels.
        data_format: Whether the channels are axis 1 or the last axis, at any rank.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call(
        "group_norm", x, scale, bias, epsilon=epsilon, groups=groups, data_format=data_format
    )[0]


def gru(
    x: ArrayLike,
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    input_bias: ArrayLike | None = None,
    hidden_bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """One direction of a gated recurrent layer, with PyTorch's weights.

    At each step, `x @ input_weight.T + input_bias` is cut into `a`, `b` and `c`, and
    `hidden @ hidden_weight.T + hidden_bias` into `p`, `q` and `r`. Then, with `z = sigmoid(b + q)`,
    `hidden = z * hidden + (1 - z) * tanh(c + sigmoid(a + p) * r)`. It has no second derivative.

    Args:
        x (any float): `[T, B, I]`, time first.
        input_weight (any float): `[3 * H, I]`.
        hidden_weight (any float): `[3 * H, H]`.
        input_bias (any float, optional): `[3 * H]`. 0 if absent.
        hidden_bias (any float, optional): `[3 * H]`. 0 if absent.
        hidden (any float, optional): `[B, H]`, the first hidden state. 0 if absent.
        lengths (int32, int64, optional): `[B]`, from 0 to `T`.
        reverse: Go from each sequence's last step to its first.

    Returns:
        out: `[T, B, H]`, the hidden state after each step. 0 beyond a length.
        last_hidden: `[B, H]`, the final hidden state.
    """
    out, last_hidden = call(
        "gru",
        x,
        input_weight,
        hidden_weight,
        input_bias,
        hidden_bias,
        hidden,
        lengths,
        reverse=reverse,
    )
    return out, last_hidden


def hypot(x: ArrayLike, y: ArrayLike) -> Array:
    """`sqrt(x * x + y * y)`, computed without overflow.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("hypot", x, y)[0]


def ifftn(
    x: ArrayLike,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] = (-1,),
    norm: str = "backward",
) -> Array:
    """The inverse of `fftn`.

    Each axis of `x` is cut, or padded with zeros, to what `s` calls for.
    By default it keeps its length.

    Args:
        x (complex64, complex128): The tensor to transform.
        s: The length of the signal on each of `axes`.
        axes: The axes to transform. At least one.
        norm: Which direction divides by the length. With `ortho`, both divide by its root.

    Returns:
        out: Complex.
    """
    return call("ifftn", x, s=s, axes=axes, norm=norm)[0]


def imag(x: ArrayLike) -> Array:
    """The imaginary part of `x`.

    Args:
        x (complex64, complex128): The operand.

    Returns:
        out: Has the shape of `x`, and its dtype, or that of its parts.
    """
    return call("imag", x)[0]


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
) -> Array:
    """`layer_norm`'s formula, for each sample and each channel.

    `x` is `[N, C]` followed by up to three more dims.

    Args:
        x (any float): The tensor to normalise.
        scale (any float, optional): 1-D, with an entry for each channel. 1 if absent.
        bias (any float, optional): 1-D, with an entry for each channel. 0 if absent.
        epsilon: Added to the variance.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("instance_norm", x, scale, bias, epsilon=epsilon)[0]


def interpolate(
    x: ArrayLike,
    *,
    sizes: Sequence[int] = (),
    scales: Sequence[float] = (),
    axes: Sequence[int] = (),
    mode: str = "nearest",
    coordinates: str | None = None,
    rounding: str | None = None,
    cubic_coefficient: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Array:
    """`x` resized along some axes.

    The modes are those of PyTorch's `interpolate`, whose `bilinear` and `trilinear` are `linear`
    here. The other attributes cover ONNX's `Resize`. With `step` as `1 / scale`, or else as
    `old / new`, element `i` is read from this position, and beyond an edge the edge repeats:

    | `coordinates` | Position |
    |---|---|
    | `half_pixel` | `(i + 0.5) * step - 0.5` |
    | `pytorch_half_pixel` | The same, but 0 if `new` is 1 |
    | `half_pixel_symmetric` | `half_pixel`'s, plus `(old - new * step) / 2` |
    | `asymmetric` | `i * step` |
    | `align_corners` | `i * (old - 1) / (new - 1)`, or 0 if `new` is 1 |

    Args:
        x (any): The tensor to resize. `linear` and `cubic` need floats.
        sizes: The new size of each of `axes`.
        scales: A factor for each of `axes`. Without `sizes`, a new size is `floor(old * scale)`,
            with the scale read as the fraction that it was rounded from.
        axes: The axes to resize. Empty means the last ones.
        mode: How neighbours are combined.
        coordinates: By default `asymmetric` for `nearest`, and else `half_pixel`.
        rounding: Of a position. By default `floor` for `nearest`, `round_prefer_ceil` for `nearest-
            exact`.
        cubic_coefficient: The slope of the cubic kernel at 1.
        antialias: When shrinking, widen the kernel by `step`.
        exclude_outside: Give no weight to positions beyond an edge.

    Returns:
        out: Has the shape of `x`, with the new sizes.
    """
    return call(
        "interpolate",
        x,
        sizes=sizes,
        scales=scales,
        axes=axes,
        mode=mode,
        coordinates=coordinates,
        rounding=rounding,
        cubic_coefficient=cubic_coefficient,
        antialias=antialias,
        exclude_outside=exclude_outside,
    )[0]


def inv(x: ArrayLike) -> Array:
    """The inverse of each matrix.

    A singular one is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("inv", x)[0]


def irfftn(
    x: ArrayLike,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] = (-1,),
    norm: str = "backward",
) -> Array:
    """The inverse of `rfftn`.

    Each axis of `x` is cut, or padded with zeros, to what `s` calls for.
    By default, `m` frequencies on the last of `axes` give a length of `2 * (m - 1)`.

    Args:
        x (complex64, complex128): The tensor to transform.
        s: The length of the signal on each of `axes`.
        axes: The axes to transform. At least one.
        norm: Which direction divides by the length. With `ortho`, both divide by its root.

    Returns:
        out: Real.
    """
    return call("irfftn", x, s=s, axes=axes, norm=norm)[0]


def isclose(
    x: ArrayLike, y: ArrayLike, *, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> Array:
    """Whether `abs(x - y) <= atol + rtol * abs(y)`.

    An infinity is close only to itself.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        equal_nan: Count NaN as close to NaN.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("isclose", x, y, rtol=rtol, atol=atol, equal_nan=equal_nan)[0]


def isfinite(x: ArrayLike) -> Array:
    """Whether `x` is neither infinite nor NaN.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape of `x`, and dtype bool.
    """
    return call("isfinite", x)[0]


def isin(x: ArrayLike, items: ArrayLike) -> Array:
    """Whether each element of `x` equals any element of `items`. NaN equals nothing.

    Args:
        x (any): What to look for.
        items (any): Of any shape.

    Returns:
        out: bool, with the shape of `x`.
    """
    return call("isin", x, items)[0]


def isinf(x: ArrayLike) -> Array:
    """Whether `x` is infinite.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape of `x`, and dtype bool.
    """
    return call("isinf", x)[0]


def isnan(x: ArrayLike) -> Array:
    """Whether `x` is NaN.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape of `x`, and dtype bool.
    """
    return call("isnan", x)[0]


def kron(x: ArrayLike, y: ArrayLike) -> Array:
    """The Kronecker product.

    The shape of lower rank is padded with leading 1s.

    Args:
        x (any float, int32, int64): Scales each block.
        y (any float, int32, int64): The block.

    Returns:
        out: The dims of the two, multiplied pairwise.
    """
    return call("kron", x, y)[0]


def l2_norm(x: ArrayLike, *, axis: int | Sequence[int] = (), keepdim: bool = False) -> Array:
    """The Euclidean length of `x` over some axes, or all of them.

    It is right wherever it fits, though the squares may not. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("l2_norm", x, axis=axis, keepdim=keepdim)[0]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
    begin_norm_axis: int = 1,
) -> Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, over the last axes.

    The variance is the biased one.

    Args:
        x (any float): The tensor to normalise.
        scale (any float, optional): 1-D, with an entry for each normalised element. 1 if absent.
        bias (any float, optional): 1-D, with an entry for each normalised element. 0 if absent.
        epsilon: Added to the variance.
        begin_norm_axis: The first of the axes to normalise over.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("layer_norm", x, scale, bias, epsilon=epsilon, begin_norm_axis=begin_norm_axis)[0]


def leaky_relu(x: ArrayLike, *, negative_slope: float = 0.01) -> Array:
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        x (any float): The operand.
        negative_slope: Any slope.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("leaky_relu", x, negative_slope=negative_slope)[0]


def lerp(x: ArrayLike, y: ArrayLike, weight: ArrayLike) -> Array:
    """Linear interpolation: `x + weight * (y - x)`.

    The formula is evaluated as written, so weights outside [0, 1] extrapolate, and an infinite
    `y` with weight 0 gives NaN. float16, bfloat16 and float32 inputs may mix; float64 mixes
    with nothing.

    Args:
        x (any float): The value at weight 0.
        y (any float): The value at weight 1.
        weight (any float): How far to go from `x` to `y`.

    Returns:
        out: Has the shape that all three broadcast to, and the dtype of `x`.
    """
    return call("lerp", x, y, weight)[0]


def less(x: ArrayLike, y: ArrayLike) -> Array:
    """`x < y`.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("less", x, y)[0]


def less_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x <= y`.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("less_equal", x, y)[0]


def log(x: ArrayLike) -> Array:
    """The natural logarithm of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log", x)[0]


def log10(x: ArrayLike) -> Array:
    """The logarithm of `x` to base 10.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log10", x)[0]


def log1p(x: ArrayLike) -> Array:
    """`log(1 + x)`, accurate for small `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log1p", x)[0]


def log2(x: ArrayLike) -> Array:
    """The logarithm of `x` to base 2.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log2", x)[0]


def log_loss(input: ArrayLike, label: ArrayLike, *, epsilon: float = 0.0001) -> Array:
    """Binary cross-entropy of each probability against its label.

    `out = -label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`.

    Args:
        input (float32, float64): The probabilities, `[N, 1]`.
        label (float32, float64): The targets, `[N, 1]`.
        epsilon: Keeps the logarithms finite.

    Returns:
        out: `[N, 1]`.
    """
    return call("log_loss", input, label, epsilon=epsilon)[0]


def log_softmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """`x - logsumexp(x)` along an axis.

    Nothing is clamped, and -inf stays -inf. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float): The scores.
        axis: The axis of the classes.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log_softmax", x, axis=axis)[0]


def logaddexp(x: ArrayLike, y: ArrayLike) -> Array:
    """`log(exp(x) + exp(y))`, computed without overflow.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("logaddexp", x, y)[0]


def logical_and(x: ArrayLike, y: ArrayLike) -> Array:
    """`x and y`.

    Args:
        x (bool): The left operand.
        y (bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("logical_and", x, y)[0]


def logical_not(x: ArrayLike) -> Array:
    """`not x`.

    Args:
        x (bool): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("logical_not", x)[0]


def logical_or(x: ArrayLike, y: ArrayLike) -> Array:
    """`x or y`.

    Args:
        x (bool): The left operand.
        y (bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("logical_or", x, y)[0]


def logical_xor(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether just one of `x` and `y` is true.

    Args:
        x (bool): The left operand.
        y (bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("logical_xor", x, y)[0]


def lstm(
    x: ArrayLike,
    input_weight: ArrayLike,
    hidden_weight: ArrayLike,
    input_bias: ArrayLike | None = None,
    hidden_bias: ArrayLike | None = None,
    hidden: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    reverse: bool = False,
) -> tuple[Array, Array, Array]:
    """One direction of a long short-term memory layer, with PyTorch's weights.

    At each step, `x @ input_weight.T + input_bias + hidden @ hidden_weight.T + hidden_bias` is cut
    into `i`, `f`, `g` and `o`. Then `cell = sigmoid(f) * cell + sigmoid(i) * tanh(g)`, and
    `hidden = sigmoid(o) * tanh(cell)`. It has no second derivative.

    Args:
        x (any float): `[T, B, I]`, time first.
        input_weight (any float): `[4 * H, I]`.
        hidden_weight (any float): `[4 * H, H]`.
        input_bias (any float, optional): `[4 * H]`. 0 if absent.
        hidden_bias (any float, optional): `[4 * H]`. 0 if absent.
        hidden (any float, optional): `[B, H]`, the first hidden state. 0 if absent.
        cell (any float, optional): `[B, H]`, the first cell state. 0 if absent.
        lengths (int32, int64, optional): `[B]`, from 0 to `T`.
        reverse: Go from each sequence's last step to its first.

    Returns:
        out: `[T, B, H]`, the hidden state after each step. 0 beyond a length.
        last_hidden: `[B, H]`, the final hidden state.
        last_cell: `[B, H]`, the final cell state.
    """
    out, last_hidden, last_cell = call(
        "lstm",
        x,
        input_weight,
        hidden_weight,
        input_bias,
        hidden_bias,
        hidden,
        cell,
        lengths,
        reverse=reverse,
    )
    return out, last_hidden, last_cell


def masked_select(x: ArrayLike, mask: ArrayLike) -> Array:
    """The elements of `x` where `mask` is true, in row-major order.

    The two broadcast together, so either can enlarge the other.

    Args:
        x (any): The values to choose from.
        mask (bool): Which to keep.

    Returns:
        out: 1-D. Its length depends on the data.
    """
    return call("masked_select", x, mask)[0]


def matmul(
    x: ArrayLike, y: ArrayLike, *, transpose_x: bool = False, transpose_y: bool = False
) -> Array:
    """The matrix product, by NumPy's rules.

    The last two axes are the matrices, and the dims before them broadcast. A vector is a row on
    the left and a column on the right, and its axis is dropped from the result. An inner dim of
    0 gives zeros. Products are summed in the dtype of the inputs, or float32 for half types.

    Args:
        x (any but bool): The left factor.
        y (any but bool): The right factor.
        transpose_x: Swap the last two axes of `x`, if it has two.
        transpose_y: Swap the last two axes of `y`, if it has two.

    Returns:
        out: The batch dims, the rows of `x`, and the columns of `y`.
    """
    return call("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)[0]


def max(
    x: ArrayLike,
    *,
    axis: int | Sequence[int] = (),
    keepdim: bool = False,
    initial: float | None = None,
) -> Array:
    """The greatest of `x` over some axes, or all of them.

    NaN propagates. Reducing a dim of 0 is an error. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float or integer): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.
        initial: One more element, which lets a reduced dim be 0.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("max", x, axis=axis, keepdim=keepdim, initial=initial)[0]


def max_pool(
    x: ArrayLike,
    *,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Array:
    """The greatest element of each window, in 1-D, 2-D or 3-D.

    The windows are those of `conv`. The padding is -inf, and NaN is the greatest.
    A list has one entry for each spatial axis, or one for all.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes, none of them empty.
        kernel_size: The size of a window.
        stride: The distance between windows. `kernel_size` if null.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last partial window, unless it starts past `x`.

    Returns:
        out: `[N, C]`, and the number of windows along each axis.
    """
    return call(
        "max_pool",
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )[0]


def max_pool_with_index(
    x: ArrayLike,
    *,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = (0,),
    dilation: int | Sequence[int] = (1,),
    ceil_mode: bool = False,
    adaptive: bool = False,
) -> tuple[Array, Array]:
    """`max_pool`, and where each result came from.

    Of equal elements the first wins, and of NaNs the last. The winner gets the whole gradient.

    Args:
        x (any float): `[N, C, ...]`, with 1 to 3 spatial axes, none of them empty.
        kernel_size: The size of a window.
        stride: The distance between windows. `kernel_size` if null.
        padding: Added at both ends. Two entries for each axis are `[before_0, after_0, before_1,
            ...]`.
        dilation: The distance between a window's elements.
        ceil_mode: Keep a last partial window, unless it starts past `x`.
        adaptive: Use the windows of `adaptive_avg_pool`. `kernel_size` is then their number.

    Returns:
        out: `[N, C]`, and the number of windows along each axis.
        indices: int64: flat positions in an `(n, c)` volume, or -1 for only padding.
    """
    out, indices = call(
        "max_pool_with_index",
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        adaptive=adaptive,
    )
    return out, indices


def maximum(x: ArrayLike, y: ArrayLike) -> Array:
    """The larger of `x` and `y`, or NaN if either is.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("maximum", x, y)[0]


def mean(x: ArrayLike, *, axis: int | Sequence[int] = (), keepdim: bool = False) -> Array:
    """The mean of `x` over some axes, or all of them.

    An empty mean is NaN. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float or complex): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("mean", x, axis=axis, keepdim=keepdim)[0]


def mean_all(x: ArrayLike) -> Array:
    """The mean of all the elements of `x`.

    Args:
        x (any float): The tensor to reduce.

    Returns:
        out: Has rank 0. NaN if `x` is empty.
    """
    return call("mean_all", x)[0]


def min(
    x: ArrayLike,
    *,
    axis: int | Sequence[int] = (),
    keepdim: bool = False,
    initial: float | None = None,
) -> Array:
    """The least of `x` over some axes, or all of them.

    NaN propagates. Reducing a dim of 0 is an error. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float or integer): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        keepdim: Keep the reduced axes, with size 1.
        initial: One more element, which lets a reduced dim be 0.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("min", x, axis=axis, keepdim=keepdim, initial=initial)[0]


def minimum(x: ArrayLike, y: ArrayLike) -> Array:
    """The smaller of `x` and `y`, or NaN if either is.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("minimum", x, y)[0]


def multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`. Integers wrap around.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("multiply", x, y)[0]


def mv(x: ArrayLike, vec: ArrayLike) -> Array:
    """A matrix times a vector.

    Args:
        x (any float): `[M, K]`.
        vec (any float): `[K]`.

    Returns:
        out: `[M]`.
    """
    return call("mv", x, vec)[0]


def negative(x: ArrayLike) -> Array:
    """`-x`.

    Args:
        x (any but bool): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("negative", x)[0]


def nextafter(x: ArrayLike, y: ArrayLike) -> Array:
    """The float next to `x` in the direction of `y`.

    Args:
        x (float32, float64): The left operand.
        y (float32, float64): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("nextafter", x, y)[0]


def not_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x != y`. NaN differs from everything.

    Args:
        x (any): The left operand.
        y (any): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("not_equal", x, y)[0]


def one_hot(
    x: ArrayLike, num_classes_tensor: ArrayLike | None = None, *, num_classes: int = -1
) -> Array:
    """A row for each class index, with 1 at that index and 0 elsewhere.

    An index that is negative, or not below the number of classes, is an error.

    Args:
        x (int32, int64): The class indices.
        num_classes_tensor (int32, int64, optional): Shape `[]` or `[1]`, not negative. Overrides
            `num_classes`.
        num_classes: The width. -1 means `max(x) + 1`, or 0 if empty.

    Returns:
        out: float32, with the shape of `x` followed by the width.
    """
    return call("one_hot", x, num_classes_tensor, num_classes=num_classes)[0]


def pad(x: ArrayLike, *, paddings: Sequence[int], pad_value: float = 0) -> Array:
    """`x` with a border of one value around it.

    Args:
        x (any): The tensor to pad.
        paddings: `[before_0, after_0, before_1, after_1, ...]`: first axis first, none negative.
        pad_value: What the new cells hold.

    Returns:
        out: Dim `i` is `before_i + x.shape[i] + after_i`.
    """
    return call("pad", x, paddings=paddings, pad_value=pad_value)[0]


def pad_edges(x: ArrayLike, *, paddings: Sequence[int], mode: str = "reflect") -> Array:
    """`x` with a border of its own elements around it.

    Two more before `a b c` are `c b` with `reflect`, `a a` with `replicate` and `b c` with
    `circular`. The pattern repeats in a border that is wider than `x`, as in NumPy's `pad`.

    Args:
        x (any): The tensor to pad.
        paddings: `[before_0, after_0, before_1, after_1, ...]`: first axis first, none negative.
        mode: Which elements the border holds.

    Returns:
        out: Dim `i` is `before_i + x.shape[i] + after_i`.
    """
    return call("pad_edges", x, paddings=paddings, mode=mode)[0]


def permute_dims(x: ArrayLike, *, axes: Sequence[int]) -> Array:
    """`x` with its axes in another order.

    Args:
        x (any): The tensor to rearrange.
        axes: Every axis of `x`, once.

    Returns:
        out: Its axis `i` is axis `axes[i]` of `x`.
    """
    return call("permute_dims", x, axes=axes)[0]


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """`x ** y`. An integer to a negative power is truncated toward 0.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("pow", x, y)[0]


def prod(
    x: ArrayLike,
    *,
    axis: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
) -> Array:
    """The product of `x` over some axes, or all of them.

    An empty product is 1. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        dtype: Elements are cast to this first. By default bools and narrower integers use int64.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("prod", x, axis=axis, dtype=dtype, keepdim=keepdim)[0]


def put_along_axis(
    arr: ArrayLike, indices: ArrayLike, values: ArrayLike, *, axis: int = -1, reduce: str = "assign"
) -> Array:
    """A copy of `arr` with values stored or added at some positions along an axis.

    `indices` has the rank of `arr`. It and `values` stretch to the shape of `arr`, with the size
    of `indices` along the axis. When stored indices repeat, the last wins. A GPU adds repeats in
    any order, so the last bits of a float may differ between runs.

    Args:
        arr (any): The original. It is not changed.
        indices (int32, int64): Positions. Negative ones count from the end. One out of range is an
            error.
        values (any): The new data.
        axis: The axis that the positions count along.
        reduce: Whether to store or to add.

    Returns:
        out: Has the shape and dtype of `arr`.
    """
    return call("put_along_axis", arr, indices, values, axis=axis, reduce=reduce)[0]


def qr(x: ArrayLike, *, mode: str = "reduced") -> tuple[Array, Array]:
    """Each matrix as `q @ r`, where `q` has orthonormal columns and `r` is upper triangular.

    Args:
        x (float32, float64, complex64, complex128): `[..., M, N]`. `K` is the lesser of `M` and
            `N`.
        mode: `complete` makes `K` equal `M`.

    Returns:
        q: `[..., M, K]`.
        r: `[..., K, N]`.
    """
    q, r = call("qr", x, mode=mode)
    return q, r


def random_integers(
    seed: ArrayLike, low: ArrayLike, high: ArrayLike, *, shape: int | Sequence[int]
) -> Array:
    """Random integers, evenly spread from `low` to `high`, both included.

    The range wraps around where `high` is below `low`.

    Args:
        seed (any integer): Has rank 0. Equal seeds give equal results.
        low (any integer): The least. It stretches to `shape`.
        high (any integer): The greatest. It stretches to `shape`.
        shape: The shape of the result.

    Returns:
        out: The sample, with the dtype of the bounds.
    """
    return call("random_integers", seed, low, high, shape=shape)[0]


def random_normal(
    seed: ArrayLike, *, shape: int | Sequence[int], dtype: DTypeLike = "float64"
) -> Array:
    """Random floats, normal with mean 0 and variance 1.

    Args:
        seed (any integer): Has rank 0. Equal seeds give equal results.
        shape: The shape of the result.
        dtype: The dtype of the result.

    Returns:
        out: The sample.
    """
    return call("random_normal", seed, shape=shape, dtype=dtype)[0]


def random_uniform(
    seed: ArrayLike, *, shape: int | Sequence[int], dtype: DTypeLike = "float64"
) -> Array:
    """Random floats, evenly spread over `[0, 1)`.

    Args:
        seed (any integer): Has rank 0. Equal seeds give equal results.
        shape: The shape of the result.
        dtype: The dtype of the result.

    Returns:
        out: The sample.
    """
    return call("random_uniform", seed, shape=shape, dtype=dtype)[0]


def real(x: ArrayLike) -> Array:
    """The real part of `x`.

    Args:
        x (complex64, complex128): The operand.

    Returns:
        out: Has the shape of `x`, and its dtype, or that of its parts.
    """
    return call("real", x)[0]


def recurrence(
    inputs: ArrayLike, weight: ArrayLike, bias: ArrayLike, initial: ArrayLike, *, cell: str = "lstm"
) -> Array:
    """The loop over time of `lstm` or `gru`, on inputs that are already projected.

    A cell has `G` gates, and `S` states, of which the hidden one is the first.

    Args:
        inputs (float32, float64): `[T, B, G * H]`: `x @ input_weight.T + input_bias`.
        weight (float32, float64): `[G * H, H]`, for the hidden state.
        bias (float32, float64): `[G * H]`, for the hidden state.
        initial (float32, float64): `[S, B, H]`.
        cell: `G` and `S` are 4 and 2, or 3 and 1.

    Returns:
        states: `[S, T + 1, B, H]`, starting with `initial`.
    """
    return call("recurrence", inputs, weight, bias, initial, cell=cell)[0]


def recurrence_grad(
    g: ArrayLike,
    weight: ArrayLike,
    slopes: ArrayLike,
    keeps: ArrayLike,
    links: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The loop back in time that the gradient of `recurrence` needs.

    `totals` starts as `g`. For each `t` from the last, with `h = totals[0, t + 1]`:

    1. `u` is `h` for a GRU, and `totals[1, t + 1] + links[t] * h` for an LSTM.
    2. `by_gates[t]` is `slopes[t]` times `u` for the first three gates, and `h` for a fourth.
    3. `totals[-1, t] += keeps[t] * u`, and `totals[0, t] += by_gates[t] @ weight`.

    Args:
        g (float32, float64): `[S, T + 1, B, H]`, the cotangent of the states.
        weight (float32, float64): `[G * H, H]`.
        slopes (float32, float64): `[T, B, G * H]`.
        keeps (float32, float64): `[T, B, H]`.
        links (float32, float64, optional): `[T, B, H]` for an LSTM, and absent for a GRU.

    Returns:
        totals: Like `g`.
        by_gates: Like `slopes`.
    """
    totals, by_gates = call("recurrence_grad", g, weight, slopes, keeps, links)
    return totals, by_gates


def reduce_as(x: ArrayLike, target: ArrayLike) -> Array:
    """`x` summed down to the shape of `target`, which must stretch to the shape of `x`.

    Args:
        x (any float, int32, int64): The terms.
        target (any float, int32, int64): Only its shape is used.

    Returns:
        out: Has the shape of `target`. Integers give int64.
    """
    return call("reduce_as", x, target)[0]


def relu(x: ArrayLike) -> Array:
    """`x` where it is positive, and 0 elsewhere. NaN stays NaN.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("relu", x)[0]


def remainder(x: ArrayLike, y: ArrayLike) -> Array:
    """`x % y`, with the sign of `y`. An integer `x % 0` is 0.

    Args:
        x (any float or integer): The left operand.
        y (any float or integer): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("remainder", x, y)[0]


def repeat_indices(counts: ArrayLike) -> Array:
    """Each position in `counts`, as many times as it says there.

    `take` with the result repeats the slices of a tensor. A negative count is an error.

    Args:
        counts (int32, int64): 1-D.

    Returns:
        out: int64, 1-D and ascending. Its length is the sum of the counts.
    """
    return call("repeat_indices", counts)[0]


def require(
    x: ArrayLike, condition: ArrayLike, *, message: str = "the condition does not hold."
) -> Array:
    """`x`, unless an element of `condition` is false. Then it is an error.

    It lets a graph refuse bad data. The check is made only if the result is used.

    Args:
        x (any): The tensor to pass on.
        condition (bool): Of any shape.
        message: What the error says.

    Returns:
        out: Has the shape, dtype and elements of `x`.
    """
    return call("require", x, condition, message=message)[0]


def reshape(
    x: ArrayLike, shape_tensor: ArrayLike | None = None, *, shape: int | Sequence[int] | None = None
) -> Array:
    """The elements of `x`, in row-major order, in another shape.

    One size may be -1, and takes what is left. The others must then not be 0.

    Args:
        x (any): The tensor to rearrange.
        shape_tensor (int32, int64, optional): 1-D. Overrides `shape`.
        shape: The shape of the result.

    Returns:
        out: Has as many elements as `x`.
    """
    return call("reshape", x, shape_tensor, shape=shape)[0]


def rfftn(
    x: ArrayLike,
    *,
    s: Sequence[int] | None = None,
    axes: Sequence[int] = (-1,),
    norm: str = "backward",
) -> Array:
    """`fftn` of a real tensor, without the frequencies that mirror others.

    Each axis of `x` is cut, or padded with zeros, to what `s` calls for.
    By default it keeps its length.
    A length of `n` on the last of `axes` gives `n // 2 + 1` frequencies.

    Args:
        x (float32, float64): The tensor to transform.
        s: The length of the signal on each of `axes`.
        axes: The axes to transform. At least one.
        norm: Which direction divides by the length. With `ortho`, both divide by its root.

    Returns:
        out: Complex.
    """
    return call("rfftn", x, s=s, axes=axes, norm=norm)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-05,
    begin_norm_axis: int = -1,
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale`, over the last axes.

    Args:
        x (any float): The tensor to normalise.
        scale (any float, optional): 1-D, with an entry for each normalised element. 1 if absent.
        epsilon: Added to the mean square.
        begin_norm_axis: The first of the axes to normalise over.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("rms_norm", x, scale, epsilon=epsilon, begin_norm_axis=begin_norm_axis)[0]


def roll(x: ArrayLike, *, shift: int, axis: int = 0) -> Array:
    """`x` moved along an axis. What leaves at one end comes back at the other.

    Args:
        x (any): The tensor to move.
        shift: How far, toward the end. It may be negative.
        axis: The axis to move along.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("roll", x, shift=shift, axis=axis)[0]


def round(x: ArrayLike) -> Array:
    """`x` rounded to the nearest integer. Ties go to the even one.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("round", x)[0]


def searchsorted(
    sorted_sequence: ArrayLike, values: ArrayLike, *, out_int32: bool = False, right: bool = False
) -> Array:
    """For each value, how many elements of a sorted sequence come before it.

    A 1-D sequence serves values of any rank. Otherwise the ranks and all dims but the last
    must be equal, and rows are searched pairwise. The dtypes may differ, and are then compared
    in NumPy's common type. NaN comes after +inf and ties with itself. An unsorted row is not an
    error, and gives some index in `[0, length]`.

    Args:
        sorted_sequence (any float or integer): Ascending along its last axis.
        values (any float or integer): What to look for.
        out_int32: Give int32 and not int64.
        right: Count the elements `<=` a value, not those `<` it.

    Returns:
        out: Has the shape of `values`.
    """
    return call("searchsorted", sorted_sequence, values, out_int32=out_int32, right=right)[0]


def sequence_mask(
    x: ArrayLike,
    max_len_tensor: ArrayLike | None = None,
    *,
    max_len: int = -1,
    out_dtype: DTypeLike = "int64",
) -> Array:
    """A row of ones and then zeros for each length.

    `y[..., j]` is 1 where `j < x[...]`. Float lengths are compared unrounded, but truncated
    when the width is derived from them; a length that is not finite is then an error.

    Args:
        x (float32, float64, int32, int64): The lengths.
        max_len_tensor (int32, int64, optional): Shape `[]` or `[1]`, not negative. Overrides
            `max_len`.
        max_len: The width. If negative, the largest length, and at least 0.
        out_dtype: The dtype of the mask.

    Returns:
        y: Has the shape of `x`, followed by the width.
    """
    return call("sequence_mask", x, max_len_tensor, max_len=max_len, out_dtype=out_dtype)[0]


def set_value(
    x: ArrayLike,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
    axes: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: int | Sequence[int] = (),
    values: Sequence[float],
) -> Array:
    """A copy of `x` with a region overwritten by listed numbers.

    This is `set_value_with_tensor` with the new data carried in attributes.

    Args:
        x (any): The original, of rank at most 6. It is not changed.
        starts: For each of `axes`, the first index.
        ends: For each of `axes`, the index to stop before.
        steps: For each of `axes`, a non-zero step. Empty means all 1.
        axes: The axes to restrict. Others are taken whole.
        decrease_axes: Those of `axes` that select one element and that the new data lacks, as in
            `x[3]`.
        none_axes: Axes of `x` in front of which the new data has an extra 1, as in `x[None]`.
        shape: The shape of the new data. Empty is one scalar.
        values: The new data, flat and row-major.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call(
        "set_value",
        x,
        starts=starts,
        ends=ends,
        steps=steps,
        axes=axes,
        decrease_axes=decrease_axes,
        none_axes=none_axes,
        shape=shape,
        values=values,
    )[0]


def set_value_with_tensor(
    x: ArrayLike,
    values: ArrayLike,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
    axes: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Array:
    """A copy of `x` with a region overwritten by a tensor.

    Axis `axes[i]` is restricted to the Python slice `starts[i]:ends[i]:steps[i]`. With a
    negative step, an end of -1 still means the last element: to reach index 0, use an end below
    minus the size. `values` loses surplus leading dims of 1, is stretched to the region's shape
    as `decrease_axes` and `none_axes` change it, and is written in slice order.

    Args:
        x (any): The original, of rank at most 6. It is not changed.
        values (any): The new data.
        starts: For each of `axes`, the first index.
        ends: For each of `axes`, the index to stop before.
        steps: For each of `axes`, a non-zero step. Empty means all 1.
        axes: The axes to restrict. Others are taken whole.
        decrease_axes: Those of `axes` that select one element and that the new data lacks, as in
            `x[3]`.
        none_axes: Axes of `x` in front of which the new data has an extra 1, as in `x[None]`.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call(
        "set_value_with_tensor",
        x,
        values,
        starts=starts,
        ends=ends,
        steps=steps,
        axes=axes,
        decrease_axes=decrease_axes,
        none_axes=none_axes,
    )[0]


def shape(x: ArrayLike) -> Array:
    """The dims of `x`, as a tensor.

    Args:
        x (any): Only its shape is used.

    Returns:
        out: int64, with one element for each axis.
    """
    return call("shape", x)[0]


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`, computed without overflow.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sigmoid", x)[0]


def sigmoid_cross_entropy_with_logits(
    x: ArrayLike,
    label: ArrayLike,
    pos_weight: ArrayLike | None = None,
    *,
    normalize: bool = False,
    ignore_index: int = -100,
) -> Array:
    """Binary cross-entropy of each logit against its label.

    `out = pos_weight * label * softplus(-x) + (1 - label) * softplus(x)`, computed without
    overflow. All inputs have the same shape: nothing broadcasts or is reduced.

    Args:
        x (float32, float64): The logits.
        label (float32, float64): The targets. Soft labels are allowed.
        pos_weight (float32, float64, optional): Scales the positive term. 1 if absent.
        normalize: Divide by the number of labels that are not ignored.
        ignore_index: A label exactly equal to this has a loss of 0.

    Returns:
        out: The loss of each element.
    """
    return call(
        "sigmoid_cross_entropy_with_logits",
        x,
        label,
        pos_weight,
        normalize=normalize,
        ignore_index=ignore_index,
    )[0]


def sign(x: ArrayLike) -> Array:
    """-1, 0 or 1. NaN stays NaN.

    Args:
        x (any float or integer): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sign", x)[0]


def signbit(x: ArrayLike) -> Array:
    """Whether the sign bit of `x` is set, as it is in -0.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape of `x`, and dtype bool.
    """
    return call("signbit", x)[0]


def sin(x: ArrayLike) -> Array:
    """The sine of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sin", x)[0]


def sinh(x: ArrayLike) -> Array:
    """The hyperbolic sine of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sinh", x)[0]


def slice(
    x: ArrayLike,
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
) -> Array:
    """A region of `x`, chosen by Python slices.

    Axis `axes[i]` is restricted to `starts[i]:ends[i]:steps[i]`. Negative bounds count from
    the end, and bounds out of range are clamped.

    Args:
        x (any): The tensor to read.
        axes: The axes to restrict. Others are taken whole.
        starts: For each of `axes`, the first index.
        ends: For each of `axes`, the index to stop before.
        steps: For each of `axes`, a non-zero step. Empty means all 1.

    Returns:
        out: The region, with the rank of `x`.
    """
    return call("slice", x, axes=axes, starts=starts, ends=ends, steps=steps)[0]


def slice_scatter(
    x: ArrayLike,
    values: ArrayLike,
    *,
    axes: Sequence[int] = (),
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
) -> Array:
    """A copy of `x` with the region that `slice` would read overwritten.

    Args:
        x (any): The original. It is not changed.
        values (any): The new data. It stretches to the region.
        axes: The axes to restrict. Others are taken whole.
        starts: For each of `axes`, the first index.
        ends: For each of `axes`, the index to stop before.
        steps: For each of `axes`, a non-zero step. Empty means all 1.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("slice_scatter", x, values, axes=axes, starts=starts, ends=ends, steps=steps)[0]


def slogdet(x: ArrayLike) -> tuple[Array, Array]:
    """The determinant of each matrix, in a form that cannot overflow.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.

    Returns:
        sign: The determinant over its magnitude, or 0 if that is.
        logabsdet: The logarithm of its magnitude. It is real.
    """
    sign, logabsdet = call("slogdet", x)
    return sign, logabsdet


def softmax(x: ArrayLike, *, axis: int = -1) -> Array:
    """`exp(x) / sum(exp(x))` along an axis.

    It does not overflow. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float): The scores.
        axis: The axis of the classes.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("softmax", x, axis=axis)[0]


def solve(x: ArrayLike, y: ArrayLike) -> Array:
    """The solution of `x @ out = y`.

    The batch dims broadcast. A singular `x` is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., N, N]`.
        y (float32, float64, complex64, complex128): `[..., N, K]`.

    Returns:
        out: `[..., N, K]`.
    """
    return call("solve", x, y)[0]


def sort(x: ArrayLike, *, axis: int = -1, descending: bool = False) -> Array:
    """`x` sorted along an axis.

    Ties keep their order, the two zeros tie, and NaN ranks above +inf.

    Args:
        x (any float or integer): The tensor to sort.
        axis: The axis to sort along.
        descending: Put the greatest first.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sort", x, axis=axis, descending=descending)[0]


def split(x: ArrayLike, *, sections: Sequence[int], axis: int = 0) -> tuple[Array, ...]:
    """`x` cut along an axis into consecutive pieces of the listed sizes.

    Args:
        x (any): The tensor to cut.
        sections: The size of each piece. One may be -1, and takes the remainder.
        axis: The axis to cut along.

    Returns:
        out: One piece for each entry of `sections`.
    """
    return call("split", x, sections=sections, axis=axis)


def split_with_num(x: ArrayLike, *, num: int, axis: int = 0) -> tuple[Array, ...]:
    """`x` cut along an axis into equal pieces.

    Args:
        x (any): The tensor to cut.
        num: The number of pieces. It must divide the axis.
        axis: The axis to cut along.

    Returns:
        out: `num` pieces.
    """
    return call("split_with_num", x, num=num, axis=axis)


def sqrt(x: ArrayLike) -> Array:
    """The square root of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("sqrt", x)[0]


def square(x: ArrayLike) -> Array:
    """`x * x`.

    Args:
        x (any but bool): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("square", x)[0]


def squared_l2_norm(x: ArrayLike) -> Array:
    """The sum of the squares of all the elements of `x`.

    Args:
        x (any float): The tensor to reduce.

    Returns:
        out: Has shape `[1]`. 0 if `x` is empty.
    """
    return call("squared_l2_norm", x)[0]


def squeeze(x: ArrayLike, *, axis: int | Sequence[int] = ()) -> Array:
    """`x` without those of the listed dims that are 1.

    The others are kept. Shape inference cannot tell the rank if a listed dim is symbolic and
    might be 1. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The tensor to rearrange.
        axis: The dims to look at. Empty means all.

    Returns:
        out: Has the elements of `x`.
    """
    return call("squeeze", x, axis=axis)[0]


def stack(*x: ArrayLike | Sequence[ArrayLike], axis: int = 0) -> Array:
    """Tensors joined along a new axis.

    Args:
        x (any): One or more, of the same shape.
        axis: The place of the new axis in the result.

    Returns:
        out: The new dim is the number of inputs.
    """
    return call("stack", *x, axis=axis)[0]


def std(
    x: ArrayLike, *, axis: int | Sequence[int] = (), correction: float = 0, keepdim: bool = False
) -> Array:
    """The square root of `var`.

    It is right wherever it fits, though the squares may not. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        correction: Taken from the count that divides.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("std", x, axis=axis, correction=correction, keepdim=keepdim)[0]


def stop_gradient(x: ArrayLike) -> Array:
    """`x`, as a constant that no gradient flows through.

    Args:
        x (any): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("stop_gradient", x)[0]


def subtract(x: ArrayLike, y: ArrayLike) -> Array:
    """`x - y`. Integers wrap around.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("subtract", x, y)[0]


def sum(
    x: ArrayLike,
    *,
    axis: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
) -> Array:
    """The sum of `x` over some axes, or all of them.

    An empty sum is 0. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        dtype: Elements are cast to this first. By default bools and narrower integers use int64.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("sum", x, axis=axis, dtype=dtype, keepdim=keepdim)[0]


def svd(x: ArrayLike, *, full_matrices: bool = False) -> tuple[Array, Array, Array]:
    """The singular value decomposition of each matrix: `(u * s) @ vh`.

    An element that is not finite is an error.

    Args:
        x (float32, float64, complex64, complex128): `[..., M, N]`. `K` is the lesser of `M` and
            `N`.
        full_matrices: Complete `u` and `vh` to square matrices.

    Returns:
        u: `[..., M, K]`, with orthonormal columns.
        s: `[..., K]`, real and descending.
        vh: `[..., K, N]`, with orthonormal rows.
    """
    u, s, vh = call("svd", x, full_matrices=full_matrices)
    return u, s, vh


def swiglu(x: ArrayLike, y: ArrayLike | None = None) -> Array:
    """The gated activation `a * sigmoid(a) * b`.

    With `y`, `a` is `x` and `b` is `y`. Without it, they are the first and second halves of
    the last axis of `x`.

    Args:
        x (any float): The gate, or both halves.
        y (any float, optional): The gated values, with exactly the shape of `x`.

    Returns:
        out: Has the shape of `x`, with the last dim halved if there is no `y`.
    """
    return call("swiglu", x, y)[0]


def swish(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("swish", x)[0]


def take(x: ArrayLike, indices: ArrayLike, *, axis: int = 0) -> Array:
    """The slices of `x` at some positions along an axis.

    Args:
        x (any): The tensor to read.
        indices (int32, int64): Positions, of any shape. Negative ones count from the end. One out
            of range is an error.
        axis: The axis that they count along.

    Returns:
        out: Has the shape of `x`, with that of `indices` in place of the axis.
    """
    return call("take", x, indices, axis=axis)[0]


def take_along_axis(arr: ArrayLike, indices: ArrayLike, *, axis: int = -1) -> Array:
    """For each index, the element of `arr` at that position along an axis.

    The two have the same rank, and their other dims broadcast.

    Args:
        arr (any): The tensor to read.
        indices (int32, int64): Positions. Negative ones count from the end. One out of range is an
            error.
        axis: The axis that they count along.

    Returns:
        out: Along the axis it has the size of `indices`.
    """
    return call("take_along_axis", arr, indices, axis=axis)[0]


def tan(x: ArrayLike) -> Array:
    """The tangent of `x`, in radians.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("tan", x)[0]


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent of `x`.

    Args:
        x (any float or complex): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("tanh", x)[0]


def tile(x: ArrayLike, *, repeat_times: Sequence[int] = ()) -> Array:
    """`x` repeated along each axis.

    The shorter of the shape and the repeats is padded with leading 1s.

    Args:
        x (any): The tensor to repeat.
        repeat_times: A count for each axis. May be 0.

    Returns:
        out: Each dim is multiplied by its count.
    """
    return call("tile", x, repeat_times=repeat_times)[0]


def topk(
    x: ArrayLike, *, k: int = 1, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The `k` greatest or least elements along an axis, best first.

    Ties keep their order, the two zeros tie, and NaN ranks above +inf. A rank-0 `x` accepts
    axis 0 or -1, with `k = 1`.

    Args:
        x (any float, int32, int64): The tensor to choose from.
        k: How many: from 0 to the size of the axis.
        axis: The axis to sort along.
        largest: Take the greatest, not the least.
        sorted: Has no effect: the result is always sorted.

    Returns:
        out: The elements.
        indices: Their positions, as int64.
    """
    out, indices = call("topk", x, k=k, axis=axis, largest=largest, sorted=sorted)
    return out, indices


def trace(x: ArrayLike, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum along a diagonal.

    It adds the cells whose `axis2` index is their `axis1` index plus `offset`. An offset off the
    matrix gives 0.

    Args:
        x (any float, int32, int64): Has at least two dims.
        offset: How far above the main diagonal.
        axis1: The axis of the rows.
        axis2: The axis of the columns.

    Returns:
        out: Has the other dims, and the dtype of `x`.
    """
    return call("trace", x, offset=offset, axis1=axis1, axis2=axis2)[0]


def tril(x: ArrayLike, *, offset: int = 0) -> Array:
    """`x` with zeros above a diagonal of its last two axes.

    Args:
        x (any): Has at least two dims.
        offset: How far above the main diagonal.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("tril", x, offset=offset)[0]


def triu(x: ArrayLike, *, offset: int = 0) -> Array:
    """`x` with zeros below a diagonal of its last two axes.

    Args:
        x (any): Has at least two dims.
        offset: How far above the main diagonal.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("triu", x, offset=offset)[0]


def trunc(x: ArrayLike) -> Array:
    """`x` rounded toward zero.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("trunc", x)[0]


def unbind(input: ArrayLike, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `input` along an axis, each without that axis.

    The size of the axis is the number of outputs, so shape inference needs it to be a constant.

    Args:
        input (any): The tensor to take apart.
        axis: The axis to remove.

    Returns:
        out: One tensor for each index along the axis.
    """
    return call("unbind", input, axis=axis)


def unique(
    x: ArrayLike, *, axis: int | None = None, dtype: DTypeLike = "int64"
) -> tuple[Array, Array, Array, Array]:
    """The distinct items of `x`, in ascending order.

    Slices, and the parts of complex numbers, are compared lexicographically.
    The two zeros are one item, shown as the earlier.
    NaN equals nothing and sorts last, so each NaN, and each slice that has one, is its own item.

    Args:
        x (any): The items.
        axis: The items are the slices along this axis, or else all the elements.
        dtype: The dtype of the positions and counts.

    Returns:
        out: The distinct items: 1-D, or `x` with fewer slices along `axis`.
        indices: Where each first occurs.
        inverse: For each item of `x`, its place in `out`. Always 1-D.
        counts: How often each occurs.
    """
    out, indices, inverse, counts = call("unique", x, axis=axis, dtype=dtype)
    return out, indices, inverse, counts


def unique_consecutive(
    x: ArrayLike, *, axis: int | None = None, dtype: DTypeLike = "int64"
) -> tuple[Array, Array, Array]:
    """`x` with each run of equal neighbours collapsed to its first item.

    Items and equality are those of `unique`, but nothing is sorted.

    Args:
        x (any): The items.
        axis: The items are the slices along this axis, or else all the elements.
        dtype: The dtype of the positions and counts.

    Returns:
        out: One item for each run: 1-D, or `x` with fewer slices along `axis`.
        inverse: For each item of `x`, the number of its run. Always 1-D.
        counts: The length of each run.
    """
    out, inverse, counts = call("unique_consecutive", x, axis=axis, dtype=dtype)
    return out, inverse, counts


def unpool3d(
    x: ArrayLike,
    indices: ArrayLike,
    *,
    ksize: Sequence[int],
    strides: Sequence[int] = (1, 1, 1),
    paddings: Sequence[int] = (0, 0, 0),
    output_size: int | Sequence[int] = (0, 0, 0),
    data_format: str = "NCDHW",
) -> Array:
    """Undoes 3-D max pooling.

    The output is zero, except that each element of `x` is stored at the flat position
    `indices[...]` inside its own `(n, c)` volume. When indices repeat, the last element in
    row-major order wins. An index outside the volume is an error.

    If `output_size` is all zeros, each spatial size is `(d - 1) * stride - 2 * padding + k`.
    `ksize`, `strides` and `paddings` have no other effect.

    Args:
        x (float32, float64, int64): The pooled values, `[N, C, D, H, W]`.
        indices (int32, int64): Where each came from, with the shape of `x`.
        ksize: The pooling window: three sizes.
        strides: The pooling strides.
        paddings: The pooling paddings.
        output_size: The spatial size of the result.
        data_format: The order of the axes.

    Returns:
        out: `[N, C]` followed by the spatial size.
    """
    return call(
        "unpool3d",
        x,
        indices,
        ksize=ksize,
        strides=strides,
        paddings=paddings,
        output_size=output_size,
        data_format=data_format,
    )[0]


def var(
    x: ArrayLike, *, axis: int | Sequence[int] = (), correction: float = 0, keepdim: bool = False
) -> Array:
    """The variance of `x` over some axes, or all of them.

    It is NaN unless there are more elements than `correction`. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any float): The tensor to reduce.
        axis: The axes to reduce. Empty means all.
        correction: Taken from the count that divides.
        keepdim: Keep the reduced axes, with size 1.

    Returns:
        out: Has the dims that are not reduced.
    """
    return call("var", x, axis=axis, correction=correction, keepdim=keepdim)[0]


def viterbi_decode(
    potentials: ArrayLike,
    transition_params: ArrayLike,
    lengths: ArrayLike,
    *,
    include_bos_eos_tag: bool = True,
) -> tuple[Array, Array]:
    """The tags of each sequence that maximise its potentials plus its transitions.

    Ties take the lower tag, deciding from the last step backwards. A length outside `[1, T]` is
    an error.

    Args:
        potentials (float32, float64): `[B, T, N]`: the score of each tag at each step.
        transition_params (float32, float64): `[N, N]`: the score of `[previous, next]`.
        lengths (int32, int64): `[B]`: steps in use.
        include_bos_eos_tag: Also add `transition_params[N - 1, first]` and `transition_params[N -
            2, last]`.

    Returns:
        scores: `[B]`: the best totals.
        path: int64 `[B, max(lengths)]`: the tags, padded with 0.
    """
    scores, path = call(
        "viterbi_decode",
        potentials,
        transition_params,
        lengths,
        include_bos_eos_tag=include_bos_eos_tag,
    )
    return scores, path


def warpctc(
    logits: ArrayLike,
    label: ArrayLike,
    logits_length: ArrayLike | None = None,
    labels_length: ArrayLike | None = None,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
    logits_offsets: Sequence[int] | None = None,
    label_offsets: Sequence[int] | None = None,
) -> tuple[Array, Array]:
    """The CTC loss of each sequence, and its derivative by the logits.

    The logits are unnormalised: the op applies softmax. Give both lengths (the padded form) or
    both offsets (the packed form). In the padded form, cells past a length are ignored.

    A sequence with fewer frames than its label has entries and adjacent repeats is infeasible.
    Its loss is +inf and its gradient 0, and the rest of the batch is unaffected. A length out
    of range is an error, and so is a used label that is `blank` or outside `[0, C)`.

    To mask a class, use -inf. If every path needs a logit below about -1e15, the gradient is lost
    to rounding. `warpctcgrad` is a constant to `vjp` and `grad`: it takes no cotangent.

    Args:
        logits (float32, float64): `[T, B, C]`. Packed: `[R, ...]`, whose trailing dims make `C`.
        label (int32, int64): `[B, L]`. Packed: `[S, 1]`.
        logits_length (int32, int64, optional): `[B]`: frames in use.
        labels_length (int32, int64, optional): `[B]`: labels in use.
        blank: The class that stands for no label.
        norm_by_times: Divide the gradient, but neither output, by the frames.
        logits_offsets: `B + 1` row boundaries, from 0 to `R`.
        label_offsets: `B + 1` row boundaries, from 0 to `S`.

    Returns:
        loss: `[B, 1]`: minus the log-probability of each label.
        warpctcgrad: `[T, B, C]`, 0 past each end. Packed: `T` is the longest.
    """
    loss, warpctcgrad = call(
        "warpctc",
        logits,
        label,
        logits_length,
        labels_length,
        blank=blank,
        norm_by_times=norm_by_times,
        logits_offsets=logits_offsets,
        label_offsets=label_offsets,
    )
    return loss, warpctcgrad


def warprnnt(
    input: ArrayLike,
    label: ArrayLike,
    input_lengths: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    fastemit_lambda: float = 0.0,
) -> Array:
    """The transducer loss of each sequence.

    It is minus the log of the total weight of the lattice paths, in which a blank advances time,
    a label advances `u`, and the last step is a blank. A length out of range is an error, and so
    is a used label that is `blank` or outside `[0, V)`.

    Args:
        input (float32, float64): `[B, T, U + 1, V]`: log-probabilities. No softmax is applied.
        label (int32, int64): `[B, U]`.
        input_lengths (int32, int64): `[B]`: frames in use, from 1 to `T`.
        label_lengths (int32, int64): `[B]`: labels in use, from 0 to `U`.
        blank: The class that advances time.
        fastemit_lambda: Scales the gradient of the labels' steps by 1 plus this. The loss is
            unchanged.

    Returns:
        loss: `[B]`.
    """
    return call(
        "warprnnt",
        input,
        label,
        input_lengths,
        label_lengths,
        blank=blank,
        fastemit_lambda=fastemit_lambda,
    )[0]


def warprnnt_grad(
    input: ArrayLike,
    label: ArrayLike,
    input_lengths: ArrayLike,
    label_lengths: ArrayLike,
    *,
    blank: int = 0,
    fastemit_lambda: float = 0.0,
) -> Array:
    """The derivative of each sequence's `warprnnt` loss by its log-probabilities.

    Args:
        input (float32, float64): `[B, T, U + 1, V]`: log-probabilities. No softmax is applied.
        label (int32, int64): `[B, U]`.
        input_lengths (int32, int64): `[B]`: frames in use, from 1 to `T`.
        label_lengths (int32, int64): `[B]`: labels in use, from 0 to `U`.
        blank: The class that advances time.
        fastemit_lambda: Scales the gradient of the labels' steps by 1 plus this. The loss is
            unchanged.

    Returns:
        out: Has the shape of `input`. 0 past a length, or if the loss is +inf.
    """
    return call(
        "warprnnt_grad",
        input,
        label,
        input_lengths,
        label_lengths,
        blank=blank,
        fastemit_lambda=fastemit_lambda,
    )[0]


def weighted_take(x: ArrayLike, indices: ArrayLike, weights: ArrayLike, *, axis: int = 0) -> Array:
    """Weighted sums of slices of `x` along an axis.

    On axis 0, `out[j]` is the sum over `k` of `weights[j, k] * x[indices[j, k]]`.

    Args:
        x (float32, float64): The tensor to read.
        indices (int32, int64): `[J, K]`. Negative ones count from the end.
        weights (float32, float64): `[J, K]`.
        axis: The axis that the indices count along.

    Returns:
        out: Has the shape of `x`, with `J` along the axis.
    """
    return call("weighted_take", x, indices, weights, axis=axis)[0]


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    """`x` where `condition` is true, and `y` elsewhere.

    Args:
        condition (bool): Chooses between the two.
        x (any): Taken where it is true.
        y (any): Taken where it is false.

    Returns:
        out: Has the shape that all three broadcast to.
    """
    return call("where", condition, x, y)[0]
