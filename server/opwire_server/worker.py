"""A worker process: one device, or shape inference. It has a thread for each connection.

The front sends its settings over a control socket, and then connections. When that closes, for
whatever reason, the worker ends, so it never outlives the front. In the other direction go lines of
JSON: a greeting, and then what the worker holds, several times a second, as a heartbeat.
"""

import gc
import json
import logging
import os
import selectors
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Protocol

from opwire_ops.errors import DeadlineExceeded, Error
from opwire_protos.errors import encode_error
from opwire_protos.ring import Disconnected
from opwire_server import logs, process
from opwire_server.launch import SHAPES
from opwire_server.link import Expired, Frame, Kind, WorkerEnd, worker_end
from opwire_server.settings import WorkerSettings

log = logging.getLogger("opwire.worker")

_BEAT_SECONDS = 0.15
_SWITCH_SECONDS = 0.0005  # A small request waits this long for the GIL, a few times over.


class Handler(Protocol):
    description: str

    def answer(self, link: WorkerEnd, frame: Frame) -> None: ...

    def out_of_memory(self, error: MemoryError) -> Error: ...

    def rest(self) -> None:
        """Give back memory that was kept for reuse."""

    def is_broken(self) -> bool:
        """Whether only a new process can go on."""

    def tidy(self) -> dict[str, int]:
        """Do what is due, and give the fields of WorkerStatus that only the worker knows."""


def _load(device: str) -> Callable[[WorkerSettings], Handler]:
    if device == SHAPES:
        from opwire_server.shape_requests import ShapeAnswerer

        return lambda settings: ShapeAnswerer(settings.limits)
    from opwire_server.requests import Runner

    process.keep_free_memory()
    return Runner


def _exit(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)  # Nobody is left to want what the threads are computing.


class _Worker:
    def __init__(self, control: socket.socket, handler: Handler) -> None:
        self._control, self._handler = control, handler
        self._unserved: deque[socket.socket] = deque()
        self._last_work: float | None = None
        self._used_bytes = 0
        self._next_trim = time.monotonic() + process.BUSY_TRIM_SECONDS

    def run(self) -> None:
        due, selector = time.monotonic(), selectors.DefaultSelector()
        selector.register(self._control, selectors.EVENT_READ)
        while True:
            if selector.select(max(due - time.monotonic(), 0)):
                data, descriptors, *_ = socket.recv_fds(self._control, 1, 1)
                if not data:
                    return
                self._unserved.extend(socket.socket(fileno=each) for each in descriptors)
            self._start_threads()
            if time.monotonic() >= due:
                self._beat()
                due = time.monotonic() + _BEAT_SECONDS

    def _start_threads(self) -> None:
        with suppress(RuntimeError):  # The system has no thread to give, until another ends.
            while self._unserved:
                threading.Thread(target=self._serve, args=[self._unserved[0]], daemon=True).start()
                self._unserved.popleft()

    def _beat(self) -> None:
        self._exit_if_broken()
        usage = self._handler.tidy()
        _say(self._control, usage)
        now = time.monotonic()
        before, self._used_bytes = self._used_bytes, usage["memory_used_bytes"]
        if self._used_bytes < before:  # Arrays were deleted, or their session has ended.
            self._last_work = now
        if self._last_work and now > self._last_work + process.REST_SECONDS:
            self._last_work, self._next_trim = None, now
            gc.collect()
            self._handler.rest()
        if now >= self._next_trim:
            self._next_trim = now + process.BUSY_TRIM_SECONDS
            process.return_free_memory()

    def _exit_if_broken(self) -> None:
        if self._handler.is_broken():
            log.error("The device has a fault that only a new process can clear")
            _exit(1)

    def _serve(self, connection: socket.socket) -> None:
        link = worker_end(connection)
        with connection, suppress(OSError):
            while True:
                # By now the failed request's tensors are free, for a client that tries again.
                if error := self._answer(link, link.receive()):
                    link.send(Frame(Kind.ERROR, error))

    def _answer(self, link: WorkerEnd, frame: Frame) -> bytes | None:
        try:
            self._handler.answer(link, frame)
            return None
        except (BrokenPipeError, ConnectionResetError, Disconnected):
            raise
        except Exception as failure:
            return bytes(encode_error(self._as_error(failure, frame)).SerializeToString())
        finally:
            if frame.kind.is_work:
                self._last_work = time.monotonic()

    def _as_error(self, failure: Exception, frame: Frame) -> Error:
        if isinstance(failure, Error):
            return failure
        if isinstance(failure, Expired):
            return DeadlineExceeded("the call's deadline passed, and its work was stopped.")
        if isinstance(failure, MemoryError):
            return self._handler.out_of_memory(failure)
        about = {"request_id": frame.caller.request_id, "user": frame.caller.user}
        log.error("A request failed unexpectedly", exc_info=failure, extra=about)
        self._exit_if_broken()
        return Error(f"a bug in opwire ({failure!r}). The server's log has the details.")


def _say(control: socket.socket, message: object) -> None:
    # A front that is paused reads nothing, and must not stop the worker. A line goes whole or not.
    with suppress(BlockingIOError):
        control.send(json.dumps(message).encode() + b"\n", socket.MSG_DONTWAIT)


def _hear_settings(control: socket.socket) -> WorkerSettings:
    with control.makefile("rb") as lines:
        if not (line := lines.readline()):
            raise Disconnected
    settings = WorkerSettings.decode(line)
    if settings.cache_dir:
        os.environ["OPWIRE_CACHE_DIR"] = settings.cache_dir
    return settings


def main() -> None:
    device, control = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    process.die_with_parent()
    process.volunteer_for_oom_killer(900 if device == SHAPES else 500)  # It holds nobody's arrays.
    sys.setswitchinterval(_SWITCH_SECONDS)
    with suppress(ConnectionError):
        try:
            open_handler, settings = _load(device), _hear_settings(control)
            logs.configure(settings.log_level, settings.log_format, worker=settings.name)
            handler = open_handler(settings)
        except Exception as error:
            _say(control, {"failure": str(error)[:2000]})
            _exit(1)
        _say(control, {"description": handler.description, "usage": handler.tidy()})
        _Worker(control, handler).run()
    _exit(0)


if __name__ == "__main__":
    main()
