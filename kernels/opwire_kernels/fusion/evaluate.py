"""Running a Fusion, and `copy`, `fill` and `cast`, which are the simplest Fusions."""

import functools
import math
from collections.abc import Container, Sequence

from opwire_kernels.device import Array, Device, bits_of, dtype_of
from opwire_kernels.fusion.loop import Domain
from opwire_kernels.fusion.plain import plain_form
from opwire_kernels.fusion.program import Fusion, Instruction
from opwire_kernels.routine import numpy_routine, routine
from opwire_ops import dtypes
from opwire_ops.dtypes import COMPLEX, NUMBER, HostArray, Scalar

# NumPy takes about 50 microseconds for one operation on this many elements, and a loop
# takes tenths of a second to compile.
COMPILED_FROM = 1 << 17
_MANY_ELEMENTS, _SHORT_ROW_BYTES = 4096, 128


def _copy_work(out: Array) -> int:
    return int(out.nbytes // 16)  # NumPy copies as fast as any one thread can.


@functools.lru_cache(4096)
def work_per_element(fusion: Fusion) -> int:
    """How much each element of a Fusion counts towards `COMPILED_FROM`.

    NumPy makes a pass for each instruction, so a long chain is worth compiling sooner. But not one
    with `exp` or the like, or with a float64 sum: compiling changes the last bits of those, which
    must not depend on what they are fused with.
    """
    ops = {each.op for each in fusion.instructions}
    has_wide_sum = ops & {"sum", "prod"} and "float64" in (*fusion.inputs, *fusion.result_dtypes)
    return 1 if has_wide_sum or fusion.is_compute_bound else max(len(fusion.instructions) // 2, 1)


def work_of(domain: Domain, outs: Sequence[Array], fusion: Fusion, *_: object) -> int:
    """The size of a launch, which is compiled from `COMPILED_FROM` on."""
    if not fusion.instructions:
        return _copy_work(outs[0])
    return math.prod(domain.shape) * work_per_element(fusion)


@routine(COMPILED_FROM, work_of)
def run_pass(
    device: Device,
    domain: Domain,
    outs: Sequence[Array],
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    """Fill `outs` in one pass over `inputs`, which broadcast to the domain.

    No instruction reads a total, and a total has at least one term. Its out is C-contiguous and of
    the kept shape. The others may be strided, and may be inputs too.
    """
    if all(domain.shape):
        for out, result in zip(outs, plain_form(fusion)(domain, *inputs, *scalars)):
            out[...] = result


def run_fusion(
    device: Device,
    out: Array,
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    """`run_pass` for one elementwise result."""
    run_pass(device, Domain(out.shape), [out], fusion, inputs, scalars)


def _has_short_rows(out: Array, source: Array) -> bool:
    """Whether a copy is quicker with each row as one element, since a row is slow to start."""
    row = out.shape[-1] * out.itemsize
    return bool(
        out.itemsize < row <= _SHORT_ROW_BYTES
        and (out.shape, out.dtype) == (source.shape, source.dtype)
        and out.strides[-1] == source.strides[-1] == out.itemsize
        and not out.strides[-2] == source.strides[-2] == row
    )


def _copy_part(start: int, stop: int, out: Array, source: Array) -> None:
    out[start:stop] = source[start:stop]


def copy(device: Device, out: Array, source: Array) -> None:
    """``out[...] = source``."""
    if out.size >= _MANY_ELEMENTS and device.kind == "cpu" and _has_short_rows(out, source):
        row = f"V{out.shape[-1] * out.itemsize}"
        device.spread(_copy_part, len(out), _copy_work(out), out.view(row), source.view(row))
        return
    if out.dtype == source.dtype and not device.prefers_tuned(_copy_work(out), COMPILED_FROM):
        out[...] = source
        return
    bits = bits_of(source)
    run_fusion(device, bits_of(out), Fusion((dtype_of(bits),)), [bits], ())


def fill(device: Device, out: Array, value: Scalar) -> None:
    """``out[...] = value``."""
    stored = dtypes.store([value], dtype_of(out)).reshape(())
    if not device.prefers_tuned(_copy_work(out), COMPILED_FROM):
        out[...] = stored
        return
    bits = bits_of(stored)
    run_fusion(device, bits_of(out), Fusion((), (dtype_of(bits),)), (), [bits])


def clone(device: Device, array: Array) -> Array:
    """A C-contiguous copy of `array`."""
    copy(device, out := device.empty(array.shape, dtype_of(array)), array)
    return out


def contiguous(device: Device, array: Array) -> Array:
    """`array` if it is C-contiguous, else a copy that is."""
    return array if array.flags.c_contiguous else clone(device, array)


@routine(1 << 21, lambda outs, _: sum(out.nbytes for out in outs))
def copy_together(device: Device, outs: Sequence[Array], sources: Sequence[Array]) -> None:
    """Copy to C-contiguous `outs` from views that may lie side by side, as a split's do."""
    for out, source in zip(outs, sources):
        copy(device, out, source)


def all_contiguous(device: Device, arrays: list[Array], but: Container[int] = ()) -> list[Array]:
    """`arrays`, with `contiguous` applied to each in place, unless its base's id is in `but`."""
    if strided := [
        n for n, each in enumerate(arrays) if not (each.flags.c_contiguous or id(each.base) in but)
    ]:
        sources = [arrays[n] for n in strided]
        for n, source in zip(strided, sources):
            arrays[n] = device.empty(source.shape, dtype_of(source))
        copy_together(device, [arrays[n] for n in strided], sources)
    return arrays


def flat(device: Device, array: Array) -> Array:
    return contiguous(device, array).reshape(array.size)


def cast(device: Device, array: Array, dtype: str) -> Array:
    """`array` as `dtype`, C-contiguous."""
    if dtype_of(array) == dtype:
        return contiguous(device, array)
    if dtype_of(array) in COMPLEX and dtype in NUMBER:
        return cast(device, array.real, dtype)
    if dtype in COMPLEX and dtype_of(array) not in COMPLEX:
        array = cast(device, array, dtypes.real_type(dtype))
    out = device.empty(array.shape, dtype)
    if dtype in COMPLEX or dtype_of(array) in COMPLEX:
        cast_complex(device, out, array)
    else:
        run_fusion(device, out, conversion(dtype_of(array), dtype), [array], ())
    return out


def conversion(source: str, target: str) -> Fusion:
    return Fusion((source,), (), (Instruction("astype", (0,), target),))


@numpy_routine
def cast_complex(device: Device, out: Array, array: Array) -> None:
    """A cast to a complex dtype, or from one to bool."""
    out[...] = array != 0 if out.dtype == bool else array


def compact(device: Device, array: Array) -> Array:
    """`array`, copied if it is a view that would keep much more memory alive."""
    if array.base is None or array.base.nbytes <= 2 * array.nbytes:
        return array
    return clone(device, array)
