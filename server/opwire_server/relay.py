"""The Run stream: requests and their chunks, passed between a client and the workers."""

import asyncio

from opwire_ops.errors import InvalidArgument, Unavailable
from opwire_protos import chunks
from opwire_protos.errors import parse
from opwire_server.calls import Call
from opwire_server.link import Frame, FrontEnd, Kind
from opwire_server.outlines import RunRoute, kind_of
from opwire_server.worker_process import WorkerProcess
from opwire_server.workers import Workers


def _bad_stream(problem: str) -> InvalidArgument:
    return InvalidArgument(
        f"{problem}. Send a request, then exactly the bytes of its chunked tensors.", "BAD_STREAM"
    )


async def _upload(call: Call, link: FrontEnd, size: int) -> None:
    sent = 0
    while sent < size:
        if (message := await call.read_in_time()) is None:
            raise _bad_stream(f"the stream ended after {sent} of {size} bytes")
        if (chunk := chunks.decode_chunk(message)) is None:
            request = parse(RunRoute, message)
            if kind_of(request) != "chunk":
                raise _bad_stream(f"a new request came after {sent} of {size} bytes")
            chunk = memoryview(request.chunk)
        sent += len(chunk)
        if sent > size:
            raise _bad_stream(f"the chunks have {sent} bytes, but the shapes call for {size}")
        await link.send(chunk)


async def _download(call: Call, link: FrontEnd, size: int) -> None:
    for start in range(0, size, chunks.CHUNK_BYTES):
        parts = await link.receive_parts(min(size - start, chunks.CHUNK_BYTES))
        await call.write_in_time(chunks.encode_chunk(parts))


async def _pass_on(call: Call, worker: WorkerProcess, message: bytes) -> None:
    call.worker = worker.name
    async with worker.connection(call.user) as link:
        await link.send_frame(Frame(Kind.RUN, message, caller=call.caller))
        reply = await link.receive()
        if reply.kind is Kind.SEND:
            await _upload(call, link, reply.payload_size)
            reply = await link.receive()
        if reply.kind is Kind.NOTE:
            call.partial_failure, reply = reply.error(), await link.receive()
        if reply.kind is Kind.RESULT:
            await call.write_in_time(reply.message)
            await _download(call, link, reply.payload_size)
    reply.checked()


class Relay:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._idle_streams: set[asyncio.Timeout] = set()
        self._draining = False

    def drain(self) -> None:
        """End the streams that are between requests, so that they do not hold up a shutdown."""
        self._draining = True
        for wait in self._idle_streams:
            wait.reschedule(0)

    async def run(self, call: Call) -> None:
        while (message := await self._next_request(call)) is not None:
            async with call.request(message):
                if worker := self._route(message):
                    await _pass_on(call, worker, message)
            del message  # An idle stream holds nothing.

    async def _next_request(self, call: Call) -> bytes | None:
        try:
            async with asyncio.timeout(0 if self._draining else None) as wait:
                self._idle_streams.add(wait)
                return await call.read()
        except TimeoutError:
            raise Unavailable("the server is shutting down.", "SHUTTING_DOWN") from None
        finally:
            self._idle_streams.discard(wait)

    def _route(self, message: bytes) -> WorkerProcess | None:
        """The worker for a request, or None for an empty chunk, which is harmless."""
        request = parse(RunRoute, message)
        match kind_of(request):
            case "execute":
                return self._workers.for_device(request.execute.device)
            case "graph":
                return self._workers.for_device(request.graph.device)
            case "evaluate":
                return self._workers.for_session(request.evaluate.session.device)
            case "chunk" if not request.chunk:
                return None
        raise _bad_stream("a chunk, or an empty or mixed message, came where a request was due")
