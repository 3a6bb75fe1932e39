"""Valid requests for every RPC, and seeded ways to make them malformed or extreme."""

import math
import random

from google.protobuf.descriptor import FieldDescriptor as Field

from opwire_ops.declaration.attributes import plain_value
from opwire_ops.declaration.op import OPS
from opwire_ops.errors import Error
from opwire_ops.graph import graph_of_call
from opwire_ops.spec import spec_of
from opwire_protos.graphs import encode_attrs, encode_graph
from opwire_protos.specs import encode_spec
from opwire_protos.tensors import encode_tensors
from opwire_protos.v1 import op_service_pb2 as ops
from opwire_protos.v1 import session_pb2 as sessions
from opwire_protos.v1 import shape_service_pb2 as shapes
from opwire_protos.v1.tensor_pb2 import Tensor
from opwire_server.check.cases.draw import Draw
from opwire_server.check.cases.random_calls import GENERATORS
from opwire_server.check.cases.random_graphs import ROUNDED, random_graph
from support.paddle_programs import strange_program
from support.random_onnx import random_model

INTEGERS = [0, 0, 1, 1, -1, 2, -2, 3, 7, 64, 65, 255, 4096, 10**6, 2**31 - 1, 2**31, -(2**31)]
INTEGERS += [2**32 - 1, 2**40, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
FLOATS = [0.0, -0.0, 0.5, -1.0, 1e-320, 1e39, 1e308, -1e308, 2.0**63, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", "N", "\0", "é\u202e\n\x1b[2J", "%s{0}", "x" * 5000, "__import__('os')"]
TEXTS += ["cpu", "cuda", "shapes", "float16", "bool", "int64", "%1", "$0", "u0", "N // 0", "-N"]
TEXTS += ["N % (N - N)", "N * N * N == 2", "N <= 0", "9" * 30, "(" * 300 + "N" + ")" * 300]
TEXTS += [
    "*".join(f"(a{n} + b{n})" for n in range(30)),
    "min()",
    "float32[N, M]",
    "broadcast(N, 3)",
]
NAMES = sorted({*OPS, *(attr.name for op in OPS.values() for attr in op.signature.attrs)})


def _call(rng):
    op = rng.choice(sorted(GENERATORS))
    inputs, attrs = GENERATORS[op](Draw(rng.random()))
    inputs = [None if each is None else each.copy() for each in inputs]
    return op, inputs, {name: plain_value(value) for name, value in attrs.items()}


def _graph(rng):
    """A graph's message, and its inputs."""
    if rng.random() < 0.2:
        graph, inputs = random_graph(rng.randrange(1000), ROUNDED, 6)
        return encode_graph(graph.lifted()), [*inputs, *graph.constants.values()]
    op, inputs, attrs = _call(rng)
    try:
        graph = graph_of_call(op, [None if a is None else spec_of(a) for a in inputs], attrs)
    except Error:
        return _graph(rng)
    message = encode_graph(graph)
    for each in message.inputs:
        if rng.random() < 0.3:
            for axis, dim in enumerate(each.spec.dims):
                dim.expression.text = f"{each.name}_{axis}"
    return message, [each for each in inputs if each is not None]


def _execute(rng):
    op, inputs, attrs = _call(rng)
    request = ops.ExecuteRequest(op=op, attributes=encode_attrs(attrs), device="cpu")
    encode_tensors(inputs, request.inputs)
    return request


def _run_graph(rng):
    graph, inputs = _graph(rng)
    request = ops.RunRequest(graph={"graph": graph})
    encode_tensors(inputs, request.graph.inputs)
    return request


def _session(rng):
    release = [rng.randrange(200) for _ in range(rng.randrange(4))]
    return {"id": bytes([rng.randrange(256)]) * 16, "device": "cpu", "release": release}


def _evaluate(rng):
    graph, inputs = _graph(rng)
    if rng.random() < 0.5:
        mutate(graph, rng)
    first, *fresh = rng.sample(range(1, 10**6), 1 + len(inputs) + len(graph.outputs))
    uploads, results = fresh[: len(inputs)], fresh[len(inputs) :]
    call = {"graph": graph.SerializeToString(), "inputs": uploads, "outputs": results}
    request = sessions.EvaluateRequest(
        session=_session(rng), request_id=first, tensor_handles=uploads, calls=[call]
    )
    request.keep[:] = request.fetch[:] = results
    encode_tensors(inputs, request.tensors)
    return ops.RunRequest(evaluate=request)


def _infer(rng):
    op, inputs, attrs = _call(rng)
    specs = [{} if each is None else encode_spec(spec_of(each)) for each in inputs]
    return shapes.InferShapesRequest(op=op, inputs=specs, attributes=encode_attrs(attrs))


def _infer_onnx(rng):
    model = random_model(rng)
    for _ in range(rng.randrange(3)):
        mutate(model, rng)
    return shapes.InferOnnxRequest(model=model.SerializeToString(), annotate=rng.random() < 0.5)


def _lower_model(rng):
    if rng.random() < 0.3:
        return shapes.LowerModelRequest(paddle=_infer_paddle(rng).program)
    return shapes.LowerModelRequest(onnx=_infer_onnx(rng).model)


def _infer_paddle(rng):
    return shapes.InferPaddleRequest(program=strange_program(rng))


def _ask(rng):
    symbols = [{"name": "N", "lower": {"size": 1}, "label": "batch size"}, {"name": "M"}]
    known, questions = [{"text": "N % 2 == 0"}, {"text": "M <= N"}], [{"text": "M // 2 <= N"}]
    return shapes.AskRequest(symbols=symbols, known=known, questions=questions)


# Each method, what makes a request for it, and its share of the messages.
SOURCES = [
    ("OpService/Execute", _execute, 30),
    ("OpService/Run", lambda rng: ops.RunRequest(execute=_execute(rng)), 8),
    ("OpService/Run", _run_graph, 10),
    ("OpService/Run", _evaluate, 12),
    ("OpService/RenewSession", lambda rng: sessions.RenewSessionRequest(session=_session(rng)), 2),
    ("OpService/ListSessions", lambda rng: sessions.ListSessionsRequest(), 0.3),
    ("OpService/EndSession", lambda rng: sessions.EndSessionRequest(name="0123456789"), 0.5),
    ("OpService/ListOps", lambda rng: ops.ListOpsRequest(), 0.2),
    ("OpService/GetStatus", lambda rng: ops.GetStatusRequest(protocols={"newest": 2}), 1),
    ("ShapeService/InferShapes", _infer, 12),
    ("ShapeService/InferGraph", lambda rng: shapes.InferGraphRequest(graph=_graph(rng)[0]), 10),
    ("ShapeService/Decompose", lambda rng: shapes.DecomposeRequest(graph=_graph(rng)[0]), 5),
    ("ShapeService/InferOnnx", _infer_onnx, 6),
    ("ShapeService/InferPaddle", _infer_paddle, 1),
    ("ShapeService/LowerModel", _lower_model, 3),
    ("ShapeService/Ask", _ask, 3),
]


def _messages_in(message):
    yield message
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        if field.message_type.GetOptions().map_entry:
            holds_messages = field.message_type.fields_by_name["value"].message_type
            value = [value[key] for key in sorted(value)] if holds_messages else []
        for each in value if field.is_repeated else [value]:
            yield from _messages_in(each)


def _scalar(field, rng):
    if field.type == Field.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 4, 8, 16, 100]))
    if field.cpp_type == Field.CPPTYPE_STRING:
        return rng.choice(rng.choice([TEXTS, NAMES]))
    if field.cpp_type in (Field.CPPTYPE_DOUBLE, Field.CPPTYPE_FLOAT):
        return rng.choice(FLOATS)
    if field.cpp_type == Field.CPPTYPE_BOOL:
        return rng.random() < 0.7
    return rng.randrange(32) if field.enum_type else rng.choice(INTEGERS)


