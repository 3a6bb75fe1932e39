"""What the shapes worker does with each kind of request."""

import re
from collections.abc import Mapping, Sequence

from google.protobuf.message import Message

from opwire_kernels.cpu import machine
from opwire_ops.declaration.op import find_op
from opwire_ops.errors import Error, ResourceExhausted
from opwire_ops.graph import graph_of_call
from opwire_ops.symbolic import Condition, parse_condition
from opwire_ops.units import format_bytes
from opwire_protos.errors import parse
from opwire_protos.graphs import decode_attrs, decode_graph, encode_graph
from opwire_protos.inferences import decode_rule, decode_symbol, encode_answers, encode_inference
from opwire_protos.models import decode_actual_inputs, encode_lowered
from opwire_protos.specs import decode_condition, decode_optional_spec
from opwire_protos.tensors import MAX_MESSAGE_BYTES
from opwire_protos.v1 import shape_service_pb2 as shapes
from opwire_protos.v1.spec_pb2 import Expression
from opwire_server import process
from opwire_server.config.limits import Limits
from opwire_server.link import partial_parse
from opwire_server.link.frames import Frame, Kind
from opwire_server.link.worker_end import WorkerEnd
from opwire_shapes import Budget, Options, answer, decompose_graph, infer_call, infer_graph
from opwire_shapes.limits import MAX_LISTED, MAX_NODES, check_count

_MAX_TEXT = 1 << 16  # Far more than an expression may have.
_LEAST_MEMORY = 256 << 20  # With sympy and onnx loaded, it takes half of this at rest.


def _conditions(
    messages: Sequence[Expression], labels: Mapping[str, str], budget: Budget
) -> list[Condition]:
    """Text may call a symbol by its label, such as ``batch size``."""
    texts = "\0".join(each.text[:_MAX_TEXT] for each in messages[:MAX_LISTED]) if labels else ""
    words = []
    for label in sorted(labels, key=len):
        budget.check()
        if label in texts and re.search(r"[^\W\d]", label):
            words.append(label)
    pattern = words and re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, reversed(words)))})(?!\w)")
    found = []
    for each in messages:
        budget.check()
        if pattern and not each.steps:
            found.append(parse_condition(pattern.sub(lambda match: labels[match[0]], each.text)))
        else:
            found.append(decode_condition(each))
    return found


def _options(
    request: shapes.InferGraphRequest | shapes.InferOnnxRequest | shapes.InferPaddleRequest,
    labels: Mapping[str, str],
    budget: Budget,
) -> Options:
    given = request.options
    check_count(len(request.assume), "facts", MAX_LISTED)
    bind = {labels.get(name, name): size for name, size in sorted(given.bind.sizes.items())}
    return Options(
        _conditions(request.assume, labels, budget),
        [*map(decode_rule, given.rules)],
        bind if given.HasField("bind") else None,
        budget,
    )


def _infer_call(message: bytes, budget: Budget) -> Message:
    request = parse(shapes.InferShapesRequest, message)
    with find_op(request.op).blamed():
        inputs = []
        for each in request.inputs:
            budget.check()
            inputs.append(decode_optional_spec(each))
        attrs = decode_attrs(request.attributes)
    graph = graph_of_call(request.op, inputs, attrs)
    return encode_inference(infer_call(graph, Options(budget=budget)))


def _infer_graph(message: bytes, budget: Budget) -> Message:
    request = parse(shapes.InferGraphRequest, message)
    check_count(len(request.graph.nodes), "nodes", MAX_NODES)
    inference = infer_graph(
        decode_graph(request.graph, budget.check), _options(request, {}, budget)
    )
    return shapes.InferGraphResponse(inference=encode_inference(inference, request.options.compact))


def _infer_onnx(message: bytes, budget: Budget) -> Message:
    from opwire_shapes.readers import onnx

    request = parse(shapes.InferOnnxRequest, message)
    model = onnx.read_model(request.model)
    labels = onnx.labels_of(model) if request.assume or request.options.bind.sizes else {}
    inference = onnx.infer_model(model, _options(request, labels, budget))
    response = shapes.InferOnnxResponse(
        inference=encode_inference(inference, request.options.compact)
    )
    if request.annotate:
        response.annotations = onnx.annotations_for(model, inference).SerializeToString()
    return response


