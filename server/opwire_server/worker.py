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


def _attempt(handle: Handler, link: WorkerEnd, device: Device | None) -> Error | None:
    try:
        handle(link, link.receive())
    except (BrokenPipeError, ConnectionResetError, Disconnected):
        raise
    except Error as error:
        return error.with_traceback(None)  # Its frames hold the request's tensors.
    except MemoryError:
        return ResourceExhausted("the worker ran out of memory.", "OUT_OF_MEMORY")
    except Exception as error:
        log.exception("A request failed unexpectedly")
        if device and device.is_broken():
            os._exit(1)  # Only a new process can use this GPU again.
        return Error(f"a bug in opwire ({error!r}). The server's log has the details.")
    return None


def _serve_connection(connection: socket.socket, handle: Handler, device: Device | None) -> None:
    link = WorkerEnd(connection)
    with connection, suppress(ConnectionError):
        while True:
            if error := _attempt(handle, link, device):
                link.send(Frame(Kind.ERROR, encode_error(error).SerializeToString()))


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
