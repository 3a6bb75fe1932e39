"""A loaded model apart from any worker: its interface, and the graph that serves some inputs."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from opwire._client import calls, shape_calls
from opwire._client.connection import Connection
from opwire._client.feeds import bound_sizes, meets_assumptions, spec_at
from opwire._client.residence import Invocation, Setup
from opwire._host import paddle_file
from opwire._host.files import bad_file
from opwire._host.onnx_file import opened
from opwire._host.weights import StoredTensor
from opwire._transport.flows import Flow
from opwire_ops.declaration.op import OPS
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import CannotInfer, InvalidArgument
from opwire_ops.graph import Graph
from opwire_ops.lowered_model import Executable, LoweredModel
from opwire_ops.spec import Spec
from opwire_protos.graphs import serialize_graph
from opwire_protos.models import decode_lowered, encode_actual_inputs
from opwire_protos.v1.shape_service_pb2 import LowerModelRequest, LowerModelResponse

T = TypeVar("T")

_MAX_SELECTIONS, _MAX_SPECIALIZED = 1024, 32


@dataclass(frozen=True)
class Selection:
    """How to run a model on inputs of some shapes.

    Attributes:
        arguments: The names of the inputs that the graph takes, or `SEED`.
        outputs: Their Specs, with symbols where the data decides a size.
        weight: The number of the graph's nodes.
    """

    invocation: Invocation
    arguments: Sequence[str]
    outputs: Sequence[Spec]
    weight: int


@dataclass(frozen=True)
class _Variant:
    """A lowering, with its graphs serialized."""

    model: LoweredModel
    setup: Setup | None = None
    graph: bytes = b""

    def selection(self, binding: Mapping[str, int]) -> Selection | None:
        executable = self.model.executable
        if not (executable and self.setup and all(n in binding for n in executable.numbers)):
            return None
        numbers = (*map(binding.__getitem__, executable.numbers),)
        outputs = [spec_at(spec, binding) for _, spec in self.model.outputs]
        invocation = Invocation(self.setup, self.graph, numbers, len(outputs))
        return Selection(invocation, executable.arguments, outputs, len(executable.graph.nodes) + 1)


def _remember(cache: dict[Hashable, T], key: Hashable, value: T, limit: int) -> T:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
    return value


class ModelSource:
    """One graph serves all sizes. Where that cannot be, this asks for one for the actual inputs."""

    general: _Variant

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._selections: dict[Hashable, Selection] = {}
        self._specialized: dict[Hashable, _Variant] = {}

    def lower(self, specs: Mapping[str, Spec], values: Mapping[str, HostArray]) -> Flow[_Variant]:
        """The model for inputs of these shapes and contents."""
        raise NotImplementedError

    def select(
        self, specs: Mapping[str, Spec], value_of: Callable[[str], HostArray]
    ) -> Flow[Selection]:
        """Raises if the inputs break the model's constraints."""
        key = (*specs, *[(spec.dims, spec.dtype) for spec in specs.values()])
        if found := self._selections.get(key):
            return found
        model = self.general.model
        binding = bound_sizes(model, specs)
        is_general = binding is not None and meets_assumptions(model.constraints, binding)
        if is_general and len(specs) == len(model.inputs):
            found = self.general.selection(binding or {})
        values = {name: value_of(name) for name in model.needed_values}
        while not found:
            exact = (key, *[(name, array.tobytes()) for name, array in values.items()])
            if not (variant := self._specialized.get(exact)):
                variant = yield from self.lower(specs, values)
                _remember(self._specialized, exact, variant, _MAX_SPECIALIZED)
            found, count = variant.selection({}), len(values)
            values |= {name: value_of(name) for name in variant.model.needed_values}
            if not found and len(values) == count:
                raise CannotInfer("the server gave no graph for these inputs.")
        return found if values else _remember(self._selections, key, found, _MAX_SELECTIONS)