def _change(message, field, rng):
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, kind = rng.choice([*NAMES, *TEXTS]), field.message_type.fields_by_name["value"]
        if kind.message_type:
            _change_any(value[key], rng)
        else:
            value[key] = _scalar(kind, rng)
    elif field.is_repeated and value and rng.random() < 0.2:
        del value[rng.randrange(len(value))]
    elif field.is_repeated and 0 < len(value) < 50 and rng.random() < 0.2:
        value.extend([value[rng.randrange(len(value))]] * rng.choice([1, 1, 2, 70]))
    elif field.message_type:
        _change_any(value.add() if field.is_repeated else value, rng)
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, rng))
    elif value and rng.random() < 0.7:
        value[rng.randrange(len(value))] = _scalar(field, rng)
    else:
        value.append(_scalar(field, rng))


def _change_any(message, rng):
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.75 else list(message.DESCRIPTOR.fields)
    if not fields:
        return
    if rng.random() < 0.08:
        message.ClearField(rng.choice(fields).name)
        return
    try:
        _change(message, rng.choice(fields), rng)
    except ValueError:  # The number does not fit the field.
        _change_any(message, rng)


def _make_extreme(tensor, rng):
    """It stays well formed, so that it reaches the shape rules and the kernels."""
    if rng.random() < 0.5 and tensor.shape:
        tensor.shape[:] = [
            rng.choice([size, abs(rng.choice(INTEGERS[:-2]))]) for size in tensor.shape
        ]
        tensor.shape[rng.randrange(len(tensor.shape))], tensor.data = 0, b""
    else:
        byte = rng.choice([b"\xff", b"\x7f", b"\x80", b"\0", None])
        tensor.data = byte * len(tensor.data) if byte else rng.randbytes(len(tensor.data))


def mutate(message, rng):
    target = rng.choice([*_messages_in(message)])
    if isinstance(target, Tensor) and rng.random() < 0.7:
        _make_extreme(target, rng)
    else:
        _change_any(target, rng)


def _damaged(data, rng):
    at = rng.randint(0, len(data))
    return rng.choice(
        [
            data[:at],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + rng.randbytes(rng.randint(1, 8)) + data[at:],
            data + data,
            rng.randbytes(rng.randint(1, 40)),
        ]
    )


def bad_call(seed):
    """A method, and the serialized messages to send it. Each call has one or more faults."""
    rng = random.Random(seed)
    [(method, make, _)] = rng.choices(SOURCES, [share for *_, share in SOURCES])
    request, chunks = make(rng), []
    for _ in range(mutations := rng.choice([0, 1, 1, 1, 1, 2, 2, 3])):
        mutate(request, rng)
    if method.endswith("Run") and rng.random() < 0.3:
        for each in _messages_in(request):
            if isinstance(each, Tensor) and each.data:
                chunks.append(ops.RunRequest(chunk=each.data).SerializeToString())
                each.data, each.chunked = b"", True
    messages = [request.SerializeToString(deterministic=True), *chunks]
    if not mutations:
        at = rng.randrange(len(messages))
        messages[at] = _damaged(messages[at], rng)
    return f"/opwire.v1.{method}", messages
