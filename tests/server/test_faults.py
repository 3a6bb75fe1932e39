"""Faults, injected into real processes."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import opwire as ow
from support import long_work
from support.cases import ROOT
from support.servers import get_page, is_running, serving, wait_until, worker
from support.wire import open_channel

SERVING, NOT_SERVING = 1, 2

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")


def watch_health(channel, service=""):
    request = health_pb2.HealthCheckRequest(service=service)
    return (each.status for each in health_pb2_grpc.HealthStub(channel).Watch(request, 60))


@pytest.mark.parametrize("fault", [signal.SIGSEGV, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_worker_is_replaced_in_time_and_health_tells_the_truth(tmp_path, fault):
    flags = ("--devices=cpu", "--metrics-listen=127.0.0.1:0")
    with (
        serving(*flags, log=tmp_path / "log") as server,
        ow.connect(server.address) as client,
        open_channel(server.address) as channel,
        ThreadPoolExecutor(1) as pool,
    ):
        health, shape_health = (watch_health(channel, s) for s in ("", "opwire.v1.ShapeService"))
        assert next(health) == next(shape_health) == SERVING
        ow.evaluate(x := ow.arange(3))
        doomed = pool.submit(client.run, ow.capture(long_work.endless), [])
        long_work.wait_for_work(pid := worker(client).pid)

        os.kill(pid, fault)
        began = time.monotonic()
        assert next(health) == NOT_SERVING
        assert get_page(server.monitor, "/health") == (503, "NOT_SERVING\n")
        for service, code in {"OpService": 503, "ShapeService": 200, "Other": 503}.items():
            assert get_page(server.monitor, f"/health?service=opwire.v1.{service}")[0] == code
        assert client.infer("abs", [ow.Spec([], "int8")]).outputs
        assert next(health) == SERVING
        assert time.monotonic() - began < 10  # The promise, with the default flags.

        with pytest.raises(ow.Unavailable, match="worker died or hung"):
            doomed.result()
        with pytest.raises(ow.DataLoss):
            x.tolist()
        assert (int(ow.abs(-1)), worker(client).restarts, is_running(pid)) == (1, 1, False)
        server.process.terminate()
        assert [*shape_health] == [NOT_SERVING]  # Only now, and the shutdown ends the call.


def test_arrays_survive_the_shapes_worker():
    with (
        serving("--devices=cpu", "--hang-timeout=1") as server,
        ow.connect(server.address) as client,
    ):
        ow.evaluate(x := ow.arange(3))
        os.kill(worker(client, "shapes").pid, signal.SIGSTOP)
        with pytest.raises(ow.Unavailable, match="shapes worker died or hung"):
            client.infer("abs", [ow.Spec([], "int8")])
        assert client.infer("abs", [ow.Spec([], "int8")]).outputs
        assert x.tolist() == [0, 1, 2]


# `arange` holds the GIL: for its `start` seconds asleep, or computing if that is negative.
_SEIZE = """
import ctypes, sys, time
if "cpu" in sys.orig_argv:
    from opwire_kernels.plan import KERNELS
    def arange(call, *, start, **_):
        if start > 0:
            ctypes.PyDLL(None).sleep(start)
        sys.setswitchinterval(1000)
        until = time.monotonic() - start
        while time.monotonic() < until:
            pass
        sys.setswitchinterval(0.001)
        return [call.device.zeros(call.outputs[0].sizes, "int64")]
    KERNELS["arange"] = arange
"""


def test_a_worker_that_is_silent_is_killed_only_if_it_also_does_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SEIZE)
    flags, env = (
        ("--devices=cpu", "--services=op", "--hang-timeout=1"),
        {"PYTHONPATH": str(tmp_path)},
    )
    with serving(*flags, env=env) as server, ow.connect(server.address) as client:
        assert ow.arange(-3, -2).tolist() == [0]
        assert worker(client).restarts == 0
        with pytest.raises(ow.Unavailable, match="died or hung"):
            ow.arange(1000, 1001).tolist()


def test_a_pause_of_the_whole_server_costs_no_worker():
    flags = ("--devices=cpu", "--services=op", "--hang-timeout=1")
    with serving(*flags) as server, ow.connect(server.address) as client:
        ow.evaluate(x := ow.arange(3))
        pids = (server.process.pid, worker(client).pid)
        for number, seconds in ((signal.SIGSTOP, 2), (signal.SIGCONT, 0.5)):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(seconds)
        assert x.tolist() == [0, 1, 2]


_DYING = """
import sys, opwire as ow
from support import long_work
ow.connect(sys.argv[1])
ow.evaluate(x := ow.zeros(1 << 22))
print(flush=True)
float(long_work.endless())
"""


def test_a_client_that_dies_in_the_middle_of_its_work_leaves_nothing():
    flags = ("--devices=cpu", "--services=op", "--session-timeout=1")
    with serving(*flags) as server, ow.connect(server.address) as client:
        command = [sys.executable, "-c", _DYING, server.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT / "tests") as dying:
            dying.stdout.readline()
            wait_until(lambda: worker(client).active_requests)
            long_work.wait_for_work(pid := worker(client).pid)
            dying.kill()
        wait_until(lambda: not client.sessions() and worker(client).memory_used_bytes < 1 << 16)
        long_work.wait_for_rest(pid)


@pytest.mark.parametrize("signals", [1, 2])
def test_a_drain_ends_at_its_limit_or_at_a_second_signal(tmp_path, signals):
    flags = ("--devices=cpu", "--services=op", f"--drain-timeout={1 if signals == 1 else 1000}")
    with (
        serving(*flags, log=tmp_path / "log") as server,
        ow.connect(server.address, reconnect=0) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        running = pool.submit(float, long_work.endless())
        long_work.wait_for_work(pid := worker(client).pid)
        for _ in range(signals):
            server.process.terminate()
            wait_until(lambda: server.entries(message="Draining"))
        assert server.process.wait(20) == 0
        assert isinstance(running.exception(), ow.Unavailable)
        assert not is_running(pid)
    assert not server.entries(level="error")


def test_killing_the_front_leaves_no_process_or_shared_memory():
    shared_memory = set(os.listdir("/dev/shm"))
    with serving() as server, ow.connect(server.address, reconnect=0) as client:
        pids = [each.pid for each in client.status().workers]
        ow.evaluate(ow.asarray(np.ones(1 << 22)))
        os.kill(pids[0], signal.SIGSTOP)  # Even one that cannot notice.
        server.process.kill()
        wait_until(lambda: not any(map(is_running, pids)))
        with pytest.raises(ow.Unavailable):
            client.execute("abs", [1])
    # Tests that run beside this one have files there for a while, and a leak would stay.
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory, 120)


def test_a_log_that_nobody_reads_stops_nothing():
    with serving("--devices=cpu", stderr=subprocess.PIPE) as server, server.process.stderr:
        with ow.connect(server.address, timeout=20) as client:
            for _ in range(400):  # Twice what a pipe holds.
                with pytest.raises(ow.InvalidArgument):
                    client.execute("x" * 80, [])
        server.process.terminate()
        assert server.process.wait(20) == 0
