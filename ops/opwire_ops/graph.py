"""Graphs: flat lists of op calls, linked by the names of their values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opwire_ops import html
from opwire_ops.declaration.attributes import Attrs, symbols_in
from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.declaration.op import OPS, find_op
from opwire_ops.declaration.signature import Signature, format_default
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.spec import Spec, spec_of, spec_with_sizes

# Nodes whose attributes hold graphs. A worker runs them itself, and they are not in the catalog.
CONTROL_OPS = ("if", "loop")


@dataclass(frozen=True)
class Node:
    """One call of an op.

    Attributes:
        inputs: Names of earlier values. "" is an absent optional input.
        outputs: Names for the results. "" or a short list leaves a result unused.
        name: What errors and constraints call this node. By default, its op.
    """

    op: str
    inputs: Sequence[str]
    attrs: Attrs
    outputs: Sequence[str]
    name: str = ""

    def check_output_count(self, count: int) -> None:
        if len(self.outputs) > count:
            raise InvalidArgument(
                f"the node names {len(self.outputs)} outputs, but the op gives {count}.",
                "BAD_GRAPH",
            )

    def __str__(self) -> str:
        declared = OPS[self.op].signature.attrs if self.op in OPS else ()
        defaults = {attr.name: attr.default for attr in declared if not attr.required}
        arguments = [*(name or "_" for name in self.inputs)]
        while arguments and not self.inputs[len(arguments) - 1]:
            arguments.pop()
        arguments += [
            f"{name}={format_default(value)}"
            for name, value in self.attrs.items()
            if name not in defaults or value != defaults[name]
        ]
        outputs = ", ".join(name or "_" for name in self.outputs)
        return f"{outputs} = {self.op}({', '.join(arguments)})"


class Size(NamedTuple):
    """One dim of one of a graph's values."""

    value: str
    axis: int


@dataclass(frozen=True)
class Graph:
    """Nodes in the order in which they can run. Each value is named once, before its uses.

    Attributes:
        sizes: Symbols that attributes use, and that stand for a dim which depends on data.
        constants: Values that the graph carries with it, such as weights.
    """

    inputs: Mapping[str, Spec]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    sizes: Mapping[str, Size] = field(default_factory=dict)
    constants: Mapping[str, HostArray] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        defined = {"", *self.inputs, *self.constants}
        for node in self.nodes:
            for name in self.reads(node):
                if name not in defined:
                    raise _malformed(f"{quote(node.op)} reads {quote(name)} before it is defined")
            for name in filter(None, node.outputs):
                if name in defined:
                    raise _malformed(f"{quote(name)} is defined twice")
                defined.add(name)
        if "" in self.inputs or not all(at.value for at in self.sizes.values()):
            raise _malformed("an input, or the value of a size, has no name")
        for name in self.outputs:
            if not name or name not in defined:
                raise _malformed(f"output {quote(name)} is not defined")

    def reads(self, node: Node) -> list[str]:
        """The values whose contents or shapes `node` needs."""
        symbols = symbols_in(node.attrs) if self.sizes else ()
        return [
            *filter(None, node.inputs),
            *(self.sizes[s].value for s in symbols if s in self.sizes),
        ]

    def pruned(self) -> Graph:
        """This graph without the nodes, sizes and constants that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(self.reads(node))
        used = {s for node in kept for s in symbols_in(node.attrs)} if self.sizes else set()
        sizes = {symbol: at for symbol, at in self.sizes.items() if symbol in used}
        constants = {name: array for name, array in self.constants.items() if name in needed}
        return Graph(self.inputs, kept[::-1], self.outputs, sizes, constants)

    def lifted(self) -> Graph:
        """This graph with its constants turned into inputs, as it is sent to a server."""
        if not self.constants:
            return self
        extra = {name: spec_with_sizes(array) for name, array in self.constants.items()}
        return Graph({**self.inputs, **extra}, self.nodes, self.outputs, self.sizes)

    def __str__(self) -> str:
        lines = [f"input {name}: {spec}" for name, spec in self.inputs.items()]
        lines += [f"constant {name}: {spec_of(array)}" for name, array in self.constants.items()]
        lines += [f"size {name} = {at.value}.shape[{at.axis}]" for name, at in self.sizes.items()]
        return "\n".join([*lines, *map(str, self.nodes), f"return {', '.join(self.outputs)}"])

    def _repr_html_(self) -> str:
        return html.code(str(self))


def _malformed(problem: str) -> InvalidArgument:
    return InvalidArgument(f"the graph is malformed: {problem}.", "BAD_GRAPH")


def graph_of_call(
    name: str, inputs: Sequence[Spec | None], attrs: Attrs, outputs: Sequence[int] = ()
) -> Graph:
    """A single call as a graph of one node, giving the listed outputs, or else all of them."""
    op = find_op(name)
    with op.blamed():
        specs = op.bind_inputs(inputs)
        count = len(op.signature.outputs)
        if op.signature.variadic:
            count = len(op.infer(specs, op.bind_attrs(attrs), ConstraintSet()))
    return one_node_graph(op.signature, specs, attrs, outputs, count)


def one_node_graph(
    op: Signature, inputs: Sequence[Spec | None], attrs: Attrs, outputs: Sequence[int], count: int
) -> Graph:
    """`graph_of_call` for a call that gives `count` outputs. The op need not be in the catalog."""
    if strays := [position for position in outputs if not 0 <= position < count]:
        problem = f"{op.name}: outputs must lie in [0, {count}), but one is {strays[0]}."
        raise InvalidArgument(problem, node=op.name)
    sources = [each.name if spec else "" for each, spec in zip(op.inputs_for(len(inputs)), inputs)]
    results = op.output_names(count)
    return Graph(
        {source: spec for source, spec in zip(sources, inputs) if spec},
        [Node(op.name, sources, attrs, results)],
        [results[position] for position in outputs] or results,
    )