def _infer_paddle(message: bytes, budget: Budget) -> Message:
    from opwire_shapes.readers import paddle

    request = parse(shapes.InferPaddleRequest, message)
    inference = paddle.infer_program(request.program, _options(request, {}, budget))
    compact = request.options.compact
    return shapes.InferPaddleResponse(inference=encode_inference(inference, compact))


def _lower_model(message: bytes, budget: Budget) -> Message:
    from opwire_shapes.readers import onnx, paddle

    request = parse(shapes.LowerModelRequest, message)
    if request.HasField("paddle"):
        model = paddle.read_program(request.paddle, budget)
    else:
        model = onnx.read_model(request.onnx)
    return encode_lowered(onnx.lower_model(model, *decode_actual_inputs(request), budget))


def _ask(message: bytes, budget: Budget) -> Message:
    request = parse(shapes.AskRequest, message)
    symbols = [*map(decode_symbol, request.symbols)]
    labels = {symbol.label: symbol.name for symbol in symbols if symbol.label}
    known, questions = (
        _conditions(request.known, {}, budget),
        _conditions(request.questions, labels, budget),
    )
    return encode_answers(answer(symbols, known, questions, budget))


def _decompose(message: bytes, budget: Budget) -> Message:
    request = parse(shapes.DecomposeRequest, message)
    check_count(len(request.graph.nodes), "nodes", MAX_NODES)
    graph = decompose_graph(decode_graph(request.graph, budget.check), budget)
    return shapes.DecomposeResponse(graph=encode_graph(graph))


_ANSWERS = {
    Kind.INFER: _infer_call,
    Kind.INFER_GRAPH: _infer_graph,
    Kind.INFER_ONNX: _infer_onnx,
    Kind.INFER_PADDLE: _infer_paddle,
    Kind.LOWER_MODEL: _lower_model,
    Kind.ASK: _ask,
    Kind.DECOMPOSE: _decompose,
}


class ShapeHandler:
    """Answers ShapeService's requests. Its memory is Python objects, so the process is measured."""

    description, software, device = "symbolic shapes", "", None

    def __init__(self, limits: Limits) -> None:
        spare = machine.spare_memory()
        self._limit = max(min(limits.memory_limit or spare, spare), _LEAST_MEMORY)

    def answer(self, link: WorkerEnd, frame: Frame) -> None:
        at_start = process.resident_bytes()
        data = partial_parse.ONNX_DATA if frame.kind is Kind.INFER_ONNX else {}
        # Parsing is one call, which no check can stop.
        if (
            partial_parse.structure_bytes(frame.message, data) * partial_parse.PARSED_BYTES_PER_BYTE
            > self._limit
        ):
            raise MemoryError

        def check() -> None:
            link.raise_if_cancelled()
            resident = process.resident_bytes()
            # A request that has added little is not the cause.
            if resident > self._limit and resident - at_start > self._limit // 8:
                raise MemoryError

        reply = _ANSWERS[frame.kind](frame.message, Budget(check)).SerializeToString()
        if len(reply) > MAX_MESSAGE_BYTES:
            raise ResourceExhausted(
                f"the response would take {len(reply):,} bytes, and the limit is "
                f"{MAX_MESSAGE_BYTES:,}. Ask for compact values, or split the graph.",
                "RESPONSE_TOO_LARGE",
            )
        link.send(Frame(Kind.RESULT, reply))

    def out_of_memory(self, error: MemoryError) -> Error:
        return ResourceExhausted(
            "inference needs more than the shapes worker's memory limit (--memory-limit), which "
            f"is {format_bytes(self._limit)}. Split the graph.",
            "OUT_OF_MEMORY",
        )

    def allocated_bytes(self) -> int:
        return process.resident_bytes()

    def expire_and_report(self) -> dict[str, int]:
        return {"memory_used_bytes": process.resident_bytes(), "memory_limit_bytes": self._limit}
