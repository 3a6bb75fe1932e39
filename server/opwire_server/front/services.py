"""The RPC handlers. They pass bytes to workers and back, since any computing here stalls all."""

import asyncio
import functools
import logging
import time
from contextlib import suppress

import grpc

from opwire_ops.declaration.op import all_signatures
from opwire_ops.errors import InvalidArgument, ResourceExhausted, Unavailable, quote
from opwire_ops.version import VERSION
from opwire_protos import versions
from opwire_protos.descriptions import ServerStatus, encode_signature, encode_status
from opwire_protos.errors import parse
from opwire_protos.sessions import MAX_RENEWAL_BYTES
from opwire_protos.v1 import op_service_pb2
from opwire_protos.v1.op_service_pb2 import GetStatusResponse
from opwire_protos.v1.session_pb2 import EndSessionRequest, EndSessionResponse
from opwire_server.front.calls import SMALL_MESSAGE_BYTES, Call, CallPolicy
from opwire_server.front.lanes import Lanes
from opwire_server.front.run_stream import Relay
from opwire_server.front.tokens import Tokens
from opwire_server.link.frames import Caller, Frame, Kind
from opwire_server.link.partial_parse import ExecuteRoute, RenewRoute
from opwire_server.pool.pool import WorkerPool
from opwire_server.pool.supervisor import Supervisor

log = logging.getLogger("opwire.front")

OP_SERVICE = "opwire.v1.OpService"
SHAPE_SERVICE = "opwire.v1.ShapeService"

_UPLOADS_SECONDS = 1.0
_MAX_ASKED_IN_HANDSHAKE, _MAX_FINGERPRINTS = 16, 8192

SHAPE_REQUESTS = {
    "InferShapes": Kind.INFER,
    "InferGraph": Kind.INFER_GRAPH,
    "InferOnnx": Kind.INFER_ONNX,
    "InferPaddle": Kind.INFER_PADDLE,
    "LowerModel": Kind.LOWER_MODEL,
    "Ask": Kind.ASK,
    "Decompose": Kind.DECOMPOSE,
}


async def _ask(call: Call, worker: Supervisor, kind: Kind, message: bytes = b"") -> bytes:
    call.worker = worker.name
    return await worker.ask(Frame(kind, message, caller=call.caller))


async def _ask_if_ready(worker: Supervisor, frame: Frame) -> bytes:
    with suppress(Unavailable):
        return await worker.ask(frame) if worker.ready.is_set() else b""
    return b""


def list_ops() -> bytes:
    """The reply to ListOps."""
    signatures = map(encode_signature, all_signatures())
    return op_service_pb2.ListOpsResponse(ops=signatures).SerializeToString()


