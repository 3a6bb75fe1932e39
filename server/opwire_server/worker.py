"""A worker process: one device, or shape inference. It has a thread for each connection.

The front passes connections over a control socket. When that closes, for whatever reason, the
worker ends, so it never outlives the front. In the other direction go lines of JSON: a greeting,
and then what the worker holds, whenever that changes.
"""

import argparse
import gc
import json
import logging
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from opwire_kernels import cache
from opwire_kernels.device import Device
from opwire_ops.errors import Error, ResourceExhausted
from opwire_protos.errors import encode_error
from opwire_server import logs
from opwire_server.link import SHAPES, Disconnected, Frame, Kind, WorkerEnd
from opwire_server.requests import Runner
from opwire_server.shape_requests import answer_shapes

log = logging.getLogger("opwire.worker")

Handler = Callable[[WorkerEnd, Frame], None]

_TIDY_SECONDS = 0.2
_SHAPES_NICENESS = 10  # Where cores are short, ops go first.
_SHAPES_GC_THRESHOLD = 100_000  # A large graph makes many objects, and few cycles.


def _open_device(name: str, threads: int) -> Device:
    if name == "cpu":
        from opwire_kernels.cpu.device import CpuDevice

        return CpuDevice(threads)
    from opwire_kernels.cuda.device import CudaDevice

    return CudaDevice(int(name.removeprefix("cuda:")))


def _as_error(failure: Exception, device: Device | None) -> Error:
    if isinstance(failure, Error):
        return failure
    if isinstance(failure, MemoryError):
        return ResourceExhausted("the worker ran out of memory.", "OUT_OF_MEMORY")
    log.error("A request failed unexpectedly", exc_info=failure)
    if device and device.is_broken():
        os._exit(1)  # Only a new process can use this GPU again.
    return Error(f"a bug in opwire ({failure!r}). The server's log has the details.")


def _serve_connection(connection: socket.socket, handle: Handler, device: Device | None) -> None:
    link = WorkerEnd(connection)
    with connection, suppress(ConnectionError):
        while True:
            try:
                handle(link, link.receive())
            except (BrokenPipeError, ConnectionResetError, Disconnected):
                return
            except Exception as failure:
                status = encode_error(_as_error(failure, device))
                link.send(Frame(Kind.ERROR, status.SerializeToString()))


def _say(control: socket.socket, message: object) -> None:
    control.sendall(json.dumps(message).encode() + b"\n")


def _accept_connections(control: socket.socket, handle: Handler, device: Device | None) -> None:
    reported: dict[str, int] = {}
    due, selector = time.monotonic(), selectors.DefaultSelector()
    selector.register(control, selectors.EVENT_READ)
    while True:
        if selector.select(_TIDY_SECONDS):
            if not (descriptors := socket.recv_fds(control, 1, 1)[1]):
                return
            arguments = (socket.socket(fileno=descriptors[0]), handle, device)
            threading.Thread(target=_serve_connection, args=arguments, daemon=True).start()
        if isinstance(handle, Runner) and time.monotonic() >= due:
            due = time.monotonic() + _TIDY_SECONDS / 2
            if (usage := handle.tidy()) != reported:
                _say(control, reported := usage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("control", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("lease", type=float)
    options = parser.parse_args()
    logs.configure()
    control = socket.socket(fileno=options.control)

    if options.name == SHAPES:
        os.nice(_SHAPES_NICENESS)
        gc.set_threshold(_SHAPES_GC_THRESHOLD)
    try:
        device = None if options.name == SHAPES else _open_device(options.name, options.threads)
    except Exception as error:
        _say(control, {"failure": str(error)})
        raise SystemExit(1) from None
    handle = Runner(options.name, device, options.lease) if device else answer_shapes
    with suppress(ConnectionError):
        _say(control, {"description": device.description if device else "symbolic shapes"})
        _accept_connections(control, handle, device)
    cache.remove_temporary()
    os._exit(0)  # Nobody is left to want what the threads are computing.


if __name__ == "__main__":
    main()
