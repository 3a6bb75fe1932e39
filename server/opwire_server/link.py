"""The protocol between the front and a worker, over a Unix socket pair.

A connection carries one request at a time. Closing it cancels that request, unless it belongs to
a session, whose client may send it again.

The front sends a request frame. If the request has chunked tensors, the worker checks it and
answers SEND, and the front relays that many raw bytes. The worker then answers RESULT, with its
own raw bytes after it, or ERROR. Tensors thus stream straight into their final arrays, and the
front never holds more than one chunk of one.
"""

import asyncio
import enum
import socket
import struct
from typing import NamedTuple

SHAPES = "shapes"  # The worker that infers shapes. The others are named after their devices.

_HEADER = struct.Struct("<BQQ")
_READ_AHEAD = 1 << 16


class Kind(enum.IntEnum):
    EXECUTE = enum.auto()  # An ExecuteRequest
    RUN = enum.auto()  # A RunRequest that is not a chunk
    RENEW = enum.auto()  # A RenewSessionRequest
    INFER = enum.auto()  # An InferShapesRequest
    INFER_GRAPH = enum.auto()  # An InferGraphRequest
    INFER_ONNX = enum.auto()  # An InferOnnxRequest
    ASK = enum.auto()  # An AskRequest
    DECOMPOSE = enum.auto()  # A DecomposeRequest
    SEND = enum.auto()  # No message
    RESULT = enum.auto()  # The response that goes with the request
    ERROR = enum.auto()  # A google.rpc.Status


class Frame(NamedTuple):
    kind: Kind
    message: bytes = b""
    payload_size: int = 0

    def encode(self) -> bytes:
        return _HEADER.pack(self.kind, len(self.message), self.payload_size) + self.message


class Disconnected(ConnectionError):
    """The other end has closed the connection, or died."""


class WorkerEnd:
    """A blocking connection, for one of a worker's threads."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def receive(self) -> Frame:
        kind, length, payload_size = _HEADER.unpack(self._receive_bytes(_HEADER.size))
        return Frame(Kind(kind), self._receive_bytes(length), payload_size)

    def _receive_bytes(self, count: int) -> bytes:
        buffer = bytearray(count)
        self.receive_into(memoryview(buffer))
        return bytes(buffer)

    def receive_into(self, view: memoryview) -> None:
        while view:
            count = self._socket.recv_into(view, min(len(view), 1 << 30), socket.MSG_WAITALL)
            if not count:
                raise Disconnected
            view = view[count:]

    def send(self, frame: Frame, *payload: memoryview) -> None:
        self._socket.sendall(frame.encode())
        for view in payload:
            self._socket.sendall(view)

    def raise_if_cancelled(self) -> None:
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        raise Disconnected


class FrontEnd:
    """The same connection, for the front's event loop."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._unread = memoryview(b"")

    async def send(self, data: bytes | memoryview) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def receive_parts(self, count: int) -> list[memoryview]:
        """Exactly `count` bytes, in the pieces that they came in."""
        parts = []
        while count:
            if not self._unread:
                data = await self._loop.sock_recv(self._socket, max(count, _READ_AHEAD))
                if not data:
                    raise Disconnected
                self._unread = memoryview(data)
            parts.append(self._unread[:count])
            self._unread, count = self._unread[count:], count - len(parts[-1])
        return parts

    async def receive(self) -> Frame:
        kind, length, size = _HEADER.unpack(b"".join(await self.receive_parts(_HEADER.size)))
        return Frame(Kind(kind), b"".join(await self.receive_parts(length)), size)

    def close(self) -> None:
        self._socket.close()
