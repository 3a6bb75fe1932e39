"""`Client.map`: one graph or model on many batches, over all the workers of one kind."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opwire._client.arguments import check_graph
from opwire._client.calls import batch_inputs, graph_constants
from opwire._client.connection import Connection
from opwire._client.feeds import named_feeds
from opwire._client.model import LOSSES, LoadedModel, run_on
from opwire._client.residence import Invocation, Residence, Setup
from opwire._session.lease import WorkerRef
from opwire._transport.exchange import Progress
from opwire._transport.flows import Flow, FlowGroup
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import Error, InvalidArgument, ResourceExhausted, Unavailable, quote
from opwire_ops.graph import Graph
from opwire_protos.graphs import serialize_graph
from opwire_protos.v1.op_service_pb2 import GetStatusResponse

MapProgress: TypeAlias = bool | Callable[[int, int | None], object] | None

_MAX_LOSSES = 4  # A batch that is lost so often is taken for the cause.
_MAX_IN_FLIGHT = 64
_PAUSE_SECONDS = 30.0
_POLL_SECONDS, _POLL_SECONDS_IF_NEEDED = 2.0, 0.2


class Task(NamedTuple):
    """What is mapped: how to copy a batch's inputs, and how to run them on a worker."""

    read: Callable[[Any], Any]
    run: Callable[[Residence, Any, Progress], Flow[list[HostArray]]]


def _task_of(mapped: Graph | LoadedModel) -> Task:
    # Inputs are copied since the caller may fill the same array again, while one is yet to be sent.
    if isinstance(mapped, LoadedModel):
        source = mapped._source
        return Task(
            lambda batch: {
                n: np.array(x) for n, x in named_feeds(source.general.model, batch).items()
            },
            lambda residence, feeds, progress: run_on(residence, source, feeds, progress),
        )
    check_graph(mapped)
    call = Invocation(
        Setup({}, graph_constants(mapped)), serialize_graph(mapped), (), len(mapped.outputs)
    )
    return Task(
        lambda batch: [*map(np.array, batch_inputs(mapped, batch))],
        lambda residence, inputs, progress: residence.run(call, inputs, progress),
    )


def _unreported(direction: str, done: int, total: int) -> None:
    """Once the constants have gone, a map's progress is counted in batches."""


class MapWorker:
    """One worker of a map.

    Attributes:
        busy: The batches that it is running.
        room: The most batches that it may run at once.
        paused_until: The time before which it gets no batch.
    """

    def __init__(self, connection: Connection, place: WorkerRef, task: Task, room: int) -> None:
        self.lease = connection._new_lease(place)
        self.busy, self.room, self.paused_until = 0, room, 0.0
        self._residence, self._task = Residence(connection, self.lease), task

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self.paused_until

    @property
    def has_room(self) -> bool:
        """Whether it can take a batch. A second waits until the first has brought the constants."""
        return self.busy < (self.room if self._residence.is_ready else 1) and not self.is_paused

    def run(self, inputs: Any) -> Flow[list[HostArray]]:
        return self._task.run(self._residence, inputs, _unreported)


@dataclass(order=True)
class _Job:
    number: int
    inputs: Any = field(compare=False)
    losses: int = field(default=0, compare=False)
    refusals: int = field(default=0, compare=False)


