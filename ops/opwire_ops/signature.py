"""An op's interface as plain data: what `ListOps` returns and the reference is written from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opwire_ops.attributes import Attr, AttrValue
from opwire_ops.dtypes import ANY, FLOAT, INDEX, NUMBER, name_of
from opwire_ops.spec import Spec

_GROUPS = {
    "any": ANY,
    "any but bool": NUMBER,
    "any float": FLOAT,
    "any float, int32, int64": FLOAT + INDEX,
}


@dataclass(frozen=True)
class Input:
    """One input of an op.

    Attributes:
        own_dtype: Its dtype is unrelated to the other inputs', as with a mask or an index.
        is_size: It holds a size, so the shape rule is shown its value.
    """

    name: str
    dtypes: Sequence[str]
    doc: str
    optional: bool = False
    own_dtype: bool = False
    is_size: bool = False

    @property
    def type_name(self) -> str:
        """Its dtypes in short: a group's name where one fits, else a list."""
        groups = (name for name, group in _GROUPS.items() if set(group) == set(self.dtypes))
        return next(groups, ", ".join(self.dtypes)) + ", optional" * self.optional

    def describe(self, array: Any) -> Spec:
        """What the shape rule is shown of an array given for this input."""
        dtype = name_of(array.dtype)
        holds_size = self.is_size and array.size == 1 and dtype in INDEX
        return Spec.of(array.shape, dtype, (array.item(),) if holds_size else None)


@dataclass(frozen=True)
class Output:
    name: str
    doc: str


@dataclass(frozen=True)
class Signature:
    """An op's name, documentation, inputs, attributes and outputs.

    Attributes:
        variadic: The one declared output stands for any number of them.
    """

    name: str
    doc: str
    inputs: Sequence[Input]
    attrs: Sequence[Attr]
    outputs: Sequence[Output]
    variadic: bool = False

    @property
    def summary(self) -> str:
        return self.doc.partition("\n")[0]

    def output_names(self, count: int) -> list[str]:
        if self.variadic:
            return [f"{self.outputs[0].name}_{position}" for position in range(count)]
        return [output.name for output in self.outputs]

    def __str__(self) -> str:
        inputs = ", ".join(each.name + "?" * each.optional for each in self.inputs)
        attrs = ", ".join(
            each.name if each.required else f"{each.name}={format_default(each.default)}"
            for each in self.attrs
        )
        outputs = ", ".join(each.name for each in self.outputs) + "..." * self.variadic
        return f"{self.name}({'; '.join(filter(None, [inputs, attrs]))}) -> {outputs}"


def format_default(value: AttrValue) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_default, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
