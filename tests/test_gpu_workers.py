"""Finding GPUs and routing to them, in a real server whose driver is a mock that reports two."""

import os
from contextlib import ExitStack

import numpy as np
import pytest

import opwire as ow
from opwire_protos.tensors import encode_tensors
from opwire_protos.v1.op_service_pb2 import ExecuteRequest
from opwire_protos.v1.op_service_pb2_grpc import OpServiceStub
from support.servers import opwire, serving, wait_until, worker
from support.wire import open_channel


def test_each_gpu_gets_a_worker_and_requests_go_where_they_ask(two_gpus):
    with (
        serving(env=two_gpus) as server,
        open_channel(server.address) as channel,
    ):
        places = {"": "cuda:0", "cuda": "cuda:0", "cuda:1": "cuda:1", "cpu": "cpu"}
        for device, place in places.items():
            request = ExecuteRequest(op="negative", device=device)
            encode_tensors([np.int8([3])], request.inputs)
            response = OpServiceStub(channel).Execute(request)
            assert (response.device, response.outputs[0].data) == (place, b"\xfd")
        with pytest.raises(ow.InvalidArgument, match=r"no cuda:2\. Use cpu or cuda:0 or cuda:1"):
            ow.connect(server.address, device="cuda:2")


def test_a_gpu_that_fails_to_start_is_never_replaced_by_the_cpu(two_gpus):
    env = {**two_gpus, "BROKEN_GPUS": "01"}
    with serving(env=env) as server, pytest.raises(ow.InvalidArgument, match="fell off the bus"):
        ow.connect(server.address, device="cuda")
    result = opwire("serve", "--listen=127.0.0.1:0", "--devices=cuda", env={**os.environ, **env})
    assert result.returncode == 1
    assert "the cuda:0 worker failed to start: it fell off the bus" in result.stderr


def test_arrays_move_between_devices(two_gpus):
    with serving(env=two_gpus) as server, ow.connect(server.address, device="cuda") as client:
        x = ow.asarray(np.float32([1, 2])) * 2
        y, z = x.to_device("cuda:1"), ow.asarray(np.float32([3, 4]), device="cpu")
        devices = [each.device for each in (x, x.to_device("cuda"), y + 1, z, ow.ones_like(z))]
        assert devices == ["cuda:0", "cuda:0", "cuda:1", "cpu", "cpu"]
        made = ow.ones_like(z, device="cuda:1"), ow.zeros_like([1], device="cpu")
        assert [(each.device, each.tolist()) for each in made] == [("cuda:1", [1, 1]), ("cpu", [0])]
        with pytest.raises(ow.InvalidArgument, match=r"on cuda:0 and on cuda:1\. Move one"):
            x + y
        with pytest.raises(ow.InvalidArgument, match="no cuda:2"):
            x.to_device("cuda:2")
        gradient = ow.grad(lambda x: (x.to_device("cpu") * z).sum())(x)
        assert gradient.device == "cuda:0"
        assert [each.tolist() for each in ow.fetch([gradient, y, z])] == [[3, 4], [2, 4], [3, 4]]
        # Usage comes with heartbeats, and one from before the gradient shows a tie.
        wait_until(lambda: [worker(client, f"cuda:{i}").resident_bytes for i in (0, 1)] == [16, 8])
        with ow.connect(server.address, device="cuda"):
            assert ow.zeros(1).device == "cuda:1"


def test_clients_that_connect_together_are_spread_out(two_gpus):
    with serving("--services=op", env=two_gpus) as server, ExitStack() as stack:
        clients = [stack.enter_context(ow.connect(server.address)) for _ in range(4)]
        assert [ow.zeros(1, device=each).device for each in clients] == ["cuda:0", "cuda:1"] * 2


def test_a_sticky_error_costs_one_gpus_arrays_and_no_others(two_gpus, tmp_path):
    with serving(env=two_gpus) as server, ow.connect(server.address) as client:
        lost, *kept = (ow.asarray(np.float32([1]), device=d) for d in ("cuda:0", "cuda:1", "cpu"))
        ow.evaluate(lost, *kept)
        (tmp_path / "fault-0").touch()
        for _ in range(2):
            with pytest.raises(ow.DataLoss):
                (lost * 2).tolist()
        assert [each.tolist() for each in kept] == [[1], [1]]
        assert (ow.asarray(np.float32([1]), device="cuda:0") * 2).tolist() == [2]
        assert [each.restarts for each in client.status().workers] == [0, 1, 0, 0]
