"""Specs with symbolic elements, bounds or sequence items. They never leave the shape service."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from opwire_ops import dtypes
from opwire_ops.spec import MAX_VALUES, Spec
from opwire_ops.symbolic import Dim, symbol
from opwire_shapes.contents.elements import Element, is_dim

UNKNOWN = Spec.unranked(dtypes.UNKNOWN)
VARIES = symbol("?")  # A dim in which the items of a sequence may differ.


def with_elements(dims: Iterable[Dim], dtype: str, elems: Iterable[Element] | None) -> Spec:
    """A Spec whose `values` may be any `Element`, and not only dims."""
    known = None if elems is None else tuple(elems)
    if known and all(elem is None for elem in known):
        known = None
    return Spec.of(dims, dtype, cast(Any, known))


def elements_of(spec: Spec) -> Sequence[Element] | None:
    return spec.values


def small_count(dims: Sequence[Dim] | None, limit: int = MAX_VALUES) -> int | None:
    """The number of elements, if it is a constant small enough for them to be tracked."""
    count = 1
    for dim in dims or ():
        if not isinstance(dim, int) or dim > limit:
            return None
        count *= dim
    return count if count <= limit and dims is not None else None


def has_sizes(spec: Spec) -> bool:
    """Whether `spec` has integer values that are all dims, as a caller's Spec may."""
    return (
        spec.values is not None and spec.dtype in dtypes.INTEGER and all(map(is_dim, spec.values))
    )


@dataclass(frozen=True, init=False, slots=True, repr=False)
class Bounded(Spec):
    """An integer tensor whose least and greatest elements are known, unless it is empty."""

    low: Dim
    high: Dim

    @classmethod
    def between(cls, dims: Iterable[Dim], dtype: str, low: Dim, high: Dim) -> "Bounded":
        spec = cls.of(dims, dtype)
        object.__setattr__(spec, "low", low)
        object.__setattr__(spec, "high", high)
        return spec


@dataclass(frozen=True, init=False, slots=True, repr=False)
class OneElement(Spec):
    """A tensor of shape [] or [1]. Exporters mix the two in a loop's counters and flags."""


def is_one_element(spec: Spec) -> bool:
    return isinstance(spec, OneElement) or spec.dims in ((), (1,))


@dataclass(frozen=True, init=False, slots=True, repr=False)
class SequenceSpec(Spec):
    """An ONNX sequence or optional.

    Attributes:
        items: The Spec of each item, if their number is a small constant.
        any_item: A Spec that covers every item. None if there has never been one.
    """

    length: Dim
    any_item: Spec | None
    items: tuple[Spec, ...] | None
    is_optional: bool

    @classmethod
    def holding(
        cls,
        length: Dim,
        any_item: Spec | None,
        items: tuple[Spec, ...] | None = None,
        is_optional: bool = False,
    ) -> "SequenceSpec":
        spec = cls.unranked(dtypes.UNKNOWN)
        parts = {"length": length, "any_item": any_item, "items": items, "is_optional": is_optional}
        for name, value in parts.items():
            object.__setattr__(spec, name, value)
        return spec

    def __str__(self) -> str:
        return f"a sequence of {self.length}"


def common(*items: Spec | None) -> Spec | None:
    """The most specific Spec that covers all these items of a sequence."""
    if not (found := [item for item in items if item]):
        return None
    shapes = [item.dims for item in found if item.dims is not None]
    if len(shapes) < len(found) or len(set(map(len, shapes))) > 1:
        return Spec.unranked(found[0].dtype)
    return Spec.of((ds[0] if len(set(ds)) == 1 else VARIES for ds in zip(*shapes)), found[0].dtype)


def reshaped(spec: Spec, dims: Iterable[Dim]) -> Spec:
    """The same elements in the same order, in another shape."""
    if isinstance(spec, Bounded):
        return Bounded.between(dims, spec.dtype, spec.low, spec.high)
    shape = tuple(dims)
    is_kept = spec.values is not None and small_count(shape) == len(spec.values)
    return Spec.of(shape, spec.dtype, spec.values if is_kept else None)


def public(spec: Spec) -> Spec:
    """`spec` as a plain Spec, with only what a caller's Spec can hold."""
    if spec.dims is None:
        return Spec.unranked(spec.dtype)
    return Spec.of(spec.dims, spec.dtype, spec.values if has_sizes(spec) else None)


def bare(spec: Spec) -> Spec:
    """`spec` without its elements or bounds."""
    return spec if spec.dims is None else Spec.of(spec.dims, spec.dtype)
