"""What the translation of a Paddle op works with: its operands, and a writer of ONNX nodes.

A translation is ``translate(g, *operands, **attributes)``, and gets those attributes that it names.
An absent operand is None, and a packed one a list. It returns the ONNX name of each result, or a
list for a packed one. Results after those are not computed.
"""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_shapes.lowering.operands import Unsupported
from opwire_shapes.readers.onnx.decoding import CODES
from opwire_shapes.readers.onnx.registry import CATALOG

F = TypeVar("F", bound=Callable[..., Any])

HIDDEN = "~"  # The names of the values that are not the program's own start with this.
TRANSLATIONS: dict[str, tuple[Callable[..., Any], frozenset[str]]] = {}


@dataclass(frozen=True)
class Var:
    """A value of the program.

    Attributes:
        dims: As declared, with -1 for a dynamic one.
        contents: Its elements, if an op's attributes give them.
        declared_dtype: Paddle's, which is false for what comes from `unique`.
    """

    name: str
    dims: Sequence[int]
    dtype: str
    contents: HostArray | None = None
    declared_dtype: str = ""

    @property
    def rank(self) -> int:
        return len(self.dims)


Operand: TypeAlias = Var | str | int | Sequence[int] | None


def translation(*ops: str) -> Callable[[F], F]:
    def register(translate: F) -> F:
        parameters = inspect.signature(translate).parameters.values()
        keywords = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        TRANSLATIONS.update(dict.fromkeys(ops, (translate, keywords)))
        return translate

    return register


def listed(given: Var | Sequence[Var]) -> list[Any] | None:
    """The elements of an operand, or of packed ones, if they are all constants."""
    parts = [each.contents for each in ([given] if isinstance(given, Var) else given)]
    if any(part is None for part in parts):
        return None
    return [item for part in parts for item in np.ravel(part).tolist()]  # type: ignore[arg-type]


def constants(given: Var | Sequence[Var]) -> list[Any]:
    if (found := listed(given)) is None:
        raise Unsupported("with a computed operand where it needs a constant")
    return found


class Emitter:
    """Adds nodes to one ONNX graph.

    Attributes:
        label: The name of the op that is being translated.
        result: Its first result, as declared.
    """

    result: Var

    def __init__(self, graph: GraphProto, numbers: Iterator[int]) -> None:
        self.graph, self.label, self._numbers = graph, "", numbers
        self.contents: dict[str, HostArray] = {}

    def new_name(self) -> str:
        return f"{HIDDEN}{next(self._numbers)}"

    def nested(self) -> "Emitter":
        """The emitter of a new subgraph."""
        inner = Emitter(GraphProto(name="block"), self._numbers)
        inner.label = self.label
        return inner

    def give(self, names: Sequence[str]) -> GraphProto:
        """The graph, with these values as its outputs."""
        for name in names:
            self.graph.output.add(name=self("Identity", name))
        return self.graph

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, Var):
            return operand.name
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.constant(operand, "int64")

    def node(
        self, op: str, inputs: Sequence[Operand], outputs: Sequence[str], **attrs: Any
    ) -> list[str]:
        """Integers, and lists of them, become constants. An attribute of None is left out."""
        given = {name: value for name, value in attrs.items() if value not in (None, [])}
        domain = CATALOG if op == "Call" else None
        node = helper.make_node(op, [*map(self._name, inputs)], outputs, self.label, domain=domain)
        node.attribute.extend(helper.make_attribute(name, value) for name, value in given.items())
        self.graph.node.append(node)
        return [*outputs]

    def outputs(self, op: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[str]:
        return self.node(op, inputs, [self.new_name() for _ in range(count)], **attrs)

    def __call__(self, op: str, /, *inputs: Operand, **attrs: Any) -> str:
        return self.outputs(op, 1, *inputs, **attrs)[0]

    def catalog(self, op: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[str]:
        """The first outputs of one of the catalog's ops."""
        return self.outputs("Call", count, *inputs, name=op, attrs=json.dumps(attrs))

    def constant(self, value: Any, dtype: str) -> str:
        with np.errstate(all="ignore"):
            array = np.array(value).astype(dtypes.NUMPY[dtype])
        name = self("Constant", value=numpy_helper.from_array(array))
        self.contents[name] = array
        return name

    def like(self, number: float, x: Var | str) -> str:
        """A scalar with the dtype of `x`."""
        return self("CastLike", self.constant(number, "float64"), x)

    def cast(self, x: Var | str, dtype: str) -> str:
        if isinstance(x, Var) and x.dtype == dtype:
            return x.name
        return self("Cast", x, to=CODES[dtype])

    def scalar(self, x: Var, dtype: str) -> str:
        return self("Reshape", self.cast(x, dtype), [])

    def ints(self, given: Var | Sequence[Var]) -> str:
        """An operand that lists integers, or packed ones, as one int64 vector."""
        if (known := listed(given)) is not None:
            return self.constant(known, "int64")
        parts = [given] if isinstance(given, Var) else given
        return self(
            "Concat", *(self("Reshape", self.cast(p, "int64"), [-1]) for p in parts), axis=0
        )

    def dim(self, x: Var, axis: int) -> str:
        """One dim, as a vector."""
        return self("Shape", x, start=axis % x.rank, end=axis % x.rank + 1)
