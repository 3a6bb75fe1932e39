"""Starting a worker process. This imports little, so that workers can load beside the front."""

import os
import socket
import subprocess
import sys
from typing import NamedTuple

# For ow.connect(): listen on a fresh socket, and end when standard input closes.
PRIVATE = "--private"
SHAPES = "shapes"  # The worker that infers shapes. The others are named after their devices.


class Launched(NamedTuple):
    """A worker that waits for its settings, and ends if `control` closes."""

    process: subprocess.Popen[bytes]
    control: socket.socket


_early: dict[str, Launched] = {}


def launch(name: str) -> Launched:
    if name in _early:
        return _early.pop(name)
    ours, theirs = socket.socketpair()
    with theirs:
        # uvloop would fork(), and gRPC's fork handlers can crash the child. Popen runs none.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "opwire_server.worker", name, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env={**os.environ, "MALLOC_ARENA_MAX": "1"},  # Else threads hoard free memory.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the front, which drains first.
        )
    return Launched(process, ours)


def launch_early(name: str) -> None:
    """Start a worker for `launch` to give out later."""
    _early[name] = launch(name)
