"""A real Ray cluster on this machine, started as its operator would. Benchmarks use it too."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_RAY = str(Path(sys.executable).with_name("ray"))
# Ray replaces 127.0.0.1 with an address that it probes for.
HEAD = "127.0.0.2"


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


class Node:
    def __init__(self, host, command, env):
        self.host = host
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = psutil.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=self._output, stderr=self._output
        )
        for _ in range(600):
            if b"runtime started" in (said := os.pread(self._output.fileno(), 1 << 20, 0)):
                return
            with suppress(psutil.TimeoutExpired):
                self._process.wait(0.1)
                break
        self.kill()
        raise RuntimeError(f"Ray did not start on {host}:\n{said.decode()}")

    def signal(self, number):
        """To all of its processes at once, as happens when a machine fails."""
        with suppress(psutil.NoSuchProcess):
            for each in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(number)

    def kill(self):
        self.signal(signal.SIGSTOP)  # Else one could start another meanwhile.
        self.signal(signal.SIGKILL)
        self._process.wait()
        self._output.close()


class Cluster:
    """
    Attributes:
        env: What a process needs to join it, or to use it.
    """

    def __init__(self, folder):
        assert is_isolated(), "Ray contacts outside addresses. Run this with scripts/isolated.py."
        self.nodes, self._folder = [], folder
        self._port, self._client_port = free_port(), free_port()
        self.address = f"{HEAD}:{self._port}"
        self.client_address = f"ray://{HEAD}:{self._client_port}"
        # These stop Ray from asking a cloud's metadata service and public DNS about the machine.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "HOME": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
        }

    def add_node(self, cpus=1, gpus=0, wrapper=(), env=None):
        """The first is the head. `wrapper` is a command that runs it, such as `taskset`."""
        host = f"127.0.0.{len(self.nodes) + 2}"
        env = {**os.environ, **self.env, "PYTHONUNBUFFERED": "1", **(env or {})}
        flags = [f"--node-ip-address={host}", f"--num-cpus={cpus}", f"--num-gpus={gpus}"]
        flags += ["--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"]
        if self.nodes:
            env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # Else it refuses to join.
            flags += [f"--address={self.address}"]
        else:
            flags += ["--head", f"--port={self._port}", "--include-dashboard=false"]
            flags += [f"--ray-client-server-port={self._client_port}"]
        command = [*wrapper, _RAY, "start", "--block", "--disable-usage-stats", *flags]
        self.nodes.append(Node(host, command, env))
        return self.nodes[-1]

    def kill(self):
        while self.nodes:
            self.nodes.pop().kill()


@contextmanager
def empty_cluster():
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp"
    ) as folder:  # Sockets' paths are short.
        cluster = Cluster(folder)
        try:
            yield cluster
        finally:
            cluster.kill()
