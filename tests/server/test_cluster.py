"""A front whose workers are on a real Ray cluster of two nodes."""

import itertools
import os
import re
import signal
import socket
import ssl
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

import opwire as ow
from opwire_server.link.tls import Identity, context_for
from support import long_work
from support.cases import VALUE_CASES, check_case, each_case
from support.ray_cluster import HEAD, empty_cluster, free_port
from support.servers import (
    ADMIN,
    ALICE,
    BOB,
    OPWIRE,
    TOKEN_LINES,
    get_page,
    is_running,
    metrics,
    opwire,
    process_field,
    resident_mebibytes,
    serving,
    wait_until,
    worker,
)

pytestmark = pytest.mark.cluster

NAMES = ["cpu:0", "cpu:1"]
# Machines' monotonic clocks have nothing in common.
OTHER_CLOCK = ("unshare", "--time", "--monotonic=1000000", "--fork")


@pytest.fixture(scope="module")
def cluster():
    has_other_clock = not subprocess.run([*OTHER_CLOCK, "true"], capture_output=True).returncode
    with empty_cluster() as cluster:
        cluster.add_node()
        cluster.add_node(wrapper=OTHER_CLOCK * has_other_clock)
        yield cluster


@pytest.fixture(scope="class")
def front(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("front")
    (folder / "tokens").write_text(TOKEN_LINES)
    flags = ("--token-file", folder / "tokens", "--admins=admin", "--metrics-listen=127.0.0.1:0")
    flags += ("--user-memory-limit=1GiB", "--memory-limit=1000GiB", "--hang-timeout=3")
    with serving("--ray", cluster.address, *flags, env=cluster.env, log=folder / "log") as server:
        yield server


@pytest.fixture(params=NAMES)
def pinned(request, front):
    with ow.connect(front.address, token=ALICE, device=request.param, timeout=60) as client:
        yield client


@pytest.fixture
def alice(front):
    with ow.connect(front.address, token=ALICE, timeout=60) as client:
        yield client


def through_arrays(op, inputs, attrs):
    result = getattr(ow, op)(*inputs, **attrs)
    return list(ow.fetch(result if isinstance(result, tuple) else [result]))


class TestOneFront:
    def test_new_sessions_go_to_the_least_loaded_worker_and_stay(self, front):
        with ExitStack() as stack:
            connect = lambda: stack.enter_context(ow.connect(front.address, token=BOB))  # noqa: E731
            clients = [connect() for _ in range(4)]
            arrays = [ow.ones(2, device=each) for each in clients]
            assert sorted(each.device for each in arrays) == sorted(NAMES * 2)
            for x in arrays:
                for _ in range(3):
                    ow.evaluate(x := x + ow.ones(2, device=x.device))
                assert x.tolist() == [4, 4]
            assert sorted(each.device for each in clients[0].sessions()) == sorted(NAMES * 2)
            assert (ow.ones(1, device="cpu") + ow.ones(1)).tolist() == [2]

    @each_case(VALUE_CASES)
    def test_case(self, pinned, case):
        check_case(case, pinned.execute)
        check_case(case, through_arrays)

    def test_status_and_metrics_name_the_nodes(self, front, alice):
        workers = alice.status().workers
        assert [each.name for each in workers] == [*NAMES, "shapes"]
        assert sorted(each.node for each in workers) == ["", HEAD, "127.0.0.3"]
        assert all("1 thread," in each.description for each in workers[:2])
        env = {**os.environ, "OPWIRE_TOKEN": ALICE}
        shown = opwire("status", "--server", front.address, env=env).stdout.splitlines()
        assert shown[2].split()[:3] == ["worker", "node", "state"]
        page = metrics(front.monitor)
        for each, line in zip(workers[:2], shown[3:]):
            assert line.split()[:3] == [each.name, each.node, "ready"]
            assert page[f'opwire_worker_up{{worker="{each.name}"}}'] == 1
            assert page[f'opwire_worker_info{{node="{each.node}",worker="{each.name}"}}'] == 1
        assert alice.infer("abs", [ow.Spec(["N"], "int8")]).outputs == [ow.Spec(["N"], "int8")]

    def test_the_workers_logs_reach_the_fronts(self, front):
        warned = front.entries(level="warning", flag="--memory-limit")
        assert sorted(each["worker"] for each in warned) == NAMES

    def test_devices_that_are_not_there(self, front):
        for device, message in {
            "cuda": "Ray has given it no GPU",
            "cpu:2": "cpu:0 or cpu:1",
        }.items():
            with pytest.raises(ow.InvalidArgument, match=message):
                ow.connect(front.address, token=ALICE, device=device)

    @pytest.mark.parametrize("size", [(1 << 20) + 1, 3 << 20, (300 << 20) + 5])
    def test_large_tensors_stream_through_the_front(self, front, pinned, size):
        x = np.random.default_rng(size).integers(0, 256, size, "uint8")
        first, rest = pinned.execute("split", [x], {"sections": [7, size - 7]})
        assert np.array_equal(first, x[:7])
        assert np.array_equal(rest, x[7:])
        assert resident_mebibytes(front.process.pid, "VmHWM") < 200

    def test_users_have_their_own_sessions_and_limits(self, front, pinned):
        ow.evaluate(kept := ow.ones(600 << 20, "int8"))
        with pytest.raises(ow.ResourceExhausted, match=f"{pinned.device} .--user-memory-limit"):
            ow.evaluate(ow.ones(600 << 20, "int8"))
        with ow.connect(front.address, token=BOB, device=pinned.device) as bob:
            assert bob.sessions() == []
            ow.evaluate(ow.ones(600 << 20, "int8"))
        with ow.connect(front.address, token=ADMIN) as admin:
            [session] = admin.sessions()
            assert (session.user, session.device) == ("alice", pinned.device)
            admin.end_session(session.name)
        with pytest.raises(ow.DataLoss):
            kept.sum().item()

    @pytest.mark.parametrize("name", NAMES)
    @pytest.mark.parametrize("in_session", [False, True])
    def test_a_timeout_stops_the_work(self, front, name, in_session):
        graph = ow.capture(long_work.endless)
        with ow.connect(front.address, token=ALICE, device=name, timeout=1) as client:
            work = long_work.endless().item if in_session else lambda: client.run(graph, [])
            with pytest.raises(ow.DeadlineExceeded):
                work()
            long_work.wait_for_rest(worker(client, name).pid)
            assert worker(client, name).restarts == 0

    def test_map_uses_both_nodes(self, alice):
        weights = np.random.default_rng(0).integers(-5, 5, (600, 600)).astype("float32")
        graph = ow.capture(lambda x: x @ weights, ow.Spec(["B", 600], "float32"))
        before = alice.status().workers
        batches = (np.full((n, 600), n, "float32") for n in range(60))
        for n, [y] in enumerate(alice.map(graph, batches)):
            assert np.array_equal(y, np.full((n, 600), n, "float32") @ weights)
        done = [
            b.finished_requests - a.finished_requests
            for a, b in zip(before, alice.status().workers)
        ]
        assert sum(done) == 60 + 2  # One request takes the weights to each node.
        assert min(done[:2]) > 1
        assert alice.sessions() == []

    def test_an_actor_serves_nobody_but_its_front(self, alice):
        actor = psutil.Process(worker(alice, "cpu:0").pid).parent()
        node = worker(alice, "cpu:0").node
        ports = [each.laddr for each in actor.net_connections() if each.status == "LISTEN"]
        ow.evaluate(x := ow.ones(1, device="cpu:0"))
        stranger = Identity.generate()
        tls = context_for(stranger, stranger.certificate, is_server=False)
        tls.verify_mode, handshakes = ssl.CERT_NONE, 0
        for purpose, address in itertools.product((b"S", b"L"), ports):
            with socket.create_connection(address, 10) as plain, suppress(OSError):
                plain.sendall(purpose)
                with tls.wrap_socket(plain) as secured:  # It fails on Ray's own port.
                    handshakes += 1  # In TLS 1.3, the server checks the client after this.
                    assert not secured.recv(1)
        assert node in [each.ip for each in ports]
        assert handshakes == 2
        assert x.tolist() == [1]

    def test_nothing_crosses_the_network_in_the_clear(self, front, pinned):
        """It listens on loopback, in the test's own network namespace."""
        contents = np.frombuffer(os.urandom(8) * (1 << 18), "uint8")
        front_port, packets = int(front.address.rpartition(":")[2]), {True: [], False: []}
        with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800)) as tap:
            tap.setblocking(False)
            for size in (256, len(contents)):
                assert np.array_equal(pinned.execute("abs", [contents[:size]])[0], contents[:size])
                with suppress(BlockingIOError):
                    while packet := tap.recv(1 << 17):
                        packets[front_port in struct.unpack_from("!HH", packet, 20)].append(packet)
        of_client, of_cluster = (b"".join(packets[is_clients]) for is_clients in (True, False))
        for secret in (contents[:16].tobytes(), b"alice"):
            assert secret in of_client
            assert secret not in of_cluster
        assert len(of_cluster) > 512

    @pytest.mark.parametrize("fault", ["crash", "hang", "actor"])
    def test_a_failed_worker_is_replaced_and_costs_only_its_arrays(self, front, alice, fault):
        lost, kept = (ow.ones(2, device=name) for name in NAMES)
        ow.evaluate(lost, kept)
        pid = worker(alice, "cpu:0").pid
        with (
            ow.connect(front.address, token=ALICE, device="cpu:0") as other,
            ThreadPoolExecutor(1) as pool,
        ):
            doomed = pool.submit(other.run, ow.capture(long_work.endless), [])
            long_work.wait_for_work(pid)
            victim = int(process_field(pid, "ppid")) if fault == "actor" else pid
            os.kill(victim, signal.SIGSTOP if fault == "hang" else signal.SIGKILL)
            with pytest.raises(ow.Unavailable, match="cpu:0 worker"):
                doomed.result()
        assert get_page(front.monitor, "/health")[0] == 200
        with pytest.raises(ow.DataLoss):
            lost.tolist()
        assert kept.tolist() == [1, 1]
        wait_until(lambda: [w.ready for w in alice.status().workers] == [True] * 3, 60)
        assert ow.ones(1, device="cpu:0").tolist() == [1]
        assert not is_running(pid)


