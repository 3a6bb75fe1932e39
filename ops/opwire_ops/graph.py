"""Graphs: flat lists of op calls, linked by the names of their values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opwire_ops.attributes import Attrs
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.inference import Ledger
from opwire_ops.op import find_op
from opwire_ops.spec import Spec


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


@dataclass(frozen=True)
class Graph:
    """Nodes in the order in which they can run. Each value is named once, before its uses."""

    inputs: Mapping[str, Spec]
    nodes: Sequence[Node]
    outputs: Sequence[str]

    def __post_init__(self) -> None:
        defined = {"", *self.inputs}
        for node in self.nodes:
            for name in node.inputs:
                if name not in defined:
                    raise _malformed(f"{quote(node.op)} reads {quote(name)} before it is defined")
            for name in filter(None, node.outputs):
                if name in defined:
                    raise _malformed(f"{quote(name)} is defined twice")
                defined.add(name)
        if "" in self.inputs:
            raise _malformed("an input has no name")
        for name in self.outputs:
            if not name or name not in defined:
                raise _malformed(f"output {quote(name)} is not defined")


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
            count = len(op.infer(specs, op.bind_attrs(attrs), Ledger()))
        for position in outputs:
            if not 0 <= position < count:
                raise InvalidArgument(f"outputs must lie in [0, {count}), but one is {position}.")
    sources = [each.name if spec else "" for each, spec in zip(op.signature.inputs, specs)]
    results = op.signature.output_names(count)
    return Graph(
        {source: spec for source, spec in zip(sources, specs) if spec},
        [Node(name, sources, attrs, results)],
        [results[position] for position in outputs] or results,
    )
