"""Real servers and commands, as a user would start them."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from opwire_kernels.discovery import find_gpus

OPWIRE = str(Path(sys.executable).with_name("opwire"))
GPUS = find_gpus().names


class Server:
    def __init__(self, *flags, env=None):
        listen = [] if "--listen" in flags else ["--listen", "127.0.0.1:0"]
        self.process = subprocess.Popen(
            [OPWIRE, "serve", *listen, *flags],
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
        )
        self.address = self.process.stdout.readline().split()[-1]

    def stop(self):
        self.process.terminate()
        self.process.stdout.close()
        return self.process.wait(30)


@contextmanager
def serving(*flags, env=None):
    server = Server(*flags, env=env)
    try:
        yield server
    finally:
        server.stop()


def opwire(*arguments, **options):
    """Run the command. Whatever happens, it must not print a traceback."""
    command = [OPWIRE, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def process_field(pid, field):
    """One of `ps`'s fields, or "" if the process is gone."""
    command = ["ps", "-o", f"{field}=", "-p", str(pid)]
    stat = Path(f"/proc/{pid}/stat")
    if not Path("/proc/self").exists():
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    try:
        return stat.read_text().rpartition(")")[2].split()[["state", "ppid"].index(field)]
    except OSError:
        return ""


def is_running(pid):
    return process_field(pid, "state")[:1] not in ("", "Z")


def worker(client, name="cpu"):
    return next(each for each in client.status().workers if each.name == name)


def requests(client):
    """How many requests the server's workers have finished."""
    return sum(each.finished_requests for each in client.status().workers)


def resident_mebibytes(pid, field="VmRSS"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