class Mapper:
    """The scheduler of one map.

    Run `next` until it gives None, and then `close`. Batches are sent only while `next` runs.
    """

    def __init__(
        self,
        connection: Connection,
        graph: Graph | LoadedModel,
        batches: Iterable[Any],
        in_flight: int,
        progress: MapProgress,
    ) -> None:
        self._task = _task_of(graph)
        if not (type(in_flight) is int and 1 <= in_flight <= _MAX_IN_FLIGHT):
            raise InvalidArgument(
                f"map: in_flight must be from 1 to {_MAX_IN_FLIGHT}, not {quote(in_flight)}."
            )
        if not (isinstance(progress, bool | None) or callable(progress)):
            raise InvalidArgument("map: progress must be True, or a function of (done, total).")
        try:
            self._batches = iter(batches)
        except TypeError:
            kind = type(batches).__name__
            raise InvalidArgument(f"map: batches must be an iterable, not {kind}.") from None
        self._connection, self._in_flight = connection, in_flight
        self._total = _length_of(batches)
        self._progress = progress
        self._bar: Any = None
        self._flows = FlowGroup()
        self._workers: dict[WorkerRef, MapWorker] = {}
        self._retired: set[MapWorker] = set()
        self._kind = connection.device or ""
        self._waiting: list[_Job] = []
        self._lost: list[_Job] = []  # They wait for a poll: other workers may have gone too.
        self._outcomes: dict[int, list[HostArray] | Exception] = {}
        self._taken = self._given = 0
        self._end = math.inf  # No batch from this number on is wanted.
        self._polled, self._is_polling = -math.inf, False
        self._last_had_workers = math.inf

    def next(self) -> Flow[list[HostArray] | None]:
        if self._progress is True and self._bar is None:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=self._total, unit="batch")
        self._dispatch()
        while self._given not in self._outcomes:
            if self._given >= self._end:
                return None
            yield from self._flows.advance(self._poll_if_due())
            self._dispatch()
        self._flows.resume_ready()
        outcome = self._outcomes.pop(self._given)
        if isinstance(outcome, Exception):
            raise outcome
        self._given += 1
        self._dispatch()  # The workers go on while the caller is busy with this one.
        if self._bar is not None:
            self._bar.update()
        elif callable(self._progress):
            self._progress(self._given, self._total)
        return outcome

    def close(self) -> Flow[None]:
        """Stop the work that is left, and free the constants."""
        self._flows.close()
        if self._bar is not None:
            self._bar.close()
        workers = [*self._workers.values(), *self._retired]
        self._workers.clear()
        return self._connection._end_leases([worker.lease for worker in workers])

    def _dispatch(self) -> None:
        while free := [each for each in self._workers.values() if each.has_room]:
            if not (job := self._next_job()):
                return
            worker = min(free, key=lambda each: each.busy)
            worker.busy += 1
            self._flows.start(self._run(job, worker))

    def _next_job(self) -> _Job | None:
        if self._waiting:
            job = heapq.heappop(self._waiting)
            return job if job.number < self._end else None
        # Results that wait for an earlier one count too, which bounds the memory.
        window = 2 * self._in_flight * len(self._workers)
        if self._taken >= min(self._end, self._given + window):
            return None
        number = self._taken
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end = number
            return None
        except Exception as error:
            self._fail(number, error)
            return None
        self._taken += 1
        try:
            return _Job(number, self._task.read(batch))
        except Error as error:
            self._fail(number, _with_batch_number(number, error))
            return None

    def _fail(self, number: int, error: Exception) -> None:
        """Keep a batch's error, to be raised after the results before it."""
        self._outcomes[number], self._end = error, min(self._end, number + 1)
        self._taken = max(self._taken, number + 1)

    def _run(self, job: _Job, worker: MapWorker) -> Flow[None]:
        may_share_memory = worker.room > 1 or worker.busy > 1
        try:
            self._outcomes[job.number] = yield from worker.run(job.inputs)
        except Error as error:
            if error.reason in LOSSES:
                self._retire(worker)
                self._retry(job, error)
            elif isinstance(error, ResourceExhausted) and may_share_memory:
                worker.room = 1  # It may fit when it is alone.
                heapq.heappush(self._waiting, job)
            elif isinstance(error, ResourceExhausted) and self._may_fit_elsewhere(job, worker):
                worker.paused_until = time.monotonic() + _PAUSE_SECONDS  # Others have filled it.
                heapq.heappush(self._waiting, job)
            else:
                self._fail(job.number, _with_batch_number(job.number, error))
        finally:
            worker.busy -= 1
            self._end_retired()

    def _may_fit_elsewhere(self, job: _Job, worker: MapWorker) -> bool:
        job.refusals += 1
        others = [each for each in self._workers.values() if each is not worker]
        return job.refusals <= len(others) and not all(each.is_paused for each in others)

    def _retry(self, job: _Job, error: Error) -> None:
        job.losses += 1
        if job.losses < _MAX_LOSSES:
            self._lost.append(job)
        else:
            error.args = (f"it was lost {job.losses} times, the last because {error}",)
            self._fail(job.number, _with_batch_number(job.number, error))

    def _retire(self, worker: MapWorker) -> None:
        """Give a worker no more batches. If it is replaced, a poll finds the new one."""
        if self._workers.get(worker.lease.place) is worker:
            del self._workers[worker.lease.place]
            self._last_had_workers = time.monotonic()
            self._retired.add(worker)
            self._end_retired()

    def _end_retired(self) -> None:
        """End the sessions of idle retired workers. Ending a busy one would cancel its batches."""
        for worker in [each for each in self._retired if not each.busy]:
            self._retired.remove(worker)
            self._connection._end_leases([worker.lease])

    def _poll_if_due(self) -> float:
        """Start a poll of the workers if one is due, and give the time of the next."""
        now = time.monotonic()
        pause = _POLL_SECONDS if self._workers and not self._lost else _POLL_SECONDS_IF_NEEDED
        if not self._is_polling and now >= self._polled + pause:
            self._is_polling = True
            self._flows.start(self._poll_workers())
        return now + pause if self._is_polling else self._polled + pause

    def _update_workers(self, status: GetStatusResponse, has_losses: bool) -> None:
        # Results must not come from GPUs at first and from CPUs later.
        self._kind = self._kind or status.device.partition(":")[0]
        is_ready = {
            WorkerRef(each.name, status.instance): each.ready
            for each in status.workers
            if self._kind in (each.name, each.name.partition(":")[0])
        }
        for place, worker in [*self._workers.items()]:
            # One that is not ready may be only slow, and would need the constants again.
            if place not in is_ready or (has_losses and not is_ready[place]):
                self._retire(worker)
        for place, ready in is_ready.items():
            if ready and place not in self._workers:
                self._workers[place] = MapWorker(
                    self._connection, place, self._task, self._in_flight
                )

    def _poll_workers(self) -> Flow[None]:
        """Find the workers, also those that have joined or been replaced."""
        connection, problem = self._connection, None
        lost, self._lost = self._lost, []
        try:
            status = yield from connection._handshake(self._kind)
            if not status.device:  # Only when it is asked for one does the server say why not.
                yield from connection._handshake("cpu")
        except Error as error:
            if error.reason in ("CLIENT_CLOSED", "NO_SUCH_SERVICE"):
                raise
            problem = error
        else:
            self._update_workers(status, bool(lost))
        for job in lost:
            heapq.heappush(self._waiting, job)
        now = self._polled = time.monotonic()
        self._is_polling = False
        self._last_had_workers = now if self._workers else min(self._last_had_workers, now)
        if now - self._last_had_workers > connection._reconnect and not self._workers:
            raise problem or Unavailable(
                f"map: the server has had no ready worker for {connection._reconnect:g} s.",
                "NO_WORKERS",
            )


def _length_of(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # As in a DataLoader of a stream.
        return None


def _with_batch_number(number: int, error: Error) -> Error:
    error = error.detached()
    error.args = (f"batch {number}: {error}",)
    return error
