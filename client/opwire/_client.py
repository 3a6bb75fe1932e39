"""The client, and the rule for which one is current."""

import atexit
import contextvars
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from opwire._convert import settle_dtypes, to_numpy
from opwire._exchange import Progress, call_request, graph_request
from opwire._private_server import PrivateServer
from opwire._transport import Transport
from opwire_ops.attributes import Attrs, plain_value
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import DeadlineExceeded, InvalidArgument, Unavailable, quote
from opwire_ops.graph import Graph
from opwire_ops.inference import Inference
from opwire_ops.op import OPS
from opwire_ops.signature import Signature
from opwire_ops.spec import Spec
from opwire_protos.addresses import parse_address
from opwire_protos.descriptions import ServerStatus, decode_signature, decode_status
from opwire_protos.graphs import encode_attrs
from opwire_protos.specs import decode_inference, encode_spec
from opwire_protos.v1 import op_service_pb2, shape_service_pb2

DEFAULT_TIMEOUT = 3600.0
_CONNECT_SECONDS = 5.0
_LONGEST_TIMEOUT = 1e8  # Three years. Timers overflow on infinity.

_open: list["Client"] = []
_entered: contextvars.ContextVar[tuple["Client", ...]] = contextvars.ContextVar("_", default=())
_default_lock = threading.Lock()


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _check_call(op: object, inputs: object, attrs: object) -> None:
    if not _is_name(op):
        raise InvalidArgument(f"op must be a name such as 'lerp', not {quote(op)}.", "UNKNOWN_OP")
    if not isinstance(inputs, list | tuple):
        kind = type(inputs).__name__
        raise InvalidArgument(f"{op}: inputs must be a list, not {kind}. Write [x] for one input.")
    if attrs is not None and not (isinstance(attrs, Mapping) and all(map(_is_name, attrs))):
        raise InvalidArgument(f"{op}: attrs must be a dict from names to values.", "BAD_ATTRIBUTE")


def _wire_attrs(op: str, attrs: Attrs | None) -> Attrs:
    """Attributes as plain values. The server judges them, since it may be newer than we are."""
    plain = {}
    for name, value in (attrs or {}).items():
        try:
            plain[name] = plain_value(value)
        except InvalidArgument as error:
            raise InvalidArgument(f"{op}: attribute {name}: {error}", "BAD_ATTRIBUTE", op) from None
    return plain


def _wire_inputs(op: str, inputs: Sequence[Any]) -> list[HostArray | None]:
    names = [each.name for each in OPS[op].signature.inputs] if op in OPS else []
    arrays = [
        None
        if value is None
        else to_numpy(value, f"{op}: input {names[n] if n < len(names) else n}")
        for n, value in enumerate(inputs)
    ]
    return settle_dtypes(OPS[op], inputs, arrays) if 0 < len(inputs) <= len(names) else arrays


