"""What a worker does with each kind of request."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from opwire_kernels.device import Device
from opwire_kernels.executor import run_graph
from opwire_ops.binding import bind_symbols
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import CannotInfer, InvalidArgument, ResourceExhausted
from opwire_ops.graph import Graph, graph_of_call
from opwire_ops.op import find_op
from opwire_protos import tensors
from opwire_protos.errors import parse
from opwire_protos.graphs import decode_attrs, decode_graph
from opwire_protos.specs import decode_optional_spec, encode_inference
from opwire_protos.tensors import MAX_MESSAGE_BYTES, Announced
from opwire_protos.v1.op_service_pb2 import (
    ExecuteRequest,
    ExecuteResponse,
    GraphRequest,
    RunRequest,
    RunResponse,
)
from opwire_protos.v1.shape_service_pb2 import InferShapesRequest
from opwire_server.link import Frame, Kind, WorkerEnd
from opwire_shapes import infer_graph


def answer_inference(link: WorkerEnd, frame: Frame) -> None:
    request = parse(InferShapesRequest, frame.message)
    with find_op(request.op).blamed():
        inputs = [*map(decode_optional_spec, request.inputs)]
        attrs = decode_attrs(request.attributes)
    inference = infer_graph(graph_of_call(request.op, inputs, attrs))
    link.send(Frame(Kind.RESULT, encode_inference(inference).SerializeToString()))


def _read_call(request: ExecuteRequest) -> tuple[Graph, list[Announced]]:
    op = find_op(request.op)
    with op.blamed():
        inputs = [
            tensor and tensors.decode_tensor(tensor, f"input {declared.name}")
            for declared, tensor in zip(op.signature.inputs, op.bind_inputs(request.inputs))
        ]
        attrs = decode_attrs(request.attributes)
    specs = [each.spec if each else None for each in inputs]
    return graph_of_call(op.name, specs, attrs, request.outputs), [each for each in inputs if each]


def _read_graph(request: GraphRequest) -> tuple[Graph, list[Announced]]:
    inputs = [tensors.decode_tensor(each, f"input {n}") for n, each in enumerate(request.inputs)]
    if None in inputs:
        raise InvalidArgument(f"input {inputs.index(None)} is an empty message.", "BAD_TENSOR")
    graph, present = decode_graph(request.graph), [each for each in inputs if each]
    bind_symbols(graph, [each.spec for each in present])
    return graph, present


class Runner:
    """Answers Execute and Run on one device."""

    def __init__(self, name: str, device: Device) -> None:
        self._name, self._device = name, device

    def __call__(self, link: WorkerEnd, frame: Frame) -> None:
        self._device.enter_thread()
        if frame.kind is Kind.EXECUTE:
            self._execute(link, parse(ExecuteRequest, frame.message))
        else:
            self._run(link, parse(RunRequest, frame.message))

    def _execute(self, link: WorkerEnd, request: ExecuteRequest) -> None:
        graph, inputs = _read_call(request)
        if any(each.data is None for each in inputs):
            raise InvalidArgument("Execute takes no chunked tensors. Use Run.", "BAD_TENSOR")
        outputs = self._compute(link, graph, inputs)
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
        is_call = request.HasField("execute")
        graph, inputs = _read_call(request.execute) if is_call else _read_graph(request.graph)
        if not is_call or any(each.data is None for each in inputs):
            with suppress(CannotInfer):  # Refuse a mistake before the upload and the work.
                infer_graph(graph)
        response = RunResponse()
        response.result.device = self._name
        outputs = self._compute(link, graph, inputs)
        payload = tensors.encode_tensors(outputs, response.result.outputs)
        message = response.SerializeToString()
        link.send(Frame(Kind.RESULT, message, tensors.payload_size(payload)), *payload)

    def _compute(
        self, link: WorkerEnd, graph: Graph, inputs: Sequence[Announced]
    ) -> list[HostArray]:
        device = self._device
        arrays = [device.upload(each) for each in self._receive(link, inputs)]
        outputs = run_graph(device, graph, arrays, link.raise_if_cancelled)
        return [device.download(each) for each in outputs]

    def _receive(self, link: WorkerEnd, inputs: Sequence[Announced]) -> list[HostArray]:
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
        return arrays
