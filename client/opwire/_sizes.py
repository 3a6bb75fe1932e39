"""The entries of `Array.shape` that are not known while a function is being captured."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from opwire._array import Array
from opwire_ops.errors import CannotInfer
from opwire_ops.symbolic import Condition, Dim, Expr, at_least, equal
from opwire_ops.symbolic.conditions import unequal
from opwire_ops.value import Builder


def _dim_of(other: object) -> Dim | None:
    if isinstance(other, Size):
        return other.symbolic_dim
    return other if type(other) is int or isinstance(other, Expr) else None


def _arithmetic(name: str) -> Callable[["Size", Any], Any]:
    apply = getattr(operator, name.removeprefix("r"))

    def method(self: "Size", other: Any) -> Any:
        if (dim := _dim_of(other)) is None:
            return getattr(Array, f"__{name}__")(self, other)
        pair = (dim, self.symbolic_dim) if name.startswith("r") else (self.symbolic_dim, dim)
        return size_of(apply(*pair), self._value.builder)

    return method


def _comparison(
    name: str, holds: Callable[[Dim, Dim], Condition], fails: Callable[[Dim, Dim], Condition]
) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if (dim := _dim_of(other)) is not None:
            for verdict, condition in ((True, holds), (False, fails)):
                if self._value.builder.proves(condition(self.symbolic_dim, dim)):
                    return verdict
        return getattr(Array, f"__{name}__")(self, other)

    return method


def _below(a: Dim, b: Dim) -> Condition:
    return at_least(b, a + 1)


def _above(a: Dim, b: Dim) -> Condition:
    return at_least(a, b + 1)


def _at_most(a: Dim, b: Dim) -> Condition:
    return at_least(b, a)


class Size(Array):
    """A symbolic size, which works as a size or an index, and as a number beside arrays.

    A comparison gives a bool if that holds for every size, and else an Array, which no ``if``
    takes. So a function cannot be captured down a branch that is right only for some sizes.
    """

    __slots__ = ("symbolic_dim",)

    def __init__(self, dim: Expr, builder: Builder) -> None:
        super().__init__(builder.full((), dim, "int64"), frozenset())
        self.symbolic_dim = dim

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

    __str__ = __repr__


def size_of(dim: Dim, builder: Builder) -> int | Size:
    return dim if isinstance(dim, int) else Size(dim, builder)
