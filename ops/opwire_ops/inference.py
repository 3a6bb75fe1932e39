"""The results of shape inference, and the rules that a caller can supply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from opwire_ops import html
from opwire_ops.errors import InvalidArgument
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Condition, Dim, Formula, at_least, symbol
from opwire_ops.symbolic.conditions import fold


@dataclass(frozen=True)
class Constraint:
    """A condition that the inputs must meet. ``str()`` gives it as a Python expression.

    Attributes:
        node: The node that needs it, or "" if the inputs' own dims do.
        reason: Why, in words.
        assumed: The graph may also run where this is false, but the shapes are not promised.
    """

    condition: Formula
    node: str
    reason: str
    assumed: bool = False

    def holds(self, binding: Mapping[str, int]) -> bool:
        """Whether the condition is met when each symbol has the value in `binding`."""
        result = self.condition.substitute(binding)
        if isinstance(result, Formula):
            raise InvalidArgument(f"{self} needs values for the symbols in {result}.")
        return result

    def to_sympy(self) -> Any:
        """The condition as a sympy relation."""
        from opwire_ops.symbolic import sympy_export

        return fold(self.condition, sympy_export.leaf, sympy_export.apply)

    def __str__(self) -> str:
        return str(self.condition)


@dataclass(frozen=True)
class Symbol:
    """A name that appears in dims. ``str()`` gives the name.

    Attributes:
        lower: Its least value.
        upper: Its greatest value, or None if there is no limit.
        origin: What it measures, in words.
        node: The node whose data decides it, or "" for one of the caller's names.
        label: What an ONNX model calls it, if that is not an identifier.
        opaque: It comes from an op with no rule, so it may have far fewer values than its bounds.
    """

    name: str
    lower: Dim
    upper: Dim | None
    origin: str
    node: str = ""
    label: str = ""
    opaque: bool = False

    @property
    def data_dependent(self) -> bool:
        return bool(self.node)

    @property
    def bounds(self) -> str:
        """`lower` and `upper`, as the text of a condition."""
        if self.upper is None:
            return f"{self.name} >= {self.lower}"
        return f"{self.lower} <= {self.name} <= {self.upper}"

    def conditions(self) -> list[Condition]:
        size = symbol(self.name)
        return [at_least(size, self.lower), self.upper is None or at_least(self.upper, size)]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Memory:
    """The bytes that a graph's tensors take, run in order and each freed after its last use.

    Attributes:
        peak_bytes: The most at any one time, without weights. None if a size has no limit.
        peak_node: The node that is running then.
        weight_bytes: What a model's weights take, with those in Constant nodes and in subgraphs.
        exact: False if `peak_bytes` counts some sizes at their upper bounds.
    """

    peak_bytes: int | None
    peak_node: str
    weight_bytes: int
    exact: bool


@dataclass(frozen=True)
class Inference:
    """The shapes of a computation.

    Attributes:
        outputs: A Spec for each output.
        values: A Spec for each named value, inputs included.
        constraints: All that the inputs must satisfy. The shapes hold wherever these do.
        symbols: Every name in use, with its bounds and origin.
        diagnostics: Remarks on anything that was left unknown.
        input_names, output_names: Where the inputs and the outputs are in `values`.
        facts: What the caller gave as `assume` and `bind`.
        memory: The peak memory, if the caller gave `bind`.
    """

    outputs: list[Spec]
    values: dict[str, Spec]
    constraints: list[Constraint]
    symbols: list[Symbol]
    diagnostics: list[str]
    input_names: list[str] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    facts: list[Formula] = field(default_factory=list)
    memory: Memory | None = None

    def _repr_html_(self) -> str:
        names = self.output_names or map(str, range(len(self.outputs)))
        tensors = [("input", name, self.values[name]) for name in self.input_names]
        tensors += [("output", name, spec) for name, spec in zip(names, self.outputs)]
        conditions = [
            ("assumes" if each.assumed else "requires", each, each.node, each.reason)
            for each in self.constraints
        ]
        symbols = [(each, each.bounds, each.origin) for each in self.symbols]
        parts = [
            html.table("Shapes", ("", "name", "type"), tensors),
            html.table("Constraints", ("", "condition", "node", "reason"), conditions),
            html.table("Symbols", ("name", "bounds", "origin"), symbols),
            html.table("Diagnostics", ("remark",), [(each,) for each in self.diagnostics]),
        ]
        if self.memory and self.memory.peak_bytes is not None:
            parts.append(html.note(f"Peak memory is at most {self.memory.peak_bytes:,} bytes."))
        return "".join(parts)


@dataclass(frozen=True)
class Answer:
    """Whether a condition follows from an inference. It is true only for "yes".

    Attributes:
        counterexample: For "no", sizes that meet every constraint and bound, but not the condition.
    """

    verdict: Literal["yes", "no", "unknown"]
    counterexample: dict[str, int] | None = None

    def __bool__(self) -> bool:
        return self.verdict == "yes"

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} = {size}" for name, size in (self.counterexample or {}).items())
        return f"{self.verdict}, not for {sizes}" if sizes else self.verdict


@dataclass(frozen=True)
class Rule:
    """The shape rule of a custom op, as data.

    ``Rule("Fused", ["T[..., K]", "T[K, N]"], ["T[..., N]"], requires=["K % 8 == 0"])``

    Attributes:
        op: The op's name. An ONNX op may have its domain and a dot in front.
        inputs: A pattern for each input: a dtype or a name for one, and dims in brackets.
        outputs: The same for each output. A name that no input binds depends on data.
        requires: Conditions on those names and on the node's integer attributes.
    """

    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    requires: Sequence[str] = ()
