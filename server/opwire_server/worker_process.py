"""The front's handle on one worker process, which it replaces if it dies."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

from opwire_ops.errors import Unavailable
from opwire_protos.descriptions import WorkerStatus
from opwire_server.link import FrontEnd
from opwire_server.options import Options

log = logging.getLogger("opwire.front")

_MAX_REQUESTS = 64  # Each takes one of the worker's threads. Others wait their turn.
_SOCKET_BUFFER = 2 << 20
_RESTART_WAIT = 10.0
_EXIT_WAIT = 2.0


class WorkerProcess:
    def __init__(self, name: str, options: Options, on_change: Callable[[], None]) -> None:
        self.name = name
        self.active = 0
        self.ready = asyncio.Event()
        self.usage: dict[str, int] = {}
        self._options, self._on_change = options, on_change
        self._unheard = b""
        self._description = ""
        self._finished = self._restarts = 0
        self._turns = asyncio.Semaphore(_MAX_REQUESTS)
        self._idle: list[FrontEnd] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns when the worker can take requests, and raises Unavailable if it cannot start."""
        await self._spawn()
        self._supervisor = asyncio.create_task(self._supervise())

    async def _spawn(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        self._unheard, threads = b"", self._options.threads
        arguments = map(str, (self.name, theirs.fileno(), threads or 0, self._options.lease))
        blas = {"OPENBLAS_NUM_THREADS": str(threads)} if threads else {}
        with theirs:
            # uvloop would fork(), and gRPC's fork handlers can crash the child. Popen runs none.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "opwire_server.worker", *arguments],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **blas},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the front, which drains first.
            )
        greeting = await self._hear()
        if "description" not in greeting:
            await self._end()
            why = greeting.get("failure") or "it crashed"
            raise Unavailable(f"the {self.name} worker failed to start: {why}")
        self._description = greeting["description"]
        self.ready.set()
        self._on_change()

    async def _hear(self) -> dict[str, Any]:
        """What the worker says next on the control socket, or nothing once it has died."""
        while b"\n" not in self._unheard:
            data = b""
            with suppress(ConnectionError):
                data = await asyncio.get_running_loop().sock_recv(self._control, 4096)
            if not data:
                return {}
            self._unheard += data
        line, _, self._unheard = self._unheard.partition(b"\n")
        return dict(json.loads(line))

    async def _supervise(self) -> None:
        while True:
            while usage := await self._hear():
                self.usage = usage
            self.usage = {}
            self._restarts += 1
            status = await self._end()
            log.error("The %s worker ended with status %s. Replacing it.", self.name, status)
            while not self.ready.is_set():
                try:
                    await self._spawn()
                except (Unavailable, OSError) as error:
                    log.error("%s", error)
                    await asyncio.sleep(1)

    async def _end(self) -> int | None:
        """Close the control socket, which tells the worker to exit, and collect its status."""
        self.ready.clear()
        self._on_change()
        while self._idle:
            self._idle.pop().close()
        if self._process is None:
            return None
        self._control.close()
        try:
            return await asyncio.to_thread(self._process.wait, _EXIT_WAIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return await asyncio.to_thread(self._process.wait)

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await self._end()

    def _connect(self) -> FrontEnd:
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                with suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return FrontEnd(ours)

    @asynccontextmanager
    async def connection(self, is_work: bool = True) -> AsyncIterator[FrontEnd]:
        """A connection for one request. Leaving by an exception closes it.

        A request that is not work is not counted, and waits for no turn: it may cancel others.
        """
        link = None
        self.active += is_work
        try:
            async with self._turns if is_work else nullcontext():
                if not self.ready.is_set():
                    await asyncio.wait_for(self.ready.wait(), _RESTART_WAIT)
                link = self._idle.pop() if self._idle else self._connect()
                generation = self._restarts
                yield link
                if generation == self._restarts:
                    self._idle.append(link)
                    link = None
        except OSError:
            raise Unavailable(
                f"the {self.name} worker died, perhaps for lack of memory, and is being replaced. "
                "Try again.",
                "WORKER_LOST",
            ) from None
        finally:
            self.active -= is_work
            self._finished += is_work
            if link:
                link.close()

    def status(self) -> WorkerStatus:
        pid = self._process.pid if self._process else 0
        counts = (self.active, self._finished, self._restarts)
        is_ready = self.ready.is_set()
        return WorkerStatus(self.name, self._description, is_ready, pid, *counts, **self.usage)
