"""A worker's sessions: tensors under handles, requests that run once, and leases."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from opwire_kernels.device import Array
from opwire_ops.errors import DataLoss, Error, InvalidArgument

# A copy of a request can still be on its way when the client releases it, and must not run then.
_REMEMBERED_RELEASES = 4096


class Abandoned(Exception):
    """The client has released the request. This is no Error, so it never stands for a tensor."""


class Attempt:
    """One request, however often it is sent. Copies take the lock in turn."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_done = self.is_abandoned = False

    def raise_if_abandoned(self) -> None:
        if self.is_abandoned:
            raise Abandoned


def _nbytes(held: Array | Error | None) -> int:
    return getattr(held, "nbytes", 0)


class Session:
    def __init__(self, lease: float) -> None:
        self.visitors, self.renewed, self.nbytes = 0, time.monotonic(), 0
        self.held: dict[int, Array | Error] = {}
        self._lease = lease
        self._attempts: dict[int, Attempt] = {}
        self._released: dict[int, None] = {}
        self._has_ended = False
        self._lock = threading.Lock()

    def find(self, handle: int) -> Array | Error:
        if (held := self.held.get(handle)) is not None:
            return held
        silence = f", or heard nothing from the client for {self._lease:g} s" * bool(self._lease)
        return DataLoss(
            f"the array is gone: its server or worker was restarted{silence}. "
            "Upload or compute it again.",
            "ARRAY_LOST",
        )

    def attempt(self, request_id: int) -> Attempt:
        with self._lock:
            if request_id in self._released or self._has_ended:
                raise Abandoned
            return self._attempts.setdefault(request_id, Attempt())

    def commit(self, attempt: Attempt, results: Mapping[int, Array | Error]) -> None:
        with self._lock:
            attempt.raise_if_abandoned()
            for handle, result in results.items():
                if handle not in self._released:
                    self.nbytes += _nbytes(result) - _nbytes(self.held.get(handle))
                    self.held[handle] = result
            attempt.is_done = True

    def release(self, handles: Iterable[int]) -> None:
        with self._lock:
            for handle in handles:
                if (held := self.held.pop(handle, None)) is not None:
                    self.nbytes -= _nbytes(held)
                    continue
                if attempt := self._attempts.pop(handle, None):
                    attempt.is_abandoned = True
                self._released[handle] = None
            if len(self._released) > 2 * _REMEMBERED_RELEASES:
                self._released = dict.fromkeys(list(self._released)[-_REMEMBERED_RELEASES:])

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            for attempt in self._attempts.values():
                attempt.is_abandoned = True
            self.held.clear()


class Sessions:
    """A session ends `lease` seconds after its last request has, or never if that is 0."""

    def __init__(self, lease: float) -> None:
        self.lease = lease
        self._by_id: dict[bytes, Session] = {}
        self._lock = threading.Lock()

    @contextmanager
    def visit(self, session_id: bytes, release: Iterable[int]) -> Iterator[Session]:
        if not 16 <= len(session_id) <= 64:
            raise InvalidArgument("a session's id must be 16 to 64 random bytes.", "BAD_SESSION")
        with self._lock:
            if not (session := self._by_id.get(session_id)):
                session = self._by_id[session_id] = Session(self.lease)
            session.visitors += 1
        try:
            session.release(release)
            yield session
        except Abandoned:
            raise InvalidArgument(
                "the request was released, or its session ended. Use a new request_id.",
                "REQUEST_RELEASED",
            ) from None
        finally:
            with self._lock:
                session.visitors -= 1
                session.renewed = time.monotonic()

    def end(self, session_id: bytes) -> None:
        with self._lock:
            session = self._by_id.pop(session_id, None)
        if session:
            session.end()

    def end_expired(self) -> None:
        with self._lock:
            cutoff = time.monotonic() - self.lease
            for session_id, session in list(self._by_id.items()) if self.lease else ():
                if not session.visitors and session.renewed < cutoff:
                    self._by_id.pop(session_id).end()

    def usage(self) -> dict[str, int]:
        with self._lock:
            sessions = list(self._by_id.values())
        return {
            "sessions": len(sessions),
            "arrays": sum(len(session.held) for session in sessions),
            "resident_bytes": sum(session.nbytes for session in sessions),
        }
