"""The gRPC channel: unary calls, standing Run streams, deadlines, and typed errors.

The caller's thread only uses queues. Ctrl-C raises wherever that thread happens to be, and
inside grpc or `threading` it can leave a lock held for good.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from opwire._exchange import Exchange, Progress, Request
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import DataLoss, DeadlineExceeded, Error, Unavailable
from opwire_protos.addresses import Address
from opwire_protos.errors import DETAILS_KEY, decode_error, error_class

T = TypeVar("T")

_MAX_IDLE_STREAMS = 16
# A stream may have died while idle, and a restarted server is found only after a back-off.
_RETRY_PAUSES = (0, 0.1, 0.2, 0.4)
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Pings notice a server that has vanished, however long the timeout is.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 400),
    ("grpc.use_local_subchannel_pool", 1),  # Else we would inherit another client's back-off.
    ("grpc.enable_retries", 0),  # They would keep a copy of what is sent.
]


def _in_background(job: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=job, args=args, name="opwire", daemon=True)
    thread.start()
    return thread


class _Stream:
    """A Run call that stays open between requests, which saves setting one up for each.

    `results` gets each request's outputs, or the exception that ended the stream.
    """

    def __init__(self) -> None:
        self.results: SimpleQueue[list[HostArray] | Exception] = SimpleQueue()
        self._outbox: SimpleQueue[Iterator[bytes] | None] = SimpleQueue()
        self._exchange: Exchange | None = None
        self._call: Any = None
        self._is_cancelled = False

    def send(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._outbox.put(self._guarded(exchange.messages()))

    def _guarded(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from messages
        except Exception as error:  # From the progress callback. grpc would only log it.
            self.results.put(error)

    def read(self, run: Any) -> None:
        """Open the call, and deliver its replies until it ends."""
        try:
            self._call = run(itertools.chain.from_iterable(iter(self._outbox.get, None)))
            if self._is_cancelled:
                self._call.cancel()
            for message in self._call:
                self._deliver(message)
            self.results.put(DataLoss("the server ended the stream before its reply was complete."))
        except Exception as error:
            self.results.put(error.with_traceback(None))
        finally:
            self._exchange = None
            self._outbox.put(None)

    def _deliver(self, message: bytes) -> None:
        if self._exchange is None:
            raise DataLoss("the server sent a reply that nothing had asked for.")
        if (outputs := self._exchange.receive(message)) is not None:
            self._exchange = None
            self.results.put(outputs)

    def cancel(self) -> None:
        self._is_cancelled, self._exchange = True, None
        if self._call is not None:
            self._call.cancel()


class Transport:
    """Thread-safe. Each request in flight has a stream to itself."""

    def __init__(self, address: Address, timeout: float, is_private: bool) -> None:
        self.address, self._timeout, self._is_private = address, timeout, is_private
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_local))]
        self._channel = grpc.insecure_channel(str(address), options)
        self._run: Any = self._channel.stream_stream("/opwire.v1.OpService/Run")
        self._pid = os.getpid()
        self._has_answered = self._is_closed = False
        self._idle: list[_Stream] = []
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._helper = _in_background(self._do_chores)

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
        if self._is_closed:
            raise Unavailable("the client is closed. Call ow.connect() again.", "CLIENT_CLOSED")

    def unary(self, method: str, request: Message, limit: float = math.inf) -> bytes:
        message = request.SerializeToString()

        def attempt(deadline: float) -> bytes:
            results: SimpleQueue[bytes | Exception] = SimpleQueue()

            def call() -> None:
                try:
                    stub: Any = self._channel.unary_unary(f"/opwire.v1.{method}")
                    results.put(stub(message, timeout=deadline - time.monotonic()))
                except Exception as error:
                    results.put(error.with_traceback(None))

            self._start(call)
            return self._wait(results, deadline)

        return self._retrying(attempt, min(self._timeout, limit))

    def run(self, request: Request, progress: Progress | None = None) -> list[HostArray]:
        def attempt(deadline: float) -> list[HostArray]:
            stream = self._borrow()
            try:
                stream.send(Exchange(request, progress))
                outputs = self._wait(stream.results, deadline)
            except BaseException:
                self._chores.put(stream.cancel)
                raise
            if len(self._idle) < _MAX_IDLE_STREAMS:
                self._idle.append(stream)
            else:
                self._chores.put(stream.cancel)
            return outputs

        return self._retrying(attempt, self._timeout)

    def _borrow(self) -> _Stream:
        with suppress(IndexError):
            while not (stream := self._idle.pop()).results.empty():
                self._chores.put(stream.cancel)
            return stream
        stream = _Stream()
        self._start(stream.read, self._run)
        return stream

    def _start(self, job: Callable[..., None], *args: object) -> None:
        self._chores.put(lambda: _in_background(job, *args))
        self._check_open()  # A chore that was queued after closing is never done.

    def _retrying(self, attempt: Callable[[float], T], timeout: float) -> T:
        """Requests change nothing on the server, so one that was cut off can be sent again."""
        deadline = time.monotonic() + timeout
        for pause in _RETRY_PAUSES if self._has_answered else ():
            self._check_open()
            try:
                return attempt(deadline)
            except Unavailable as error:
                is_cut_off = error.reason in ("UNAVAILABLE", "SHUTTING_DOWN")
                if not is_cut_off or time.monotonic() + pause >= deadline:
                    raise
            time.sleep(pause)
        self._check_open()
        return attempt(deadline)

    def _wait(self, results: SimpleQueue[T | Exception], deadline: float) -> T:
        try:
            result = results.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            raise self._too_slow() from None
        if not isinstance(result, Exception):
            self._has_answered = True
            return result
        try:
            self._check_open()
            raise self._translate(result) if isinstance(result, grpc.RpcError) else result
        finally:
            del result  # A cycle through this frame would keep the request's tensors alive.

    def _too_slow(self) -> Error:
        return DeadlineExceeded(
            f"the server at {self.address} did not answer within {self._timeout:g} s. "
            "If it needs longer, pass a larger timeout to ow.connect()."
        )

    def _translate(self, failure: Any) -> Error:
        details = dict(failure.trailing_metadata() or ()).get(DETAILS_KEY)
        if error := decode_error(details or b""):
            return error
        code, text = failure.code(), failure.details() or ""
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._too_slow()
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return Unavailable(f"{self.address} is not an opwire server.", "NO_SUCH_SERVICE")
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return error_class(code.value[0])(f"{self.address}: {text}")
        if self._is_private:
            return Unavailable("the private server has ended. Call ow.connect() again.")
        if self._has_answered:
            return Unavailable(
                f"lost the server at {self.address} ({_cause(text)}). Try again when it is back."
            )
        return Unavailable(
            f"cannot reach a server at {self.address} ({_cause(text)}). "
            "Check the address, or start one there with `opwire serve`."
        )

    def _do_chores(self) -> None:
        for chore in iter(self._chores.get, None):
            chore()
        self._channel.close()  # This ends every other call.

    def close(self) -> None:
        if not self.is_inherited:
            self._is_closed = True
            self._chores.put(None)
            self._helper.join(5)


def _cause(details: str) -> str:
    """The few words that matter in one of gRPC's long messages."""
    for words in ("connection refused", "no such file", "socket closed", "connection reset"):
        if words in details.lower():
            return words
    return "the name does not resolve" if "resolv" in details.lower() else details[:200]
