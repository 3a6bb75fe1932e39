"""A model whose weights are on a worker."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opwire._client.feeds import named_feeds
from opwire._client.model_source import ModelSource, Selection
from opwire._client.residence import Residence
from opwire._session.lease import WORKER_UNREACHABLE, Handle, WorkerRef
from opwire._session.pending import EncodedGraph, SessionValue
from opwire._session.recorder import tracing
from opwire._session.session import Session
from opwire._storage.cell import Cell
from opwire._transport.exchange import Progress
from opwire._transport.flows import Flow, finish
from opwire_ops.declaration.value import open_tapes
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import Error, InvalidArgument, NoGradient
from opwire_ops.lowered_model import SEED
from opwire_ops.spec import Spec, spec_of
from opwire_ops.symbolic import symbol

ModelFile = str | os.PathLike[str] | bytes
LOSSES = ("ARRAY_LOST", *WORKER_UNREACHABLE)

_ANY = Spec.of((), "bool")
_UNSIZED = (symbol("u"),)  # A value's first result gives it its true rank and dims.


def _new_seed() -> HostArray:
    return np.array(secrets.randbits(63), "int64")


def run_on(
    residence: Residence,
    source: ModelSource,
    feeds: Mapping[str, HostArray],
    progress: Progress | None = None,
) -> Flow[list[HostArray]]:
    specs = {name: spec_of(array) for name, array in feeds.items()}
    chosen = yield from source.select(specs, feeds.__getitem__)
    arguments = [_new_seed() if name == SEED else feeds[name] for name in chosen.arguments]
    return (yield from residence.run(chosen.invocation, arguments, progress))


class LoadedModel:
    """What the models of both clients share.

    Attributes:
        inputs, outputs: Specs by name, in the model's order, with symbolic dims.
        output_names: The name of each output that a run gives. One may repeat.
        constraints: What the inputs' sizes must meet.
    """

    def __init__(self, source: ModelSource, residence: Residence) -> None:
        self._source, self._residence, model = source, residence, source.general.model
        self.inputs: Mapping[str, Spec] = dict(model.inputs)
        self.outputs: Mapping[str, Spec] = dict(model.outputs)
        self.output_names = [name for name, _ in model.outputs]
        self.constraints = [each for each in model.constraints if not each.assumed]

    def _upload(self) -> Flow[None]:
        if setup := self._source.general.setup:
            yield from self._residence.prepare(setup)

    def _run(self, feeds: Mapping[str, HostArray]) -> Flow[list[HostArray]]:
        """A run, and another if the weights were lost."""
        place = self._residence.lease.place
        try:
            return (yield from run_on(self._residence, self._source, feeds))
        except Error as error:
            if error.reason not in LOSSES:
                raise
            if error.reason in WORKER_UNREACHABLE:
                yield from self._move_from(place)
        self._residence.forget()
        return (yield from run_on(self._residence, self._source, feeds))

    def _move_from(self, lost: WorkerRef) -> Flow[object]:
        """Move the residence's session to a worker that is alive."""
        raise NotImplementedError

    def __repr__(self) -> str:
        sides = (
            ", ".join(f"{n}: {s}" for n, s in each.items()) for each in (self.inputs, self.outputs)
        )
        return "<opwire.Model ({}) -> ({})>".format(*sides)


class Model(LoadedModel):
    """A model from `Client.load`. Its weights stay on the worker until this is freed."""

    def __init__(self, source: ModelSource, session: Session) -> None:
        super().__init__(source, Residence(session.client, session.lease))
        self._session = session
        self._held: tuple[Sequence[Handle], list[SessionValue]] = ((), [])
        if not session.lease.place.worker:
            finish(self._move_from(session.lease.place))
        finish(self._upload())

    def run(self, feeds: Mapping[str, Any] | Sequence[Any]) -> list[HostArray]:
        """The model's outputs as NumPy arrays, in its order.

        Args:
            feeds: An array for each input, by name or in order. Python numbers, and lists of
                them, take the dtype of their input. Arrays are read where they are.

        Raises:
            ShapeError: The inputs break a constraint of the model. Nothing has run then.
        """
        named, session = named_feeds(self._source.general.model, feeds, True), self._session
        if any(isinstance(each, Cell) for each in named.values()):
            return session.compute(self._record(named), fetch=True)
        return finish(self._run(named))

    def _move_from(self, lost: WorkerRef) -> Flow[object]:
        return self._session.move_from(lost)

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Any]:
        """As `run`, but the outputs are Arrays, which stay on the worker."""
        if len(inputs) > len(self.inputs) or any(n in named for n, _ in zip(self.inputs, inputs)):
            raise InvalidArgument(f"the model takes the inputs {[*self.inputs]}, each once.")
        feeds = dict(zip(self.inputs, inputs)) | named
        outputs = self._record(named_feeds(self._source.general.model, feeds, True))
        self._session.settle(outputs)
        return [*map(Cell.public_type, outputs)]

    def _value(self, name: str, given: Cell | HostArray) -> Any:
        if not isinstance(given, Cell):
            return self._session.snapshot(given.copy())
        if open_tapes([given._storage.value]):
            raise NoGradient.of("a loaded model")
        if given._storage.value.builder is not self._session:
            raise InvalidArgument(
                f"input {name} is not on the model's worker, {self._session.device}. "
                "Move it with to_device.",
                "MIXED_DEVICES",
            )
        return self._session.adopt(given)

    def _record(self, feeds: Mapping[str, Cell | HostArray]) -> list[SessionValue]:
        if tracing.get():  # After this error, jit runs the function plainly.
            raise InvalidArgument("ow.capture cannot record a loaded model.")
        session, values = self._session, {n: self._value(n, each) for n, each in feeds.items()}
        session.settle([*values.values()])
        specs = {name: value.spec for name, value in values.items()}
        chosen: Selection = finish(
            self._source.select(specs, lambda name: session.compute([values[name]], fetch=True)[0])
        )
        invocation = chosen.invocation
        handles, _ = finish(self._residence.prepare(invocation.setup))
        if (held := self._held)[0] is not handles:
            # Nothing is recorded on these, so they need no true Specs.
            self._held = held = handles, [SessionValue(session, _ANY, each) for each in handles]
        given: list[Any] = [
            session.snapshot(_new_seed()) if n == SEED else values[n] for n in chosen.arguments
        ]
        outputs = [s if s.is_concrete else Spec.of(_UNSIZED, s.dtype) for s in chosen.outputs]
        form = EncodedGraph(invocation.graph, chosen.weight, invocation.numbers)
        return session.defer(form, [*given, *held[1]], outputs)
