"""The record of an inference: each node with the values that it read and made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import SparseTensorProto, TensorProto

from opwire_shapes.engine.values import Call, Step, Value


class Subgraphs(NamedTuple):
    """What stands for the call of a node that has subgraphs.

    Attributes:
        traces: By attribute, the last inference of each subgraph that can run.
    """

    attrs: Mapping[str, Any]
    traces: Mapping[str, Trace]


class TracedNode(NamedTuple):
    """One node. The `call` of a function is the trace of its body."""

    step: Step
    domain: str
    call: Call | Subgraphs | Trace
    outputs: Sequence[Value]


@dataclass
class Trace:
    """The inference of a graph, or of a function's body."""

    inputs: Sequence[Value] = ()
    weights: list[tuple[Value, TensorProto | SparseTensorProto]] = field(default_factory=list)
    nodes: list[TracedNode] = field(default_factory=list)
    outputs: Sequence[Value] = ()

    def values(self) -> Iterator[Value]:
        """Its own values, without those of its subgraphs and functions."""
        yield from self.inputs
        yield from (value for value, _ in self.weights)
        yield from (value for node in self.nodes for value in node.outputs if value.name)

    def subgraphs(self) -> Iterator[tuple[str, Trace]]:
        """The traces of its subgraphs at any depth, each with a prefix that says where it is."""
        for node in self.nodes:
            if isinstance(node.call, Subgraphs):
                for name, inner in node.call.traces.items():
                    yield f"{node.step.node}/{name}/", inner
                    yield from inner.subgraphs()
