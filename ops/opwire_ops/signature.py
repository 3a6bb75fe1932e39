"""An op's interface as plain data: what `ListOps` returns and the reference is written from."""

from collections.abc import Sequence
from dataclasses import dataclass

from opwire_ops.attributes import Attr, AttrValue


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
