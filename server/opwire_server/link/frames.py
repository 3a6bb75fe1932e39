"""The protocol between the front and a worker, over a Unix socket pair or TLS.

A connection carries one request at a time. Closing it cancels that request, unless it belongs to
a session, whose client may send it again.

The front sends a request frame. If the request has chunked tensors, the worker checks it and
answers SEND, for their payload. It then answers RESULT, with a payload of its own, or ERROR.

A payload goes through a ring of shared memory, which the front names with one signal. With no
descriptor, that is the connection's own ring, and with one, its first. With two it is a client's
lane, which the front does not see. The worker then signals when it has sent all.

Over TLS a payload follows on the connection itself.
"""

import enum
import functools
import math
import struct
import time
from typing import NamedTuple

from opwire_kernels.interrupts import Interrupted
from opwire_ops.errors import Error
from opwire_protos.errors import decode_error

HEADER = struct.Struct("<BQQd?I")


class Kind(enum.IntEnum):
    EXECUTE = enum.auto()  # An ExecuteRequest
    RUN = enum.auto()  # A RunRequest that is not a chunk
    INFER = enum.auto()  # An InferShapesRequest
    INFER_GRAPH = enum.auto()  # An InferGraphRequest
    INFER_ONNX = enum.auto()  # An InferOnnxRequest
    INFER_PADDLE = enum.auto()  # An InferPaddleRequest
    LOWER_MODEL = enum.auto()  # A LowerModelRequest
    ASK = enum.auto()  # An AskRequest
    DECOMPOSE = enum.auto()  # A DecomposeRequest
    RENEW = enum.auto()  # A RenewSessionRequest
    LIST_OWN = enum.auto()  # No message
    LIST_ALL = enum.auto()  # No message
    END_OWN = enum.auto()  # An EndSessionRequest
    END_ANY = enum.auto()  # An EndSessionRequest
    LIST_UPLOADS = enum.auto()  # No message. The result is a GetStatusResponse with just those
    RECEIVED = enum.auto()  # A transfer's id
    REMOVE_USER = enum.auto()  # No message
    SEND = enum.auto()  # A RunResponse with the plan for the client, or no message
    PARTIAL_FAILURE = enum.auto()  # A google.rpc.Status that is part of the result, for the log
    RESULT = enum.auto()  # The response that goes with the request
    ERROR = enum.auto()  # A google.rpc.Status

    @functools.cached_property
    def is_work(self) -> bool:
        return self < Kind.RENEW


KINDS = {kind.value: kind for kind in Kind}  # Much quicker than calling Kind.


class Caller(NamedTuple):
    """The origin of a request. The front has authenticated it, and the worker trusts the front."""

    user: str = ""
    request_id: str = ""
    peer: str = ""
    # By time.monotonic. Machines differ in that, so the time left is what travels.
    deadline: float = math.inf
    is_one_of_several: bool = False  # The server has other users.

    def raise_if_expired(self) -> None:
        if time.monotonic() > self.deadline:
            raise Expired


class Frame(NamedTuple):
    """One message on a connection, and the size of the payload that follows it."""

    kind: Kind
    message: bytes = b""
    payload_size: int = 0
    caller: Caller = Caller()

    def head(self) -> bytes:
        """What goes before the message."""
        user, request_id, peer, deadline, several = self.caller
        names = f"{request_id}\0{peer.replace(chr(0), '@')}\0{user}".encode() if user else b""
        sizes = (len(self.message), self.payload_size)
        seconds = deadline - time.monotonic()
        return HEADER.pack(self.kind, *sizes, seconds, several, len(names)) + names

    def error(self) -> Error:
        return decode_error(self.message) or Error("a worker sent an unreadable error.")

    def checked(self) -> "Frame":
        if self.kind is Kind.ERROR:
            raise self.error()
        return self


class Expired(Interrupted):
    """The request's deadline has passed."""
