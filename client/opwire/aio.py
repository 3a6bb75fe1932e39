"""The client's calls on NumPy arrays and on shapes, for asyncio code.

async with ow.aio.connect("gpu-box:50051") as client:
    [y] = await client.execute("swiglu", [x])
"""

import asyncio
import functools
import os
import time
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from opwire._client import calls, shape_calls
from opwire._client.connection import DEFAULT_TIMEOUT, Connection, open_transport
from opwire._client.feeds import named_feeds
from opwire._client.map import Mapper, MapProgress
from opwire._client.model import LoadedModel, ModelFile
from opwire._client.model_source import ModelSource, open_source
from opwire._client.residence import Residence
from opwire._session.lease import WorkerRef
from opwire._transport.credentials import Access
from opwire._transport.flows import Flow, Wait
from opwire_ops.dtypes import HostArray
from opwire_ops.graph import Graph
from opwire_protos.certificates import File

__all__ = ["Client", "Model", "connect"]

P = ParamSpec("P")
T = TypeVar("T")

_MAX_IN_FLIGHT = 32  # Each takes a stream and its threads. Others wait their turn.


async def _arrival(wait: Wait) -> Any:
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()

    def notify() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(arrived.set)

    wait.queue.on_arrival = notify
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait.deadline - time.monotonic()):
                while wait.queue.is_empty():
                    await arrived.wait()
                    arrived.clear()
    finally:
        wait.queue.on_arrival = None
    return wait.queue.take(0)


async def _finish(flow: Flow[T]) -> T:
    try:
        wait = next(flow)
        while True:
            wait = flow.send(await _arrival(wait))
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        flow.close()


def _awaitable(
    start: Callable[Concatenate[Connection, P], Flow[T]],
) -> Callable[Concatenate["Client", P], Coroutine[Any, Any, T]]:
    async def run(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._slots:
            return await _finish(start(self, *args, **kwargs))

    functools.update_wrapper(run, start)
    return run


class Client(Connection):
    """A connection for one event loop, made by `connect`. Cancelling a task cancels its call."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slots = asyncio.Semaphore(_MAX_IN_FLIGHT)
        weakref.finalize(self, self._transport.close, wait=False)  # If nobody closes it.

    execute = _awaitable(calls.execute)
    run = _awaitable(calls.run)
    infer = _awaitable(shape_calls.infer)
    infer_graph = _awaitable(shape_calls.infer_graph)
    infer_onnx = _awaitable(shape_calls.infer_onnx)
    infer_paddle = _awaitable(shape_calls.infer_paddle)
    ask = _awaitable(shape_calls.ask)
    decompose = _awaitable(shape_calls.decompose)
    ops = _awaitable(calls.ops)
    status = _awaitable(calls.status)
    sessions = _awaitable(calls.sessions)
    end_session = _awaitable(calls.end_session)

    async def load(
        self, model: ModelFile | Graph | Any, *, weights: str | os.PathLike[str] | None = None
    ) -> "Model":
        """As `opwire.Client.load`."""
        async with self._slots:
            source = await _finish(open_source(self, model, weights))
            loaded = Model(self, source, await _finish(self._choose_worker(self.device or "")))
            await _finish(loaded._upload())
        return loaded

    def map(
        self,
        graph: "Graph | Model",
        batches: Iterable[Any],
        *,
        in_flight: int = 2,
        progress: MapProgress = None,
    ) -> AsyncGenerator[list[HostArray], None]:
        """As `opwire.Client.map`, for ``async for``."""
        mapper = Mapper(self, graph, batches, in_flight, progress)

        async def results() -> AsyncGenerator[list[HostArray], None]:
            try:
                while (outputs := await _finish(mapper.next())) is not None:
                    yield outputs
            finally:
                await _finish(mapper.close())

        return results()

    async def close(self) -> None:
        """Cancel what is running, disconnect, and stop the private server if there is one."""
        await _finish(self._end_sessions())
        await asyncio.to_thread(self._transport.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Model(LoadedModel):
    """A model from `Client.load`, in a session of its own that ends when this is freed."""

    def __init__(self, client: Client, source: ModelSource, place: WorkerRef) -> None:
        super().__init__(source, Residence(client, lease := client._new_lease(place)))
        self._client = client
        weakref.finalize(self, client._end_leases, [lease])

    async def run(self, feeds: Mapping[str, Any] | Sequence[Any]) -> list[HostArray]:
        """As `opwire.Model.run`."""
        async with self._client._slots:
            return await _finish(self._run(named_feeds(self._source.general.model, feeds)))

    def _move_from(self, lost: WorkerRef) -> Flow[object]:
        self._residence.lease.place = yield from self._client._choose_worker(
            self._client.device or ""
        )
        return None


class _Connecting(Coroutine[Any, Any, Client]):
    """A coroutine that gives a Client, and that ``async with`` also takes."""

    def __init__(self, opening: Coroutine[Any, Any, Client]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, Client]:
        return self._opening.__await__()

    def send(self, value: Any, /) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> Client:
        self._client = await self._opening
        return self._client

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()


def connect(
    address: str | None = None,
    *,
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: File | None = None,
    tls_server_name: str | None = None,
    client_cert: File | None = None,
    client_key: File | None = None,
) -> _Connecting:
    """As `opwire.connect`. Use it with ``await`` or with ``async with``."""
    access = Access(token, tls, tls_ca, tls_server_name, client_cert, client_key)

    async def opening() -> Client:
        # If this is cancelled, the Client that the thread still makes closes when it is dropped.
        client = await asyncio.to_thread(
            lambda: Client(open_transport(address, device, timeout, access), device)
        )
        try:
            await _finish(client._first_worker())
        except BaseException:
            await client.close()
            raise
        return client

    return _Connecting(opening())
