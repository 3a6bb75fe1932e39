"""Arrays: tensors that live on a worker, and are computed when a value is needed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from opwire._array import display, element_updates, indexing, operators, orders, views
from opwire._array.methods import FlatIterator, NumPyMethods
from opwire._array.operands import (
    record_call,
    recorder_for,
    recorder_on,
    session_for,
    stacked,
    to_value,
)
from opwire._array.promotion import dtype_name, is_same_kind
from opwire._array.reductions import Axes, reduced, total_dtype
from opwire._array.traced_number import TracedNumber
from opwire._array.traced_size import as_dim, as_number
from opwire._array.trees import flatten, unflatten
from opwire._client.client import Client
from opwire._host import dlpack
from opwire._host.convert import to_numpy
from opwire._session.recorder import Recorder, recorder_of, tracing
from opwire._session.session import Session
from opwire._storage.cell import Cell
from opwire._storage.guards import differ
from opwire._storage.layout import Layout
from opwire_ops import dtypes
from opwire_ops.declaration.op import OPS
from opwire_ops.declaration.value import Builder, Step, Value, note, open_tapes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import BadDtype, CannotInfer, InvalidArgument, NoGradient, ShapeError, quote
from opwire_ops.spec import Spec, format_dims
from opwire_ops.symbolic import Condition, Dim, Expr, at_least, equal
from opwire_ops.symbolic.conditions import unequal

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _unusual(op: str, array: Array, other: Any) -> Any:
    """The result of an operator whose other operand is no tensor or number, or else None."""
    if other is None or isinstance(other, str):
        if op in ("equal", "not_equal") and not array._is_scalar:
            return np.full_like(array, op == "not_equal", bool)
        return NotImplemented
    if op == "multiply" and isinstance(other, list | tuple) and array._is_integer_scalar():
        return NotImplemented  # Python then repeats the list.
    # The operators of a matrix, dense or sparse, have meanings of their own.
    return NotImplemented if isinstance(other, np.matrix) or hasattr(other, "toarray") else None


def _operator(op: str, swapped: bool = False) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any) -> Any:
        if type(other) not in _USUAL and (answer := _unusual(op, self, other)) is not None:
            return answer
        if swapped:
            return Array(*operators.binary(op, other, self))
        return Array(*operators.binary(op, self, other))

    return method


def _operators_of(op: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """The plain, reflected and in-place methods of an operator."""
    plain = _operator(op)

    def in_place(self: Array, other: Any) -> Any:
        if self._is_scalar:
            result = plain(self, other)
            if result is not NotImplemented and result._is_scalar:
                element_updates.note(result, plain, other)
            return result
        with self._storage.lock:
            if (result := plain(self, other)) is NotImplemented:
                return result
            store(self, result, op)
        return self

    return plain, _operator(op, swapped=True), in_place


def store(target: Array, result: Array, function: str) -> None:
    """Write a result into `target`, if NumPy's rules for ``out=`` allow that."""
    recorder, dtype = recorder_for((target, result)), target._dtype
    new = recorder.adopt(result)
    if new.dtype != dtype and not is_same_kind(new.dtype, dtype):
        raise BadDtype(
            f"{function}: cannot store a {new.dtype} result in place, in an {dtype} array. "
            "Write x = x + y."
        )
    if new.spec.dims != target._dims and differ(new.shape, target._dims):
        raise ShapeError(
            f"{function}: cannot store a result of shape {format_dims(new.shape)} in place, in "
            f"{Spec.of(target._dims, dtype)}. Write x = x + y."
        )
    views.assign(recorder, target, new.astype(dtype))


def hidden_from_gradient(how: str) -> NoGradient:
    return NoGradient(
        f"{how} would hide an array from the gradient that is being taken. Compute with opwire's "
        "functions. To use the array as a constant, call ow.stop_gradient on it first, or read it "
        "with .item() or ow.fetch."
    )


