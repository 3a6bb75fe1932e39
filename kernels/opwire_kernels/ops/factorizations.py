"""Factorizations, by NumPy's LAPACK or by cuSOLVER."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwire_kernels.cpu import lapack
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast, contiguous
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.movement import stretched
from opwire_ops.catalog import factorizations as ops
from opwire_ops.errors import LinAlgError

Results = Sequence[Array | None]

_PIECE = 1 << 27  # Multiply-adds between two checks for cancellation.
_SINGULAR = "x is singular. For a least-squares answer, use the pseudo-inverse."
_NO_CONVERGENCE = "the iteration did not converge. Scale x, or use float64."


def _for_each(
    call: Call, function: Callable[..., Results], failure: str, *inputs: Array, charged: bool = True
) -> Results:
    """Apply `function`, which takes matrices or 3-D stacks of them, to inputs that broadcast."""
    device, specs = call.device, call.outputs
    for spec, is_wanted in zip(specs, call.wanted):
        if is_wanted:
            device.check_room(spec.sizes, spec.dtype)
    if not any(all(spec.sizes) and is_wanted for spec, is_wanted in zip(specs, call.wanted)):
        return [call.empty(n) if is_wanted else None for n, is_wanted in enumerate(call.wanted)]
    batch = [*map(max, zip(*((1,) * (specs[0].rank - x.ndim) + x.shape[:-2] for x in inputs)))]
    count = math.prod(batch)
    results = sum(math.prod(spec.sizes) for spec, wanted in zip(specs, call.wanted) if wanted)
    elements = sum(math.prod(x.shape[-2:]) for x in inputs) + results // count
    # NumPy hands LAPACK copies in 64 bits, and workspace, that its allocator does not see.
    scratch = 3 * elements * (16 if inputs[0].dtype.kind == "c" else 8) * charged

    def apply(*matrices: Array) -> Results:
        try:
            with device.scratch(scratch), device.checking_matrices():
                return function(*matrices)
        except np.linalg.LinAlgError:
            raise LinAlgError(failure) from None

    if count == 1:
        found = apply(*(x.reshape(x.shape[-2:]) for x in inputs))
    else:
        whole = (contiguous(device, stretched(device, x, (*batch, *x.shape[-2:]))) for x in inputs)
        stacks = [x.reshape(count, *x.shape[-2:]) for x in whole]
        work = max(elements * min(inputs[0].shape[-2:]), 1)
        found = _in_pieces(call, apply, stacks, work, len(batch))
    return [
        _converted(device, each, spec.dtype).reshape(spec.sizes) if is_wanted else None
        for each, spec, is_wanted in zip(found, specs, call.wanted)
    ]


def _converted(device: Device, result: Any, dtype: str) -> Array:
    array = device.xp.asarray(result)
    return array if dtype_of(array) == dtype else cast(device, array, dtype)


def _in_pieces(
    call: Call, apply: Callable[..., Results], stacks: Sequence[Array], work: int, batch_rank: int
) -> Results:
    device, count, step = call.device, len(stacks[0]), max(_PIECE // work, 1)
    if not isinstance(device, CpuDevice):
        return apply(*stacks)
    outs = [
        device.empty((count, *spec.sizes[batch_rank:]), spec.dtype) if is_wanted else None
        for spec, is_wanted in zip(call.outputs, call.wanted)
    ]

    def apply_to(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            checkpoint()
            part = slice(first, min(first + step, stop))
            for out, result in zip(outs, apply(*(stack[part] for stack in stacks))):
                if out is not None:
                    out[part] = result

    device.spread(apply_to, count, count * work)
    return outs


def _require_finite(device: Device, x: Array) -> None:
    """LAPACK can loop forever on such a matrix."""
    if x.size and not device.xp.isfinite(x).all():
        raise LinAlgError("x has an element that is NaN or infinite.")


@kernel(ops.solve)
def solve(call: Call, x: Array, y: Array) -> Results:
    return _for_each(call, lambda a, b: [call.device.xp.linalg.solve(a, b)], _SINGULAR, x, y)


@kernel(ops.inv)
def inv(call: Call, x: Array) -> Results:
    return _for_each(call, lambda a: [call.device.xp.linalg.inv(a)], _SINGULAR, x)


def _is_long_determinant(device: Device, x: Array) -> bool:
    return isinstance(device, CpuDevice) and x.shape[-1] >= lapack.LONG_DETERMINANT


@kernel(ops.slogdet)
def slogdet(call: Call, x: Array) -> Results:
    is_long = _is_long_determinant(call.device, x)
    return _for_each(
        call, lapack.slogdet_by_qr if is_long else call.device.xp.linalg.slogdet, "", x
    )


@kernel(ops.det)
def det(call: Call, x: Array) -> Results:
    def determinant(a: Array) -> Results:
        if not _is_long_determinant(call.device, a):
            return [call.device.xp.linalg.det(a)]
        sign, logarithm = lapack.slogdet_by_qr(a)
        return [sign * np.exp(logarithm)]

    return _for_each(call, determinant, "", x)


@kernel(ops.cholesky)
def cholesky(call: Call, x: Array) -> Results:
    failure = "x is not positive definite. Adding a little to its diagonal may help."
    return _for_each(call, lambda a: [call.device.xp.linalg.cholesky(a)], failure, x)


def _eigen(call: Call, x: Array, both: str, values_alone: str) -> Results:
    linalg = call.device.xp.linalg
    _require_finite(call.device, x)
    if call.wanted[1]:
        return _for_each(call, getattr(linalg, both), _NO_CONVERGENCE, x)
    return _for_each(call, lambda a: [getattr(linalg, values_alone)(a), None], _NO_CONVERGENCE, x)


@kernel(ops.eigh)
def eigh(call: Call, x: Array) -> Results:
    return _eigen(call, x, "eigh", "eigvalsh")


@kernel(ops.eig)
def eig(call: Call, x: Array) -> Results:
    return _eigen(call, x, "eig", "eigvals")


@kernel(ops.qr)
def qr(call: Call, x: Array, *, mode: str) -> Results:
    def factors(a: Array) -> Results:
        if call.wanted[0] or mode == "complete":
            return tuple(call.device.xp.linalg.qr(a, mode))
        return [None, call.device.xp.linalg.qr(a, "r")]

    if mode == "complete":
        call.device.check_room(call.outputs[0].sizes, dtype_of(x))
    return _for_each(call, factors, _NO_CONVERGENCE, x)


@kernel(ops.svd)
def svd(call: Call, x: Array, *, full_matrices: bool) -> Results:
    device, (wants_u, _, wants_vh) = call.device, call.wanted
    _require_finite(device, x)
    is_wide = x.shape[-2] < x.shape[-1]
    wants_long = wants_vh if is_wide else wants_u
    is_full = full_matrices and wants_long  # The other factor is square anyway.
    if isinstance(device, CpuDevice) and not is_full and lapack.is_tall(x.T if is_wide else x):

        def by_blocks(a: Array) -> Results:
            u, s, vh = lapack.tall_svd(device, a.T if is_wide else a, wants_long)
            return [vh.T, s, None if u is None else u.T] if is_wide else [u, s, vh]

        return _for_each(call, by_blocks, _NO_CONVERGENCE, x, charged=False)

    def factors(a: Array) -> Results:
        if wants_u or wants_vh:
            return tuple(device.xp.linalg.svd(a, is_full))
        return [None, device.xp.linalg.svd(a, compute_uv=False), None]

    return _for_each(call, factors, _NO_CONVERGENCE, x)
