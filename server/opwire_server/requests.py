"""What a device's worker does with each kind of request."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opwire_kernels.device import Array, Device
from opwire_kernels.executor import run_program
from opwire_kernels.planner import PLANS, Program
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import Error, InvalidArgument, ResourceExhausted
from opwire_ops.op import find_op
from opwire_protos import tensors
from opwire_protos.errors import parse
from opwire_protos.graphs import decode_attrs
from opwire_protos.sessions import encode_failure
from opwire_protos.tensors import MAX_MESSAGE_BYTES, Announced
from opwire_protos.v1.op_service_pb2 import (
    ExecuteRequest,
    ExecuteResponse,
    RunRequest,
    RunResponse,
)
from opwire_protos.v1.session_pb2 import EvaluateRequest, RenewSessionRequest, RenewSessionResponse
from opwire_protos.v1.tensor_pb2 import Tensor
from opwire_server.evaluation import Evaluation
from opwire_server.link import Frame, Kind, WorkerEnd
from opwire_server.programs import program_of_call, program_of_graph
from opwire_server.sessions import Sessions


def _read_call(request: ExecuteRequest) -> tuple[Program, list[Announced]]:
    op = find_op(request.op)
    with op.blamed():
        given = op.bind_inputs(request.inputs)
        inputs = [
            tensor and tensors.decode_tensor(tensor, f"input {declared.name}")
            for declared, tensor in zip(op.signature.inputs_for(len(given)), given)
        ]
        attrs = decode_attrs(request.attributes)
    specs = tuple(each.spec if each else None for each in inputs)
    return program_of_call(op.name, specs, attrs, request.outputs), [*filter(None, inputs)]


def _read_tensors(messages: Iterable[Tensor]) -> list[Announced]:
    inputs = [tensors.decode_tensor(each, f"input {n}") for n, each in enumerate(messages)]
    if None in inputs:
        raise InvalidArgument(f"input {inputs.index(None)} is an empty message.", "BAD_TENSOR")
    return [*filter(None, inputs)]


def _reply(link: WorkerEnd, response: RunResponse, into: Any, arrays: Iterable[HostArray]) -> None:
    payload = tensors.encode_tensors(arrays, into)
    message = response.SerializeToString()
    link.send(Frame(Kind.RESULT, message, tensors.payload_size(payload)), *payload)


class Runner:
    """Answers Execute, Run and RenewSession on one device."""

    def __init__(self, name: str, device: Device, lease: float) -> None:
        self._name, self._device, self._sessions = name, device, Sessions(lease)

    def __call__(self, link: WorkerEnd, frame: Frame) -> None:
        self._device.enter_thread()
        if frame.kind is Kind.EXECUTE:
            self._execute(link, parse(ExecuteRequest, frame.message))
        elif frame.kind is Kind.RENEW:
            self._renew(link, parse(RenewSessionRequest, frame.message))
        elif (request := parse(RunRequest, frame.message)).HasField("evaluate"):
            self._evaluate(link, request.evaluate)
        else:
            self._run(link, request)

    def tidy(self) -> dict[str, int]:
        """End the sessions that have expired, and say what the worker holds."""
        self._sessions.end_expired()
        return {**self._sessions.usage(), "cached_plans": len(PLANS)}

    def _execute(self, link: WorkerEnd, request: ExecuteRequest) -> None:
        program, inputs = _read_call(request)
        if any(each.data is None for each in inputs):
            raise InvalidArgument("Execute takes no chunked tensors. Use Run.", "BAD_TENSOR")
        outputs = self._compute(link, program, inputs)
        if (size := sum(each.nbytes for each in outputs)) > MAX_MESSAGE_BYTES:
            raise ResourceExhausted(
                f"{request.op}: the outputs take {size} bytes, and Execute returns at most "
                f"{MAX_MESSAGE_BYTES}. Use Run, which sends them in chunks.",
                "RESPONSE_TOO_LARGE",
            )
        response = ExecuteResponse(device=self._name)
        tensors.encode_tensors(outputs, response.outputs, MAX_MESSAGE_BYTES)
        link.send(Frame(Kind.RESULT, response.SerializeToString()))

    def _run(self, link: WorkerEnd, request: RunRequest) -> None:
        if request.HasField("execute"):
            program, inputs = _read_call(request.execute)
        else:
            inputs = _read_tensors(request.graph.inputs)
            program = program_of_graph(request.graph.graph.SerializeToString(deterministic=True))
        response = RunResponse()
        response.result.device = self._name
        _reply(link, response, response.result.outputs, self._compute(link, program, inputs))

    def _compute(
        self, link: WorkerEnd, program: Program, inputs: Sequence[Announced]
    ) -> list[HostArray]:
        if any(each.data is None for each in inputs):
            program.first_segment([each.spec for each in inputs])  # Refuse before the upload.
        arrays = self._receive(link, inputs)
        outputs = run_program(self._device, program, arrays, link.raise_if_cancelled)
        return [self._device.download(each) for each in outputs]

    def _evaluate(self, link: WorkerEnd, request: EvaluateRequest) -> None:
        device = self._device
        with self._sessions.visit(request.session.id, request.session.release) as session:
            evaluation = Evaluation(request)
            evaluation.run_once(
                device, session, self._receive(link, _read_tensors(request.tensors))
            )
            held = {handle: session.find(handle) for handle in (*request.keep, *request.fetch)}
            response = RunResponse()
            response.evaluated.lease_seconds = self._sessions.lease
            for handle, each in held.items():
                if isinstance(each, Error):
                    response.evaluated.outcomes.add(handle=handle, failure=encode_failure(each))
                else:
                    response.evaluated.outcomes.add(handle=handle, shape=each.shape)
            wanted = (held[handle] for handle in request.fetch)
            fetched = [device.download(each) for each in wanted if not isinstance(each, Error)]
            _reply(link, response, response.evaluated.fetched, fetched)

    def _renew(self, link: WorkerEnd, request: RenewSessionRequest) -> None:
        with self._sessions.visit(request.session.id, request.session.release):
            if request.end:
                self._sessions.end(request.session.id)
        response = RenewSessionResponse(lease_seconds=self._sessions.lease)
        link.send(Frame(Kind.RESULT, response.SerializeToString()))

    def _receive(self, link: WorkerEnd, inputs: Sequence[Announced]) -> list[Array]:
        self._device.check_room([sum(each.spec.nbytes for each in inputs)], "uint8")
        payload: list[memoryview] = []
        arrays = [tensors.make_array(each, payload, self._device.host_buffer) for each in inputs]
        if payload:
            link.send(Frame(Kind.SEND, payload_size=tensors.payload_size(payload)))
            for view in payload:
                link.receive_into(view)
        for array in arrays:
            # Kernels count with a bool's byte, so it must be exactly 0 or 1.
            if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
                array[...] = array.view(np.uint8) != 0
        return [*map(self._device.upload, arrays)]
