"""gRPC's standard services: health, which anyone may ask, and reflection, which only users may."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from opwire_protos.errors import parse
from opwire_protos.v1 import shape_service_pb2 as _registers_descriptor  # noqa: F401
from opwire_server.calls import Call, Gate
from opwire_server.link import SHAPES
from opwire_server.services import OP_SERVICE, SHAPE_SERVICE
from opwire_server.worker_process import WorkerProcess
from opwire_server.workers import Workers

_FAREWELL_SECONDS = 0.1


def _served(workers: Workers) -> dict[str, list[WorkerProcess]]:
    """Each service that is offered, with the workers that it needs."""
    shapes = [worker for name, worker in workers.all.items() if name == SHAPES]
    needs = {OP_SERVICE: workers.devices, SHAPE_SERVICE: shapes}
    return {service: needed for service, needed in needs.items() if needed}


class Health(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, workers: Workers) -> None:
        super().__init__()
        self._workers = workers
        self._watches: set[asyncio.Timeout] = set()
        self._draining = False

    def add_to(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    def is_serving(self) -> bool:
        return not self._draining and all(w.is_healthy for w in self._workers.all.values())

    async def publish(self) -> None:
        self._workers.changed.clear()
        statuses = health_pb2.HealthCheckResponse
        for service, needed in {"": self._workers.all.values(), **_served(self._workers)}.items():
            is_well = all(worker.is_healthy for worker in needed)
            await self.set(service, statuses.SERVING if is_well else statuses.NOT_SERVING)

    async def follow(self) -> None:
        while await self._workers.changed.wait():
            await self.publish()

    async def drain(self) -> None:
        """Tell the watchers, and then end their calls, which would hold up a shutdown."""
        self._draining = True
        await self.enter_graceful_shutdown()
        for watch in self._watches:
            watch.reschedule(asyncio.get_running_loop().time() + _FAREWELL_SECONDS)

    async def Watch(self, request: Any, context: Any) -> None:
        try:
            async with asyncio.timeout(_FAREWELL_SECONDS if self._draining else None) as watch:
                self._watches.add(watch)
                await super().Watch(request, context)
        except TimeoutError:
            return
        finally:
            self._watches.discard(watch)


def add_reflection(server: grpc.aio.Server, workers: Workers, gate: Gate) -> None:
    names = [*_served(workers), health.SERVICE_NAME, reflection.SERVICE_NAME]
    servicer = reflection.aio.ReflectionServicer(names)

    async def serve(call: Call) -> None:
        async def requests() -> AsyncIterator[Any]:
            while (message := await call.read()) is not None:
                yield parse(reflection_pb2.ServerReflectionRequest, message)

        async for response in servicer.ServerReflectionInfo(requests(), call.context):
            await call.write_in_time(response.SerializeToString())

    handlers = {"ServerReflectionInfo": gate.stream("ServerReflectionInfo", serve)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, handlers)]
    )
