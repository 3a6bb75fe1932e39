"""The server's life: start the workers, listen, report health, and drain on a signal."""

import asyncio
import signal
import sys

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from opwire_ops.version import VERSION
from opwire_protos.addresses import Address
from opwire_protos.tensors import MAX_MESSAGE_BYTES
from opwire_protos.v1 import shape_service_pb2 as _registers_descriptor  # noqa: F401
from opwire_server import listening
from opwire_server.link import SHAPES
from opwire_server.options import Options
from opwire_server.services import OP_SERVICE, SHAPE_SERVICE, Services
from opwire_server.worker_process import WorkerProcess
from opwire_server.workers import Workers

DRAIN_SECONDS = 20

_GRPC_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Else a second server shares the port, silently.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def _served(workers: Workers) -> dict[str, list[WorkerProcess]]:
    """Each service that is offered, with the workers that it needs."""
    shapes = [worker for name, worker in workers.all.items() if name == SHAPES]
    needs = {OP_SERVICE: workers.devices, SHAPE_SERVICE: shapes}
    return {service: needed for service, needed in needs.items() if needed}


async def _publish_health(servicer: health.aio.HealthServicer, workers: Workers) -> None:
    workers.changed.clear()
    for service, needed in {"": list(workers.all.values()), **_served(workers)}.items():
        is_ready = all(worker.ready.is_set() for worker in needed)
        statuses = health_pb2.HealthCheckResponse
        await servicer.set(service, statuses.SERVING if is_ready else statuses.NOT_SERVING)


async def _follow_health(servicer: health.aio.HealthServicer, workers: Workers) -> None:
    while await workers.changed.wait():
        await _publish_health(servicer, workers)


def _stop_event(private: bool) -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if private:  # The client writes nothing, so this fires when it closes the pipe or dies.

        def client_gone() -> None:
            loop.remove_reader(sys.stdin)
            stop.set()

        loop.add_reader(sys.stdin, client_gone)
    return stop


async def serve(options: Options, address: Address) -> None:
    stop = _stop_event(options.private)
    listening.check_free(address)
    workers = Workers(options)
    try:
        await workers.start()
        server = grpc.aio.server(options=_GRPC_OPTIONS)
        services, healths = Services(workers), health.aio.HealthServicer()
        services.add_to(server)
        health_pb2_grpc.add_HealthServicer_to_server(healths, server)
        names = [*_served(workers), health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        address = listening.bind(server, address)
        await _publish_health(healths, workers)
        await server.start()
        follower = asyncio.create_task(_follow_health(healths, workers))
        print(f"opwire {VERSION} ({', '.join(workers.all)}) is listening on {address}", flush=True)

        await stop.wait()
        follower.cancel()
        await healths.enter_graceful_shutdown()
        services.drain()
        await server.stop(None if options.private else DRAIN_SECONDS)
    finally:
        await workers.stop()
