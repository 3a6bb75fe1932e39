"""Fourier transforms, by NumPy's pocketfft or by cuFFT, one axis at a time."""

from collections.abc import Sequence

from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_ops import dtypes
from opwire_ops.catalog.fourier import lengths
from opwire_ops.op import OPS
from opwire_ops.spec import Spec

_PIECE = 1 << 22  # Elements between two checks for cancellation.


def _scratch_bytes(length: int) -> int:
    """pocketfft's tables and buffers. A large prime factor makes them several times as long."""
    rest = length
    for prime in (2, 3, 5, 7, 11):
        while rest % prime == 0:
            rest //= prime
    return length * 16 * (3 if rest * rest <= length else 10)


def _along(device: Device, name: str, x: Array, length: int, axis: int, norm: str) -> Array:
    shape = list(x.shape)
    shape[axis] = length // 2 + 1 if name == "rfft" else length
    dtype = (dtypes.real_type if name == "irfft" else dtypes.complex_type)(dtype_of(x))
    transform = getattr(device.xp.fft, name)
    if not isinstance(device, CpuDevice):
        device.check_room(shape, dtype)
        return cast(device, transform(x, length, axis, norm), dtype)
    out = device.empty(shape, dtype)
    source, target = (each.swapaxes(axis, -1) if x.ndim > 1 else each[None] for each in (x, out))
    longest = max(range(target.ndim - 1), key=target.shape.__getitem__)
    source, target = source.swapaxes(0, longest), target.swapaxes(0, longest)
    step = max(_PIECE * len(target) // out.size, 1)

    def transform_lines(start: int, stop: int) -> None:
        with device.scratch(_scratch_bytes(length)):
            for first in range(start, stop, step):
                checkpoint()
                part = slice(first, min(first + step, stop))
                transform(source[part], length, -1, norm, out=target[part])

    device.spread(transform_lines, len(target), 4 * out.size)
    return out


def _register(op: str, on_others: str, on_last: str) -> None:
    @kernel(OPS[op])
    def transformed(
        call: Call, x: Array, *, s: Sequence[int] | None, axes: Sequence[int], norm: str
    ) -> list[Array]:
        device, [spec] = call.device, call.outputs
        if not x.size:
            return [device.zeros(spec.sizes, spec.dtype)]
        sizes = Spec.of(lengths(op, x.shape, s, axes), spec.dtype).sizes
        steps = [*zip([*[on_others] * (len(axes) - 1), on_last], sizes, axes)]
        # The real axis comes first on the way there, and last on the way back.
        for name, length, axis in steps if op == "irfftn" else reversed(steps):
            x = _along(device, name, x, length, axis % x.ndim, norm)
        return [x]


_register("fftn", "fft", "fft")
_register("ifftn", "ifft", "ifft")
_register("rfftn", "fft", "rfft")
_register("irfftn", "ifft", "irfft")
