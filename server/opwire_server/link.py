"""The protocol between the front and a worker, over a Unix socket pair or TCP.

A connection carries one request at a time. Closing it cancels that request, unless it belongs to
a session, whose client may send it again.

The front sends a request frame. If the request has chunked tensors, the worker checks it and
answers SEND, for their payload. It then answers RESULT, with a payload of its own, or ERROR.

A payload goes through a ring of shared memory, which the front names with one signal. With no
descriptor, that is the connection's own ring, and with one, its first. With two it is a client's
lane, which the front does not see. The worker then signals when it has sent all.

Over TCP a payload follows on the connection itself, the worker's after a signal from the front.
"""

import enum
import functools
import math
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opwire_kernels.interrupts import Interrupted
from opwire_ops.errors import Error
from opwire_protos import chunks
from opwire_protos.errors import decode_error
from opwire_protos.ring import SIGNAL, Disconnected, Ring

HEADER = struct.Struct("<BQQdI")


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

    @functools.cached_property
    def is_work(self) -> bool:
        return self < Kind.RENEW


KINDS = {kind.value: kind for kind in Kind}  # Much quicker than calling Kind.


class Caller(NamedTuple):
    """Whose request it is. The front has checked that, and the worker takes its word."""

    user: str = ""
    request_id: str = ""
    peer: str = ""
    deadline: float = (
        math.inf
    )  # By time.monotonic. Machines differ in that, so the time left is sent.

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
        return HEADER.pack(self.kind, *sizes, deadline - time.monotonic(), len(names)) + names

    def error(self) -> Error:
        return decode_error(self.message) or Error("a worker sent an unreadable error.")

    def checked(self) -> "Frame":
        if self.kind is Kind.ERROR:
            raise self.error()
        return self


class Expired(Interrupted):
    """The request's deadline has passed."""


class WorkerEnd:
    """A blocking connection, for one of a worker's threads."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._ring: Ring | None = None

    def receive(self) -> Frame:
        # The front waits after each frame, so reading ahead takes nothing of the next.
        data = self._filled(self._socket.recv(4096), HEADER.size)
        kind, length, _, seconds, names = HEADER.unpack_from(data)
        data = self._filled(data, start := HEADER.size + names)
        request_id, peer, user = data[HEADER.size : start].decode().split("\0", 2)
        message = self._filled(data[start:], length)
        caller = Caller(user, request_id, peer, time.monotonic() + seconds)
        return Frame(KINDS[kind], message, 0, caller)

    def _filled(self, data: bytes, count: int) -> bytes:
        while len(data) < count:
            if not (part := self._socket.recv(count - len(data), socket.MSG_WAITALL)):
                raise Disconnected
            data += part
        return data

    def receive_payload(self, size: int, consume: Callable[[memoryview], object]) -> None:
        self.send(Frame(Kind.SEND, payload_size=size))
        with self._offered() as (ring, peer):
            for chunk in ring.receive(peer, size):
                consume(chunk)

    def send(self, frame: Frame, payload: Sequence[memoryview] = ()) -> None:
        self._socket.sendall(frame.head() + frame.message)
        if payload:
            with self._offered() as (ring, peer):
                ring.send(peer, frame.payload_size, chunks.cut(payload))
                if peer is not self._socket:
                    self._socket.send(SIGNAL)

    @contextmanager
    def _offered(self) -> Iterator[tuple[Ring, socket.socket]]:
        """The ring for one payload, and the socket of the process at its other end."""
        signal, descriptors, flags, _ = socket.recv_fds(self._socket, len(SIGNAL), 2)
        try:
            if len(descriptors) == 1:
                self._ring = Ring(descriptors[0])
            if len(descriptors) == 2:
                with socket.socket(fileno=descriptors.pop()) as client:
                    yield Ring(descriptors[0]), client
            elif signal and self._ring and not flags & socket.MSG_CTRUNC:
                yield self._ring, self._socket
            else:
                raise Disconnected
        except OSError:  # The front would take an error's frame for signals.
            raise Disconnected from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def is_closed(self) -> bool:
        """Whether the front has closed it. Any thread may ask."""
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(0))

    def raise_if_cancelled(self) -> None:
        if self.is_closed():
            raise Disconnected


class _TcpWorkerEnd(WorkerEnd):
    def receive_payload(self, size: int, consume: Callable[[memoryview], object]) -> None:
        self.send(Frame(Kind.SEND, payload_size=size))
        buffer = memoryview(bytearray(min(size, chunks.CHUNK_BYTES)))
        while size:
            with _as_disconnected():
                if not (count := self._socket.recv_into(buffer[:size], 0, socket.MSG_WAITALL)):
                    raise Disconnected
            consume(buffer[:count])
            size -= count

    def send(self, frame: Frame, payload: Sequence[memoryview] = ()) -> None:
        with _as_disconnected():
            super().send(frame)
            if payload:
                self._filled(b"", len(SIGNAL))
                for part in payload:
                    self._socket.sendall(part)


@contextmanager
def _as_disconnected() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise Disconnected from None


def worker_end(connection: socket.socket) -> WorkerEnd:
    return (WorkerEnd if connection.family == socket.AF_UNIX else _TcpWorkerEnd)(connection)