class Client:
    """A connection to a server, made only by `connect`. Threads may share it.

    Attributes:
        device: Where its ops run, or None for the server's best.
    """

    def __init__(
        self, server: str | PrivateServer, device: str | None, timeout: float | None
    ) -> None:
        self.device = device
        self._private = server if isinstance(server, PrivateServer) else None
        address = server.address if isinstance(server, PrivateServer) else parse_address(server)
        timeout = min(timeout or _LONGEST_TIMEOUT, _LONGEST_TIMEOUT)
        self._transport = Transport(address, timeout, self._private is not None)
        try:
            self._greet()
        except BaseException:
            self.close()
            raise
        _open.append(self)

    def _greet(self) -> None:
        request = op_service_pb2.GetStatusRequest(device=self.device or "")
        try:
            self._transport.unary("OpService/GetStatus", request, _CONNECT_SECONDS)
        except DeadlineExceeded:
            raise Unavailable(
                f"nothing at {self.address} answers. Check the address and any firewall."
            ) from None

    @property
    def address(self) -> str:
        """The server's address."""
        return str(self._transport.address)

    def execute(
        self,
        op: str,
        inputs: Sequence[Any],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: Sequence[int] | None = None,
        progress: Progress | None = None,
    ) -> list[HostArray]:
        """Run one op by name, and return its outputs as NumPy arrays.

        Args:
            op: A name that `ops` lists.
            inputs: Arrays, CPU torch tensors, lists or numbers. None is an absent optional input.
            attrs: Attributes by name. Those left out take their defaults.
            outputs: The positions of the outputs to compute and fetch. By default, all.
            progress: Called during large transfers, on another thread, with "upload" or
                "download", the bytes done and the bytes in all.
        """
        _check_call(op, inputs, attrs)
        if outputs is not None and not (
            isinstance(outputs, list | tuple | range)
            and outputs
            and all(isinstance(n, numbers.Integral) and 0 <= int(n) < 2**32 for n in outputs)
        ):
            raise InvalidArgument(
                f"{op}: outputs must list positions, such as [0], not {quote(outputs)}."
            )
        positions = [int(n) for n in outputs or ()]
        if not (progress is None or callable(progress)):
            raise InvalidArgument("progress must be a function of (direction, done, total).")
        arrays, plain = _wire_inputs(op, inputs), _wire_attrs(op, attrs)
        request = call_request(op, arrays, plain, positions, self.device or "")
        return self._transport.run(request, progress)

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[HostArray]:
        """Run a graph on one array for each of its inputs, in one round trip."""
        arrays = [to_numpy(value, f"input {n}") for n, value in enumerate(inputs)]
        return self._transport.run(graph_request(graph, arrays, self.device or ""))

    def infer(
        self, op: str, inputs: Sequence[Spec | None], attrs: Mapping[str, Any] | None = None
    ) -> Inference:
        """The symbolic shapes of an op's outputs, and the constraints that its inputs must meet.

        Raises:
            InvalidArgument: The call is shown never to run.
            CannotInfer: It may run, but even the number of its outputs depends on a symbol.
        """
        _check_call(op, inputs, attrs)
        for spec in inputs:
            if not isinstance(spec, Spec | None):
                raise InvalidArgument(
                    f"{op}: infer takes Specs such as ow.Spec(['N', 3], 'float32'), "
                    f"not {type(spec).__name__}."
                )
        request = shape_service_pb2.InferShapesRequest(
            op=op, inputs=map(encode_spec, inputs), attributes=encode_attrs(_wire_attrs(op, attrs))
        )
        reply = self._transport.unary("ShapeService/InferShapes", request)
        return decode_inference(shape_service_pb2.InferShapesResponse.FromString(reply))

    def ops(self) -> list[Signature]:
        """The ops that the server has, sorted by name."""
        reply = self._transport.unary("OpService/ListOps", op_service_pb2.ListOpsRequest())
        return [*map(decode_signature, op_service_pb2.ListOpsResponse.FromString(reply).ops)]

    def status(self) -> ServerStatus:
        """The server's version, age and workers."""
        reply = self._transport.unary("OpService/GetStatus", op_service_pb2.GetStatusRequest())
        return decode_status(op_service_pb2.GetStatusResponse.FromString(reply))

    def close(self) -> None:
        """Cancel what is running, disconnect, and stop the private server if there is one."""
        with suppress(ValueError):
            _open.remove(self)
        self._transport.close()
        if self._private and not self._transport.is_inherited:
            self._private.stop()

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(tuple(client for client in _entered.get() if client is not self))
        self.close()

    def __repr__(self) -> str:
        server = "private server" if self._private else self.address
        state = "" if self in _open else ", closed"
        return f"<opwire.Client {server}, device={self.device!r}{state}>"


def connect(
    address: str | None = None,
    *,
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Client:
    """Connect to a server, and check that it has the device.

    Args:
        address: ``"HOST:PORT"`` or ``"unix:PATH"``. By default, the one in ``OPWIRE_SERVER``.
            Without either, this starts a private server that ends with the client.
        device: ``"cpu"``, ``"cuda"`` for the least loaded GPU, or ``"cuda:1"``. By default, a GPU
            if the server has one.
        timeout: The most seconds that one call may take, or None for no limit.

    Raises:
        Unavailable: No server answers there.
        InvalidArgument: The server has no such device.
    """
    if not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
        raise InvalidArgument(
            f"timeout must be a positive number of seconds, not {quote(timeout)}."
        )
    if not (device is None or _is_name(device)):
        raise InvalidArgument(f"device must be a name such as 'cuda:0', not {quote(device)}.")
    if address is None:
        address = os.environ.get("OPWIRE_SERVER") or None
    if address is not None:
        return Client(address, device, timeout)
    return Client(PrivateServer(["--devices", "cpu"] if device == "cpu" else []), device, timeout)


def current_client() -> Client:
    """The innermost ``with``'s client, else the one opened last, else a new default one."""
    for client in reversed(_entered.get()):
        if client in _open:
            return client
    with _default_lock:
        return next(reversed(_open), None) or connect()


@atexit.register
def _close_all() -> None:
    for client in list(_open):
        client.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open.clear)
