"""Fourier transforms and their windows."""

from opwire_ops import dtypes
from opwire_ops.catalog.core.indexing import with_dim
from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, at_least
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Tensor
from opwire_shapes.lowering.operands import along, item, number, ops, sizes
from opwire_shapes.readers.onnx.ops.shaping import fresh_dims
from opwire_shapes.readers.onnx.registry import NONE, Lowered, Node, Result, lowering, rule


def _length(ctx: Context, tensor: Spec, name: str) -> Dim:
    return ctx.size(ctx.element(tensor, name), name)


@rule("BlackmanWindow", "HammingWindow", "HannWindow", ranked=NONE)
def window(ctx: Context, size: Spec) -> Result:
    return (_length(ctx, size, "the window's size"),)


@rule("MelWeightMatrix", ranked=NONE)
def mel_weights(ctx: Context, bins: Spec, dft_length: Spec, *_: Spec) -> Result:
    return _length(ctx, dft_length, "dft_length") // 2 + 1, _length(ctx, bins, "num_mel_bins")


@rule("DFT")
def dft(
    ctx: Context,
    x: Spec,
    dft_length: Spec | None = None,
    given: Spec | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Result:
    ctx.require(x.rank >= 2, "the input must be [..., signal, 1 or 2]")
    is_real = inverse and onesided
    parts = 1 if is_real else 2
    if given and not isinstance(elem := ctx.element(given, "axis"), int):
        return *fresh_dims(ctx, x.rank - 1), parts
    size = x.shape[axis := ctx.axis(elem if given else axis, x.rank)]  # type: ignore[arg-type]
    if dft_length:
        size = _length(ctx, dft_length, "dft_length")
    elif is_real:
        size = ctx.size(2 * (size - 1), "the signal's length")
    dims = with_dim(x.shape, axis, size // 2 + 1 if onesided and not inverse else size)
    return *dims[:-1], parts


def _as_complex(x: Value) -> Value:
    """A signal whose last axis has its real part, and perhaps its imaginary one."""
    if not isinstance(x.shape[-1], int):
        raise CannotInfer("whether the signal is complex must be known before the node runs.")
    return item(x, -1, 0) if x.shape[-1] == 1 else ops.complex(item(x, -1, 0), item(x, -1, 1))


def _spectrum(signal: Value, axis: int, length: Dim, onesided: int, inverse: int = 0) -> Value:
    where = {"s": [length], "axes": [axis]}
    if onesided and not inverse and signal.dtype in dtypes.FLOAT:
        out = ops.rfftn(signal, **where)
    else:
        signal = signal.astype(dtypes.complex_type(signal.dtype))
        if onesided and inverse:
            return ops.expand_dims(ops.irfftn(signal, **where), axis=[-1])
        out = (ops.ifftn if inverse else ops.fftn)(signal, **where)
        out = along(out, axis, 0, length // 2 + 1) if onesided else out
    return ops.stack(ops.real(out), ops.imag(out), axis=-1)


@lowering("DFT", widens=True)
def lower_dft(
    node: Node,
    x: Tensor,
    dft_length: Tensor | None = None,
    given: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Lowered:
    size = x.shape[axis := (number(given) if given else axis) % x.rank]
    [length] = (
        sizes(dft_length) if dft_length else [2 * (size - 1) if inverse and onesided else size]
    )
    return _spectrum(_as_complex(x), axis, length, onesided, inverse)


@rule("STFT")
def stft(
    ctx: Context,
    x: Spec,
    frame_step: Spec,
    window: Spec | None = None,
    frame_length: Spec | None = None,
    *,
    onesided: int,
) -> Result:
    ctx.require(x.rank in (2, 3), "the signal must be [batch, length, 1 or 2]")
    size, step = x.shape[1], _length(ctx, frame_step, "frame_step")
    if window:
        frame = window.count
    else:
        frame = _length(ctx, frame_length, "frame_length") if frame_length else size
    ctx.require(at_least(step, 1), "frame_step must be positive")
    ctx.require(at_least(size, frame), "a frame must fit in the signal", sizes=(size, frame))
    return x.shape[0], (size - frame) // step + 1, frame // 2 + 1 if onesided else frame, 2


@lowering("STFT", widens=True)
def lower_stft(
    node: Node,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int,
) -> Lowered:
    signal, [step] = _as_complex(x) if x.rank == 3 else x, sizes(frame_step)
    [length] = window.shape if window else sizes(frame_length) if frame_length else x.shape[1:2]
    count = (x.shape[1] - length) // step + 1
    # Vocoders take each bin's phase as atan(imag / real). In float32, a steady signal's upper bins
    # can cancel to 0 / 0, where a runtime with a noisier transform gives a number.
    signal = signal.astype("float64" if signal.dtype in dtypes.FLOAT else "complex128")
    starts = node.builder.arange(count).reshape((count, 1)) * step
    frames = ops.take(signal, starts + node.builder.arange(length), axis=1)
    return _spectrum(
        frames * window.astype(frames.dtype) if window else frames, 2, length, onesided
    )
