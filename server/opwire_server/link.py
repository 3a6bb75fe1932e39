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
import math
import select
import socket
import struct
import time
from typing import NamedTuple

from opwire_kernels.interrupts import Interrupted
from opwire_ops.errors import Error
from opwire_protos.errors import decode_error

SHAPES = "shapes"  # The worker that infers shapes. The others are named after their devices.

_HEADER = struct.Struct("<BQQdI")
_READ_AHEAD = 1 << 16


class Kind(enum.IntEnum):
    EXECUTE = enum.auto()  # An ExecuteRequest
    RUN = enum.auto()  # A RunRequest that is not a chunk
    INFER = enum.auto()  # An InferShapesRequest
    INFER_GRAPH = enum.auto()  # An InferGraphRequest
    INFER_ONNX = enum.auto()  # An InferOnnxRequest
    ASK = enum.auto()  # An AskRequest
    DECOMPOSE = enum.auto()  # A DecomposeRequest
    RENEW = enum.auto()  # A RenewSessionRequest
    LIST_OWN = enum.auto()  # No message
    LIST_ALL = enum.auto()  # No message
    END_OWN = enum.auto()  # An EndSessionRequest
    END_ANY = enum.auto()  # An EndSessionRequest
    SEND = enum.auto()  # No message
    NOTE = enum.auto()  # A google.rpc.Status that is part of the result, for the log
    RESULT = enum.auto()  # The response that goes with the request
    ERROR = enum.auto()  # A google.rpc.Status

    @property
    def is_work(self) -> bool:
        return self < Kind.RENEW


class Caller(NamedTuple):
    """Whose request it is. The front has checked that, and the worker takes its word."""

    user: str = ""
    request_id: str = ""
    peer: str = ""
    deadline: float = math.inf  # By time.monotonic, which processes share.

    def raise_if_expired(self) -> None:
        if time.monotonic() > self.deadline:
            raise Expired


class Frame(NamedTuple):
    kind: Kind
    message: bytes = b""
    payload_size: int = 0
    caller: Caller = Caller()

    def head(self) -> bytes:
        """What goes before the message."""
        user, request_id, peer, deadline = self.caller
        names = f"{request_id}\0{peer.replace(chr(0), '@')}\0{user}".encode() if user else b""
        sizes = (len(self.message), self.payload_size)
        return _HEADER.pack(self.kind, *sizes, deadline, len(names)) + names

    def error(self) -> Error:
        return decode_error(self.message) or Error("a worker sent an unreadable error.")

    def checked(self) -> "Frame":
        if self.kind is Kind.ERROR:
            raise self.error()
        return self


class Expired(Interrupted):
    """The request's deadline has passed."""


class Disconnected(ConnectionError):
    """The other end has closed the connection, or died."""


class WorkerEnd:
    """A blocking connection, for one of a worker's threads."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def receive(self) -> Frame:
        kind, length, _, deadline, names = _HEADER.unpack(self._receive(_HEADER.size))
        request_id, peer, user = self._receive(names).decode().split("\0", 2)
        return Frame(Kind(kind), self._receive(length), 0, Caller(user, request_id, peer, deadline))

    def _receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:  # It takes one round, and so no copy, unless a signal comes.
            if not (part := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise Disconnected
            data += part
        return data

    def receive_into(self, view: memoryview) -> None:
        while view:
            count = self._socket.recv_into(view, min(len(view), 1 << 30), socket.MSG_WAITALL)
            if not count:
                raise Disconnected
            view = view[count:]

    def send(self, frame: Frame, *payload: memoryview) -> None:
        self._socket.sendall(frame.head() + frame.message)
        for view in payload:
            self._socket.sendall(view)

    def is_closed(self) -> bool:
        """Whether the front has closed it. Any thread may ask."""
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

    def raise_if_cancelled(self) -> None:
        if self.is_closed():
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

    async def send_frame(self, frame: Frame) -> None:
        if len(frame.message) < _READ_AHEAD:
            await self.send(frame.head() + frame.message)
        else:
            await self.send(frame.head())
            await self.send(frame.message)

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
        kind, length, size, *_ = _HEADER.unpack(b"".join(await self.receive_parts(_HEADER.size)))
        return Frame(Kind(kind), b"".join(await self.receive_parts(length)), size)

    def close(self) -> None:
        self._socket.close()
