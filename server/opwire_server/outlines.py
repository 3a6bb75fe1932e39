"""Reading a little of a request: parsing 64 MiB of tiny fields takes seconds and gigabytes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from opwire_protos.fields import Malformed, fields
from opwire_protos.v1 import op_service_pb2, session_pb2
from opwire_protos.v1.tensor_pb2 import Tensor

_ROUTING_FIELDS = {"device", "session", "execute", "graph", "evaluate", "chunk"}
_MAX_VISITED = 20_000


def _routing_pool() -> descriptor_pool.DescriptorPool:
    """The requests with only the fields that say where they go. The rest stay unparsed bytes."""
    file = descriptor_pb2.FileDescriptorProto(name="routes", package="opwire.v1", syntax="proto3")
    for kind in (
        *(op_service_pb2.ExecuteRequest, op_service_pb2.GraphRequest, op_service_pb2.RunRequest),
        *(session_pb2.EvaluateRequest, session_pb2.RenewSessionRequest, session_pb2.SessionRef),
    ):
        kind.DESCRIPTOR.CopyToProto(message := file.message_type.add())
        message.ClearField("nested_type")
        for each in list(message.field):
            if each.name not in _ROUTING_FIELDS or each.type_name.endswith(".Graph"):
                message.field.remove(each)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _routing_pool()


def _route(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"opwire.v1.{name}"))


ExecuteRoute, RunRoute, RenewRoute = map(
    _route, ("ExecuteRequest", "RunRequest", "RenewSessionRequest")
)


def _tensor_paths(kind: Any) -> Mapping[int, Any]:
    """By field number, the ways from a message down to tensors' data, which is None."""
    if kind is Tensor.DESCRIPTOR:
        return {Tensor.DATA_FIELD_NUMBER: None}
    leading = (each for each in kind.fields if each.message_type)
    return {
        each.number: _tensor_paths(each.message_type)
        for each in leading
        if each.message_type.name.endswith(("Request", "Tensor"))
    }


def structure_bytes(kind: Any, message: bytes) -> int:
    """At least as many bytes as the message has that are not a tensor's data."""
    size, visited = len(message), 0
    unread = [(_tensor_paths(kind.DESCRIPTOR), 0, size)]
    with suppress(Malformed):
        while unread:
            paths, *span = unread.pop()
            for number, _, start, end in fields(message, *span):
                if (visited := visited + 1) > _MAX_VISITED:
                    return size
                if paths.get(number):
                    unread.append((paths[number], start, end))
                elif number in paths:
                    size -= end - start
    return size
