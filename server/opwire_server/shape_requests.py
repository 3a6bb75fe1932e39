"""What the shapes worker does with each kind of request."""

from google.protobuf.message import Message

from opwire_ops.graph import graph_of_call
from opwire_ops.op import find_op
from opwire_protos.errors import parse
from opwire_protos.graphs import decode_attrs, decode_graph, encode_graph
from opwire_protos.specs import decode_condition, decode_optional_spec, encode_inference
from opwire_protos.v1 import shape_service_pb2 as shapes
from opwire_server.link import Frame, Kind, WorkerEnd
from opwire_shapes import decompose_graph, infer_graph


def _infer_call(message: bytes) -> Message:
    request = parse(shapes.InferShapesRequest, message)
    with find_op(request.op).blamed():
        inputs = [*map(decode_optional_spec, request.inputs)]
        attrs = decode_attrs(request.attributes)
    return encode_inference(infer_graph(graph_of_call(request.op, inputs, attrs)))


def _infer_graph(message: bytes) -> Message:
    request = parse(shapes.InferGraphRequest, message)
    inference = infer_graph(decode_graph(request.graph), [*map(decode_condition, request.assume)])
    return shapes.InferGraphResponse(inference=encode_inference(inference))


def _decompose(message: bytes) -> Message:
    graph = decode_graph(parse(shapes.DecomposeRequest, message).graph)
    return shapes.DecomposeResponse(graph=encode_graph(decompose_graph(graph)))


_ANSWERS = {Kind.INFER: _infer_call, Kind.INFER_GRAPH: _infer_graph, Kind.DECOMPOSE: _decompose}


def answer_shapes(link: WorkerEnd, frame: Frame) -> None:
    link.send(Frame(Kind.RESULT, _ANSWERS[frame.kind](frame.message).SerializeToString()))
