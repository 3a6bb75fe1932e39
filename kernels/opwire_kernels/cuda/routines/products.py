"""matmul on a GPU: floats by cuBLAS, and integers as a fused multiply and sum."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from opwire_kernels.cuda.launcher import Launcher, Matrices, steps_of
from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast, contiguous, fill, run_fusion, run_pass
from opwire_kernels.fusion.loop import Domain
from opwire_kernels.fusion.program import Fusion, Instruction
from opwire_kernels.ops.byte_products import multiply_bytes
from opwire_kernels.ops.linalg import multiply
from opwire_kernels.ops.movement import broadcast_view
from opwire_ops import dtypes

# cuBLAS takes 32-bit sizes, and may put the batch on a grid's z axis.
BLAS_SIZES, BLAS_BATCHES = 2**31, 2**16
# Multiply-adds in one call, since nothing can cancel it.
BLAS_PIECE, FUSED_PIECE = 1 << 42, 1 << 34
# The elements in a temporary of a convolution or of attention.
WORKSPACE = 1 << 25
_TENSOR_CORES_FROM = {"float16": 70, "bfloat16": 80}


@multiply.tuned("cuda")
def _(
    device: Launcher, left: Array, right: Array, shape: tuple[int, ...], epilogue: object
) -> Array:
    dtype = dtype_of(left)
    left = left[None] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    left, right = _factor(device, left), _factor(device, right)
    is_fused = dtype in dtypes.INTEGER or left.shape[-1] >= BLAS_SIZES
    if right.ndim == 2 and left.flags.c_contiguous:
        left = left.reshape(-1, left.shape[-1])  # One large product beats many small ones.
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    held = dtypes.total_type(dtype) if is_fused and dtype in dtypes.INEXACT else dtype_of(left)
    out = device.empty((math.prod(batch), left.shape[-2], right.shape[-1]), held)
    left, right = (stack_of(device, each, batch) for each in (left, right))
    if not is_fused:
        left, right = (each if _layout(each) else _repacked(device, each) for each in (left, right))
    for piece in _pieces(out, left, right, is_fused):
        (_multiply_and_sum if is_fused else _call_blas)(device, *piece)
    return cast(device, out, dtype)


multiply_bytes.tuned("cuda")(multiply_bytes.plain)  # Its steps are routines that have CUDA forms.


def multiply_into(
    device: Launcher, out: Array, left: Array, right: Array, adds: bool = False
) -> None:
    """``out = left @ right``, or ``+=``, for 3-D stacks of floats.

    `out` has their compute dtype, and contiguous rows.
    """
    if not (left.size or adds):
        fill(device, out, 0)
    for start in range(0, left.shape[2] if out.size else 0, BLAS_SIZES - 1):
        terms = slice(start, start + BLAS_SIZES - 1)
        factors = _factor(device, left[:, :, terms]), _factor(device, right[:, terms])
        for piece in _pieces(out, *factors, is_fused=False):
            _call_blas(device, *piece, adds or start > 0)


def store_combined(
    device: Launcher, out: Array, sums: Array, op: str = "add", operand: Array | None = None
) -> None:
    """``out[...] = op(sums, operand)``, or just `sums`, computed in their dtype."""
    wide, inputs, steps = dtype_of(sums), [sums], []
    if operand is not None:
        inputs.append(operand)
        steps = [Instruction("astype", (1,), wide), Instruction(op, (0, 2), wide)]
    steps.append(Instruction("astype", (len(inputs) + len(steps) - 1,), dtype_of(out)))
    run_fusion(device, out, Fusion(tuple(map(dtype_of, inputs)), (), tuple(steps)), inputs, ())


def _factor(device: Launcher, x: Array) -> Array:
    # cuBLAS sums half types in float32 too, so tensor cores change only the speed.
    lacks_dtype = device.capability < _TENSOR_CORES_FROM.get(dtype_of(x), 0)
    return cast(device, x, "float32") if lacks_dtype else x


def stack_of(device: Launcher, x: Array, batch: tuple[int, ...]) -> Array:
    """`x` as one matrix for each place in `batch`. It is copied if they are not evenly spaced."""
    count = math.prod(batch)
    if math.prod(x.shape[:-2]) == 1:
        return device.xp.broadcast_to(x.reshape(x.shape[-2:]), (count, *x.shape[-2:]))
    x = broadcast_view(device, x, (*batch, *x.shape[-2:]))
    axes = [(size, stride) for size, stride in zip(batch, x.strides) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        x = contiguous(device, x)
    return x.reshape(count, *x.shape[-2:])


def _repacked(device: Launcher, x: Array) -> Array:
    """A copy of a stack with contiguous matrices. A repeated matrix is copied once."""
    return device.xp.broadcast_to(contiguous(device, x if x.strides[0] else x[:1]), x.shape)


def _layout(x: Array) -> Matrices | None:
    """A stack as BLAS takes it, if its rows or its columns are contiguous and in order."""
    count, rows, columns = x.shape
    stride, down, across = steps_of(x)
    for is_by_columns, lines, apart, length, step in (
        (False, rows, down, columns, across),
        (True, columns, across, rows, down),
    ):
        leading = apart if lines > 1 else length
        if (length == 1 or step == 1) and leading >= length and (count == 1 or stride >= 0):
            return Matrices(x, is_by_columns, leading, stride if count > 1 else 0)
    return None


def _call_blas(device: Launcher, out: Array, left: Array, right: Array, adds: bool = False) -> None:
    def laid_out(x: Array) -> Matrices:
        found = _layout(x)
        return found if found and found.leading < BLAS_SIZES else laid_out(_repacked(device, x))

    device.gemm(laid_out(out), laid_out(left), laid_out(right), adds)


def _multiply_and_sum(device: Launcher, out: Array, left: Array, right: Array) -> None:
    """The product as a fused reduction. Integers wrap, so their own dtype holds an exact total."""
    dtype, held = dtype_of(left), dtype_of(out)
    steps = [Instruction("astype", (operand,), held) for operand in (0, 1)]
    steps += [Instruction("multiply", (3, 4), held), Instruction("sum", (2, 5), held)]
    fusion = Fusion((dtype, dtype), (held,), tuple(steps))
    (count, rows, columns), inner = out.shape, left.shape[-1]
    domain, zero = Domain((count, rows, inner, columns), (-2,)), dtypes.store([0], held).reshape(())
    run_pass(device, domain, [out[:, :, None]], fusion, [left[..., None], right[:, None]], [zero])


def _pieces(
    out: Array, left: Array, right: Array, is_fused: bool
) -> Iterator[tuple[Array, Array, Array]]:
    """Products that are each small enough for one call, by halving."""
    axis = _axis_to_halve(out.shape, left.shape[-1], is_fused)
    if axis is None:
        yield out, left, right
        return
    middle = out.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        at = (*[slice(None)] * axis, half)
        factors = (left if axis == 2 else left[at], right if axis == 1 else right[at])
        yield from _pieces(out[at], *factors, is_fused)


def _axis_to_halve(shape: tuple[int, ...], inner: int, is_fused: bool) -> int | None:
    count, rows, columns = shape
    work = count * rows * columns * inner
    if is_fused:
        fits = work <= FUSED_PIECE
    else:
        largest = count * max(rows * inner, inner * columns, rows * columns)
        fits = work <= BLAS_PIECE and largest < BLAS_SIZES and count < BLAS_BATCHES
    if fits or max(shape) == 1:
        return None
    if count > 1:
        return 0
    # A piece of `out` must be contiguous for a fused sum, and have a 32-bit row step for BLAS.
    needs_whole_rows = is_fused or columns >= BLAS_SIZES
    return 1 if rows > 1 and (needs_whole_rows or rows >= columns) else 2
