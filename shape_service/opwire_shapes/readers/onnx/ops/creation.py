"""Tensors made from attributes, from sizes, or from a shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, numpy_helper

from opwire_ops import dtypes
from opwire_ops.catalog.core.creation import range_length
from opwire_ops.declaration.value import Value
from opwire_ops.errors import quote
from opwire_ops.spec import MAX_RANK, Spec
from opwire_ops.symbolic import Dim, at_least, maximum
from opwire_shapes.contents import compute, reals
from opwire_shapes.contents.context import Context
from opwire_shapes.contents.elements import Element, Unknown, is_dim
from opwire_shapes.lowering.builder import ModelBuilder, Tensor
from opwire_shapes.lowering.operands import (
    item,
    on_axis,
    ops,
    sizes,
    vector,
)
from opwire_shapes.readers.onnx.decoding import attribute_value, constant, malformed, spec_of_tensor
from opwire_shapes.readers.onnx.registry import (
    NONE,
    Lowered,
    Node,
    Result,
    lowering,
    rule,
)


@rule("Constant")
def constant_(
    ctx: Context,
    *,
    value: Spec | None = None,
    sparse_value: Spec | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[bytes] | None = None,
) -> Result:
    if tensor := value or sparse_value:
        return tensor
    for dtype, one, many in (
        ("int64", value_int, value_ints),
        ("float32", value_float, value_floats),
    ):
        if one is not None:
            return constant((), dtype, [one])
        if many is not None:
            return constant([len(many)], dtype, many)
    if value_string is None and value_strings is None:
        raise malformed("a Constant has no value")
    return Spec.of(() if value_strings is None else [len(value_strings)], "string")


def stored_tensor(builder: ModelBuilder, tensor: TensorProto | SparseTensorProto) -> Value:
    """A tensor that the model holds, or whose data the client has kept back under a key."""
    if isinstance(tensor, SparseTensorProto):
        values, places = (stored_tensor(builder, each) for each in (tensor.values, tensor.indices))
        if places.rank == 2:
            strides = [math.prod(tensor.dims[axis + 1 :]) for axis in range(len(tensor.dims))]
            places = ops.sum(places * vector(builder, strides), axis=[1])
        zeros = builder.full([math.prod(tensor.dims)], 0, values.dtype)
        return ops.put_along_axis(zeros, places, values).reshape(tensor.dims)
    spec = spec_of_tensor(tensor)
    has_data = any(field.name.endswith("_data") for field, _ in tensor.ListFields())
    # The onnx package would open the file that an external tensor names.
    if tensor.data_location != TensorProto.EXTERNAL and (has_data or not spec.count):
        return builder.constant(numpy_helper.to_array(tensor))
    if not tensor.doc_string:
        raise malformed(f"the tensor {quote(tensor.name)} has no data")
    return builder.weight(tensor.doc_string, Spec.of(spec.shape, spec.dtype))


@lowering("Constant")
def lower_constant(node: Node, *, stored: Sequence[AttributeProto], out_dtype: str) -> Lowered:
    [value] = stored
    if value.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
        return stored_tensor(node.builder, value.t if value.HasField("t") else value.sparse_tensor)
    return node.builder.constant(np.array(attribute_value(value), out_dtype))


@rule("ConstantOfShape", ranked=NONE)
def constant_of_shape(ctx: Context, shape: Spec, *, value: Spec | None = None) -> Result:
    value = value or constant((), "float32", [0.0])
    return compute.filled(
        ctx.shape_from(shape, "the shape"), value.dtype, ctx.element(value, "value")
    )


@lowering("ConstantOfShape")
def lower_constant_of_shape(
    node: Node, shape: Tensor, *, stored: Sequence[AttributeProto], out_dtype: str
) -> Lowered:
    dims = sizes(shape) if node.known_shape is None else node.shape
    given = [stored_tensor(node.builder, each.t) for each in stored if each.name == "value"]
    fill: Any = given[0] if given else node.builder.full((), 0, out_dtype)
    if fill.literal:
        return node.builder.full(dims, fill.literal.attrs["fill_value"], out_dtype)
    return fill.reshape(()).broadcast_to(dims)  # type: ignore[no-any-return]


@rule("RandomNormal", "RandomUniform", "DequantizePacked", ranked=NONE)
def of_given_shape(ctx: Context, *_: Spec, shape: Sequence[int]) -> Result:
    return ctx.sizes(shape)


def _seed(node: Node, given: float | None) -> Value:
    return node.builder.seed(None if given is None else np.float32(given).view("int32").item())


@lowering("Bernoulli", widens=True)
def lower_bernoulli(node: Node, chances: Tensor, *, seed: float | None = None) -> Lowered:
    # The schema's function compares the other way, and so gives 1 with the chance 1 - p.
    return ops.random_uniform(_seed(node, seed), shape=chances.shape, dtype=chances.dtype) < chances


@lowering("RandomNormal", "RandomNormalLike")
def lower_normal(
    node: Node, *like: Tensor, mean: float, scale: float, out_dtype: str, seed: float | None = None
) -> Lowered:
    shape, dtype = like[0].shape if like else node.shape, dtypes.compute_type(out_dtype)
    return ops.random_normal(_seed(node, seed), shape=shape, dtype=dtype) * scale + mean


@lowering("RandomUniform", "RandomUniformLike")
def lower_uniform(
    node: Node, *like: Tensor, low: float, high: float, out_dtype: str, seed: float | None = None
) -> Lowered:
    shape = like[0].shape if like else node.shape
    return ops.random_uniform(_seed(node, seed), shape=shape, dtype=out_dtype) * (high - low) + low


@rule("Multinomial")
def multinomial(ctx: Context, x: Spec, *, sample_size: int) -> Result:
    ctx.require(x.rank == 2, "the input must be [batch, classes]")
    return x.shape[0], sample_size


@lowering("Multinomial", widens=True)
def lower_multinomial(
    node: Node, x: Tensor, *, sample_size: int, seed: float | None = None
) -> Lowered:
    batch, classes = x.shape
    shape = (batch, sample_size, classes)
    gumbel = -ops.log(-ops.log(ops.random_uniform(_seed(node, seed), shape=shape, dtype=x.dtype)))
    return ops.argmax(x.reshape((batch, 1, classes)) + gumbel, axis=2)


@rule("Shape", ranked=NONE)
def shape_(ctx: Context, x: Spec, *, start: int = 0, end: int | None = None) -> Result:
    if x.dims is None:
        is_one = start == -1 and end is None
        return (ctx.fresh("the rank of the input", upper=1 if is_one else MAX_RANK),)
    return Spec.of([len(dims := x.dims[start:end])], "int64", dims)


@lowering("Shape")
def lower_shape(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Lowered:
    dims = x.shape[start:end]
    out: Any = vector(node.builder, dims)
    out = out.described(out.spec)
    out.elements = dims
    return out  # type: ignore[no-any-return]


@rule("Size", ranked=NONE)
def size(ctx: Context, x: Spec) -> Result:
    if x.dims is None or (isinstance(x.count, int) and x.count > dtypes.INT64_MAX):
        return ()
    return Spec.of((), "int64", (x.count,))


@lowering("Size")
def lower_size(node: Node, x: Tensor) -> Lowered:
    return node.builder.full((), x.spec.count, "int64")


@rule("Range", ranked=NONE)
def range_(ctx: Context, *inputs: Spec, out_dtype: str) -> Result:
    start, limit, delta = (ctx.element(x, n) for x, n in zip(inputs, ("start", "limit", "delta")))
    ctx.require(delta != 0, "delta must not be 0")
    if out_dtype in dtypes.FLOAT:
        return (_float_length(ctx, start, limit, delta, out_dtype),)
    rises = isinstance(delta, int) and delta > 0
    if rises and isinstance(limit, Unknown) and is_dim(start) and ctx.proves(at_least(start, 0)):
        limit = ctx.at_least_zero(limit, "the end of the range")
    if is_dim(start) and is_dim(limit) and is_dim(delta):
        if isinstance(delta, int):
            length = ctx.simplify(range_length(start, limit, delta))
            return compute.arange(start, delta, length, out_dtype)
        if ctx.proves(at_least(delta, 0)):
            ctx.require(at_least(delta, 1), "delta must not be 0")
            return (maximum(0, (limit - start + delta - 1) // delta),)
    return (ctx.fresh("the length of the range"),)


def _float_length(ctx: Context, start: Element, limit: Element, delta: Element, dtype: str) -> Dim:
    if isinstance(start, float) and isinstance(limit, float) and isinstance(delta, float):
        steps = (limit - start) / delta
        # Runtimes round differently, which matters only this close to a whole number.
        if math.isfinite(steps) and not 0 < abs(steps - round(steps)) < 1e-5 * abs(steps):
            return max(math.ceil(steps), 0)
    else:
        first, last, step = (compute.as_real(elem, dtype) for elem in (start, limit, delta))
        span = first and last and reals.add(ctx, last, reals.negative(first))
        ratio = span and step and reals.divide(ctx, span, step)
        if ratio and (length := reals.ceil(ctx, ratio, dtype)) is not None:
            return maximum(0, length)
    return ctx.fresh("the length of the range")


@lowering("Range", widens=True)
def lower_range(node: Node, *inputs: Tensor, stash_type: int = 1) -> Lowered:
    first, step = (each.elements and each.elements[0] for each in inputs[::2])
    start, limit, delta = (each.reshape(()) for each in inputs)
    is_whole = start.dtype in dtypes.INTEGER
    if node.known_shape:
        [length] = node.known_shape
    elif is_whole:
        [length] = sizes(ops.maximum(-ops.floor_divide(start - limit, delta), 0))
    else:
        steps = ops.ceil((limit - start).astype("float64") / delta.astype("float64"))
        [length] = sizes(ops.maximum(steps, 0))
    if is_whole and is_dim(first) and isinstance(step, int) and step:
        attrs = {"start": first, "stop": first + length * step, "step": step, "dtype": start.dtype}
        return node.builder.call(ops.arange, [], attrs)[0]
    return node.builder.arange(length).astype(start.dtype) * delta + start


@rule("OneHot")
def one_hot(ctx: Context, indices: Spec, depth: Spec, values: Spec, *, axis: int) -> Result:
    elem = ctx.element(compute.converted(ctx, depth, "int64"), "depth")
    dims = list(indices.shape)
    dims.insert(ctx.axis(axis, indices.rank + 1), ctx.size(elem, "the depth"))
    return tuple(dims)


@lowering("OneHot")
def lower_one_hot(
    node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int
) -> Lowered:
    [count], shape = sizes(depth), list(indices.shape)
    shape.insert(axis := axis % (indices.rank + 1), 1)
    places = indices.astype("int64").reshape(shape)
    classes = on_axis(node.builder.arange(count), axis, len(shape))
    is_hot = ops.equal(ops.where(places < 0, places + count, places), classes)
    return ops.where(is_hot, item(values, 0, 1), item(values, 0, 0))


@rule("ImageDecoder", ranked=NONE)
def image_decoder(ctx: Context, x: Spec, *, pixel_format: str) -> Result:
    channels = 1 if pixel_format == "Grayscale" else 3
    return ctx.fresh("the image's height"), ctx.fresh("the image's width"), channels
