"""A client's arrays on one worker: recording calls, and sending them when a value is needed."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from opwire._session.batch import Batch, contents, pending_calls
from opwire._session.element_cache import select, whole_of
from opwire._session.lease import WORKER_UNREACHABLE, Handle, Lease, WorkerRef
from opwire._session.pending import Call, EncodedGraph, Form, SessionValue
from opwire._session.recorder import Recorder, calling_line, tracing
from opwire._session.request import Sender, submit
from opwire._session.sent_ahead import BatchUnderWay
from opwire._session.small_results import SmallResults
from opwire._session.write_log import WriteLog
from opwire._storage.cell import Cell, Storage
from opwire._transport.flows import Flow, finish
from opwire_ops import dtypes
from opwire_ops.catalog.core.elementwise import astype
from opwire_ops.declaration.attributes import Attrs, symbols_in
from opwire_ops.declaration.checked_call import CheckedCall, checked_call_of, largest
from opwire_ops.declaration.constraint_set import ConstraintSet
from opwire_ops.declaration.op import Op
from opwire_ops.declaration.signature import Input
from opwire_ops.declaration.value import Value
from opwire_ops.dtypes import HostArray, Scalar
from opwire_ops.errors import (
    CannotInfer,
    DataLoss,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    ResourceExhausted,
)
from opwire_ops.graph import Graph
from opwire_ops.spec import Spec, spec_of
from opwire_ops.symbolic import Expr

# Work is sent when this much is pending behind one value, so that loops hold bounded memory.
MAX_PENDING_NODES = 4096
MAX_PENDING_BYTES = 64 << 20
_RECOUNT_AFTER = 256  # Nearer to the limit, counting again would cost more than sending does.

_SCALAR_SPECS = {dtype: Spec.of((), dtype) for dtype in dtypes.ANY}
# Sizes that depend on data get names that are unique in this process.
new_constraint_set = functools.partial(ConstraintSet, itertools.count())


class SessionOwner(Sender, Protocol):
    """The client that a session belongs to."""

    _home: Session

    def _new_lease(self, place: WorkerRef) -> Lease: ...

    def _choose_worker(self, device: str) -> Flow[WorkerRef]: ...

    def _session_for(self, device: str) -> Session: ...

    def _on_session_moved(self, session: Session, old_name: str) -> None: ...


class Device(str):
    """A worker's name, such as ``"cuda:0"``, that also knows its client.

    So ``device=x.device`` puts a new array beside `x`, whichever client is the current one.
    """

    client: SessionOwner
    session: Session | None  # It still leads there if the session has moved to another worker.

    def __new__(cls, name: str, client: SessionOwner, session: Session | None = None) -> Self:
        device = super().__new__(cls, name)
        device.client, device.session = client, session
        return device

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Session(Recorder):
    """A client's values on one worker.

    Threads need no lock: two that need the same value both compute it, and the first wins.

    Attributes:
        stage: That of the calls that are being recorded.
    """

    def __init__(self, client: SessionOwner, place: WorkerRef, is_pinned: bool) -> None:
        self.client, self.device = client, Device(place.worker, client, self)
        self._is_pinned = is_pinned  # Its worker was asked for by name, and no other will do.
        self.lease = client._new_lease(place)
        self._small_results = SmallResults()
        self._writes = WriteLog()
        self._recorded = self._gathered = self.stage = 0
        self._sent_ahead: deque[BatchUnderWay] = deque()

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    def storage_of(self, cell: Cell) -> Storage:
        return cell._storage

    def adopt(self, cell: Cell) -> Value:
        return cell._storage.value if cell._layout is None else cell._read(cell._storage)

    def replace(self, storage: Storage, value: Any) -> None:
        if self.write(storage, value):
            self._flush([each for _, each in self._writes.unconfirmed()])

    def write(self, storage: Storage, value: Any) -> bool:
        """`replace` a value and send nothing. True if many old values are being kept."""
        if value is storage.value:
            return False
        if value.replaces or (type(value.source) is Handle and value.source.error):
            value = astype(value, dtype=value.dtype)  # Each write needs a value of its own.
        is_due = type(value.source) is Call and self._writes.note(storage, value, self._gathered)
        storage.value, storage.pinned = value, None
        storage.writer = thread if storage.writer in (None, thread := threading.get_ident()) else 0
        return is_due

    def number(self, number: Scalar | complex | Expr, dtype: str) -> Value:
        if isinstance(number, Expr):
            raise _symbolic(str(number))
        return SessionValue(self, _SCALAR_SPECS[dtype], number)

    def snapshot(self, array: HostArray) -> Value:
        return SessionValue(self, spec_of(array), array)

    def constant(self, array: HostArray) -> Value:
        """A snapshot that is uploaded again if the worker loses it."""
        value = SessionValue(self, spec_of(array), array)
        value.backup = array
        return value

    def record(self, op: Op, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Value]:
        if (trace := tracing.get()) is not None:
            return trace.record(op, inputs, attrs)
        if attrs and (symbols := symbols_in(attrs)):
            raise _symbolic(symbols[0])
        try:
            form = checked_call_of(op, _specs(op, inputs), attrs, new_constraint_set)
        except CannotInfer:  # The number or the rank of the outputs depends on data.
            self.settle(inputs)
            form = checked_call_of(op, _specs(op, inputs), attrs, new_constraint_set)
        return self.defer(form, inputs, form.outputs)

    def defer(
        self,
        form: CheckedCall | EncodedGraph,
        inputs: Sequence[SessionValue | None],
        outputs: Sequence[Spec],
    ) -> list[SessionValue]:
        """Record a checked call. This first sends its inputs' work, if too much is pending."""
        own = form.weight if isinstance(form, EncodedGraph) else 1
        pending, recorded, gathered, fresh = 0, self._recorded, self._gathered, 0
        for value in inputs:
            if value is None:
                continue
            if type(source := value.source) is Call:
                pending += source.weight
                if source.recorded_before < recorded:
                    recorded = source.recorded_before
                if source.gathered_before < gathered:
                    gathered = source.gathered_before
            elif type(source) is np.ndarray and not value.is_gathered:
                value.is_gathered = True
                fresh += source.nbytes
        # Both overstate the pending nodes: one counts shared work twice, one counts others' too.
        pending = pending and min(pending, self._recorded - recorded)
        if self._gathered - gathered >= MAX_PENDING_BYTES:
            self._flush(_still_pending(inputs))
            pending = 0
        elif pending >= MAX_PENDING_NODES:
            pending = self._send_if_full(inputs)
            recorded = self._recorded - pending
        elif (
            fresh
            and self._small_results.host_bytes_since_oldest(self._gathered + fresh)
            >= MAX_PENDING_BYTES
        ):
            self._send([], fetch=False, with_small_results=True)

        call = Call(form, (*inputs,), calling_line(), self.stage)
        self._gathered += fresh
        call.weight = pending + own
        call.recorded_before = recorded if pending else self._recorded
        call.gathered_before = gathered if pending else self._gathered
        self._recorded += own
        values = self._outputs(call, outputs)
        if isinstance(form, EncodedGraph):
            self._small_results.track(largest(v.spec for v in inputs if v), values, self._gathered)
        elif form.input_bytes:
            self._small_results.track(form.input_bytes, values, self._gathered)
        return values

    def append(
        self, form: Form, inputs: Sequence[SessionValue], outputs: Sequence[Spec], line: str
    ) -> list[SessionValue]:
        """Record a call and send nothing. The caller bounds the pending work."""
        call = Call(form, inputs, line, self.stage)
        call.weight, call.recorded_before, call.gathered_before = 1, self._recorded, self._gathered
        return self._outputs(call, outputs)

    def _outputs(self, call: Call, specs: Sequence[Spec]) -> list[SessionValue]:
        if len(specs) == 1:
            return [SessionValue(self, specs[0], call)]
        values = [SessionValue(self, spec, call) for spec in specs]
        call.outputs = [*map(weakref.ref, values)]
        return values

    def _send_if_full(self, inputs: Sequence[SessionValue | None]) -> int:
        """Count the nodes behind `inputs`, and send them if that is due. Gives those left."""
        calls = pending_calls(inputs)
        count = sum([getattr(call.form, "weight", 1) for call in calls])
        if count >= MAX_PENDING_NODES - _RECOUNT_AFTER:
            self.send_ahead(inputs)
            count = 0
        for call in calls:
            call.weight, call.recorded_before = min(call.weight, count), self._recorded - count
        return count

    @property
    def is_busy(self) -> bool:
        """Whether work that was sent ahead is still running."""
        return not all(each.is_answered for each in self._sent_ahead.copy())

    def send_ahead(self, inputs: Sequence[SessionValue | None]) -> None:
        """Start to compute some values. The next request collects the reply."""
        if not (self._collect() and self.lease.place.worker):
            self._flush(_still_pending(inputs))  # This raises, or finds that the trouble is over.
        elif roots := _still_pending(inputs):
            batch = self._batch(roots)
            flow = submit(self.client, self.lease, batch.work(fetch=False))
            self._sent_ahead.append(BatchUnderWay(batch, flow))

    def _collect(self) -> bool:
        """Wait for what was sent ahead. False if some of that is still pending, since it failed."""
        while self._sent_ahead:
            try:
                computed = self._sent_ahead.popleft().collect()
            except IndexError:  # Another thread was first.
                break
            except DeadlineExceeded:
                raise
            except Error:
                return False
            if computed is None:
                return False
            self._small_results.forget(computed)
        return True

    def _flush(self, values: Sequence[SessionValue]) -> None:
        """Compute `values`. Only a lack of memory is raised now, and other errors at a read."""
        handles = self._send(values, fetch=False)[0]
        self.raise_first([each for each in handles if isinstance(each.error, ResourceExhausted)])

    def run(self, graph: Graph, inputs: Sequence[Cell | HostArray]) -> list[HostArray]:
        """Compute and fetch the outputs of a graph, whose constants come last among `inputs`."""
        values: list[Any] = [
            self.adopt(x) if isinstance(x, Cell) else self.snapshot(x) for x in inputs
        ]
        unknown = [_SCALAR_SPECS["bool"]] * len(graph.outputs)  # Nothing is recorded on them.
        outputs = self.defer(EncodedGraph.of(graph), values, unknown)
        return self.compute(outputs, fetch=True)

    def settle(self, values: Sequence[Value | None]) -> None:
        unsized = [v for v in values if isinstance(v, SessionValue) and not v.spec.is_concrete]
        if unsized:
            self.compute(unsized, fetch=False)

    def compute(
        self, values: Sequence[Any], *, fetch: bool, others: Sequence[SessionValue] = ()
    ) -> list[HostArray]:
        """As a Recorder's. A request also computes `others`, but raises none of their errors."""
        reads_one = fetch and len(values) == 1 and not values[0].spec.dims
        if reads_one and (found := whole_of(values[0])):
            whole, forms = found
            if whole.mirror is None:
                [whole.mirror] = self.compute([whole], fetch=True)
            return [select(whole.mirror, forms)]
        sources = [value.source for value in values]
        # Fetching leaves a snapshot where it is, and evaluating has no more to do for a handle.
        remote = Call | Handle if fetch else Call | np.ndarray
        handles = [source for source in sources if isinstance(source, Handle)]
        self.raise_first(handles)
        fetched: list[HostArray] = []
        roots = [v for v, source in zip(values, sources) if isinstance(source, remote)]
        self.lease.doubt_if_expired()
        if not fetch and (doubted := self.lease.handles.doubted_below):
            # Reading a tensor that the worker may have lost shows whether it has.
            older = (v for v, s in zip(values, sources) if type(s) is Handle and s.number < doubted)
            roots += [self.record(astype, [v], {"dtype": v.dtype})[0] for v in older]
        if roots:
            handles, fetched = self._send(roots, fetch, others)
            self.raise_first(handles)
        if not fetch:
            return []
        arriving = iter(fetched)
        return [
            next(arriving) if isinstance(source, remote) else contents(value, source).copy()
            for value, source in zip(values, sources)
        ]

    def raise_first(self, handles: Sequence[Handle]) -> None:
        """Raise the first error. If data caused it, first undo the writes that it spoilt."""
        for handle in handles:
            if isinstance(handle.error, InvalidArgument):
                written = [value for _, value in self._writes.unconfirmed()]
                if pending := [value for value in written if type(value.source) is Call]:
                    self._send(pending, fetch=False)
                self._writes.roll_back(handle.cause)
            if handle.error:
                raise handle.error.detached()

    def undo_failed_writes(self) -> None:
        """Undo the writes that bad data has spoilt, whether or not their errors were raised."""
        sources: list[Any] = [value.source for _, value in self._writes.unconfirmed()]
        failed = (each for each in sources if type(each) is Handle)
        for cause in {each.cause for each in failed if isinstance(each.error, InvalidArgument)}:
            self._writes.roll_back(cause)

    def _batch(
        self,
        roots: Sequence[SessionValue],
        others: Sequence[SessionValue] = (),
        with_small_results: bool = False,
    ) -> Batch:
        self._writes.requests += 1
        is_due = with_small_results or self._small_results.pinned >= MAX_PENDING_BYTES
        small = self._small_results.take() if is_due else ()
        return Batch(self.lease.handles, roots, [*map(weakref.ref, others), *small])

    def _send(
        self,
        roots: Sequence[SessionValue],
        fetch: bool,
        others: Sequence[SessionValue] = (),
        with_small_results: bool = False,
        may_move: bool = True,
    ) -> tuple[list[Handle], list[HostArray]]:
        while not self._collect():
            pass  # What has failed is sent again, if it is needed.
        lease = self.lease
        if not lease.place.worker:  # The server had none when the client connected.
            finish(self.move_from(lease.place))
        place = lease.place
        batch = self._batch(roots, others, with_small_results)
        try:
            result = finish(submit(self.client, lease, batch.work(fetch)))
        except BaseException as error:
            self._small_results.take()  # Work that was given up must not come back unasked.
            if not (isinstance(error, Error) and error.reason in WORKER_UNREACHABLE):
                raise
            if batch.reads_resident:
                raise self._loss(error) from None
            if not (may_move and finish(self.move_from(place))):
                raise
            del batch
            return self._send(roots, fetch, others, may_move=False)
        if batch.restore_backups(result):
            del batch
            return self._send(roots, fetch, others)
        handles = batch.commit(result)
        self._small_results.forget(batch.kept)
        return handles, result.arrays

    def _loss(self, cause: Error) -> DataLoss:
        why = (
            f"the {self.device} worker died or hung, and its arrays are gone. "
            "Upload or compute them again."
        )
        loss = DataLoss(str(cause) if cause.reason == "WRONG_FRONT" else why, "ARRAY_LOST")
        loss.request_id = cause.request_id
        return loss

    def move_from(self, old: WorkerRef) -> Flow[bool]:
        """Move to the front that answers now, and to another worker if this one is gone.

        Gives whether the session is now somewhere else. Its arrays do not come along.
        """
        try:
            place = yield from self.client._choose_worker(old.worker)
        except Error as error:
            if self._is_pinned or error.reason not in ("WORKER_LOST", "NO_SUCH_DEVICE"):
                raise
            place = yield from self.client._choose_worker(self.kind)
        if self.lease.place is old and place != old:  # Another thread may have been first.
            self.lease.place, self.device = place, Device(place.worker, self.client, self)
            self.client._on_session_moved(self, old.worker)
        return self.lease.place is not old


def _still_pending(values: Sequence[SessionValue | None]) -> list[SessionValue]:
    return [each for each in values if each is not None and type(each.source) is Call]


def _symbolic(size: str) -> InvalidArgument:
    return InvalidArgument(
        f"the size {size} is symbolic, which it can be only inside ow.capture.", "BAD_ATTRIBUTE"
    )


def _specs(op: Op, inputs: Sequence[SessionValue | None]) -> tuple[Spec | None, ...]:
    if not op.reads_sizes:
        return tuple([value.spec if value else None for value in inputs])
    return tuple(_described(d, v) if v else None for d, v in zip(op.signature.inputs, inputs))


def _described(declared: Input, value: SessionValue) -> Spec:
    source = value.source
    if isinstance(source, Call | Handle):
        return value.spec
    return declared.describe(contents(value, source))
