"""The reductions that the fuser does not generate."""

from opwire_kernels.device import Array, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog
from opwire_ops.dtypes import FLOAT, compute_type, total_type


def _position(call: Call, x: Array, method: str, axis: int | None) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not x.size:
        return [call.empty()]
    x, axis = cast(device, x, compute_type(dtype_of(x))), axis if x.ndim else None
    found = getattr(x, method)(axis)
    if device.kind == "cuda" and dtype_of(x) in FLOAT:  # CuPy finds any NaN, not the first.
        is_nan = device.xp.isnan(x)
        found = device.xp.where(is_nan.any(axis), is_nan.argmax(axis), found)
    return [cast(device, device.xp.asarray(found), "int64").reshape(spec.sizes)]


@kernel(catalog.reductions.argmin)
def argmin(call: Call, x: Array, *, axis: int | None, keepdim: bool) -> list[Array]:
    return _position(call, x, "argmin", axis)


@kernel(catalog.reductions.argmax)
def argmax(call: Call, x: Array, *, axis: int | None, keepdim: bool) -> list[Array]:
    return _position(call, x, "argmax", axis)


def _scan(call: Call, x: Array, function: str, axis: int) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not x.size:
        return [call.empty()]
    terms = cast(device, cast(device, x, spec.dtype), total_type(spec.dtype))
    return [cast(device, getattr(device.xp, function)(terms, axis), spec.dtype)]


@kernel(catalog.reductions.cumulative_sum)
def cumulative_sum(call: Call, x: Array, *, axis: int, **_: object) -> list[Array]:
    return _scan(call, x, "cumsum", axis)


@kernel(catalog.reductions.cumulative_prod)
def cumulative_prod(call: Call, x: Array, *, axis: int, **_: object) -> list[Array]:
    return _scan(call, x, "cumprod", axis)
