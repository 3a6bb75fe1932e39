"""Attributes and graphs to and from messages."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from opwire_ops import dtypes
from opwire_ops.declaration.attributes import Attrs, AttrValue, Item, symbols_in
from opwire_ops.declaration.op import find_op
from opwire_ops.errors import InvalidArgument
from opwire_ops.graph import Graph, Node, Size, graph_of_call
from opwire_ops.spec import Spec
from opwire_protos.specs import (
    decode_size_expression,
    decode_spec,
    encode_expression,
    encode_named_spec,
)
from opwire_protos.v1 import graph_pb2
from opwire_protos.v1.graph_pb2 import Attribute

_ANY_SHAPE = {dtype: Spec(None, dtype) for dtype in dtypes.ANY}
_MAX_CALLS, _MAX_CALL_BYTES = 256, 32 << 10
_calls: dict[Hashable, tuple[bytes, int]] = {}


def encode_attribute(value: AttrValue) -> Attribute:
    match value:
        case None:
            return Attribute()
        case bool():
            return Attribute(bool_value=value)
        case int():
            return Attribute(int_value=value)
        case float():
            return Attribute(double_value=value)
        case str():
            return Attribute(string_value=value)
        case tuple() | list():
            return Attribute(list_value=graph_pb2.AttributeList(items=map(encode_attribute, value)))
        case _:
            return Attribute(dim_value=encode_expression(value))


def _decode_item(message: Attribute) -> Item:
    kind = message.WhichOneof("kind")
    if kind is None and message.ByteSize():
        raise InvalidArgument("an attribute's kind is newer than this server.", "BAD_ATTRIBUTE")
    if kind == "list_value":
        raise InvalidArgument("list attributes do not nest. Give a flat list.", "BAD_ATTRIBUTE")
    if kind == "dim_value":
        return decode_size_expression(message.dim_value)
    return cast(Item, kind and getattr(message, kind))


def decode_attribute(message: Attribute) -> AttrValue:
    if message.HasField("list_value"):
        return tuple(map(_decode_item, message.list_value.items))
    return _decode_item(message)


def encode_attrs(attrs: Attrs) -> dict[str, Attribute]:
    return {name: encode_attribute(value) for name, value in attrs.items()}


def decode_attrs(messages: Mapping[str, Attribute]) -> dict[str, AttrValue]:
    return {name: decode_attribute(message) for name, message in messages.items()}


def encode_graph(graph: Graph) -> graph_pb2.Graph:
    """The graph as a message. Constants become further inputs, which the caller must send."""
    graph = graph.lifted()
    nodes = [
        graph_pb2.Node(
            op=node.op,
            inputs=node.inputs,
            attributes={
                n: encode_attribute(a) for n, a in node.attrs.items() if type(a) is not Graph
            },
            outputs=node.outputs,
            name=node.name,
            graphs={n: encode_graph(a) for n, a in node.attrs.items() if type(a) is Graph},
        )
        for node in graph.nodes
    ]
    inputs = [encode_named_spec(name, spec) for name, spec in graph.inputs.items()]
    sizes = [graph_pb2.NamedSize(name=name, **at._asdict()) for name, at in graph.sizes.items()]
    return graph_pb2.Graph(inputs=inputs, nodes=nodes, outputs=graph.outputs, sizes=sizes)


def serialize_graph(graph: Graph) -> bytes:
    """The bytes of a GraphCall. Equal graphs give equal bytes, which key the worker's cache."""
    return encode_graph(graph).SerializeToString(deterministic=True)


def serialize_call(
    op: str, inputs: Sequence[Spec | None], attrs: Attrs, outputs: Sequence[int]
) -> tuple[bytes, int]:
    """One call of an op as a serialized graph for inputs of any shape, and its output count."""
    if not find_op(op).signature.variadic:  # Else the shapes decide how many outputs there are.
        inputs = [spec and _ANY_SHAPE[spec.dtype] for spec in inputs]
    # repr tells 0.0 from -0.0, and matches NaN with NaN. A symbol may be named `nan`.
    text = repr((attrs, symbols_in(attrs), outputs)) if attrs or outputs else ""
    key = (op, text, *[spec and (spec.dims, spec.dtype) for spec in inputs])
    if not (call := _calls.get(key)):
        graph = graph_of_call(op, inputs, attrs, outputs)
        any_shape = {name: _ANY_SHAPE[spec.dtype] for name, spec in graph.inputs.items()}
        call = serialize_graph(replace(graph, inputs=any_shape)), len(graph.outputs)
        if len(call[0]) <= _MAX_CALL_BYTES:
            if len(_calls) >= _MAX_CALLS:
                _calls.clear()
            _calls[key] = call
    return call


def decode_graph(message: graph_pb2.Graph, check: Callable[[], None] = lambda: None) -> Graph:
    """`check` is called now and then, and may raise to stop the work."""
    inputs, nodes = {}, []
    for each in message.inputs:
        check()
        inputs[each.name] = decode_spec(each.spec)
    if len(inputs) != len(message.inputs):
        raise InvalidArgument("the graph is malformed: two inputs share a name.", "BAD_GRAPH")
    for n in message.nodes:
        check()
        attrs: Attrs = decode_attrs(n.attributes)
        if n.graphs:
            attrs = {**attrs, **{name: decode_graph(g, check) for name, g in n.graphs.items()}}
        nodes.append(Node(n.op, n.inputs[:], attrs, n.outputs[:], n.name))
    sizes = {each.name: Size(each.value, each.axis) for each in message.sizes}
    return Graph(inputs, nodes, list(message.outputs), sizes)
