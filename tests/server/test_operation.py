"""Settings, metrics, logs and the version handshake."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import opwire as ow
from opwire_kernels.cpu import machine
from opwire_ops.units import parse_bytes
from opwire_protos.v1.op_service_pb2 import ExecuteRequest, GetStatusRequest, GetStatusResponse
from opwire_protos.v1.op_service_pb2_grpc import OpServiceStub
from opwire_server.config.flags import variable_of
from opwire_server.config.options import declare_flags
from support.cases import ROOT
from support.devices import JOB_FUNCTIONS
from support.servers import TOKEN_LINES, get_page, metrics, opwire, serving, wait_until, worker
from support.wire import open_channel, refusal

FLAGS = sorted(declare_flags().parse([], ()))
HOSTILE = 'x\n2026-01-01T00:00:00Z error forged" user=root \x1b[2J\u2028%s{0}'


@pytest.mark.parametrize("flag", FLAGS)
def test_every_flag_is_a_variable_and_is_documented(flag, monkeypatch):
    examples = {
        "--services": "op",
        "--log-level": "error",
        "--log-format": "json",
        "--insecure": "1",
        "--ray": "auto",
    }
    value = "[::1]:7" if "listen" in flag else examples.get(flag, "7")
    value += "MiB" * bool(re.search("memory|size|buffered", flag))
    default = declare_flags().parse([], ())[flag]
    by_flag = declare_flags().parse([flag] if flag == "--insecure" else [flag, value])[flag]
    monkeypatch.setenv(variable_of(flag), value)
    assert declare_flags().parse([])[flag] == by_flag != default
    assert f"| `{flag}`" in "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))


def test_a_flag_beats_its_variable_and_a_bad_variable_is_named():
    env = {"OPWIRE_SERVICES": "op", "OPWIRE_MEMORY_LIMIT": "1GB", "OPWIRE_TOKEN_FILE": ""}
    env |= {"OPWIRE_DEVICES": "cpu", "OPWIRE_MAX_QUEUED": "5"}
    with serving("--max-queued=0", env=env) as server, ow.connect(server.address) as client:
        status = client.status()
        assert [(w.name, w.memory_limit_bytes) for w in status.workers] == [("cpu", 10**9)]
        assert status.limits["--max-queued"] == "0"
    result = opwire("serve", env={**os.environ, "OPWIRE_MEMORY_LIMIT": "8 gigs"})
    assert result.returncode == 2
    assert "OPWIRE_MEMORY_LIMIT: '8 gigs' is not a size" in result.stderr


def test_sizes():
    texts = ["8GiB", "8gib", "8 Gi", "8g", "8192MiB", "8589934592", " 8589934592B "]
    assert {*map(parse_bytes, texts)} == {8 << 30}
    assert [*map(parse_bytes, ["1.5KiB", "2kB", "2 MB"])] == [1536, 2000, 2_000_000]
    for text in ("", "-1", "1,5GiB", "1e9", "GiB", "8iB", "inf"):
        with pytest.raises(ow.InvalidArgument, match="not a size"):
            parse_bytes(text)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 2 << 30}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 2 << 30, "memory.max": 3 << 30}),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 2 << 30}),
        ("4:memory:/outside/the/container", {"memory/memory.limit_in_bytes": 2 << 30}),
    ],
)
def test_the_default_limit_comes_from_the_tightest_cgroup(tmp_path, monkeypatch, membership, files):
    for name, contents in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    assert machine.spare_memory() == 1280 << 20


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    flags = ("--devices=cpu", "--metrics-listen=127.0.0.1:0", "--log-level=debug")
    with serving(*flags, "--cache-dir", folder, log=folder / "log") as server:
        yield server


def test_metrics(watched):
    with ow.connect(watched.address) as client:
        before = metrics(watched.monitor)
        ow.evaluate(x := ow.exp(ow.asarray(np.zeros(1 << 18))))
        with pytest.raises(ow.InvalidArgument):
            client.run(ow.Graph({}, [ow.Node("secret_name", [], {}, ["y"])], ["y"]), [])
        wait_until(lambda: worker(client).resident_bytes == 2 << 20)
        after = metrics(watched.monitor)
        del x
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert {
        'opwire_requests_total{code="OK",method="Run",reason=""}': 1,
        'opwire_requests_total{code="INVALID_ARGUMENT",method="Run",reason="UNKNOWN_OP"}': 1,
        'opwire_request_seconds_count{method="Run"}': 2,
        'opwire_worker_compiles_total{worker="cpu"}': 1 + JOB_FUNCTIONS,
        'opwire_worker_restarts_total{worker="cpu"}': 0,
        'opwire_worker_queued_requests{worker="cpu"}': 0,
        'opwire_worker_resident_bytes{worker="cpu"}': 2 << 20,
    }.items() <= grown.items()
    assert after['opwire_worker_memory_used_bytes{worker="cpu"}'] >= 2 << 20

    page, guide = (
        get_page(watched.monitor, "/metrics")[1],
        (ROOT / "docs/monitoring.md").read_text(),
    )
    assert "secret_name" not in page
    names = [family.name for family in text_string_to_metric_families(page)]
    assert [name for name in names if name.startswith("opwire") and name not in guide] == []


def test_the_http_port_outlasts_junk_and_idle_connections(watched):
    host, _, port = watched.monitor.partition(":")
    with ExitStack() as stack:
        for junk in [b"\r\n\r\n", b"\x16\x03" * 20_000, b"GET", *[b""] * 80]:
            stack.enter_context(socket.create_connection((host, port))).sendall(junk)
        assert get_page(watched.monitor, "/other")[0] == 404
        probe = [sys.executable, "-m", "opwire_server.probe"]
        for address, status in ((f"0.0.0.0:{port}", 0), (watched.address, 1)):
            env = {**os.environ, "OPWIRE_METRICS_LISTEN": address}
            assert subprocess.run(probe, env=env, capture_output=True).returncode == status
    assert not watched.entries(level="error")


def fail_in_a_hostile_node(client):
    graph = ow.Graph(
        {"x": ow.Spec([3], "float32")}, [ow.Node("swiglu", ["x"], {}, ["y"], HOSTILE)], ["y"]
    )
    with pytest.raises(ow.ShapeError) as caught:
        client.run(graph, [np.ones(3, "float32")])
    return caught.value


def test_an_errors_request_id_finds_its_line_in_the_log(watched):
    with ow.connect(watched.address) as client:
        error = fail_in_a_hostile_node(client)
    [entry] = wait_until(lambda: watched.entries(request_id=error.request_id))
    assert (entry["error"], entry["reason"], entry["worker"]) == (str(error), "BAD_SHAPE", "cpu")

    with open_channel(watched.address) as channel:
        for given in ("trace-77", "not an id"):
            stub, metadata = OpServiceStub(channel), [("x-request-id", given)]
            stub.GetStatus(GetStatusRequest(), 10, metadata)
            refusal(lambda s=stub, m=metadata: s.Execute(ExecuteRequest(op="last"), 10, m))
    wait_until(lambda: watched.log.read_text().count("'last'") == 2)
    assert [each["code"] for each in watched.entries(request_id="trace-77-1")] == [
        "OK",
        "INVALID_ARGUMENT",
    ]
    assert "not an id" not in watched.log.read_text()


def test_an_error_in_place_of_an_array_is_logged_too(watched):
    with ow.connect(watched.address), pytest.raises(ow.ResourceExhausted) as caught:
        ow.evaluate(ow.zeros(2**50))
    [entry] = wait_until(lambda: watched.entries(request_id=caught.value.request_id))
    assert (entry["code"], entry["reason"]) == ("RESOURCE_EXHAUSTED", "OUT_OF_MEMORY")


def test_settings_that_do_nothing_are_warned_of(tmp_path):
    (tmp_path / "tokens").write_text(TOKEN_LINES)
    flags = ("--token-file", tmp_path / "tokens", "--admins=Bob", "--memory-limit=999TiB")
    env = {"OPWIRE_MAX_QUEUE": "1", "OPWIRE_TOKEN": "x", "OPWIRE_PORT_50051_TCP": "x"}
    with serving(*flags, "--devices=cpu", "--services=op", env=env, log=tmp_path / "log") as server:
        pass
    subjects = [
        e.get("nearest") or e.get("user") or e["flag"] for e in server.entries(level="warning")
    ]
    assert subjects == ["OPWIRE_MAX_QUEUED", "Bob", "--memory-limit"]


def test_users_text_stays_in_its_field_in_the_text_log(capfd):
    with serving("--devices=cpu", "--services=op") as server, ow.connect(server.address) as client:
        error = fail_in_a_hostile_node(client)
    lines = capfd.readouterr().err.splitlines()
    assert all(line.isascii() and line.isprintable() for line in lines)
    [line] = [line for line in lines if "forged" in line]
    assert json.loads(re.search(r' error=(".*") seconds=', line)[1]) == str(error)


def test_the_server_refuses_a_client_that_needs_a_newer_one(watched):
    request = GetStatusRequest(protocols={"oldest": 99, "newest": 99}, client_version="9.0")
    with open_channel(watched.address) as channel:
        _, reason, _, message = refusal(lambda: OpServiceStub(channel).GetStatus(request))
        assert OpServiceStub(channel).GetStatus(GetStatusRequest()).protocols.oldest == 2
    assert (reason, message.endswith("Upgrade the server.")) == ("VERSION_MISMATCH", True)


def test_the_client_says_which_side_is_too_old():
    status = GetStatusResponse(version="0.0.9", device="cpu", protocols={"oldest": 1, "newest": 2})
    handler = grpc.unary_unary_rpc_method_handler(lambda *_: status.SerializeToString())
    mock = grpc.server(ThreadPoolExecutor(1))
    mock.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("opwire.v1.OpService", {"GetStatus": handler})]
    )
    address = f"127.0.0.1:{mock.add_insecure_port('127.0.0.1:0')}"
    mock.start()
    try:
        with pytest.raises(ow.Unavailable, match=r"'0\.0\.9'\. Upgrade the server"):
            ow.connect(address)
        status.protocols.oldest = status.protocols.newest = 99
        with pytest.raises(ow.Unavailable, match="Upgrade the client"):
            ow.connect(address)
    finally:
        mock.stop(0).wait()