class Services:
    """OpService and ShapeService."""

    def __init__(self, workers: WorkerPool, policy: CallPolicy, lanes: Lanes | None) -> None:
        self.relay = Relay(workers, lanes)
        self._workers, self._policy = workers, policy
        self._started = time.monotonic()
        self._catalog = list_ops()
        self._removals: set[asyncio.Task[bytes]] = set()

    def apply_tokens(self, old: Tokens, new: Tokens) -> None:
        """Stop the calls that may no longer be made, and free all that removed users have."""
        self._policy.check_open_calls()
        for user in old.names - new.names:
            log.info("User removed", extra={"user": user})
            frame = Frame(Kind.REMOVE_USER, caller=Caller(user))
            for worker in self._workers.devices:
                self._removals.add(task := asyncio.create_task(_ask_if_ready(worker, frame)))
                task.add_done_callback(self._removals.discard)

    def add_to(self, server: grpc.aio.Server) -> None:
        small = {
            "ListSessions": self._list_sessions,
            "EndSession": self._end_session,
            "ListOps": self._list_ops,
            "GetStatus": self._get_status,
        }
        policy = self._policy
        ops = {name: policy.unary(name, each, SMALL_MESSAGE_BYTES) for name, each in small.items()}
        ops["RenewSession"] = policy.unary("RenewSession", self._renew_session, MAX_RENEWAL_BYTES)
        ops["Execute"] = policy.unary("Execute", self._execute)
        ops["Run"] = policy.stream("Run", self.relay.run)
        shapes = {
            name: self._policy.unary(name, functools.partial(self._ask_shapes, kind))
            for name, kind in SHAPE_REQUESTS.items()
        }
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(OP_SERVICE, ops),
                grpc.method_handlers_generic_handler(SHAPE_SERVICE, shapes),
            ]
        )

    async def _execute(self, call: Call, message: bytes) -> bytes:
        worker = self._workers.for_device(parse(ExecuteRoute, message).device)
        return await _ask(call, worker, Kind.EXECUTE, message)

    async def _ask_shapes(self, kind: Kind, call: Call, message: bytes) -> bytes:
        return await _ask(call, self._workers.for_shapes(), kind, message)

    async def _renew_session(self, call: Call, message: bytes) -> bytes:
        worker = self._workers.for_session(parse(RenewRoute, message).session)
        return await _ask(call, worker, Kind.RENEW, message)

    async def _ask_devices(self, call: Call, kind: Kind, message: bytes = b"") -> bytes:
        """The replies of all ready workers, concatenated. Protobuf parses that as their merge."""
        frame = Frame(kind, message, caller=call.caller)
        return b"".join(
            await asyncio.gather(*(_ask_if_ready(w, frame) for w in self._workers.devices))
        )

    async def _list_sessions(self, call: Call, message: bytes) -> bytes:
        return await self._ask_devices(call, Kind.LIST_ALL if call.is_admin else Kind.LIST_OWN)

    async def _end_session(self, call: Call, message: bytes) -> bytes:
        name = parse(EndSessionRequest, message).name
        reply = await self._ask_devices(
            call, Kind.END_ANY if call.is_admin else Kind.END_OWN, message
        )
        if not reply:
            raise InvalidArgument(
                f"you can end no session named {quote(name)}. `opwire sessions` lists them.",
                "NO_SUCH_SESSION",
            )
        owner = EndSessionResponse.FromString(reply).session.user
        about = {"request_id": call.id, "user": call.user, "session": name, "owner": owner}
        log.info("Session ended", extra=about)
        return reply

    async def _list_ops(self, call: Call, message: bytes) -> bytes:
        return self._catalog

    async def _get_status(self, call: Call, message: bytes) -> bytes:
        request, workers = parse(op_service_pb2.GetStatusRequest, message), self._workers
        if request.HasField("protocols"):
            versions.check_protocols(
                request.protocols, request.client_version, versions.SERVER, VERSION
            )
        status = ServerStatus(
            VERSION,
            time.monotonic() - self._started,
            [worker.status() for worker in workers.listed],
            workers.instance,
            call.user,
            self._policy.limits.as_flags(),
            workers.problems,
        )
        response = encode_status(status)
        response.protocols.CopyFrom(versions.SERVER)
        choose = workers.for_new_session if request.for_session else workers.for_device
        try:
            response.device = choose(request.device).name
        except Unavailable:
            if request.device:
                raise
        if request.with_uploads:
            await self._add_uploads(call, response, request.for_session)
        return response.SerializeToString()

    async def _add_uploads(
        self, call: Call, response: GetStatusResponse, is_handshake: bool
    ) -> None:
        """Add what the workers remember for the caller. One that is slow to answer is left out."""
        frame = Frame(Kind.LIST_UPLOADS, caller=call.caller)
        rows = {row.name: row for row in response.workers}
        workers = [each for each in self._workers.devices if each.is_healthy]
        if is_handshake:
            workers = [each for each in workers if each.kind == response.device.partition(":")[0]]
            workers.sort(key=lambda each: each.name != response.device)
            del workers[_MAX_ASKED_IN_HANDSHAKE:]

        async def add(worker: Supervisor) -> None:
            held = GetStatusResponse.FromString(await _ask_if_ready(worker, frame))
            for each in held.workers:
                rows[worker.name].MergeFrom(each)
            if is_handshake and len(response.fingerprints) < _MAX_FINGERPRINTS:
                response.fingerprints.extend(held.fingerprints)

        with suppress(TimeoutError, ResourceExhausted):
            await asyncio.wait_for(asyncio.gather(*map(add, workers)), _UPLOADS_SECONDS)
