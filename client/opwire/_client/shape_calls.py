"""The calls to the shape service, as flows. Both clients make methods of them."""

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opwire._client.arguments import check_call, check_graph, wire_attrs
from opwire._client.connection import Connection, is_name
from opwire._host.onnx_file import opened
from opwire._host.paddle_file import read_program
from opwire._transport.flows import Flow
from opwire_ops.dtypes import INT64_MAX
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.graph import Graph
from opwire_ops.inference import Answer, Constraint, Inference, Rule
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Formula
from opwire_protos.graphs import decode_graph, encode_attrs, encode_graph
from opwire_protos.inferences import decode_answer, decode_inference, encode_options, encode_symbol
from opwire_protos.specs import encode_expression, encode_spec
from opwire_protos.v1 import shape_service_pb2 as shape_service
from opwire_protos.v1.spec_pb2 import Expression


def _text(value: object) -> str | None:
    """Text or a condition for the server to parse, with plain spaces."""
    text = " ".join(str(value).split()) if isinstance(value, str | Constraint | Formula) else None
    return text if text is not None and (not text or is_name(text)) else None


def _texts(values: object) -> list[str] | None:
    texts = [*map(_text, values)] if isinstance(values, list | tuple) else [None]
    return None if None in texts else [text or "" for text in texts]


def _facts(assume: Sequence[str | Constraint | Formula]) -> list[Expression]:
    if (texts := _texts(assume)) is None:
        raise InvalidArgument(f"assume must be a list such as ['T <= 9'], not {quote(assume)}.")
    return [Expression(text=text) for text in texts]


def _checked(rule: Rule) -> Rule:
    inputs, outputs, requires = map(_texts, (rule.inputs, rule.outputs, rule.requires))
    if not is_name(rule.op) or inputs is None or outputs is None or requires is None:
        raise InvalidArgument(
            f"the rule for {quote(rule.op)}: op must be printable text, and inputs, outputs and "
            "requires lists of text.",
            "BAD_RULE",
        )
    return Rule(rule.op, inputs, outputs, requires)


def _options(rules: Sequence[Rule], bind: Mapping[str, int] | None) -> shape_service.InferOptions:
    if not (isinstance(rules, list | tuple) and all(isinstance(rule, Rule) for rule in rules)):
        raise InvalidArgument(f"rules must be a list of ow.Rule, not {quote(rules)}.", "BAD_RULE")
    rules = [*map(_checked, rules)]
    if bind is None:
        return encode_options(rules, None)
    if not isinstance(bind, Mapping) or not all(
        is_name(name) and isinstance(size, numbers.Integral) and 0 <= int(size) <= INT64_MAX
        for name, size in bind.items()
    ):
        raise InvalidArgument(f"bind must give sizes, as in {{'N': 8}}, not {quote(bind)}.")
    return encode_options(rules, {name: int(size) for name, size in bind.items()})


def infer(
    self: Connection, op: str, inputs: Sequence[Spec | None], attrs: Mapping[str, Any] | None = None
) -> Flow[Inference]:
    """The symbolic shapes of an op's outputs, and the constraints that its inputs must meet.

    Raises:
        InvalidArgument: The call is shown never to run.
        CannotInfer: It may run, but even the number of its outputs depends on a symbol.
    """
    check_call(op, inputs, attrs)
    for spec in inputs:
        if not isinstance(spec, Spec | None):
            raise InvalidArgument(
                f"{op}: infer takes Specs such as ow.Spec(['N', 3], 'float32'), "
                f"not {type(spec).__name__}."
            )
    request = shape_service.InferShapesRequest(
        op=op, inputs=map(encode_spec, inputs), attributes=encode_attrs(wire_attrs(op, attrs))
    )
    reply = yield from self._transport.unary("ShapeService/InferShapes", request)
    return decode_inference(shape_service.InferShapesResponse.FromString(reply))


