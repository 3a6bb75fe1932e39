"""A worker process: one device, or shape inference. It has a thread for each connection.

The front passes connections over a control socket. When that closes, for whatever reason, the
worker ends, so it never outlives the front.
"""

import argparse
import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from opwire_kernels import cache
from opwire_kernels.device import Device
from opwire_ops.errors import Error, ResourceExhausted
from opwire_protos.errors import encode_error
from opwire_server import logs
from opwire_server.link import SHAPES, Disconnected, Frame, Kind, WorkerEnd
from opwire_server.requests import Runner, answer_inference

log = logging.getLogger("opwire.worker")

Handler = Callable[[WorkerEnd, Frame], None]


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("control", type=int)
    parser.add_argument("threads", type=int)
    options = parser.parse_args()
    logs.configure()
    control = socket.socket(fileno=options.control)

    try:
        device = None if options.name == SHAPES else _open_device(options.name, options.threads)
    except Exception as error:
        control.sendall(f"-{error}".encode())
        raise SystemExit(1) from None
    handle = Runner(options.name, device) if device else answer_inference
    with suppress(ConnectionError):
        control.sendall(f"+{device.description if device else 'symbolic shapes'}".encode())
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            arguments = (socket.socket(fileno=descriptors[0]), handle, device)
            threading.Thread(target=_serve_connection, args=arguments, daemon=True).start()
    cache.remove_temporary()
    os._exit(0)  # Nobody is left to want what the threads are computing.


if __name__ == "__main__":
    main()
