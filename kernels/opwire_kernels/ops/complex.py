"""The primitives that have a complex operand or result. They are calls of NumPy or CuPy."""

from collections.abc import Callable, Sequence
from typing import Any

from opwire_kernels.device import Array
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.fusion.program import FORMULAS
from opwire_kernels.kernel import Call, kernel
from opwire_ops import catalog
from opwire_ops.dtypes import COMPLEX, total_type
from opwire_ops.op import OPS


def _joined(xp: Any, real: Array, imag: Array) -> Array:
    """``real + 1j * imag`` would turn an infinity into NaN, and lose the sign of a zero."""
    shape = xp.broadcast(real, imag).shape if real.shape != imag.shape else real.shape
    out = xp.empty(shape, "complex64" if real.itemsize == 4 else "complex128")
    out.real[...], out.imag[...] = real, imag
    return out


# Near 0, the libraries' own forms of these two lose every digit.


def _expm1(xp: Any, z: Array) -> Array:
    x, y, far = z.real, z.imag, xp.exp(z)
    near = xp.expm1(x) * xp.cos(y) - 2 * xp.sin(y / 2) ** 2
    return _joined(xp, xp.where(abs(z) < 1, near + 0, far.real - 1), far.imag)  # -0 + 0 is 0.


def _log1p(xp: Any, z: Array) -> Array:
    x, y = z.real, z.imag
    far, near = xp.log(_joined(xp, x + 1, y)), xp.log1p(x * (x + 2) + y * y) / 2
    return _joined(xp, xp.where(abs(z) < 0.5, near, far.real), far.imag)


def _named(name: str) -> Callable[..., Array]:
    return lambda xp, *arrays: getattr(xp, name)(*arrays)


# Each op's name in NumPy and CuPy.
LIBRARY_NAMES = {
    **{
        name: formula.plain.__name__
        for name, formula in FORMULAS.items()
        if COMPLEX[0] in OPS[name].signature.inputs[-1].dtypes
    },
    "pow": "power",
    "real": "real",
    "imag": "imag",
    "conj": "conjugate",
}
_FUNCTIONS = {name: _named(known_as) for name, known_as in LIBRARY_NAMES.items()}
_FUNCTIONS |= {"expm1": _expm1, "log1p": _log1p, "complex": _joined}


def _register_map(name: str) -> None:
    @kernel(OPS[name])
    def mapped(call: Call, *arrays: Array) -> list[Array]:
        device, [spec] = call.device, call.outputs
        device.check_room(spec.sizes, spec.dtype)
        if not all(spec.sizes):
            return [call.empty()]
        return [device.xp.asarray(_FUNCTIONS[name](device.xp, *arrays))]


def _register_total(name: str) -> None:
    @kernel(OPS[name])
    def total(call: Call, x: Array, *, axis: Sequence[int], **_: object) -> list[Array]:
        device, [spec] = call.device, call.outputs
        device.check_room(spec.sizes, total_type(spec.dtype))
        axes = tuple(catalog.reductions.reduced_axes(axis, x.ndim))
        found = getattr(cast(device, x, spec.dtype), name)(axes, dtype=total_type(spec.dtype))
        return [cast(device, device.xp.asarray(found), spec.dtype).reshape(spec.sizes)]


for _name in _FUNCTIONS:
    _register_map(_name)
for _name in ("sum", "prod"):
    _register_total(_name)


@kernel(catalog.elementwise.astype)
def astype(call: Call, x: Array, *, dtype: str) -> list[Array]:
    return [cast(call.device, x, dtype)]
