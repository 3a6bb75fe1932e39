"""A model's weights on one worker, and runs of its graphs on them."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opwire._host.weights import StoredTensor
from opwire._session.lease import Handle, Lease
from opwire._session.request import GraphCall, Result, Sender, Work, submit
from opwire._transport.exchange import Progress
from opwire._transport.flows import Flow
from opwire_ops.dtypes import HostArray
from opwire_ops.graph import Graph, Node
from opwire_ops.spec import Spec
from opwire_ops.symbolic import symbol
from opwire_protos.graphs import serialize_graph

# The client holds this much of a file at a time, or one tensor of up to four times as much.
_BATCH_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Setup:
    """What a model's graph takes after its arguments.

    Attributes:
        graph: If there is one, it computes those `count` tensors from `weights` and `constants`.
    """

    weights: Mapping[str, StoredTensor]
    constants: Sequence[HostArray]
    graph: bytes = b""
    count: int = 0


@dataclass(frozen=True)
class Invocation:
    """A serialized graph, with the values of its symbols and the number of its outputs."""

    setup: Setup
    graph: bytes
    numbers: tuple[int, ...]
    outputs: int


class Residence:
    """The tensors of one model in one session. They are freed with this."""

    def __init__(self, client: Sender, lease: Lease) -> None:
        self._client, self.lease = client, lease
        self.forget()

    def forget(self) -> None:
        """Upload everything again when it is next needed."""
        self._weights: dict[str, Handle] = {}
        self._prepared = weakref.WeakKeyDictionary[Setup, tuple[list[Handle], list[int]]]()
        self._since = next(self.lease.handles.numbers)

    @property
    def is_ready(self) -> bool:
        return bool(self._prepared)

    def _submit(self, work: Work, progress: Progress | None = None) -> Flow[Result]:
        result = yield from submit(self._client, self.lease, work, progress)
        if result.failures:
            raise next(iter(result.failures.values())).detached()
        return result

    def _new_handles(self, count: int) -> tuple[list[Handle], list[int]]:
        handles = [self.lease.handles.new()[0] for _ in range(count)]
        return handles, [each.number for each in handles]

    def prepare(self, setup: Setup) -> Flow[tuple[list[Handle], list[int]]]:
        """The handles of what `setup` gives, and their numbers."""
        if self.lease.handles.doubted_below > self._since:
            self.forget()
        if (found := self._prepared.get(setup)) is None:
            weights = self._weights  # Another thread may `forget` meanwhile.
            for batch in _batches({k: w for k, w in setup.weights.items() if k not in weights}):
                weights.update(zip(batch, (yield from self._upload([*batch.values()]))))
            handles, numbers = self._new_handles(len(setup.constants))
            uploads = dict(zip(numbers, setup.constants))
            if setup.graph:
                inputs = [*(weights[key].number for key in setup.weights), *numbers]
                found = self._new_handles(setup.count)
                yield from self._submit(
                    Work(uploads, [GraphCall(setup.graph, inputs, found[1])], found[1], ())
                )
            elif uploads:
                yield from self._submit(Work(uploads, (), numbers, ()))
            self._prepared[setup] = found = found or (handles, numbers)
        return found

    def _upload(self, tensors: Sequence[StoredTensor]) -> Flow[list[Handle]]:
        if tensors[0].spec.nbytes > 4 * _BATCH_BYTES and tensors[0].is_divisible:
            return [(yield from self._upload_in_pieces(tensors[0]))]
        handles, numbers = self._new_handles(len(tensors))
        yield from self._submit(
            Work({n: t.read() for n, t in zip(numbers, tensors)}, (), numbers, ())
        )
        return handles

    def _upload_in_pieces(self, tensor: StoredTensor) -> Flow[Handle]:
        """The worker writes each piece into the tensor in place, so neither side holds it twice."""
        dtype, count = tensor.spec.dtype, int(np.prod(tensor.spec.sizes))
        step, whole = _BATCH_BYTES * count // tensor.spec.nbytes, list[Handle]()

        def apply(op: str, pieces: Sequence[HostArray], **attrs: object) -> Flow[list[Handle]]:
            older = [each.number for each in whole]
            uploads = {next(self.lease.handles.numbers): piece for piece in pieces}
            inputs = dict.fromkeys(("x", "piece")[: len(older) + len(pieces)], Spec(None, dtype))
            graph = serialize_graph(Graph(inputs, [Node(op, [*inputs], attrs, ["y"])], ["y"]))
            handles, numbers = self._new_handles(1)
            call = GraphCall(graph, [*older, *uploads], numbers, [start])
            yield from self._submit(Work(uploads, [call], numbers, (), older))
            return handles

        start, first = 0, symbol("n0")
        whole = yield from apply("full", (), shape=(count,), fill_value=0, dtype=dtype)
        for start in range(0, count, step):
            region = {"axes": (0,), "starts": (first,), "ends": (first + step,)}
            whole = yield from apply(
                "slice_scatter", [tensor.piece(start, min(start + step, count))], **region
            )
        return (yield from apply("reshape", (), shape=tensor.spec.sizes))[0]

    def run(
        self,
        invocation: Invocation,
        arguments: Sequence[HostArray],
        progress: Progress | None = None,
    ) -> Flow[list[HostArray]]:
        _held, prepared = yield from self.prepare(invocation.setup)
        uploads = {next(self.lease.handles.numbers): array for array in arguments}
        _kept, outputs = self._new_handles(invocation.outputs)
        call = GraphCall(invocation.graph, [*uploads, *prepared], outputs, invocation.numbers)
        return (yield from self._submit(Work(uploads, [call], outputs, outputs), progress)).arrays


def _batches(weights: Mapping[str, StoredTensor]) -> Iterator[dict[str, StoredTensor]]:
    batch, size = dict[str, StoredTensor](), 0
    for key, tensor in weights.items():
        if batch and size + tensor.spec.nbytes > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
        batch[key], size = tensor, size + tensor.spec.nbytes
    if batch:
        yield batch
