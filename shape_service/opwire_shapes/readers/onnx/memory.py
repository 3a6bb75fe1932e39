"""The memory that a model's weights and tensors take."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from opwire_ops import dtypes
from opwire_ops.errors import InvalidArgument
from opwire_ops.inference import Memory
from opwire_ops.spec import Spec
from opwire_ops.symbolic.facts import Facts
from opwire_shapes.engine.memory import NodeUse, peak_memory
from opwire_shapes.engine.values import Value
from opwire_shapes.readers.onnx.decoding import attribute_value, spec_of_sparse, spec_of_tensor
from opwire_shapes.readers.onnx.trace import Subgraphs, Trace

_LISTED = {
    AttributeProto.FLOAT: "float32",
    AttributeProto.FLOATS: "float32",
    AttributeProto.INT: "int64",
    AttributeProto.INTS: "int64",
}


def _weights_of(graph: GraphProto) -> Iterator[Spec]:
    yield from map(spec_of_tensor, graph.initializer)
    yield from map(spec_of_sparse, graph.sparse_initializer)
    yield from _weights_among(graph.node)


def _weights_among(nodes: Iterable[NodeProto]) -> Iterator[Spec]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                with suppress(InvalidArgument):  # It may be a branch that inference never took.
                    yield from _weights_of(attribute.g)
            elif node.op_type == "Constant" and not attribute.ref_attr_name:
                value = attribute_value(attribute)
                if isinstance(value, Spec):
                    yield value
                elif dtype := _LISTED.get(attribute.type):
                    yield Spec.of([len(value)] if isinstance(value, tuple) else (), dtype)


def _weight_bytes(model: ModelProto) -> int:
    in_functions = _weights_among(node for function in model.functions for node in function.node)
    specs = (*_weights_of(model.graph), *in_functions)
    total = sum((spec.count * (dtypes.bits_of(spec.dtype) or 0) + 7) // 8 for spec in specs)
    return min(int(total), dtypes.INT64_MAX)  # type: ignore[arg-type]


def _uses(trace: Trace, names: Mapping[Value, str]) -> Iterator[NodeUse]:
    """Each node's use, with a subgraph's nodes before their own. Branches never run together."""

    def named(values: Iterable[Value | None]) -> list[str]:
        return [names[each] for each in values if each and each in names]

    for step, _, call, outputs in trace.nodes:
        reads = named(step.inputs)
        for inner in call.traces.values() if isinstance(call, Subgraphs) else ():
            yield NodeUse(step.node, (), named(inner.inputs))
            yield from (uses := [*_uses(inner, names)])
            yield NodeUse(step.node, named(inner.outputs), ())
            if step.op != "If":  # The next pass reads the outer values again.
                made = {*named(inner.inputs), *(name for use in uses for name in use.makes)}
                reads += [name for use in uses for name in use.reads if name not in made]
        yield NodeUse(step.node, reads, named(outputs))


def memory_of(
    model: ModelProto,
    trace: Trace,
    names: Mapping[Value, str],
    specs: Mapping[str, Spec],
    facts: Facts,
) -> Memory:
    """`names` has the key in `specs` of each value that the trace reports."""
    traces = [trace, *(inner for _, inner in trace.subgraphs())]
    nodes = [node for each in traces for node in each.nodes]
    weights = [value for each in traces for value, _ in each.weights]
    weights += [value for node in nodes if node.step.op == "Constant" for value in node.outputs]
    outputs, stored = (
        {names.get(each, "") for each in group} for group in (trace.outputs, weights)
    )
    memory = peak_memory(specs, _uses(trace, names), outputs, stored, facts)
    # Which branch runs, and what a loop holds between its passes, is only bounded.
    is_straight = all(
        step.op == "If" and len(call.traces) == 1
        for step, _, call, _ in nodes
        if isinstance(call, Subgraphs)
    )
    return replace(memory, weight_bytes=_weight_bytes(model), exact=memory.exact and is_straight)