def _reduction(op: str) -> Callable[..., Array]:
    accepted = {*OPS[op].signature.inputs[0].dtypes}

    def method(
        self: Array, axis: Axes = None, *args: Any, keepdims: bool = False, **options: Any
    ) -> Any:
        if type(axis) is int and axis in (0, -1) and not self._dims:  # NumPy allows these.
            axis = None
        if args or options or self._dtype not in accepted:
            return getattr(np, op)(
                self, axis, *args, **({"keepdims": True} if keepdims else {}), **options
            )
        if op in ("sum", "prod") and (dtype := total_dtype(self, None)):
            return reduced(op, self, axis, keepdims, dtype=dtype)
        return reduced(op, self, axis, keepdims)

    method.__name__, method.__doc__ = op, f"``np.{op}`` of this array."
    return method


class Flags(NamedTuple):
    """The part of NumPy's flags that an Array has. ``flags["C_CONTIGUOUS"]`` works too."""

    c_contiguous: bool
    f_contiguous: bool
    writeable: bool
    owndata: bool

    def __getitem__(self, name: str) -> bool:  # type: ignore[override]
        return bool(getattr(self, name.lower()))


class Array(NumPyMethods):
    """A tensor on a worker, made by `asarray` or by an op. Ops on it are recorded, not yet run.

    It behaves as a NumPy array does, views included. ``np.asarray``, `fetch`, `evaluate`, `item`,
    `tolist`, ``print``, DLPack and conversion to a Python number need the value, and so does a
    `shape` that depends on data. ``repr`` never does.
    """

    __slots__ = ()
    __array_priority__ = 100  # So that a sparse matrix or a masked array leaves operators to it.

    # The package `_numpy` sets these, since it is built on this class.
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __array_function__: ClassVar[Callable[..., Any]]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes, as ints. Inside `capture` and `jit`, one that is not known yet is symbolic."""
        if Expr not in map(type, dims := self._dims):
            return dims
        recorder = recorder_for([self])
        return tuple(size_of(dim, recorder) for dim in views.settled_dims(recorder, self))

    @shape.setter
    def shape(self, shape: Any) -> None:
        if tracing.get():
            raise InvalidArgument("a graph cannot change an Array's shape. Use reshape.")
        self._layout, self._derived = views.reshaped(self, shape, copy=False)._layout, None

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in bytes that it would have in NumPy."""
        views.settled_dims(recorder_for([self]), self)
        width = dtypes.NUMPY[self._storage.value.dtype].itemsize
        return tuple(as_number(stride) * width for stride in self._placement.strides)

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.NUMPY[self._dtype]

    @property
    def ndim(self) -> int:
        return len(self._dims)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def flags(self) -> Flags:
        views.settled_dims(recorder_for([self]), self)
        is_writeable = self._placement.is_writeable
        return Flags(
            orders.is_contiguous(self),
            orders.is_contiguous(self, "F"),
            is_writeable,
            not self._layout,
        )

    @property
    def device(self) -> str:
        """The worker that it lives on, such as ``"cuda:0"``."""
        return recorder_of(self._storage.value).device

    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
        return views.permuted(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Array:
        """A view with the last two axes swapped."""
        rank = self.ndim
        return views.permuted(self, (*range(rank - 2), rank - 1, rank - 2))

    @property
    def flat(self) -> FlatIterator:
        return FlatIterator(self)

    @flat.setter
    def flat(self, value: Any) -> None:
        FlatIterator(self)[:] = value

    def _part(self, part: str) -> Array:
        view = views.whole_view(recorder := recorder_for([self]), self, part=part)
        return Array(recorder.adopt(view), weak=self._weak) if self._is_scalar else view

    @property
    def real(self) -> Array:
        return self._part("real") if self._dtype in dtypes.COMPLEX else self

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Array:
        if self._dtype in dtypes.COMPLEX:
            return self._part("imag")
        [zeros] = record_call("where", (False, self, 0), {})
        if self._is_scalar:
            return Array(zeros)
        array = Array(zeros, orders.of_copy(self, self.ndim, "A"))
        return views.whole_view(recorder_for([array]), array, is_writeable=False)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    def conj(self) -> Array:
        """The complex conjugate. That of a real array is the array itself."""
        return Array(*operators.unary("conj", self)) if self._dtype in dtypes.COMPLEX else self

    conjugate = conj

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in the given order, or else reversed."""
        return views.permuted(self, _unpack_varargs(axes) or range(self.ndim)[::-1])

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
        """The array in another shape, of which one size may be -1. A view, if NumPy's is one."""
        sizes = _unpack_varargs(shape)
        if order != "C" and orders.of_copy(self, max(self.ndim, 2), order):
            return views.reshaped(self.T, sizes[::-1], copy).T
        return views.reshaped(self, sizes, copy)

    def view(self, dtype: Any = None) -> Array:
        """A view of the whole array."""
        if dtype is not None and dtype_name(dtype) != self._dtype:
            raise BadDtype(
                "an Array has no view in another dtype. Use astype, or np.asarray first."
            )
        return self if self._is_scalar else views.whole_view(recorder_for([self]), self)

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Array:
        """A copy in another dtype, or without `copy`, perhaps the array itself."""
        name = dtype_name(dtype)
        if casting != "unsafe" and not np.can_cast(self.dtype, dtypes.NUMPY[name], casting):
            raise BadDtype(f"astype: {self.dtype} to {name} is not a {casting} cast.")
        if (
            not copy
            and name == self._dtype
            and (order in "KA" or orders.is_contiguous(self, order))
        ):
            return self
        value = to_value(recorder_for([self]), self, name)
        return Array(value, None if self._is_scalar else orders.of_copy(self, value.rank, order))

    def copy(self, order: str = "C") -> Array:
        """An Array that later writes to this one do not reach. Nothing is copied until one."""
        value = recorder_for([self]).adopt(self)
        if self._is_scalar:
            return Array(value, weak=self._weak)
        return Array(value, orders.of_copy(self, value.rank, order))

    sum, prod, mean = _reduction("sum"), _reduction("prod"), _reduction("mean")
    min, max = _reduction("min"), _reduction("max")
    any, all = _reduction("any"), _reduction("all")

    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
        """``np.argmin`` of this array."""
        return self._position("argmin", axis, out, keepdims)

    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
        """``np.argmax`` of this array."""
        return self._position("argmax", axis, out, keepdims)

    def _position(self, op: str, axis: int | None, out: Any, keepdims: bool) -> Array:
        if self._dtype in dtypes.COMPLEX:
            return getattr(np, op)(self, axis, out, keepdims=keepdims)  # type: ignore[no-any-return]
        [found] = call(op, self._bools_as_uint8(), axis=axis, keepdim=bool(keepdims))
        if out is not None:
            out[...] = found
        return found if out is None else out

    def _is_integer_scalar(self) -> bool:
        return self._is_scalar and self._dtype in dtypes.INTEGER

    def _bools_as_uint8(self) -> Array:
        return self.astype("uint8") if self._dtype == "bool" else self

    def to_device(self, device: str | Client, *, stream: None = None) -> Array:
        """A copy on another of its server's devices, or on another client's.

        The data passes through this process. Gradients flow back the same way.
        """
        here = recorder_for([self])
        if stream is not None:
            raise InvalidArgument("to_device takes no stream. A worker orders its own work.")
        if isinstance(here, Session):
            value = _transfer(here.adopt(self), session_for(device, here.client))
            return Array(value, orders.of_copy(self, value.rank))
        if device not in (here.device, self.device):
            raise InvalidArgument("a captured function runs on one device. Move arrays outside it.")
        return self.copy("K")

    def item(self, *index: Any) -> Any:
        """The only element, or the one at an index, as a Python number."""
        if len(index) == 1:
            index = (
                index[0]
                if isinstance(index[0], tuple)
                else np.unravel_index(
                    index[0] % self.size if index[0] < 0 else index[0], self.shape
                )
            )
        return (self[index] if index else self)._fetch().item()

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self._fetch().tolist()

    def _fetch(self) -> HostArray:
        recorder = recorder_for([self])
        return recorder.compute([recorder.adopt(self)], fetch=True)[0]

    def _export(self, how: str) -> HostArray:
        """Its contents, for a computation elsewhere. A gradient could not follow them there."""
        if open_tapes([self._storage.value]):
            raise hidden_from_gradient(how)
        return self._fetch()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("an opwire.Array cannot share its memory. Allow a copy.")
        return np.asarray(self._export("a conversion to NumPy"), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The module `opwire.array_api`."""
        from opwire import array_api

        if api_version not in (None, *_API_VERSIONS):
            raise InvalidArgument(
                f"api_version must be one of {', '.join(_API_VERSIONS)}, not {quote(api_version)}."
            )
        return array_api

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[Any, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule of a copy on the host."""
        if copy is False:
            raise BufferError("an opwire.Array cannot share its memory. Allow a copy.")
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return dlpack.to_capsule(self._export("DLPack"), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU

    def __getitem__(self, index: Any) -> Array:
        return indexing.read(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        with (storage := self._storage).lock:
            indexing.write(self, index, element_updates.current(self, index, value, storage))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a rank-0 array has no length")
        if not isinstance(length := self.shape[0], int):
            raise CannotInfer(f"len() must give an int, but the size is {length}. Use .shape[0].")
        return length

    def __iter__(self) -> Iterator[Array]:
        return (self[position] for position in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return (found := self.__eq__(value)) is not NotImplemented and bool(found.any())

    def __bool__(self) -> bool:
        return bool(self._fetch())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self._export("float()").item())

    def __complex__(self) -> complex:
        return complex(self._export("complex()").item())

    def __index__(self) -> int:
        if self.ndim or self._dtype not in dtypes.INTEGER:
            raise TypeError(f"only a rank-0 integer array can be an index, not {self!r}")
        return int(self)

    def __format__(self, spec: str) -> str:
        if (self.ndim and not spec) or not isinstance(recorder_for([self]), Session):
            return str(self)
        return format(self.item(), spec)

    def __str__(self) -> str:
        if not isinstance(recorder := recorder_for([self]), Session):
            recorder.note_shown(self)
            return repr(self)
        return str(self.item()) if self._weak else display.array_as_text(self)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError("unhashable type: 'opwire.Array'")
        return hash(self.item())

    def __trunc__(self) -> int:
        return int(self.item())

    def is_integer(self) -> bool:
        """Whether the only element is a whole number."""
        return float(self.item()).is_integer()

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None or self._weak:
            return round(self.item(), digits)
        return self.round(digits)

    __add__, __radd__, __iadd__ = _operators_of("add")
    __sub__, __rsub__, __isub__ = _operators_of("subtract")
    __mul__, __rmul__, __imul__ = _operators_of("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators_of("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators_of("floor_divide")
    __mod__, __rmod__, __imod__ = _operators_of("remainder")
    __pow__, __rpow__, __ipow__ = _operators_of("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators_of("matmul")
    __and__, __rand__, __iand__ = _operators_of("bitwise_and")
    __or__, __ror__, __ior__ = _operators_of("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators_of("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators_of("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators_of("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __neg__(self) -> Array:
        return Array(*operators.unary("negative", self))

    def __abs__(self) -> Array:
        return Array(*operators.unary("abs", self))

    def __invert__(self) -> Array:
        return Array(*operators.unary("bitwise_invert", self))

    def __pos__(self) -> Array:
        return Array(
            recorder_for([self]).adopt(self), orders.of_map(self._dims, [self]), self._weak
        )

    def __copy__(self) -> Array:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        contents = np.asarray(
            self._export("pickle"), order="F" if orders.of_copy(self, self.ndim, "A") else "C"
        )
        return (operator.getitem, (self[...], ())) if self._is_scalar else (asarray, (contents,))

    def __repr__(self) -> str:
        is_traced = not isinstance(self._storage.value.builder, Session)
        sizes = map(as_number, self._dims)
        dims = (str(dim) if is_traced or isinstance(dim, int) else "?" for dim in sizes)
        where = "traced" if is_traced else f"on {self.device}"
        return f"<opwire.Array {self._dtype}[{', '.join(dims)}] {where}>"

    def _repr_html_(self) -> str:
        return display.array_as_html(self)


_USUAL = frozenset({Array, int, float, np.ndarray})


def _dim_of(other: object) -> Dim | None:
    if isinstance(other, SymbolicSize):
        return other.symbolic_dim
    return as_dim(other) if other.__class__ in (int, Expr) else None


def _arithmetic(name: str) -> Callable[[SymbolicSize, Any], Any]:
    apply = getattr(operator, name.removeprefix("r"))

    def method(self: SymbolicSize, other: Any) -> Any:
        if (dim := _dim_of(other)) is None:
            return getattr(Array, f"__{name}__")(self, other)
        pair = (dim, self.symbolic_dim) if name.startswith("r") else (self.symbolic_dim, dim)
        return size_of(apply(*pair), self._storage.value.builder)

    return method


def _comparison(
    name: str, holds: Callable[[Dim, Dim], Condition], fails: Callable[[Dim, Dim], Condition]
) -> Callable[[SymbolicSize, Any], Any]:
    def method(self: SymbolicSize, other: Any) -> Any:
        if (dim := _dim_of(other)) is not None:
            for result, condition in ((True, holds), (False, fails)):
                if self._storage.value.builder.proves(condition(self.symbolic_dim, dim)):
                    return result
        return getattr(Array, f"__{name}__")(self, other)

    return method


def _below(a: Dim, b: Dim) -> Condition:
    return at_least(b, a + 1)


def _above(a: Dim, b: Dim) -> Condition:
    return at_least(a, b + 1)


def _at_most(a: Dim, b: Dim) -> Condition:
    return at_least(b, a)


class SymbolicSize(Array):
    """A symbolic size, which works as a size or an index, and as a number beside arrays.

    A comparison gives a bool if that holds for every size, and else an Array, which no ``if``
    takes. So a function cannot be captured down a branch that is right only for some sizes.
    """

    __slots__ = ("symbolic_dim",)

    def __init__(self, dim: Expr, builder: Builder) -> None:
        super().__init__(builder.full((), dim, "int64"), weak=True)
        self.symbolic_dim = dim

    def _like(self, source: Any, order: Any = None, layout: Layout | None = None) -> Any:
        return Array(source, order, False, layout)

    __add__, __radd__ = _arithmetic("add"), _arithmetic("radd")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("rsub")
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("rmul")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv"), _arithmetic("rfloordiv")
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("rmod")
    __iadd__, __isub__, __imul__ = __add__, __sub__, __mul__
    __ifloordiv__, __imod__ = __floordiv__, __mod__
    __lt__, __ge__ = _comparison("lt", _below, at_least), _comparison("ge", at_least, _below)
    __gt__, __le__ = _comparison("gt", _above, _at_most), _comparison("le", _at_most, _above)
    __eq__, __ne__ = _comparison("eq", equal, unequal), _comparison("ne", unequal, equal)

    def __neg__(self) -> Any:
        return 0 - self

    def __hash__(self) -> int:
        return hash(self.symbolic_dim)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _fetch(self) -> NoReturn:
        raise CannotInfer(
            f"Python needs a number here, but the size is {self}. Give that dim a size, or use "
            "ops, such as ow.sqrt in place of math.sqrt."
        )

    def __repr__(self) -> str:
        return str(self.symbolic_dim)


def size_of(dim: Dim, builder: Builder) -> int | SymbolicSize:
    return SymbolicSize(size, builder) if isinstance(size := as_number(dim), Expr) else size


def _unpack_varargs(arguments: tuple[Any, ...]) -> Any:
    """The sizes or axes of a method that takes them one by one, or as one sequence."""
    only = arguments[0] if len(arguments) == 1 else None
    if isinstance(only, np.ndarray) or (isinstance(only, Array) and only.ndim):
        return only.ravel().tolist()
    is_one_list = len(arguments) == 1 and isinstance(arguments[0], list | tuple | range | None)
    return arguments[0] if is_one_list else arguments


def _transfer(value: Value, target: Recorder) -> Value:
    if (source := recorder_of(value)) is target:
        return value
    copy = target.snapshot(source.compute([value], fetch=True)[0])
    note(Step(lambda g: _transfer(g, source), [value], {}, [copy]))
    return copy


def asarray(value: Any, dtype: Any = None, *, device: str | Client | None = None) -> Array:
    """An Array with the present contents of `value`. Later changes to `value` do not reach it.

    Args:
        value: An array, a torch tensor, a DLPack producer, nested lists or a number.
        dtype: A dtype to convert it to.
        device: One of the current client's devices, or another client.
    """
    name = None if dtype is None else dtype_name(dtype)
    if (
        isinstance(value := stacked(value, name is None or name in dtypes.FLOAT), Cell | Expr)
        or type(value) is TracedNumber
    ):
        recorder = recorder_for([value]) if isinstance(value, Cell) else recorder_on(device)
        found = to_value(recorder, value, name)
        result = Array(found, orders.of_copy(value, found.rank))
        return (
            result.to_device(device) if device is not None and isinstance(value, Cell) else result
        )
    array = to_numpy(value, "asarray", name).copy()
    return Array(recorder_on(device).snapshot(array), orders.of_copy(value, array.ndim))


def from_dlpack(value: Any, *, device: str | Client | None = None) -> Array:
    """An Array with the present contents of a DLPack producer, bfloat16 included."""
    if not hasattr(value, "__dlpack__"):
        raise InvalidArgument(f"a {type(value).__name__} has no __dlpack__. Use ow.asarray.")
    return asarray(value, device=device)


def call(name: str, /, *inputs: Any, **attrs: Any) -> tuple[Array, ...]:
    """Record an op by name. A mistake in a shape, a dtype or an attribute raises here."""
    return tuple(map(Array, record_call(name, inputs, attrs)))


def _compute(leaves: list[Any], fetch: bool) -> None:
    """Compute the Arrays among `leaves`, and if asked, replace them by their contents."""
    by_recorder: dict[Recorder, dict[int, Value]] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Array):
            recorder = recorder_for([leaf])
            # A view keeps nothing of its own, but an index or a size in it may be pending.
            is_plain = not (fetch or (leaf._layout and leaf._layout.steps))
            value = recorder.storage_of(leaf).value if is_plain else recorder.adopt(leaf)
            by_recorder.setdefault(recorder, {})[position] = value
    for recorder, values in by_recorder.items():
        for position, array in zip(values, recorder.compute([*values.values()], fetch=fetch)):
            leaves[position] = array


def evaluate(*trees: Any) -> None:
    """Compute the Arrays in `trees`, which may be nested in containers, and wait.

    This takes one round trip for each device. The results stay on the worker.
    """
    _compute(flatten(trees)[0], fetch=False)


def fetch(tree: Any) -> Any:
    """`tree` with each Array in it replaced by a NumPy array, in one round trip for each device."""
    leaves, structure = flatten(tree)
    _compute(leaves, fetch=True)
    return unflatten(structure, leaves)


Cell.public_type = Array
