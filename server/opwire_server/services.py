"""The RPC handlers. They pass bytes to workers and back, since any computing here stalls all."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc

from opwire_ops.errors import Error, InvalidArgument, Unavailable
from opwire_ops.op import all_signatures
from opwire_ops.version import VERSION
from opwire_protos import chunks
from opwire_protos.descriptions import ServerStatus, encode_signature, encode_status
from opwire_protos.errors import DETAILS_KEY, decode_error, encode_error, parse
from opwire_protos.v1 import op_service_pb2
from opwire_protos.v1.op_service_pb2 import ExecuteRequest, RunRequest
from opwire_protos.v1.session_pb2 import RenewSessionRequest, SessionRef
from opwire_server.link import Frame, FrontEnd, Kind
from opwire_server.worker_process import WorkerProcess
from opwire_server.workers import Workers

R = TypeVar("R")
Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

OP_SERVICE = "opwire.v1.OpService"
SHAPE_SERVICE = "opwire.v1.ShapeService"

_SHAPE_REQUESTS = {
    "InferShapes": Kind.INFER,
    "InferGraph": Kind.INFER_GRAPH,
    "InferOnnx": Kind.INFER_ONNX,
    "Ask": Kind.ASK,
    "Decompose": Kind.DECOMPOSE,
}
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


def _reporting(handler: Callable[[Any, Context], Awaitable[R]]) -> Callable[..., Awaitable[R]]:
    """`handler`, with its errors turned into gRPC statuses."""

    async def report(request: Any, context: Context) -> R:
        try:
            return await handler(request, context)
        except Error as error:
            status = encode_error(error)
        details = ((DETAILS_KEY, status.SerializeToString()),)
        return await context.abort(_STATUS_CODES[status.code], status.message, details)

    return report


def _checked(reply: Frame) -> Frame:
    if reply.kind is Kind.ERROR:
        raise decode_error(reply.message) or Error("a worker sent an unreadable error.")
    return reply


async def _ask(worker: WorkerProcess, request: Frame) -> bytes:
    async with worker.connection(is_work=request.kind is not Kind.RENEW) as link:
        await link.send(request.encode())
        reply = await link.receive()
    return _checked(reply).message


async def _read(context: Context) -> bytes | None:
    message = await context.read()
    return message if isinstance(message, bytes) else None


def _bad_stream(problem: str) -> InvalidArgument:
    return InvalidArgument(
        f"{problem}. Send a request, then exactly the bytes of its chunked tensors.", "BAD_STREAM"
    )


async def _relay_upload(context: Context, link: FrontEnd, size: int) -> None:
    sent = 0
    while sent < size:
        if (message := await _read(context)) is None:
            raise _bad_stream(f"the stream ended after {sent} of {size} bytes")
        if (chunk := chunks.decode_chunk(message)) is None:
            request = parse(RunRequest, message)
            if not request.HasField("chunk"):
                raise _bad_stream(f"a new request came after {sent} of {size} bytes")
            chunk = memoryview(request.chunk)
        sent += len(chunk)
        if sent > size:
            raise _bad_stream(f"the chunks have {sent} bytes, but the shapes call for {size}")
        await link.send(chunk)


async def _relay_download(context: Context, link: FrontEnd, size: int) -> None:
    for start in range(0, size, chunks.CHUNK_BYTES):
        parts = await link.receive_parts(min(size - start, chunks.CHUNK_BYTES))
        await context.write(chunks.encode_chunk(parts))


class Services:
    """OpService and ShapeService."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._started = time.monotonic()
        self._idle_streams: set[asyncio.Timeout] = set()
        self._draining = False
        signatures = map(encode_signature, all_signatures())
        self._catalog = op_service_pb2.ListOpsResponse(ops=signatures).SerializeToString()

    def add_to(self, server: grpc.aio.Server) -> None:
        def unary(handler: Callable[[bytes, Context], Awaitable[bytes]]) -> Any:
            return grpc.unary_unary_rpc_method_handler(_reporting(handler))

        ops = {
            "Execute": unary(self._execute),
            "Run": grpc.stream_stream_rpc_method_handler(_reporting(self._run)),
            "RenewSession": unary(self._renew_session),
            "ListOps": unary(self._list_ops),
            "GetStatus": unary(self._get_status),
        }
        shapes = {
            name: unary(functools.partial(self._ask_shapes, kind))
            for name, kind in _SHAPE_REQUESTS.items()
        }
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(OP_SERVICE, ops),
                grpc.method_handlers_generic_handler(SHAPE_SERVICE, shapes),
            ]
        )

    def drain(self) -> None:
        """End the streams that are between requests, so that they do not hold up a shutdown."""
        self._draining = True
        for wait in self._idle_streams:
            wait.reschedule(0)

    async def _execute(self, message: bytes, _: Context) -> bytes:
        worker = self._workers.for_device(parse(ExecuteRequest, message).device)
        return await _ask(worker, Frame(Kind.EXECUTE, message))

    async def _renew_session(self, message: bytes, _: Context) -> bytes:
        worker = self._home_of(parse(RenewSessionRequest, message).session)
        return await _ask(worker, Frame(Kind.RENEW, message))

    def _home_of(self, session: SessionRef) -> WorkerProcess:
        worker = self._workers.for_device(session.device)
        if worker.name != session.device:
            raise InvalidArgument(
                f"a session must name one worker, such as {worker.name}.", "BAD_SESSION"
            )
        return worker

    async def _ask_shapes(self, kind: Kind, message: bytes, _: Context) -> bytes:
        return await _ask(self._workers.for_shapes(), Frame(kind, message))

    async def _list_ops(self, message: bytes, _: Context) -> bytes:
        return self._catalog

    async def _get_status(self, message: bytes, _: Context) -> bytes:
        device = parse(op_service_pb2.GetStatusRequest, message).device
        chosen = self._workers.for_device(device).name if device or self._workers.devices else ""
        workers = [worker.status() for worker in self._workers.all.values()]
        response = encode_status(ServerStatus(VERSION, time.monotonic() - self._started, workers))
        response.device = chosen
        return response.SerializeToString()

    async def _run(self, _: object, context: Context) -> None:
        while (message := await self._next_request(context)) is not None:
            if worker := self._route(message):
                await self._relay(context, worker, message)

    async def _next_request(self, context: Context) -> bytes | None:
        try:
            async with asyncio.timeout(0 if self._draining else None) as wait:
                self._idle_streams.add(wait)
                return await _read(context)
        except TimeoutError:
            raise Unavailable("the server is shutting down.", "SHUTTING_DOWN") from None
        finally:
            self._idle_streams.discard(wait)

    def _route(self, message: bytes) -> WorkerProcess | None:
        """The worker for a request, or None for an empty chunk, which is harmless."""
        request = parse(RunRequest, message)
        match request.WhichOneof("kind"):
            case "execute":
                return self._workers.for_device(request.execute.device)
            case "graph":
                return self._workers.for_device(request.graph.device)
            case "evaluate":
                return self._home_of(request.evaluate.session)
            case "chunk" if not request.chunk:
                return None
        raise _bad_stream("a chunk or an empty message came where a request was due")

    async def _relay(self, context: Context, worker: WorkerProcess, message: bytes) -> None:
        async with worker.connection() as link:
            await link.send(Frame(Kind.RUN, message).encode())
            reply = await link.receive()
            if reply.kind is Kind.SEND:
                await _relay_upload(context, link, reply.payload_size)
                reply = await link.receive()
            if reply.kind is Kind.RESULT:
                await context.write(reply.message)
                await _relay_download(context, link, reply.payload_size)
        _checked(reply)