class _FileSource(ModelSource):
    def __init__(
        self,
        connection: Connection,
        request: LowerModelRequest,
        weights: Callable[[], Mapping[str, StoredTensor]],
    ) -> None:
        super().__init__(connection)
        self._request, self._weights = request, functools.cache(weights)
        self._setups = weakref.WeakValueDictionary[Hashable, Setup]()

    def lower(self, specs: Mapping[str, Spec], values: Mapping[str, HostArray]) -> Flow[_Variant]:
        request = LowerModelRequest()
        request.CopyFrom(self._request)
        encode_actual_inputs(request, specs, values)
        reply = yield from self._connection._transport.unary("ShapeService/LowerModel", request)
        model = decode_lowered(LowerModelResponse.FromString(reply))
        if not (executable := model.executable):
            return _Variant(model)
        return _Variant(model, self._setup(executable), serialize_graph(executable.graph))

    def _setup(self, executable: Executable) -> Setup:
        """Graphs for different inputs mostly have one setup, and then share its results."""
        graph, weights = executable.setup, {}
        for key, spec in zip(executable.weights, graph.inputs.values()):
            if not (tensor := self._weights().get(key)) or tensor.spec != spec:
                found = f"is {tensor.spec}" if tensor else "is missing"
                raise bad_file(
                    f"the weights do not fit the model: one must be {spec}, but {found}."
                )
            tensor.check()
            weights[key] = tensor
        serialized = serialize_graph(graph) if graph.outputs else b""
        setup = Setup(weights, executable.constants, serialized, len(graph.outputs))
        contents = (serialized, *weights, *(each.tobytes() for each in executable.constants))
        return self._setups.setdefault(contents, setup)


class _GraphSource(ModelSource):
    def __init__(self, connection: Connection, graph: Graph) -> None:
        super().__init__(connection)
        self._graph = graph

    def lower(self, specs: Mapping[str, Spec], values: Mapping[str, HostArray]) -> Flow[_Variant]:
        if specs:  # The graph is the same, and only its outputs' shapes are not promised.
            model = self.general.model
            outputs = [(name, Spec.unranked(spec.dtype)) for name, spec in model.outputs]
            return replace(self.general, model=replace(model, outputs=outputs))
        graph = self._graph
        if unknown := {node.op for node in graph.nodes}.difference(OPS):
            unknown -= {each.name for each in (yield from calls.ops(self._connection))}
        if unknown:
            raise InvalidArgument(
                f"opwire cannot run: {'; '.join(sorted(unknown))}.", "UNSUPPORTED_OP"
            )
        inference = yield from shape_calls.infer_graph(self._connection, graph)
        executable = Executable(Graph({}, (), ()), (), (), graph, [*graph.inputs], ())
        outputs = [*zip(graph.outputs, inference.outputs)]
        model = LoweredModel(graph.inputs, {}, outputs, inference.constraints, executable)
        constants = [each.copy() for each in calls.graph_constants(graph)]
        return _Variant(model, Setup({}, constants), serialize_graph(graph))


def open_source(
    connection: Connection, model: Any, weights: str | os.PathLike[str] | None
) -> Flow[ModelSource]:
    source: ModelSource
    if paddle_file.is_paddle(model):
        request = LowerModelRequest(paddle=paddle_file.read_program(model))
        if weights is None and isinstance(model, str | os.PathLike):
            weights = Path(model).with_suffix(".pdiparams")
        path = Path(weights).absolute() if weights else None
        source = _FileSource(
            connection, request, lambda: paddle_file.weights_in(path) if path else {}
        )
    elif weights is not None:
        raise InvalidArgument("weights is for a Paddle program. Other models say where theirs are.")
    elif isinstance(model, Graph):
        source = _GraphSource(connection, model)
    else:
        with opened(model) as file:
            serialized, stored = file.with_weights_keyed()
        source = _FileSource(connection, LowerModelRequest(onnx=serialized), lambda: stored)
    source.general = yield from source.lower({}, {})
    return source
