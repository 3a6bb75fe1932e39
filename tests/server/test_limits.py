"""Each limit refuses the request that passes it, by name, and nothing else."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc
import numpy as np
import pytest

import opwire as ow
from opwire_protos.graphs import encode_graph
from opwire_protos.v1.op_service_pb2 import ExecuteRequest, GraphRequest, RunRequest
from opwire_protos.v1.op_service_pb2_grpc import OpServiceStub
from support import long_work
from support.devices import JOB_FUNCTIONS
from support.proxy import Proxy
from support.servers import (
    ADMIN,
    ALICE,
    BOB,
    TOKEN_LINES,
    resident_mebibytes,
    serving,
    wait_until,
    worker,
)
from support.wire import RawSession, bearer, chunked, open_channel, refusal, stalled_upload

MIB = 1 << 20


@contextmanager
def with_users(folder, *flags):
    (folder / "tokens").write_text(TOKEN_LINES)
    with serving("--token-file", folder / "tokens", "--devices=cpu", *flags) as server:
        yield server


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    flags = ["--memory-limit=96MiB", "--user-memory-limit=64MiB", "--max-buffered=8MiB"]
    flags += ["--max-running=2", "--max-queued=1", "--max-sessions=2", "--max-calls=8"]
    with with_users(tmp_path_factory.mktemp("tight"), *flags) as server:
        yield server


@pytest.fixture
def bob(tight):
    with ow.connect(tight.address, token=BOB, timeout=30) as client:
        yield client
        assert client.execute("abs", [-1]) == [1]
        assert [each.restarts for each in client.status().workers] == [0, 0]


@pytest.fixture
def alice(tight, bob):
    with ow.connect(tight.address, token=ALICE, timeout=30) as client:
        wait_until(lambda: not worker(client).active_requests)
        yield client


@pytest.fixture
def ops(tight):
    with open_channel(tight.address) as channel:
        yield OpServiceStub(channel)


def resident(mebibytes):
    ow.evaluate(x := ow.zeros(mebibytes * MIB, "uint8"))
    return x


def test_a_user_fills_only_their_share_and_users_together_only_the_worker(tight, alice):
    hers = resident(60)
    with pytest.raises(ow.ResourceExhausted, match=r"\(--user-memory-limit\) is 64 MiB, and 60"):
        resident(8)
    with ow.connect(tight.address, token=ADMIN) as other:
        his = resident(30)
        wait_until(lambda: worker(other).memory_used_bytes // MIB == 90)
        more = ow.zeros(8 * MIB, "uint8")
        with pytest.raises(ow.ResourceExhausted, match=r"\(--memory-limit\) is 96 MiB, and 90"):
            ow.evaluate(more)
        assert np.asarray(his).size + np.asarray(hers).size == 90 * MIB
        del hers
        wait_until(lambda: worker(other).memory_used_bytes < 40 * MIB)
        assert not np.asarray(more).any()  # It was not lost, and now there is room.


GREEDY = {
    "upload": lambda: ("abs", [np.zeros(65 * MIB, "uint8")]),
    "output": lambda: ("pad", [[1]], {"paddings": [0, 10 * MIB]}),
    "beyond the machine": lambda: ("pad", [[1]], {"paddings": [0, 2**50]}),
    "width from data": lambda: ("sequence_mask", [[10 * MIB]]),
    "classes from data": lambda: ("one_hot", [[20 * MIB]]),
    "count from data": lambda: ("masked_select", [np.ones(4096), np.ones((4096, 1), bool)]),
    "temporaries": lambda: ("unique", [np.arange(3 * MIB)]),
    "temporaries on threads": lambda: (
        "warpctc",
        [np.ones((4000, 2, 3), "float32"), np.ones((2, 1500), "int32"), [4000] * 2, [1500] * 2],
    ),
    "product": lambda: ("matmul", [np.ones((4096, 1)), np.ones((1, 4096))]),
}


@pytest.mark.parametrize("name", GREEDY)
def test_whatever_takes_the_memory_is_refused_and_gives_it_back(alice, name):
    with pytest.raises(ow.ResourceExhausted, match="--user-memory-limit") as caught:
        alice.execute(*GREEDY[name]())
    assert caught.value.reason == "OUT_OF_MEMORY"
    resident(62)


def test_a_view_costs_nothing_but_keeps_its_base_charged(alice):
    base = resident(40)
    views = [base.reshape(-1, 1024), base[MIB:]]
    ow.evaluate(views)
    del base
    with pytest.raises(ow.ResourceExhausted):
        resident(40)
    views.clear()
    resident(40)


def test_empty_arrays_and_huge_graphs_count_too(alice, ops):
    ballast = resident(62)
    with pytest.raises(ow.ResourceExhausted, match="--user-memory-limit"):
        ow.evaluate(ow.unbind(ow.zeros((3000, 0))))
    del ballast
    request = RunRequest(graph=GraphRequest(graph={"nodes": [{}] * MIB}))
    message = refusal(lambda: list(ops.Run(iter([request]), 30, bearer(ALICE))))[3]
    assert "planning the request would take" in message


def test_small_requests_that_expand(alice, tight):
    many = np.ones((1 << 18, 0, *[1] * 60))
    for op, attrs in (("unbind", {}), ("split_with_num", {"num": 1 << 18})):
        with pytest.raises(ow.ResourceExhausted, match="--user-memory-limit"):
            alice.execute(op, [many], attrs, outputs=[0])
    with open_channel(tight.address) as channel:
        session = RawSession(channel, ALICE)
        assert refusal(lambda: session.evaluate(fetch=[1] * 100_000))[1] == "OUT_OF_MEMORY"
        assert refusal(lambda: session.release(*[2**63] * MIB))[1] == "LIMIT_EXCEEDED"
        session.release(end=True)


def test_by_default_users_leave_room_for_each_other(tmp_path):
    def take_all(client):
        held = []
        for size in [1 << bits for bits in range(27, 8, -1) for _ in range(2)]:
            with suppress(ow.ResourceExhausted):
                ow.evaluate(x := ow.zeros(size, "uint8", device=client))
                held.append(x)
        return held

    with (
        with_users(tmp_path, "--memory-limit=256MiB", "--services=op") as server,
        ow.connect(server.address, token=ADMIN) as admin,
        ow.connect(server.address, token=BOB) as bob,
        ow.connect(server.address, token=ALICE) as alice,
    ):
        hers = take_all(alice)
        assert 120 * MIB < sum(x.nbytes for x in hers) <= 128 * MIB
        with pytest.raises(ow.ResourceExhausted, match="by default half of the worker's"):
            resident(4)
        his = take_all(bob)
        assert 100 * MIB < sum(x.nbytes for x in his) < 120 * MIB
        assert admin.execute("sum", [np.ones(MIB)]) == [MIB]
        del his[3:]
        ow.evaluate(small := ow.zeros(10 * MIB, "uint8", device=admin))
        assert bob.execute("abs", [-1]) == [1]
        del small

        (tmp_path / "tokens").write_text(f"alice:{ALICE}")
        del hers
        wait_until(lambda: not worker(alice).resident_bytes)
        assert resident(200).size


def test_a_large_graph_has_the_room_that_it_releases(alice):
    x = ow.zeros(1, "int64")
    ballast = resident(62)
    for _ in range(4000):
        x = x + 1
    del ballast
    assert int(x[0]) == 4000


def test_a_request_that_is_sent_again_needs_no_second_room(tight, alice):
    with Proxy(tight.address) as proxy, ow.connect(proxy.address, token=ALICE):
        x = ow.asarray(np.ones(40 * MIB, "uint8"))
        proxy.cut_at_reply = 40 * MIB
        assert x[-200:].tolist() == [1] * 200
        assert proxy.cuts == 1


def test_a_loop_that_runs_out_raises_and_loses_no_step(alice):
    ballast, x, steps = resident(58), ow.zeros(1, "int64"), 0
    wide = ow.zeros(MIB, "int64")

    def loop():
        nonlocal x, steps
        x = x + wide[:1]
        for _ in range(10_000):
            x, steps = x + 1, steps + 1

    with pytest.raises(ow.ResourceExhausted):
        loop()
    del ballast
    assert int(x[0]) == steps


def test_concurrent_requests_never_pass_the_limit_together(tmp_path):
    def attempt(_):
        try:
            return int(ow.cumulative_sum(ow.ones(2 * MIB, "int64"))[-1])
        except ow.ResourceExhausted:
            return None

    with (
        serving("--devices=cpu", "--services=op", "--memory-limit=64MiB") as server,
        ow.connect(server.address) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        assert attempt(0) == 2 * MIB
        at_rest = resident_mebibytes(pid := worker(client).pid)
        assert set(pool.map(attempt, range(200))) <= {2 * MIB, None}
        assert resident_mebibytes(pid, "VmHWM") < at_rest + 64 + 32
        assert attempt(0) == 2 * MIB


def test_memory_that_was_freed_is_not_kept_beside_the_limit():
    with (
        serving("--devices=cpu", "--services=op", "--memory-limit=256MiB") as server,
        ow.connect(server.address) as client,
    ):
        resident(8)
        at_rest = resident_mebibytes(pid := worker(client).pid)
        pieces = [resident(1) for _ in range(240)]
        del pieces[:-1]  # The last one holds the heap open.
        resident(240)
        assert resident_mebibytes(pid, "VmHWM") < at_rest + 256 + 32


def test_a_full_queue_refuses_its_owner_and_nobody_else(alice, bob, ops):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(stalled_upload(ops, chunked("abs", [10]), token=ALICE))
        wait_until(lambda: (worker(bob).active_requests, worker(bob).queued_requests) == (3, 1))
        with pytest.raises(
            ow.ResourceExhausted, match=r"1 waiting \(--max-running, --max-queued\)"
        ):
            alice.execute("abs", [-1])
        assert bob.execute("abs", [-1]) == [1]
        assert alice.sessions() == []
    wait_until(lambda: not worker(bob).active_requests)
    assert alice.execute("abs", [-1]) == [1]


def test_open_calls(alice, bob, ops):
    with ExitStack() as stack:
        streams = [stack.enter_context(stalled_upload(ops, token=ALICE)) for _ in range(9)]
        [refused] = wait_until(lambda: [each for each in streams if each.done()])
        assert "8 (--max-calls)" in refusal(lambda: next(refused))[3]
        assert bob.execute("abs", [-1]) == [1]
        assert alice.sessions() == []  # These calls are counted apart, with leases.

    def has_room():
        with suppress(ow.ResourceExhausted):
            return alice.execute("abs", [-1]) == [1]

    wait_until(has_room)


def test_buffered_messages(alice, ops):
    request = ExecuteRequest(
        op="abs", inputs=[{"dtype": 2, "shape": [9 * MIB], "data": bytes(9 * MIB)}]
    )
    code, reason, _, message = refusal(lambda: ops.Execute(request, 30, bearer(ALICE)))
    assert (code, reason) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "TOO_MANY_REQUESTS")
    assert "8 MiB (--max-buffered)" in message
    assert alice.execute("abs", [np.zeros(9 * MIB, "uint8")])[0].size == 9 * MIB  # In chunks.


def test_sessions(tight, alice, bob):
    resident(1)
    with ow.connect(tight.address, token=ALICE):
        resident(1)
        with ow.connect(tight.address, token=ALICE):
            with pytest.raises(ow.ResourceExhausted, match=r"is 2 \(--max-sessions\)"):
                resident(1)
            with ow.connect(tight.address, token=BOB):
                resident(1)
            alice.end_session(alice.sessions()[0].name)
            resident(1)


@pytest.mark.slow
def test_inference_that_outgrows_the_shapes_worker():
    def chain(count):
        nodes = [ow.Node("concat", [f"v{n}", "v0"], {}, [f"v{n + 1}"]) for n in range(count)]
        return ow.Graph({"v0": ow.Spec(["N", *[1] * 63], "int8")}, nodes, [f"v{count}"])

    with (
        serving("--services=shape", "--memory-limit=1MiB") as server,
        ow.connect(server.address) as client,
    ):
        # The first is too large to parse. The second is small, and its inference grows.
        for graph in (chain(250_000), chain(150_000)):
            with pytest.raises(ow.ResourceExhausted, match=r"\(--memory-limit\), which is 256 MiB"):
                client.infer_graph(graph)
        assert client.infer("abs", [ow.Spec(["N"], "int8")]).outputs
        assert worker(client, "shapes").restarts == 0


def test_compiles_that_nobody_waits_for_are_dropped(tmp_path):
    x, names = np.ones(1 << 17), ["exp", "log", "sin", "cos", "tanh", "sqrt", "abs", "negative"]

    def attempt(op):
        with suppress(ow.DeadlineExceeded):
            hasty.execute(op, [x])

    with (
        serving("--devices=cpu", "--services=op", "--cache-dir", tmp_path) as server,
        ow.connect(server.address) as client,
        ow.connect(server.address, timeout=0.3) as hasty,
        ThreadPoolExecutor(8) as pool,
    ):
        client.execute("square", [x])
        before = len([*tmp_path.rglob("*.kernel")])
        list(pool.map(attempt, names))
        long_work.wait_for_rest(worker(client).pid, 20)
        assert worker(client).compiles < before + len(names) / 2


def test_kernels_in_memory_and_on_disk(tmp_path):
    (tmp_path / "kernels").mkdir()
    (stale := tmp_path / "kernels/stale.kernel").write_bytes(bytes(MIB))
    (foreign := tmp_path / "kernels/notes.txt").write_bytes(bytes(2 * MIB))
    flags = ("--devices=cpu", "--services=op", "--max-kernels=1", "--cache-size=1MiB")
    x = np.linspace(0, 1, 200_000)
    with serving(*flags, "--cache-dir", tmp_path) as server, ow.connect(server.address) as client:
        for op in ("exp", "sqrt", "tanh"):
            np.testing.assert_allclose(client.execute(op, [x])[0], getattr(np, op)(x), 1e-14)
    assert len([*tmp_path.rglob("*.kernel")]) == 1 + JOB_FUNCTIONS
    assert (stale.exists(), foreign.exists()) == (False, True)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    with with_users(tmp_path_factory.mktemp("roomy"), "--transfer-timeout=2") as server:
        yield server


@pytest.mark.parametrize(
    "work",
    [
        long_work.endless,
        long_work.one_long_product,
        long_work.one_long_sum,
        long_work.one_narrow_product,
    ],
)
def test_a_long_op_stalls_nobody_and_stops_at_its_deadline(roomy, work):
    with ow.connect(roomy.address, token=BOB) as bob, ThreadPoolExecutor(1) as pool:
        with ow.connect(roomy.address, token=ALICE):  # A deadline here would time Bob's calls.
            long = pool.submit(float, work())
            long_work.wait_for_work(pid := worker(bob).pid)
            for n in range(20):
                assert bob.execute("abs", [-n]) == [n]
            assert not long.done()
        long_work.wait_for_rest(pid)
        with ow.connect(roomy.address, token=ALICE, timeout=1):
            with pytest.raises(ow.DeadlineExceeded):
                float(work())
            long_work.wait_for_rest(pid)


def test_grpcs_own_deadline_stops_a_sessions_work(roomy):
    graph = encode_graph(ow.capture(long_work.endless)).SerializeToString()
    with open_channel(roomy.address) as channel, ow.connect(roomy.address, token=BOB) as bob:
        session, calls = RawSession(channel, ALICE), [{"graph": graph, "outputs": [2]}]
        with pytest.raises(grpc.RpcError) as caught:
            session.evaluate(request_id=1, calls=calls, keep=[2], timeout=1.5)
        assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        long_work.wait_for_rest(worker(bob).pid)
        session.release(end=True)


def test_the_servers_own_time_limit():
    with (
        serving("--devices=cpu", "--request-timeout=1") as server,
        ow.connect(server.address) as client,
    ):
        for run in (
            lambda: float(long_work.endless()),
            lambda: client.run(ow.capture(long_work.endless), []),
        ):
            with pytest.raises(ow.DeadlineExceeded, match=r"1 s \(--request-timeout\)"):
                run()
            long_work.wait_for_rest(worker(client).pid)


def test_stalled_transfers_stall_nobody_and_give_their_memory_back(roomy):
    download = ExecuteRequest(op="full")
    download.attributes["shape"].list_value.items.add(int_value=256 * MIB)
    download.attributes["fill_value"].int_value = 1
    download.attributes["dtype"].string_value = "uint8"
    with (
        ow.connect(roomy.address, token=BOB) as bob,
        open_channel(roomy.address) as channel,
        stalled_upload(OpServiceStub(channel), RunRequest(execute=download), token=ALICE),
        stalled_upload(OpServiceStub(channel), chunked("abs", [16 * MIB]), token=ALICE) as upload,
    ):
        wait_until(lambda: worker(bob).memory_used_bytes >= 320 * MIB)
        assert bob.execute("abs", [-1]) == [1]
        assert worker(bob).active_requests == 2
        _, reason, _, message = refusal(lambda: next(upload))
        assert (reason, "--transfer-timeout" in message) == ("TRANSFER_STALLED", True)
        wait_until(lambda: worker(bob).memory_used_bytes < MIB and not worker(bob).active_requests)
