"""A Run call that stays open between requests, which saves setting one up for each."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from opwire import _forking
from opwire._exchange import Exchange
from opwire._flows import Mailbox
from opwire._lane import Lane
from opwire_ops.errors import DataLoss
from opwire_protos import chunks, tensors


class Stream:
    """
    Attributes:
        results: Gets each request's Reply, or the exception that ended the stream.
        lane: Where its payloads go, if not in chunks.
    """

    def __init__(self) -> None:
        self.results = Mailbox()
        self.lane: Lane | None = None
        self._outbox: SimpleQueue[Exchange | None] = SimpleQueue()
        self._exchange: Exchange | None = None
        self._call: Any = None
        self._is_cancelled = False

    def send(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._outbox.put(exchange)

    def _messages(self, lane: Lane | None) -> Iterator[bytes]:
        while exchange := self._outbox.get():
            yield exchange.request.header
            try:
                if exchange.request.payload and lane:
                    lane.send(tensors.payload_size(exchange.request.payload), exchange.upload())
                elif exchange.request.payload:
                    yield from map(chunks.encode_chunk, exchange.upload())
            except Exception as error:  # From the progress callback. grpc would only log it.
                self.results.put(error)
            del exchange  # An idle stream holds no tensor.

    def read(self, run: Any, metadata: Any, open_lane: Callable[[], Lane | None] | None) -> None:
        """Open the call, and deliver its replies until it ends."""
        try:
            with _forking.inside_grpc():
                lane = self.lane = open_lane() if open_lane else None
                self._call = run(self._messages(lane), metadata=lane.metadata if lane else metadata)
                if self._is_cancelled:
                    self._call.cancel()
                for message in self._call:
                    self._deliver(message)
            self.results.put(DataLoss("the server ended the stream before its reply was complete."))
        except Exception as error:
            self.results.put(error.with_traceback(None))
        finally:
            self._outbox.put(None)
            self.cancel()

    def _deliver(self, message: bytes) -> None:
        if (exchange := self._exchange) is None:
            raise DataLoss("the server sent a reply that nothing had asked for.")
        exchange.receive(message)
        if (lane := self.lane) and exchange.missing:
            for chunk in lane.receive(exchange.missing):
                exchange.feed(chunk)
        if reply := exchange.reply:
            self._exchange = None
            self.results.put(reply)

    def cancel(self) -> None:
        lane, self.lane, self._is_cancelled, self._exchange = self.lane, None, True, None
        if self._call is not None:
            self._call.cancel()
        if lane:
            lane.close()
