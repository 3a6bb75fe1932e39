"""Starting a worker process. This imports little, so that workers can load beside the front."""

import os
import socket
import subprocess
import sys
from typing import NamedTuple

# For ow.connect(): listen on a fresh socket, and end when standard input closes.
PRIVATE = "--private"
SHAPES = "shapes"  # The worker that infers shapes. The others are named after their devices.
ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",  # Else threads hoard free memory.
    "OPENBLAS_NUM_THREADS": "1",  # Its threads spin. Kernels have threads of their own.
}


class Launched(NamedTuple):
    """A process that waits for its settings, and ends if `control` closes."""

    process: subprocess.Popen[bytes]
    control: socket.socket


_early: dict[str, Launched] = {}


def start_module(module: str, *arguments: str, stderr: int | None = None) -> Launched:
    """Its last argument is the descriptor of its end of `control`."""
    ours, theirs = socket.socketpair()
    with theirs:
        # uvloop would fork(), and gRPC's fork handlers can crash the child. Popen runs none.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, **ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C is for the front, which drains first.
        )
    return Launched(process, ours)


def launch(device: str, stderr: int | None = None) -> Launched:
    return _early.pop(device, None) or start_module("opwire_server.worker", device, stderr=stderr)


def launch_early(name: str) -> None:
    """Start a worker for `launch` to give out later."""
    _early[name] = launch(name)