def test_the_servers_time_limit_holds_whatever_a_nodes_clock_says(cluster):
    flags = ("--ray=auto", "--services=op", "--request-timeout=2")
    with serving(*flags, env=cluster.env) as server:
        for name in NAMES:
            with ow.connect(server.address, device=name) as client:
                assert (ow.arange(3) * 2).tolist() == [0, 2, 4]
                with pytest.raises(ow.DeadlineExceeded, match="--request-timeout"):
                    long_work.endless().item()
                long_work.wait_for_rest(worker(client, name).pid)


def test_fronts_share_a_cluster_and_one_that_waits_takes_what_another_leaves(cluster, tmp_path):
    flags = ("--services=op", "--devices=cpu", "--ray-workers=1", "--metrics-listen=127.0.0.1:0")
    with ExitStack() as stack:
        first, second, spare = (
            stack.enter_context(
                serving("--ray", address, *flags, env=cluster.env, log=tmp_path / log)
            )
            for log, address in zip("abc", (cluster.address, cluster.client_address, "auto"))
        )
        clients = [stack.enter_context(ow.connect(each.address)) for each in (first, second, spare)]
        [a], [b], none = (each.status().workers for each in clients)
        assert ({a.node, b.node}, none) == ({HEAD, "127.0.0.3"}, [])
        assert get_page(spare.monitor, "/health")[0] == 503
        assert spare.entries(level="warning", waiting=1)
        with pytest.raises(ow.Unavailable, match="no workers now"):
            ow.ones(1).tolist()

        first.process.kill()
        wait_until(lambda: get_page(spare.monitor, "/health")[0] == 200, 60)
        assert not is_running(a.pid)
        assert (ow.ones(1).tolist(), worker(clients[2], "cpu:0").node) == ([1], a.node)
        assert second.stop() == 0
        wait_until(lambda: not is_running(b.pid), 5)


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--ray=head"], {}, "HOST:PORT, ray://HOST:PORT or auto"),
        (["--ray=auto", "--devices=cuda:0"], {}, "only cpu and cuda"),
        (["--ray=auto", "--ray-workers=2"], {}, "and --devices"),
        ([f"--ray=127.0.0.1:{free_port()}"], {}, "cannot use the Ray cluster at .*refused"),
        (["--ray=auto"], {"RAY_AUTH_TOKEN": "0" * 64}, "cannot use the Ray cluster.*(?i:token)"),
    ],
)
def test_a_front_that_cannot_start_says_why(cluster, flags, variables, message):
    result = opwire(
        "serve", "--listen=127.0.0.1:0", *flags, env=os.environ | cluster.env | variables
    )
    assert result.returncode
    assert re.search(message, result.stderr.splitlines()[-1]), result.stderr


def test_a_front_that_is_waiting_for_ray_can_be_stopped(cluster):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        command = [
            *OPWIRE,
            "serve",
            "--listen=127.0.0.1:0",
            f"--ray=127.0.0.1:{mute.getsockname()[1]}",
        ]
        with psutil.Popen(command, env=os.environ | cluster.env) as front:
            mute.settimeout(60)
            mute.accept()[0].close()
            children = front.children()
            front.terminate()
            assert front.wait(10) == 0
    assert not any(is_running(each.pid) for each in children)


def test_neither_a_client_nor_a_front_loads_ray():
    code = "import opwire, opwire_server.cluster.membership, sys; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
