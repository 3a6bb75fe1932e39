"""What a device's worker does with each kind of request."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from google.protobuf.message import Message

from opwire_kernels import cache
from opwire_kernels.device import Array, Device
from opwire_kernels.executor import run_program
from opwire_kernels.interrupts import watching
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
from opwire_protos.v1.session_pb2 import (
    EndSessionRequest,
    EndSessionResponse,
    EvaluateRequest,
    ListSessionsResponse,
    RenewSessionRequest,
    RenewSessionResponse,
)
from opwire_protos.v1.tensor_pb2 import Tensor
from opwire_server.accounts import Accounts
from opwire_server.evaluation import Evaluation
from opwire_server.link import Frame, Kind, WorkerEnd
from opwire_server.outlines import structure_bytes
from opwire_server.programs import program_of_call, program_of_graph
from opwire_server.sessions import Sessions
from opwire_server.settings import WorkerSettings

_FREE_STRUCTURE_BYTES = 64 << 10
_PLAN_BYTES_PER_BYTE = 64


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


def _open_device(name: str, threads: int | None) -> Device:
    if name == "cpu":
        from opwire_kernels.cpu.device import CpuDevice

        return CpuDevice(threads)
    from opwire_kernels.cuda.device import CudaDevice

    return CudaDevice(int(name.removeprefix("cuda:")))


class Runner:
    """Answers OpService's requests on one device."""

    def __init__(self, name: str, settings: WorkerSettings) -> None:
        limits = settings.limits
        cache.SETTINGS.max_disk_bytes = limits.cache_size
        cache.SETTINGS.max_loaded = limits.max_kernels
        self._name, self._device = name, _open_device(name, settings.threads)
        self._accounts = Accounts(name, self._device, limits)
        self._sessions = Sessions(name, settings.lease, limits.max_sessions, self._accounts.meter)
        self.description = self._device.description

    def answer(self, link: WorkerEnd, frame: Frame) -> None:
        if not frame.kind.is_work:
            link.send(Frame(Kind.RESULT, self._manage(link, frame).SerializeToString()))
            return
        with self._accounts.working_for(frame.caller.user), watching(link.raise_if_cancelled):
            kind = ExecuteRequest if frame.kind is Kind.EXECUTE else RunRequest
            with self._room_to_plan(kind, frame):
                if kind is ExecuteRequest:
                    self._execute(link, parse(ExecuteRequest, frame.message))
                elif (request := parse(RunRequest, frame.message)).HasField("evaluate"):
                    self._evaluate(link, frame, request.evaluate)
                else:
                    self._run(link, request)

    def _room_to_plan(self, kind: Any, frame: Frame) -> AbstractContextManager[None]:
        """Nodes, attributes and plans are Python objects, which no allocator of ours sees."""
        if len(frame.message) <= _FREE_STRUCTURE_BYTES:
            return nullcontext()
        size = max(structure_bytes(kind, frame.message) - _FREE_STRUCTURE_BYTES, 0)
        meter = self._accounts.host_meter(frame.caller.user)
        return meter.holding(size * _PLAN_BYTES_PER_BYTE, "planning the request")

    def _manage(self, link: WorkerEnd, frame: Frame) -> Message:
        user = None if frame.kind in (Kind.LIST_ALL, Kind.END_ANY) else frame.caller.user
        if frame.kind is Kind.RENEW:
            request = parse(RenewSessionRequest, frame.message)
            self._sessions.renew(link, frame, request.session, request.end)
            return RenewSessionResponse(lease_seconds=self._sessions.lease)
        if frame.kind in (Kind.LIST_OWN, Kind.LIST_ALL):
            return ListSessionsResponse(sessions=self._sessions.listed(user))
        name = parse(EndSessionRequest, frame.message).name
        return EndSessionResponse(session=self._sessions.end_named(name, user))

    def out_of_memory(self, error: MemoryError) -> Error:
        return self._device.out_of_memory(error)

    def is_broken(self) -> bool:
        return self._device.is_broken()

    def tidy(self) -> dict[str, int]:
        self._sessions.end_expired()
        memory = self._accounts.worker
        return {
            **self._sessions.usage(),
            "cached_plans": len(PLANS),
            "memory_used_bytes": memory.used,
            "memory_limit_bytes": memory.limit,
            "compiles": cache.SETTINGS.compiles,
        }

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
        outputs = run_program(self._device, program, arrays)
        return [self._device.download(each) for each in outputs]

    def _evaluate(self, link: WorkerEnd, frame: Frame, request: EvaluateRequest) -> None:
        device = self._device
        with self._sessions.visit(link, frame, request.session) as session:
            evaluation = Evaluation(request)
            uploads = self._receive(link, _read_tensors(request.tensors))
            evaluation.run_once(device, session, uploads, frame.caller)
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
