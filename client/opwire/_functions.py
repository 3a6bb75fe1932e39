"""One function for each op. `make generate` writes this file from the ops' declarations."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from opwire._array import Array, call

__all__ = [
    "abs",
    "add",
    "astype",
    "divide",
    "equal",
    "exp",
    "expand_as",
    "full",
    "lerp",
    "less",
    "less_equal",
    "log1p",
    "masked_select",
    "maximum",
    "multiply",
    "negative",
    "not_equal",
    "one_hot",
    "pad",
    "searchsorted",
    "sequence_mask",
    "set_value",
    "set_value_with_tensor",
    "sigmoid_cross_entropy_with_logits",
    "slice",
    "split",
    "subtract",
    "sum",
    "swiglu",
    "unbind",
    "unique",
    "unique_consecutive",
    "unpool3d",
    "warpctc",
    "where",
]


def abs(x: ArrayLike) -> Array:
    """The magnitude of `x`.

    Args:
        x (any but bool): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("abs", x)[0]


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """`x + y`. Integers wrap around.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("add", x, y)[0]


def astype(x: ArrayLike, *, dtype: DTypeLike) -> Array:
    """`x` converted to another dtype.

    A float becomes an integer by truncation toward zero. Beyond the integer's range it
    saturates, and NaN gives 0. An integer that does not fit a narrower one wraps around.

    Args:
        x (any): The tensor to convert.
        dtype: The dtype of the result.

    Returns:
        out: Has the shape of `x`.
    """
    return call("astype", x, dtype=dtype)[0]


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """`x / y`.

    Args:
        x (any float): The left operand.
        y (any float): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("divide", x, y)[0]


def equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x == y`. NaN equals nothing.

    Args:
        x (any): The left operand.
        y (any): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("equal", x, y)[0]


def exp(x: ArrayLike) -> Array:
    """`e` to the power `x`.

    Args:
        x (any float): The operand.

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


def full(*, shape: Sequence[int], fill_value: float, dtype: DTypeLike) -> Array:
    """A tensor with one value in every cell.

    Args:
        shape: The shape of the result.
        fill_value: The value.
        dtype: The dtype of the result.

    Returns:
        out: The filled tensor.
    """
    return call("full", shape=shape, fill_value=fill_value, dtype=dtype)[0]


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
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("less", x, y)[0]


def less_equal(x: ArrayLike, y: ArrayLike) -> Array:
    """`x <= y`.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype bool.
    """
    return call("less_equal", x, y)[0]


def log1p(x: ArrayLike) -> Array:
    """`log(1 + x)`, accurate for small `x`.

    Args:
        x (any float): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("log1p", x)[0]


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


def maximum(x: ArrayLike, y: ArrayLike) -> Array:
    """The larger of `x` and `y`, or NaN if either is.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("maximum", x, y)[0]


def multiply(x: ArrayLike, y: ArrayLike) -> Array:
    """`x * y`. Integers wrap around.

    Args:
        x (any but bool): The left operand.
        y (any but bool): The right operand.

    Returns:
        out: Has the broadcast shape, and dtype as `x`.
    """
    return call("multiply", x, y)[0]


def negative(x: ArrayLike) -> Array:
    """`-x`.

    Args:
        x (any but bool): The operand.

    Returns:
        out: Has the shape and dtype of `x`.
    """
    return call("negative", x)[0]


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


def searchsorted(
    sorted_sequence: ArrayLike, values: ArrayLike, *, out_int32: bool = False, right: bool = False
) -> Array:
    """For each value, how many elements of a sorted sequence come before it.

    A 1-D sequence serves values of any rank. Otherwise the ranks and all dims but the last
    must be equal, and rows are searched pairwise. The dtypes may differ, and are then compared
    in NumPy's common type. NaN comes after +inf and ties with itself. An unsorted row is not an
    error, and gives some index in `[0, length]`.

    Args:
        sorted_sequence (any float, int32, int64): Ascending along its last axis.
        values (any float, int32, int64): What to look for.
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
    shape: Sequence[int] = (),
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
    x: ArrayLike, *, axis: Sequence[int] = (), dtype: DTypeLike | None = None, keepdim: bool = False
) -> Array:
    """The sum of `x` over some axes, or all of them.

    An empty sum is 0. A rank-0 `x` accepts axis 0 or -1.

    Args:
        x (any): The terms.
        axis: The axes to sum over. Empty means all.
        dtype: Elements are cast to this first. By default floats keep theirs, and others use int64.
        keepdim: Keep the summed axes, with size 1.

    Returns:
        out: The sums.
    """
    return call("sum", x, axis=axis, dtype=dtype, keepdim=keepdim)[0]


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

    Slices are compared lexicographically. The two zeros are one item, shown as the earlier.
    NaN equals nothing and sorts last, so each NaN, and each slice that has one, is its own item.

    Args:
        x (any float, int32, int64): The items.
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
        x (any float, int32, int64): The items.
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
    output_size: Sequence[int] = (0, 0, 0),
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
    to rounding.

    Args:
        logits (float32, float64): `[T, B, C]`. Packed: `[R, ...]`, whose trailing dims make `C`.
        label (int32, int64): `[B, L]`. Packed: `[S, 1]`.
        logits_length (int32, int64, optional): `[B]`: frames in use.
        labels_length (int32, int64, optional): `[B]`: labels in use.
        blank: The class that stands for no label.
        norm_by_times: Concerns backpropagation; changes neither output.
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
