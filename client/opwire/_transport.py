"""The gRPC channel: unary calls, standing Run streams, deadlines, and typed errors."""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from opwire._exchange import Exchange
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import DataLoss, DeadlineExceeded, Error, Unavailable
from opwire_protos.addresses import Address
from opwire_protos.errors import DETAILS_KEY, decode_error, error_class

_MAX_IDLE_STREAMS = 16
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Pings notice a server that has vanished, however long the timeout is.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Find a restarted server soon, and do not inherit another client's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),  # They would keep a copy of what is sent.
]


class _Stream:
    """A Run call that stays open between requests, which saves setting one up for each."""

    def __init__(self, run: Any) -> None:
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        self.call = run(itertools.chain.from_iterable(iter(self._outbox.get, None)))
        self.was_used = False

    def carry(self, exchange: Exchange) -> list[HostArray]:
        self._outbox.put(exchange.messages())
        for message in self.call:
            if (outputs := exchange.receive(message)) is not None:
                self.was_used = True
                return outputs
        raise DataLoss("the server ended the stream before its reply was complete.")

    def close(self) -> None:
        self.call.cancel()
        self._outbox.put(None)


class Transport:
    """Thread-safe. Each request in flight has a stream to itself."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address, self.timeout = address, timeout
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_local))]
        self._channel = grpc.insecure_channel(str(address), options)
        self._run: Any = self._channel.stream_stream("/opwire.v1.OpService/Run")
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[_Stream] = []
        self._deadlines: dict[_Stream, float] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._enforce_deadlines, name="opwire", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return self._pid != os.getpid()

    def _check_open(self) -> None:
        if self.is_inherited:
            raise Unavailable(
                "this client belongs to the parent process. Call ow.connect() in the child.",
                "CLIENT_CLOSED",
            )
        if self._closed.is_set():
            raise Unavailable("the client is closed. Call ow.connect() again.", "CLIENT_CLOSED")

    def unary(self, method: str, request: Message, limit: float = math.inf) -> bytes:
        self._check_open()
        timeout = min(self.timeout, limit)
        try:
            call: Any = self._channel.unary_unary(f"/opwire.v1.{method}")
            reply: bytes = call(request.SerializeToString(), timeout=timeout)
        except (grpc.RpcError, ValueError) as error:
            raise self._translate(error, timeout) from None
        return reply

    def run(self, exchange: Exchange) -> list[HostArray]:
        deadline = time.monotonic() + self.timeout
        while True:
            stream = self._borrow(deadline)
            reusable = False
            try:
                outputs = stream.carry(exchange)
                reusable = True
                return outputs
            except grpc.RpcError as failure:
                if time.monotonic() >= deadline:
                    raise self._too_slow(self.timeout) from None
                error = self._translate(failure, self.timeout)
                # A standing stream may have died while idle. Ops are pure, so send it again.
                was_stale = stream.was_used and error.reason in ("UNAVAILABLE", "SHUTTING_DOWN")
                if exchange.is_answered or not was_stale:
                    raise error from None
            finally:
                self._give_back(stream, reusable)

    def _borrow(self, deadline: float) -> _Stream:
        self._check_open()  # Before the lock, which a fork may have copied while it was held.
        with self._lock:
            self._check_open()
            while self._idle and not self._idle[-1].call.is_active():
                self._idle.pop().close()
            stream = self._idle.pop() if self._idle else _Stream(self._run)
            self._deadlines[stream] = deadline
        return stream

    def _give_back(self, stream: _Stream, reusable: bool) -> None:
        with self._lock:
            self._deadlines.pop(stream, None)
            if reusable and len(self._idle) < _MAX_IDLE_STREAMS and not self._closed.is_set():
                self._idle.append(stream)
            else:
                stream.close()

    def _enforce_deadlines(self) -> None:
        """gRPC's deadlines are per stream, and ours are per request."""
        pause = self.timeout
        while not self._closed.wait(max(pause, 0.01)):
            with self._lock:
                now = time.monotonic()
                for stream, deadline in self._deadlines.items():
                    if deadline <= now:
                        stream.call.cancel()
                pause = min(self._deadlines.values(), default=now + self.timeout) - now

    def _too_slow(self, timeout: float) -> Error:
        return DeadlineExceeded(
            f"the server at {self.address} did not answer within {timeout:g} s. "
            "If it needs longer, pass a larger timeout to ow.connect()."
        )

    def _translate(self, failure: Any, timeout: float) -> Error:
        self._check_open()
        if isinstance(failure, ValueError):
            raise failure
        details = dict(failure.trailing_metadata() or ()).get(DETAILS_KEY)
        if error := decode_error(details or b""):
            return error
        code, text = failure.code(), failure.details() or ""
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._too_slow(timeout)
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return Unavailable(f"{self.address} is not an opwire server.", "NO_SUCH_SERVICE")
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Unavailable(
                f"cannot reach a server at {self.address} ({_cause(text)}). "
                "Check the address, or start one there with `opwire serve`."
            )
        return error_class(code.value[0])(f"{self.address}: {text}")

    def close(self) -> None:
        if self.is_inherited:
            return
        with self._lock:
            self._closed.set()
            for stream in (*self._idle, *self._deadlines):
                stream.close()
            self._idle.clear()
        self._channel.close()


def _cause(details: str) -> str:
    """The few words that matter in one of gRPC's long messages."""
    for words in ("connection refused", "no such file", "socket closed", "connection reset"):
        if words in details.lower():
            return words
    return "the name does not resolve" if "resolv" in details.lower() else details[:200]
