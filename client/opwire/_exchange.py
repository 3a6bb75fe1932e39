"""One request and its reply on a Run stream, as bytes in and bytes out. Does no I/O."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from opwire_ops.attributes import Attrs
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import DataLoss, InvalidArgument
from opwire_ops.graph import Graph
from opwire_protos import chunks, tensors
from opwire_protos.errors import parse
from opwire_protos.graphs import encode_attrs, encode_graph
from opwire_protos.v1.op_service_pb2 import ExecuteRequest, GraphRequest, RunRequest, RunResponse

Progress: TypeAlias = Callable[[Literal["upload", "download"], int, int], None]


class Request(NamedTuple):
    """A serialized RunRequest, and the bytes of its chunked tensors."""

    header: bytes
    payload: Sequence[memoryview]


class Reply(NamedTuple):
    """A RunResponse, and its tensors."""

    response: RunResponse
    arrays: list[HostArray]


def call_request(
    op: str, inputs: Sequence[HostArray | None], attrs: Attrs, outputs: Sequence[int], device: str
) -> Request:
    call = ExecuteRequest(op=op, attributes=encode_attrs(attrs), outputs=outputs, device=device)
    request = RunRequest(execute=call)
    payload = tensors.encode_tensors(inputs, request.execute.inputs)
    return Request(request.SerializeToString(), payload)


def graph_request(graph: Graph, inputs: Sequence[HostArray], device: str) -> Request:
    request = RunRequest(graph=GraphRequest(graph=encode_graph(graph), device=device))
    payload = tensors.encode_tensors(inputs, request.graph.inputs)
    return Request(request.SerializeToString(), payload)


class Exchange:
    """Send `messages()`, and pass each reply to `receive` until it gives a Reply."""

    def __init__(self, request: Request, progress: Progress | None) -> None:
        self._header, self._payload = request
        self._progress: Progress = progress or (lambda direction, done, total: None)
        self._reply: Reply | None = None
        self._assembler: chunks.Assembler | None = None

    def messages(self) -> Iterator[bytes]:
        yield self._header
        sent, total = 0, tensors.payload_size(self._payload)
        for parts in chunks.cut(self._payload):
            sent += tensors.payload_size(parts)
            self._progress("upload", sent, total)
            yield chunks.encode_chunk(parts)

    def receive(self, message: bytes) -> Reply | None:
        try:
            if self._assembler is None:
                self._assembler = self._start(parse(RunResponse, message))
            else:
                chunk = chunks.decode_chunk(message)
                self._assembler.feed(chunk or memoryview(parse(RunResponse, message).chunk))
                total = self._assembler.total
                self._progress("download", total - self._assembler.missing, total)
        except InvalidArgument as error:
            raise DataLoss(f"the server's reply is damaged: {error}") from None
        return None if self._assembler.missing else self._reply

    def _start(self, response: RunResponse) -> chunks.Assembler:
        if response.WhichOneof("kind") not in ("result", "evaluated"):
            raise InvalidArgument("it does not start with a result.")
        payload: list[memoryview] = []
        self._reply = Reply(response, [])
        for position, tensor in enumerate(response.result.outputs or response.evaluated.fetched):
            if not (announced := tensors.decode_tensor(tensor, f"output {position}")):
                raise InvalidArgument(f"output {position} is missing.")
            self._reply.arrays.append(tensors.make_array(announced, payload))
        return chunks.Assembler(payload)
