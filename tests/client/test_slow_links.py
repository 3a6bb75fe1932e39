"""Links that are slow or get cut: transfers resume, leases last, and progress shows."""

import asyncio
import io
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import opwire as ow
from opwire._host import progress
from opwire._transport import flows
from support.proxy import Proxy
from support.servers import serving, wait_until, worker

MIB = 1 << 20
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def small():
    flags = ("--user-memory-limit=64MiB", "--session-timeout=3", "--devices=cpu", "--services=op")
    with serving(*flags) as server:
        yield server


def random_bytes(size):
    return np.frombuffer(rng.bytes(size), "uint8")


def with_asyncio(address, x):
    async def main():
        async with ow.aio.connect(address) as client:
            return await client.execute("bitwise_invert", [x])

    return asyncio.run(main())[0]


def inverting(x):
    return ow.capture(lambda x: ~x, ow.Spec(x.shape, "uint8"))


WAYS = {
    "arrays": lambda client, x: np.asarray(~ow.asarray(x)),
    "execute": lambda client, x: client.execute("bitwise_invert", [x])[0],
    "map": lambda client, x: next(client.map(inverting(x), [x]))[0],
    "asyncio": lambda client, x: with_asyncio(client.address, x),
}


@pytest.mark.parametrize("is_half_open", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_cut_transfer_resumes_in_both_directions(small, way, is_half_open):
    """The input and the output fill the user's memory, so a dead copy of either would not fit."""
    x = random_bytes(28 * MIB)
    with Proxy(small.address, 0.002, 2000) as link, ow.connect(link.address, timeout=30) as client:
        link.is_half_open = is_half_open
        # gRPC drops what a receiver has not read at a cut, and a busy one can be 14 MiB behind.
        link.silence = 0.25
        link.cut_after(12 * MIB, 25 * MIB, 42 * MIB, 54 * MIB)
        assert np.array_equal(WAYS[way](client, x), ~x)
        assert link.cuts == 4
        # A cut costs what was on its way, which is up to a few chunks.
        assert max(link.uploaded, link.downloaded) < 40 * MIB
        wait_until(lambda: worker(client).memory_used_bytes < MIB)


@pytest.mark.parametrize("seed", range(4))
def test_random_cuts_in_many_tensors_of_which_some_are_remembered(small, seed):
    random = np.random.default_rng(seed)
    pieces = [random_bytes(size) for size in random.choice([0, 7, 99_999, MIB + 5, 3 * MIB], 8)]
    with Proxy(small.address) as link, ow.connect(link.address, timeout=30) as client:
        for turn in range(6):
            for at in random.integers(0, 8, 3):
                pieces[at] = random_bytes(len(pieces[at]))
            link.is_half_open = bool(random.integers(2))
            link.cut_after(*sorted(random.integers(0, 2 * sum(map(len, pieces)), 3)))
            if turn % 2:
                got = client.execute("concat", pieces)[0]
            else:
                got = np.concatenate(ow.fetch([ow.asarray(each) for each in pieces]))
            assert np.array_equal(got, np.concatenate(pieces))
        link.cut_after()


def test_a_lost_small_reply_does_not_cost_the_upload(small):
    x = random_bytes(8 * MIB)
    with Proxy(small.address) as link, ow.connect(link.address) as client:
        link.cut_at_reply = 8 * MIB
        assert np.array_equal(
            client.execute("sum", [x.reshape(-1, 512)], {"axis": 0})[0][0], x[::512].sum()
        )
        assert (link.cuts, link.uploaded // MIB) == (1, 8)


def test_a_dead_download_does_not_hold_its_array(small):
    with Proxy(small.address) as link, ow.connect(link.address):
        link.is_half_open = True
        for _ in range(2):
            ow.evaluate(x := ow.ones(40 * MIB, "uint8"))
            link.cut_after(5 * MIB)
            assert np.asarray(x).all()
            del x


@pytest.mark.parametrize("way", ["arrays", "execute"])
def test_an_upload_that_was_given_up_does_not_count_against_the_next(small, way):
    x = random_bytes(40 * MIB)
    with Proxy(small.address) as link, ow.connect(link.address, reconnect=0.2) as client:
        total = {
            "arrays": lambda: ow.asarray(x).max(),
            "execute": lambda: client.execute("max", [x])[0],
        }
        link.is_half_open = link.is_down = True
        link.cut_after(10 * MIB)
        with pytest.raises(ow.Unavailable):
            int(total[way]())
        link.is_down = False
        time.sleep(0.6)  # gRPC waits before it connects again.
        assert int(total[way]()) == 255


def test_evaluate_raises_once_the_lease_has_run_out(small):
    with Proxy(small.address) as link, ow.connect(link.address):
        ow.evaluate(x := ow.ones(2) * 2)
        link.is_down = True
        link.cut()
        time.sleep(4.5)
        link.is_down = False
        with pytest.raises(ow.DataLoss):
            ow.evaluate(x)


def test_a_transfer_outlasts_an_outage_of_seconds(small):
    x = random_bytes(8 * MIB)
    with Proxy(small.address, 0.002, 400) as link, ow.connect(link.address) as client:

        def go_down_once(direction, done, _):
            if done == 6 * MIB and not link.cuts:
                link.is_down = True
                link.cut()
                threading.Timer(2, setattr, [link, "is_down", False]).start()

        assert client.execute("sum", [x], progress=go_down_once) == [x.sum()]
        assert link.cuts == 1


def test_a_client_that_is_uploading_keeps_its_lease(small):
    with Proxy(small.address, 0.05, 40) as link, ow.connect(link.address, timeout=60) as client:
        ow.evaluate(kept := ow.ones(2) * 2)
        batches = [random_bytes(MIB) for _ in range(32)]  # More than two leases' worth.
        with ThreadPoolExecutor(32) as pool:
            sums = [*pool.map(lambda batch: client.execute("sum", [batch])[0], batches)]
        assert sums == [each.sum() for each in batches]
        assert kept.tolist() == [2, 2]


@pytest.mark.parametrize("sign", ["a failed read", "its own end_session"])
def test_evaluate_raises_for_arrays_that_are_known_to_be_lost(small, sign):
    with ow.connect(small.address) as other, ow.connect(small.address) as client:
        ow.evaluate(x := ow.ones(2) * 2, y := ow.ones(2) * 3)
        (other if sign == "a failed read" else client).end_session(client.sessions()[-1].name)
        if sign == "a failed read":
            with pytest.raises(ow.DataLoss):
                y.tolist()
        ow.evaluate(new := ow.ones(2) * 4)
        for _ in range(2):
            with pytest.raises(ow.DataLoss):
                ow.evaluate(x)
        ow.evaluate(new)
        assert new.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("screen", "work", "shown"),
    [
        ("terminal", "arrays", ["upload", "download"]),
        ("terminal", "execute", ["upload", "download"]),
        ("terminal", "load", ["load"]),
        ("terminal", "map", ["upload"]),
        ("notebook", "arrays", ["upload", "download"]),
        ("pipe", "arrays", []),
        ("pipe", "load", []),
    ],
)
def test_a_long_transfer_shows_a_bar(small, monkeypatch, tmp_path, screen, work, shown):
    stderr, x = io.StringIO(), random_bytes(6 * MIB)
    stderr.isatty = lambda: screen == "terminal"
    shell = types.SimpleNamespace(**{"kernel": None} if screen == "notebook" else {})
    save_file({"x": x}, tmp_path / "x")
    with (
        Proxy(small.address, 0, 200) as link,
        ow.connect(link.address) as client,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", stderr)
        patch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
        patch.setattr(progress, "_DELAY_SECONDS", 60)
        WAYS["arrays"](client, random_bytes(6 * MIB))
        assert not stderr.getvalue()
        patch.setattr(progress, "_DELAY_SECONDS", 0)
        graph = ow.capture(lambda n: (n * x).max(), ow.Spec([], "uint8"))
        others = {
            "load": lambda *_: ow.load(tmp_path / "x"),
            "map": lambda *_: [*client.map(graph, [np.uint8(1)])],
        }
        (WAYS | others)[work](client, x)
    lines = [line for line in stderr.getvalue().split("\r") if line.strip()]
    assert [*dict.fromkeys(line.partition(":")[0] for line in lines)] == shown
    assert all("6.00M" in line for line in lines)


def test_no_wait_is_longer_than_windows_allows_or_holds_up_its_ctrl_c(monkeypatch):
    waits, results = [], flows.ResultQueue()

    def get(timeout):
        waits.append(timeout)
        if len(waits) < 3:
            raise flows.Empty
        return "done"

    monkeypatch.setattr(results, "_queue", types.SimpleNamespace(get=get))
    assert results.take(1e8) == "done"
    assert max(waits) < 1


def test_a_lane_keeps_the_socket_that_it_sent_only_until_the_server_answers():
    """On macOS, a socket that only a message refers to can arrive shut."""
    with ow.connect(device="cpu") as client:
        lanes, open_lane = [], client._transport._open_lane

        def spy():
            lanes.append(lane := open_lane())
            os.fstat(lane._theirs.fileno())
            return lane

        client._transport._open_lane = spy
        assert client.execute("abs", [-1]) == [1]
        assert [lane._theirs.fileno() for lane in lanes] == [-1]
