"""The client, and the rule for which one is current."""

import atexit
import contextvars
import os
import sys
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, Self

from opwire._client import calls, shape_calls
from opwire._client.connection import (
    DEFAULT_RECONNECT,
    DEFAULT_TIMEOUT,
    Connection,
    check_device,
    open_transport,
)
from opwire._client.map import Mapper, MapProgress
from opwire._client.model import Model, ModelFile
from opwire._client.model_source import open_source
from opwire._session.lease import WorkerRef
from opwire._session.session import Session
from opwire._storage.cell import Cell
from opwire._transport.credentials import Access
from opwire._transport.flows import blocking, finish
from opwire._transport.interface import Transport
from opwire_ops.declaration.value import open_tapes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument, NoGradient, quote
from opwire_ops.graph import Graph
from opwire_protos.certificates import File

_open: list["Client"] = []
_entered: contextvars.ContextVar[tuple["Client", ...]] = contextvars.ContextVar("_", default=())
_default_lock = threading.Lock()


class Client(Connection):
    """A connection to a server, made only by `connect`. Threads may share it.

    Attributes:
        device: Where its ops run, or None for the server's best.
    """

    def __init__(
        self, transport: Transport, device: str | None, reconnect: float = DEFAULT_RECONNECT
    ) -> None:
        super().__init__(transport, device, reconnect)
        self._sessions: dict[str, Session] = {}
        try:
            self._home = self._session_on(finish(self._first_worker()), device or "")
            # "cuda" keeps meaning one GPU, so that the client's arrays can meet.
            self._sessions[device or ""] = self._home
        except BaseException:
            self.close()
            raise
        _open.append(self)
        if (processes := sys.modules.get("multiprocessing.process")) and processes.parent_process():
            # A forked one ends without running atexit, and would leave its sessions behind.
            import_module("multiprocessing.util").Finalize(None, self.close, exitpriority=0)

    execute = blocking(calls.execute)
    infer = blocking(shape_calls.infer)
    infer_graph = blocking(shape_calls.infer_graph)
    infer_onnx = blocking(shape_calls.infer_onnx)
    infer_paddle = blocking(shape_calls.infer_paddle)
    ask = blocking(shape_calls.ask)
    decompose = blocking(shape_calls.decompose)
    ops = blocking(calls.ops)
    status = blocking(calls.status)
    sessions = blocking(calls.sessions)
    end_session = blocking(calls.end_session)

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[HostArray]:
        """Run a graph on one array for each of its inputs, and return its outputs as NumPy arrays.

        Python numbers, and lists of them, take the dtype of their input. Arrays on the client's
        own device are read where they are.
        """
        given = calls.graph_inputs(graph, inputs, Cell)
        values = [each._storage.value for each in given if isinstance(each, Cell)]
        if open_tapes(values):
            raise NoGradient.of("Client.run")
        if {value.builder for value in values} == {self._home}:
            return self._home.run(graph, given)
        return finish(calls.run(self, graph, given[: len(inputs)]))

    def load(
        self, model: ModelFile | Graph | Any, *, weights: str | os.PathLike[str] | None = None
    ) -> Model:
        """Put a model's weights on the client's worker, and return the model, ready to run.

        Args:
            model: An ONNX model or a Paddle program, as a path or bytes. Or an
                ``onnx.ModelProto``, or a Graph.
            weights: A Paddle program's .pdiparams file, if its name is not the program's.

        Raises:
            InvalidArgument: The file is damaged, or has ops that cannot run. It lists them all.
        """
        return Model(finish(open_source(self, model, weights)), self._home)

    def map(
        self,
        graph: Graph | Model,
        batches: Iterable[Any],
        *,
        in_flight: int = 2,
        progress: MapProgress = None,
    ) -> Generator[list[HostArray], None, None]:
        """`run` a graph or model on each batch, over the workers of this device. Yields in order.

        Each worker gets the graph's constants once, and a lost worker's batches go to the others.
        An error is raised in its batch's turn, and ends the iteration.

        Args:
            graph: From `capture`, or from `load`.
            batches: Any iterable, read as it is needed. Each item is a list of the graph's inputs,
                or the array alone if it has one. For a model, it may be a dict by name.
            in_flight: The batches that a worker has at once. Up to twice as many for each worker
                are read ahead of the last result.
            progress: True for a bar, or a function of the batches done and in all, or None if
                `batches` has no length.
        """
        mapper = Mapper(self, graph, batches, in_flight, progress)

        def results() -> Generator[list[HostArray], None, None]:
            try:
                yield from iter(lambda: finish(mapper.next()), None)
            finally:
                finish(mapper.close())

        return results()

    def _session_on(self, place: WorkerRef, asked: str) -> Session:
        session = Session(self, place, is_pinned=asked == place.worker != "")
        return self._sessions.setdefault(place.worker, session)

    def _session_for(self, device: str) -> Session:
        check_device(device)
        if device == self._home.kind:
            return self._home
        if device not in self._sessions:
            place = finish(self._choose_worker(device))
            self._sessions.setdefault(device, self._session_on(place, device))
        return self._sessions[device]

    def _on_session_moved(self, session: Session, old_name: str) -> None:
        if old_name and self._sessions.get(old_name) is session:
            self._sessions.pop(old_name, None)
        self._sessions.setdefault(session.device, session)

    def close(self) -> None:
        """Cancel what is running, free the arrays, disconnect, and stop any private server."""
        with suppress(ValueError):
            _open.remove(self)
        finish(self._end_sessions())
        self._transport.close()

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(tuple(client for client in _entered.get() if client is not self))
        self.close()


def connect(
    address: str | None = None,
    *,
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    reconnect: float = DEFAULT_RECONNECT,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: File | None = None,
    tls_server_name: str | None = None,
    client_cert: File | None = None,
    client_key: File | None = None,
) -> Client:
    """Connect to a server, and check that it has the device.

    Args:
        address: ``"HOST:PORT"`` or ``"unix:PATH"``. By default, the one in ``OPWIRE_SERVER``.
            Without either, this starts a private server that ends with the client.
        device: ``"cpu"``, ``"cuda"`` for the least loaded GPU, or ``"cuda:1"``. By default, a GPU
            if the server has one. On a cluster, ``"cpu"`` is the least loaded CPU worker.
        timeout: The most seconds that one call may take, or None for no limit.
        reconnect: The most seconds that work on Arrays, or a large transfer, waits for a lost
            connection to come back.
        token: The caller's secret, for a server that has a token file.
        tls: Whether to encrypt. By default, if any of the following is given, or if a token would
            leave this machine.
        tls_ca: A PEM file of the authorities to trust. By default, the public ones.
        tls_server_name: The name on the server's certificate, if that is not the address's.
        client_cert: A PEM file with the caller's certificate, for a server that asks for one.
        client_key: A PEM file with its private key.

    Each of the last six defaults to a variable, such as ``OPWIRE_TOKEN`` or ``OPWIRE_TLS_CA``.

    Raises:
        Unauthenticated: The server refuses the token, or needs one.
        Unavailable: No server answers there.
        InvalidArgument: The server has no such device.
    """
    if not (isinstance(reconnect, int | float) and reconnect >= 0):
        raise InvalidArgument(f"reconnect must be a number of seconds, not {quote(reconnect)}.")
    access = Access(token, tls, tls_ca, tls_server_name, client_cert, client_key)
    return Client(open_transport(address, device, timeout, access), device, reconnect)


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


def _forget_clients() -> None:
    global _default_lock
    _open.clear()
    _default_lock = threading.Lock()  # Another of the parent's threads may have held it.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_clients)
