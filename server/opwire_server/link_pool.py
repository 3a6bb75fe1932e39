"""The front's connections to one worker process. Each holds one of its threads."""

import asyncio
import socket
import time
from collections import deque

from opwire_protos.ring import Disconnected
from opwire_server.front_end import FrontEnd, opening_files

_UNUSED_SECONDS = 3.0


class LinkPool:
    def __init__(self, control: socket.socket) -> None:
        control.setblocking(False)
        self.control = control
        self._idle: deque[tuple[FrontEnd, float]] = deque()
        self._is_closed = False

    def take_idle(self) -> FrontEnd | None:
        return self._idle.pop()[0] if self._idle else None

    async def open(self) -> FrontEnd:
        while not self._is_closed:
            try:
                with opening_files():
                    return self._connect()
            except BlockingIOError:  # The worker is behind with a burst of them.
                await asyncio.sleep(0.01)
        raise Disconnected

    def _connect(self) -> FrontEnd:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self.control, [b"."], [theirs.fileno()])
            return FrontEnd(socket.socket(fileno=ours.detach()))

    def put_back(self, link: FrontEnd) -> None:
        if self._is_closed:
            link.close()
        else:
            self._idle.append((link, time.monotonic()))

    def close_unused(self) -> None:
        cutoff = time.monotonic() - _UNUSED_SECONDS
        while len(self._idle) > 1 and self._idle[0][1] < cutoff:
            self._idle.popleft()[0].close()

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[0].close()
        self.control.close()
