"""Sessions, as someone with only the .proto files would use them."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import opwire as ow
from opwire_protos.graphs import encode_graph
from opwire_protos.tensors import encode_tensors
from opwire_protos.v1.op_service_pb2 import RunRequest
from opwire_protos.v1.op_service_pb2_grpc import OpServiceStub
from opwire_protos.v1.session_pb2 import EvaluateRequest, RenewSessionRequest


class RawSession:
    def __init__(self, channel):
        self._stub, self.ref = OpServiceStub(channel), {"id": os.urandom(16), "device": "cpu"}

    def evaluate(self, *arrays, **fields):
        request = EvaluateRequest(**{"session": self.ref, **fields})
        encode_tensors(arrays, request.tensors)
        [reply] = self._stub.Run(iter([RunRequest(evaluate=request)]), timeout=60)
        return reply.evaluated

    def release(self, *handles):
        return self._stub.RenewSession(
            RenewSessionRequest(session={**self.ref, "release": handles})
        )


@pytest.fixture
def raw(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        session = RawSession(channel)
        yield session
        session._stub.RenewSession(RenewSessionRequest(session=session.ref, end=True))


NEGATE = encode_graph(ow.capture(ow.negative, ow.Spec([], "int8"))).SerializeToString()
STEP = {
    "request_id": 1,
    "tensor_handles": [2],
    "calls": [{"graph": NEGATE, "inputs": [2], "outputs": [3]}],
    "keep": [3],
    "fetch": [3],
}


def test_a_request_that_is_sent_again_runs_once(raw):
    # The copies carry other data, which shows that they were not run.
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda n: raw.evaluate(np.array(n, "int8"), **STEP), range(1, 9))
        assert len({reply.fetched[0].data for reply in replies}) == 1
    assert raw.release(1).lease_seconds == 300
    with pytest.raises(grpc.RpcError, match="was released"):
        raw.evaluate(np.array(1, "int8"), **STEP)
    assert [each.failure.reason for each in raw.evaluate(fetch=[3, 2]).outcomes] == [
        "",
        "ARRAY_LOST",
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"request_id": 0}, "non-zero, and all differ"),
        ({"request_id": 2}, "non-zero, and all differ"),
        ({"tensor_handles": []}, "one handle"),
        ({"keep": [9]}, "keep must list new handles"),
        ({"fetch": [2]}, "must also be in keep"),
        ({"calls": [{"graph": NEGATE, "inputs": [2, 2], "outputs": [3]}]}, "needs a handle"),
        ({"calls": [{"graph": b"\xff"}]}, "not a valid opwire.v1.Graph"),
        ({"session": {"id": b"short", "device": "cpu"}}, "16 to 64"),
        ({"session": {"id": bytes(16)}}, "must name one worker"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_session_requests(raw, fields, words):
    with pytest.raises(grpc.RpcError, match=words) as caught:
        raw.evaluate(np.array(1, "int8"), **{**STEP, **fields})
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
