"""The processes that benchmarks start."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import opwire as ow

os.environ.pop("OPWIRE_SERVER", None)  # ow.connect() must mean a private server.


@contextlib.contextmanager
def started(*command: str, **options: Any) -> Iterator[subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **options) as child:
        try:
            yield child
        finally:
            child.terminate()


@contextlib.contextmanager
def serving(*flags: str, **options: Any) -> Iterator[str]:
    """The address of a new server on loopback TCP."""
    serve = ("-m", "opwire", "serve", "--listen=127.0.0.1:0", "--log-level=warning", *flags)
    with started(sys.executable, *serve, **options) as server:
        yield server.stdout.readline().split()[-1]


def each_device() -> Iterator[ow.Client]:
    """A current client for the CPU of a new server, and then for its first GPU."""
    with serving("--services=op") as address:
        with ow.connect(address) as client:
            workers = client.status().workers
        for worker in workers:
            if worker.name in ("cpu", "cuda:0"):
                print(f"\n{worker.name}: {worker.description}")
                with ow.connect(address, device=worker.name) as client:
                    yield client
