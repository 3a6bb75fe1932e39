"""The shape rule and the lowering of each op. Outside the default domain, its name has the domain.

A rule is ``rule(ctx, *inputs, **attributes)``. It gets those attributes that it names, with the
schema's defaults, and may also name `op`, `opset`, `outputs` (their number) and `out_dtype`. It
returns a Spec or a tuple of dims for all outputs, or a list with one for each. Dtypes come from the
schema, and for an op that has none, from the Specs.

A lowering is ``lower(node, *inputs, **attributes)``, with the same keywords, and `stored` for the
attributes' protos. It returns catalog values, which are then cast to the outputs' dtypes. A node
with an attribute that neither function names is refused. An op with no lowering is replaced by its
schema's function, if there is one.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim
from opwire_shapes.lowering.builder import ModelBuilder

Shape: TypeAlias = tuple[Dim, ...]
Result: TypeAlias = Spec | Shape | list[Any]
Lowered: TypeAlias = Value | Sequence[Value | None]
Coverage: TypeAlias = Callable[[Mapping[str, Any], Sequence[Spec | None]], bool]

ALL, FIRST, NONE = slice(None), slice(1), slice(0)
MICROSOFT, ML, CATALOG = "com.microsoft", "ai.onnx.ml", "ai.opwire"

F = TypeVar("F", bound=Callable[..., Result])
L = TypeVar("L", bound=Callable[..., Any])


class Rule(NamedTuple):
    """An op's shape rule. `ranked` selects the inputs whose ranks must be known for it to run."""

    infer: Callable[..., Result]
    keywords: frozenset[str]
    ranked: slice


class Lowering(NamedTuple):
    """An op's lowering.

    Attributes:
        widens: It gets half precision as float32, so that a chain of such ops rounds once.
        covers: Whether it takes a node with these attributes and input Specs. If not, the schema's
            function does.
    """

    lower: Callable[..., Any]
    keywords: frozenset[str]
    widens: bool
    covers: Coverage | None


class Node(NamedTuple):
    """What a lowering knows of its node.

    Attributes:
        known_shape: The first output's, from the rule, unless only this node's data decides it.
        wanted: For each output, whether the node has it.
    """

    builder: ModelBuilder
    known_shape: Shape | None
    wanted: Sequence[bool]

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise CannotInfer("the shape of the result must be known before the node runs.")
        return self.known_shape


RULES: dict[str, Rule] = {}
LOWERINGS: dict[str, Lowering] = {}


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


def _add(table: dict[str, Any], ops: Sequence[str], domain: str, entry: object) -> None:
    for op in ops:
        if table.setdefault(f"{domain}.{op}" if domain else op, entry) is not entry:
            raise ValueError(f"{op} is registered twice")


def rule(*ops: str, ranked: slice = ALL, domain: str = "") -> Callable[[F], F]:
    def register(infer: F) -> F:
        _add(RULES, ops, domain, Rule(infer, _keywords(infer), ranked))
        return infer

    return register


def lowering(
    *ops: str,
    domain: str = "",
    widens: bool = False,
    covers: Coverage | None = None,
) -> Callable[[L], L]:
    def register(lower: L) -> L:
        _add(LOWERINGS, ops, domain, Lowering(lower, _keywords(lower), widens, covers))
        return lower

    return register
