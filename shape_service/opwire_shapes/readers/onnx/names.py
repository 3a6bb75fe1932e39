"""Turns the names that a model gives its dims into sizes."""

import keyword
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

from onnx import TensorShapeProto, TypeProto, ValueInfoProto

from opwire_ops import dtypes
from opwire_ops.errors import InvalidArgument
from opwire_ops.inference import Symbol
from opwire_ops.spec import Spec, check_shape
from opwire_ops.symbolic import Dim, Expr, dims, parse_dim
from opwire_ops.symbolic.conditions import unequal
from opwire_ops.symbolic.syntax import FUNCTIONS
from opwire_shapes.contents.tensors import UNKNOWN, VARIES, SequenceSpec, small_count, with_elements
from opwire_shapes.limits import check_count
from opwire_shapes.readers.onnx.decoding import dtype_of, text_of

# Exporters write these for a dim with no name, so two of them need not be equal.
NAMELESS = ("", "?", "*", "-1", "None")
_HYPHENATED = re.compile(r"[^\W\d]-[^\W\d]")
_MAX_NAME = 256
_MAX_ALIAS = 64


def _is_identifier(name: str) -> bool:
    is_reserved = keyword.iskeyword(name) or name in FUNCTIONS
    is_plain = re.fullmatch(r"\w+", name) and unicodedata.is_normalized("NFKC", name)
    return bool(is_plain) and name.isidentifier() and not is_reserved and len(name) <= _MAX_NAME


def _dims_of(kind: TypeProto) -> Sequence[TensorShapeProto.Dimension]:
    """The dims of a tensor or an optional one. A sequence has none: a name may vary by item."""
    while kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    return kind.tensor_type.shape.dim


class DimNames:
    """The sizes that a model's inputs name, and the inputs' Specs.

    An identifier is a symbol, and a size expression is parsed. Any other text, such as
    ``batch size``, is a symbol with a generated identifier. So is an expression, without
    `reads_expressions`.
    """

    def __init__(self, inputs: Sequence[ValueInfoProto], reads_expressions: bool = True) -> None:
        texts = dict.fromkeys(text_of(d.dim_param) for each in inputs for d in _dims_of(each.type))
        self.sizes: dict[str, Dim] = {t: dims.symbol(t) for t in texts if _is_identifier(t)}
        for text in texts:
            check_count(len(text), "the characters of a dim's name", dims.MAX_LENGTH)
            if reads_expressions and text not in self.sizes and text not in NAMELESS:
                self._read_expression(text)
        self._taken = set(dims.symbols_of(*self.sizes.values())).union(self.sizes)
        self._labels: dict[str, str] = {}
        self._scalars: list[str] = []
        for text in texts:
            if text not in self.sizes and text not in NAMELESS:
                self.sizes[text] = self._alias(text)
                self._labels[str(self.sizes[text])] = text
        self.specs = {each.name: self._spec(each.type, text_of(each.name)) for each in inputs}

    def name_scalars(self, names: Collection[str]) -> None:
        """Let each of `names` that is an input of one integer or bool stand for its value."""
        for name, spec in self.specs.items():
            if name in names and name not in self._taken and small_count(spec.dims) == 1:
                value = dims.symbol(name)
                if spec.dtype in (*dtypes.INDEX, "bool"):
                    elem = unequal(value, 0) if spec.dtype == "bool" else value
                    self.specs[name] = with_elements(spec.shape, spec.dtype, [elem])
                    self._scalars.append(name)

    def _read_expression(self, text: str) -> None:
        with suppress(InvalidArgument):
            size = parse_dim(text)
            names = dims.symbols_of(size)
            # seq-len is a name, unless seq and len are dims too.
            is_name = _HYPHENATED.search(text) and not all(name in self.sizes for name in names)
            if not is_name and all(map(_is_identifier, names)) and (names or text.isdigit()):
                self.sizes[text] = size

    def _alias(self, text: str) -> Expr:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[:_MAX_ALIAS] or "dim"
        stem = stem if _is_identifier(stem) else f"dim_{stem}"
        name, number = stem, len(self._taken)
        while name in self._taken:
            name, number = f"{stem}_{number}", number + 1
        self._taken.add(name)
        return dims.symbol(name)

    def _spec(self, kind: TypeProto, name: str) -> Spec:
        if kind.HasField("sequence_type"):
            item = kind.sequence_type.elem_type.tensor_type
            dtype = dtype_of(item.elem_type)
            sizes = [d.dim_value if d.dim_value > 0 else VARIES for d in item.shape.dim]
            check_shape(sizes)
            any_item = Spec.of(sizes, dtype) if item.HasField("shape") else Spec.unranked(dtype)
            return SequenceSpec.holding(self._alias(f"{name}_length"), any_item)
        if kind.HasField("optional_type"):
            return SequenceSpec.holding(
                1, self._spec(kind.optional_type.elem_type, name), is_optional=True
            )
        return self.tensor_spec(kind, lambda axis: self._alias(f"{name}_dim{axis}"))

    def tensor_spec(self, kind: TypeProto, unnamed: Callable[[int], Dim]) -> Spec:
        """A declared tensor type. `unnamed` gives each dim that is no constant or input's name."""
        tensor = kind.tensor_type
        if not tensor.HasField("shape"):
            return Spec.unranked(dtype_of(tensor.elem_type))
        check_shape([0] * len(tensor.shape.dim))
        known = enumerate(map(self._known, tensor.shape.dim))
        shape = [unnamed(axis) if dim is None else dim for axis, dim in known]
        return Spec.of(shape, dtype_of(tensor.elem_type))

    def _known(self, dim: TensorShapeProto.Dimension) -> Dim | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return self.sizes.get(dim.dim_param)

    def places(self) -> Iterator[tuple[str, Dim]]:
        """Each size of an input, and where it is."""
        yield from ((f"the value of {name}", dims.symbol(name)) for name in self._scalars)
        for name, spec in self.specs.items():
            while isinstance(spec, SequenceSpec):
                yield f"the length of {name}", spec.length
                spec = (spec.is_optional and spec.any_item) or UNKNOWN
            yield from ((f"axis {n} of {name}", dim) for n, dim in enumerate(spec.dims or ()))

    def symbols(self) -> Iterator[Symbol]:
        for place, size in self.places():
            for name in dims.symbols_of(size):
                yield Symbol(name, 0, None, place, label=self._labels.get(name, ""))