def infer_graph(
    self: Connection,
    graph: Graph,
    assume: Sequence[str] = (),
    *,
    rules: Sequence[Rule] = (),
    bind: Mapping[str, int] | None = None,
) -> Flow[Inference]:
    """The symbolic shape of every value of a graph, and the constraints on its inputs.

    Args:
        assume: Conditions on its symbols that are known to hold, such as ``"T <= 2048"``.
        rules: The shape rules of ops that the server does not have.
        bind: Sizes at which to evaluate the shapes, and the peak memory.

    Raises:
        ShapeError: The graph can never run. The message says which node fails, and why.
    """
    check_graph(graph)
    request = shape_service.InferGraphRequest(
        graph=encode_graph(graph), assume=_facts(assume), options=_options(rules, bind)
    )
    reply = yield from self._transport.unary("ShapeService/InferGraph", request)
    return decode_inference(shape_service.InferGraphResponse.FromString(reply).inference)


def infer_onnx(
    self: Connection,
    model: str | os.PathLike[str] | bytes | Any,
    assume: Sequence[str] = (),
    *,
    rules: Sequence[Rule] = (),
    bind: Mapping[str, int] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Flow[Inference]:
    """As `infer_graph`, for an ONNX model. Its weights are not read, and not sent.

    Args:
        model: A path, the bytes of a file, or an ``onnx.ModelProto``.
        out: Where to write the model with its shapes in `value_info`. They are those that hold for
            every input that it accepts. A file there must be the model, or an earlier such copy.
    """
    request = shape_service.InferOnnxRequest(
        assume=_facts(assume), options=_options(rules, bind), annotate=out is not None
    )
    with opened(model, out) as file:
        request.model = file.without_weights()
        if out is not None:
            file.check_out(Path(out))
        reply = yield from self._transport.unary("ShapeService/InferOnnx", request)
        response = shape_service.InferOnnxResponse.FromString(reply)
        inference = decode_inference(response.inference)
        inference.diagnostics.extend(file.remarks())
        if out is not None:
            file.write(Path(out), response.annotations)
    return inference


def infer_paddle(
    self: Connection,
    model: str | os.PathLike[str] | bytes,
    assume: Sequence[str] = (),
    *,
    rules: Sequence[Rule] = (),
    bind: Mapping[str, int] | None = None,
) -> Flow[Inference]:
    """As `infer_graph`, for a program that Paddle has saved. Its weights are not read.

    Args:
        model: The path of its .json file, or the bytes of that.
    """
    request = shape_service.InferPaddleRequest(
        program=read_program(model), assume=_facts(assume), options=_options(rules, bind)
    )
    reply = yield from self._transport.unary("ShapeService/InferPaddle", request)
    return decode_inference(shape_service.InferPaddleResponse.FromString(reply).inference)


def ask(self: Connection, inference: Inference, question: str | Constraint) -> Flow[Answer]:
    """Whether a condition holds for all inputs that meet an inference's constraints and facts.

    Args:
        question: Such as ``f"{dim} % 8 == 0"``, ``"T <= 512"`` or ``"total == past + seq"``.
    """
    if not isinstance(inference, Inference):
        raise InvalidArgument(f"ask takes the result of an infer call, not {quote(inference)}.")
    if (text := _text(question)) is None:
        raise InvalidArgument(f"a question is text such as 'T <= 512', not {quote(question)}.")
    known = [*inference.facts, *(each.condition for each in inference.constraints)]
    request = shape_service.AskRequest(
        symbols=map(encode_symbol, inference.symbols),
        known=map(encode_expression, known),
        questions=[Expression(text=text)],
    )
    reply = yield from self._transport.unary("ShapeService/Ask", request)
    [answer] = shape_service.AskResponse.FromString(reply).answers
    return decode_answer(answer, (symbol.name for symbol in inference.symbols))


def decompose(self: Connection, graph: Graph) -> Flow[Graph]:
    """The same graph in primitive ops, with the same inputs, constants and symbols."""
    check_graph(graph)
    request = shape_service.DecomposeRequest(graph=encode_graph(graph))
    reply = yield from self._transport.unary("ShapeService/Decompose", request)
    primitive = decode_graph(shape_service.DecomposeResponse.FromString(reply).graph)
    return replace(primitive, inputs=graph.inputs, constants=graph.constants).pruned()
