"""Lowered models to and from messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from opwire_ops.dtypes import INT64_MAX, HostArray
from opwire_ops.errors import InvalidArgument
from opwire_ops.lowered_model import Executable, LoweredModel
from opwire_ops.spec import Spec
from opwire_protos import tensors
from opwire_protos.graphs import decode_graph, encode_graph
from opwire_protos.inferences import decode_constraints, encode_constraint
from opwire_protos.specs import decode_dim, decode_spec, encode_named_spec
from opwire_protos.v1 import shape_service_pb2 as shapes
from opwire_protos.v1.graph_pb2 import NamedSpec


def _arrays(messages: Iterable[Any], role: str) -> list[HostArray]:
    announced = tensors.read_all([*messages], role)
    if any(each.data is None for each in announced):
        raise InvalidArgument(f"each {role} must hold its data.", "BAD_TENSOR")
    return [tensors.make_array(each, []) for each in announced]


def _named(pairs: Iterable[tuple[str, Spec]]) -> list[NamedSpec]:
    return [encode_named_spec(name, spec) for name, spec in pairs]


def _specs(messages: Iterable[NamedSpec]) -> list[tuple[str, Spec]]:
    """Inferred Specs, whose dtypes may be unknown."""
    found = []
    for each in messages:
        dtype, dims = (
            tensors.decode_inferred_dtype(each.spec.dtype),
            map(decode_dim, each.spec.dims),
        )
        spec = Spec.unranked(dtype) if each.spec.unknown_rank else Spec.of(dims, dtype)
        found.append((each.name, spec))
    return found


def encode_actual_inputs(
    request: shapes.LowerModelRequest, specs: Mapping[str, Spec], values: Mapping[str, HostArray]
) -> None:
    request.shapes.extend(_named(specs.items()))
    for name, array in values.items():
        holder = shapes.LowerModelResponse()
        tensors.encode_tensors([array], holder.constants, INT64_MAX)
        request.values[name].CopyFrom(holder.constants[0])


def decode_actual_inputs(
    request: shapes.LowerModelRequest,
) -> tuple[dict[str, Spec], dict[str, HostArray]]:
    names = sorted(request.values)
    values = _arrays(map(request.values.__getitem__, names), "value")
    return {each.name: decode_spec(each.spec) for each in request.shapes}, dict(zip(names, values))


def encode_lowered(model: LoweredModel) -> shapes.LowerModelResponse:
    response = shapes.LowerModelResponse(
        inputs=_named(model.inputs.items()),
        optional_inputs=_named(model.optional_inputs.items()),
        outputs=_named(model.outputs),
        constraints=map(encode_constraint, model.constraints),
        needed_values=model.needed_values,
    )
    if executable := model.executable:
        response.graph.CopyFrom(encode_graph(executable.graph))
        response.setup.CopyFrom(encode_graph(executable.setup))
        response.arguments.extend(executable.arguments)
        response.numbers.extend(executable.numbers)
        response.weights.extend(executable.weights)
        tensors.encode_tensors(executable.constants, response.constants, INT64_MAX)
    return response


def decode_lowered(response: shapes.LowerModelResponse) -> LoweredModel:
    executable = None
    if response.HasField("graph"):
        executable = Executable(
            decode_graph(response.setup),
            response.weights[:],
            _arrays(response.constants, "constant"),
            decode_graph(response.graph),
            response.arguments[:],
            response.numbers[:],
        )
    return LoweredModel(
        dict(_specs(response.inputs)),
        dict(_specs(response.optional_inputs)),
        _specs(response.outputs),
        decode_constraints(response.constraints),
        executable,
        response.needed_values[:],
    )
