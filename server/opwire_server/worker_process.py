"""The front's handle on one worker process, which it replaces if it dies or hangs."""

import asyncio
import json
import logging
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from opwire_ops.errors import Error, Unavailable
from opwire_protos.descriptions import WorkerStatus
from opwire_server.admission import Turns
from opwire_server.launch import launch
from opwire_server.link import Frame
from opwire_server.link_pool import LinkPool
from opwire_server.options import Options
from opwire_server.supervision import TICK_SECONDS, Silence

log = logging.getLogger("opwire.front")

_START_WAIT = 100.0
_RESTART_WAIT = 10.0
_RETRY_PAUSE, _PAUSE_IF_NEVER_STARTED = 1.0, 30.0
_EXIT_WAITS = (0.6, 1.0)  # Before it is killed, and after.


class WorkerProcess:
    def __init__(self, name: str, options: Options, on_change: Callable[[], None]) -> None:
        self.name = name
        self.active = 0
        self.ready = asyncio.Event()
        self.usage: dict[str, Any] = {}
        self._options, self._on_change = options, on_change
        self._description = ""
        self._finished = self._restarts = 0
        self._is_suspect = False
        self._was_tried, self._why_not_started = asyncio.Event(), ""
        self._turns: dict[tuple[str, bool], Turns] = defaultdict(lambda: Turns(options.limits))
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def is_healthy(self) -> bool:
        return self.ready.is_set() and not self._is_suspect

    async def start(self) -> None:
        """Returns when the worker can take requests, and raises Unavailable if it cannot start."""
        await self._spawn()
        self._supervisor = asyncio.create_task(self._supervise())

    def start_in_background(self) -> None:
        """Requests wait for it meanwhile."""
        self._supervisor = asyncio.create_task(self._supervise())

    async def _spawn(self) -> None:
        self._process, control = launch(self.name)
        with suppress(ConnectionError):
            control.sendall(self._options.for_workers().encode())
        self._links, self._unheard = LinkPool(control), b""
        try:
            greeting = await asyncio.wait_for(self._hear(), _START_WAIT)
        except TimeoutError:
            greeting = {"failure": f"it was not ready in {_START_WAIT:g} s"}
        if "description" not in greeting:
            await self._end()
            why = greeting.get("failure") or "it crashed"
            raise Unavailable(f"the {self.name} worker failed to start: {why}")
        self._description, self.usage = greeting["description"], greeting["usage"]
        self._is_suspect = False
        self.ready.set()
        self._was_tried.set()
        self._on_change()
        about = {"worker": self.name, "pid": self._process.pid}
        log.info("Worker ready", extra={**about, "memory_limit": self.usage["memory_limit_bytes"]})

    async def _hear(self) -> dict[str, Any]:
        """What the worker says next on the control socket, or nothing once it has died."""
        while b"\n" not in self._unheard:
            data = b""
            with suppress(ConnectionError):
                data = await asyncio.get_running_loop().sock_recv(self._links.control, 4096)
            if not data:
                return {}
            self._unheard += data
        line, _, self._unheard = self._unheard.partition(b"\n")
        return dict(json.loads(line))

    async def _heartbeat(self) -> dict[str, Any]:
        """As `_hear`, but a worker that hangs is killed."""
        assert self._process
        silence = Silence(self._process.pid, self._options.limits.hang_timeout)
        hearing = asyncio.create_task(self._hear())
        try:
            while not (await asyncio.wait([hearing], timeout=TICK_SECONDS))[0]:
                silence.tick()
                self._suspect(silence.is_suspect)
                if silence.is_hang:
                    log.error("Worker hangs. Killing it", extra={"worker": self.name})
                    self._process.kill()
                    return {}
            return hearing.result()
        finally:
            if hearing.cancel():
                await asyncio.wait([hearing])

    def _suspect(self, is_suspect: bool) -> None:
        if is_suspect != self._is_suspect:
            self._is_suspect = is_suspect
            self._on_change()

    async def _supervise(self) -> None:
        while True:
            while not self.ready.is_set():
                try:
                    await self._spawn()
                except (Unavailable, OSError) as error:
                    log.error("Worker not started", extra={"worker": self.name, "error": error})
                    self._why_not_started = str(error)
                    self._was_tried.set()
                    await asyncio.sleep(_RETRY_PAUSE if self._restarts else _PAUSE_IF_NEVER_STARTED)
            while usage := await self._heartbeat():
                self.usage = usage
                self._suspect(False)
                self._links.close_unused()
            self.usage = {}
            self._restarts += 1
            status = await self._end()
            log.error("Worker ended. Replacing it", extra={"worker": self.name, "status": status})

    async def _end(self) -> int | None:
        """Close the control socket, which tells the worker to exit, and collect its status."""
        if self._process is None:
            return None
        if not self.ready.is_set():  # It holds nothing yet, and would first finish loading.
            self._process.kill()
        self.ready.clear()
        self._on_change()
        self._links.close()
        # The second wait ends too: a process that is stuck in a driver must not stop its successor.
        for seconds in _EXIT_WAITS:
            with suppress(subprocess.TimeoutExpired):
                return await asyncio.to_thread(self._process.wait, seconds)
            self._process.kill()
        return None

    async def stop(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await self._end()

    async def talk(
        self, user: str, is_work: bool, steps: Callable[..., Awaitable[Frame]], *args: object
    ) -> Frame:
        """``steps(connection, *args)``, for one request. An exception closes the connection.

        A request that is not work is not counted, and waits behind none: it may cancel others.
        """
        link, turns = None, self._turns[user, is_work]
        self.active += is_work
        try:
            if not turns.try_take():
                await turns.wait_for_one()
            try:
                if not self.ready.is_set():
                    await self._wait_until_ready()
                links = self._links
                link = links.take_idle() or await links.open()
                reply = await steps(link, *args)
            finally:
                turns.give_back()
            links.put_back(link)
            link = None
            return reply
        except Error:
            raise
        except OSError:
            raise Unavailable(
                f"the {self.name} worker died or hung, and is being replaced. Try again.",
                "WORKER_LOST",
            ) from None
        finally:
            self.active -= is_work
            self._finished += is_work
            if link:
                link.close()

    async def _wait_until_ready(self) -> None:
        await self._was_tried.wait()
        if self._why_not_started and not self._restarts and not self.ready.is_set():
            raise Unavailable(self._why_not_started)
        await asyncio.wait_for(self.ready.wait(), _RESTART_WAIT)

    def status(self) -> WorkerStatus:
        pid = self._process.pid if self._process else 0
        state = (self.is_healthy, pid, self.active, self._finished, self._restarts)
        queued = sum(len(turns.waiting) for (_, is_work), turns in self._turns.items() if is_work)
        return WorkerStatus(
            self.name, self._description, *state, queued_requests=queued, **self.usage
        )
