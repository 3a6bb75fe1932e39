"""Calling a server with no opwire client."""

import contextlib
import os
import threading

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from opwire_protos.tensors import encode_tensors
from opwire_protos.v1.op_service_pb2 import ExecuteRequest, RunRequest
from opwire_protos.v1.op_service_pb2_grpc import OpServiceStub
from opwire_protos.v1.session_pb2 import EvaluateRequest, RenewSessionRequest
from opwire_protos.v1.tensor_pb2 import Tensor

F32 = "DATA_TYPE_FLOAT32"


def open_channel(address, *options):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def chunked(op, *shapes):
    inputs = [Tensor(dtype=F32, shape=shape, chunked=True) for shape in shapes]
    return RunRequest(execute=ExecuteRequest(op=op, inputs=inputs))


def refusal(call):
    """The code, reason, node and message with which `call` fails."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    trailers = dict(caught.value.trailing_metadata())
    status = status_pb2.Status.FromString(trailers["grpc-status-details-bin"])
    assert (status.code, status.message) == (caught.value.code().value[0], caught.value.details())
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert info.domain == "opwire"
    return caught.value.code(), info.reason, info.metadata.get("node"), status.message


@contextlib.contextmanager
def stalled_upload(ops, *requests, token=None):
    """A stream that sends these, and then neither sends nor reads."""
    released = threading.Event()

    def messages():
        yield from requests
        released.wait(60)

    call = ops.Run(messages(), timeout=60, metadata=bearer(token))
    try:
        yield call
    finally:
        call.cancel()
        released.set()


class RawSession:
    def __init__(self, channel, token=None):
        self.ref = {"id": os.urandom(16), "device": "cpu"}
        self._stub, self._metadata = OpServiceStub(channel), bearer(token)

    def evaluate(self, *arrays, timeout=60, **fields):
        request = EvaluateRequest(**{"session": self.ref, **fields})
        encode_tensors(arrays, request.tensors)
        [reply] = self._stub.Run(iter([RunRequest(evaluate=request)]), timeout, self._metadata)
        return reply.evaluated

    def release(self, *handles, end=False):
        request = RenewSessionRequest(session={**self.ref, "release": handles}, end=end)
        return self._stub.RenewSession(request, 60, self._metadata)
