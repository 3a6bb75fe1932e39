"""Runs a graph on a device, and frees each value after its last use."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np

from opwire_kernels.control_flow import run_control
from opwire_kernels.device import Array, Device, Launch
from opwire_kernels.fuser.work import FusedLoop
from opwire_kernels.fusion.evaluate import all_contiguous, contiguous
from opwire_kernels.guards import Numbers
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import running_node
from opwire_kernels.ownership import Donation, journaling
from opwire_kernels.plan import Segment, Wiring
from opwire_kernels.planner import Program
from opwire_kernels.steps import DISCARDED, Step
from opwire_kernels.timing import MAX_SPANS, Span, profile_of_request
from opwire_ops.building.binding import bind_symbols, sizes_of, with_symbols
from opwire_ops.declaration.attributes import symbols_in
from opwire_ops.declaration.op import OPS
from opwire_ops.errors import Error, Origin
from opwire_ops.spec import Spec, spec_of


@np.errstate(all="ignore")
def run_program(
    device: Device, program: Program, inputs: Sequence[Array | Donation], numbers: Numbers = ()
) -> list[Array]:
    """The graph's outputs. They are C-contiguous, unless they have grown out of a donation."""
    if donations := [each for each in inputs if type(each) is Donation]:
        # Steps get views, since the donation's own reference would look like another reader's.
        inputs = [each.array.view() if type(each) is Donation else each for each in inputs]
    segment = program.first_segment([*map(spec_of, inputs)], numbers)
    values = dict(zip(program.graph.inputs, inputs))
    del inputs
    with journaling(donations) if donations else nullcontext() as journal:
        _run_segments(device, program, segment, values)
    outputs = [*map(values.get, program.graph.outputs)]
    return all_contiguous(device, outputs, journal.grown if journal else ())


def run_isolating(
    device: Device,
    program: Program,
    inputs: Sequence[Array | Donation | Error],
    numbers: Numbers = (),
) -> list[Array | Error]:
    """As `run_program`, but an error becomes the value of all that depends on it."""
    if not any(isinstance(each, Error) for each in inputs):
        # Fused steps mix nodes, so a graph that fails is run again to see which are affected.
        with suppress(Error, MemoryError):
            return run_program(device, program, inputs, numbers)
    inputs = [restored(device, each) for each in inputs]
    return run_unfused(device, program, inputs, numbers)


def restored(device: Device, value: Array | Donation | Error) -> Array | Error:
    """A donation as it was given, or the error that stands in its place."""
    if type(value) is not Donation:
        return value
    return guarded(device, lambda device, donation: donation.restored(device), value)


def run_unfused(
    device: Device, program: Program, inputs: Sequence[Array | Error], numbers: Numbers = ()
) -> list[Array | Error]:
    """As `run_isolating`, one node at a time."""
    graph = program.graph
    specs = [None if isinstance(each, Error) else spec_of(each) for each in inputs]
    binding = bind_symbols(graph, specs, numbers)
    values = dict(zip(graph.inputs, inputs))

    def spec_of_value(name: str) -> Spec:
        return spec_of(values[name])

    with np.errstate(all="ignore"):
        for at, node in enumerate(program.nodes):
            checkpoint()
            read = (values[name] for name in graph.reads(node))
            if not (failure := next((each for each in read if isinstance(each, Error)), None)):
                try:
                    if at in program.subprograms:
                        _run_control(device, program, at, values, binding)
                    else:
                        plan = program.exact_plan(range(at, at + 1), spec_of_value, binding)
                        _run_segment(device, plan.bind({}, binding), values)
                except Error as error:
                    failure = error.detached()
                    failure.origin = Origin(value=next(filter(None, node.outputs), ""))
            if failure:
                values.update(dict.fromkeys(node.outputs, failure))
                for name in graph.reads(node):
                    if program.last_reader[name] == at:
                        values.pop(name, None)
        return [guarded(device, contiguous, values[name]) for name in graph.outputs]


def guarded(
    device: Device, copy: Callable[[Device, Array], Array], value: Array | Error
) -> Array | Error:
    """``copy(device, value)``, or the error that stands in its place."""
    try:
        return value if isinstance(value, Error) else copy(device, value)
    except MemoryError as error:
        return device.out_of_memory(error)
    except Error as error:
        return error.detached()


def _run_segments(
    device: Device, program: Program, segment: Segment, values: dict[str, Array]
) -> None:
    """Run `segment` and all that follows it."""
    _run_segment(device, segment, values)
    while (end := segment.wiring.end) < len(program.nodes):
        if end in program.subprograms:
            _run_control(device, program, end, values, segment.binding)
            if end + 1 == len(program.nodes):
                return
        segment = program.segment_after(segment, lambda name: spec_of(values[name]))
        _run_segment(device, segment, values)


def _run_control(
    device: Device, program: Program, at: int, values: dict[str, Array], binding: Mapping[str, int]
) -> None:
    """Run the `if` or `loop` at a position among the program's nodes."""
    node, graph = program.nodes[at], program.graph
    own = sizes_of(symbols_in(node.attrs), graph.sizes, lambda name: spec_of(values[name]))
    numbers = with_symbols({"sizes": node.attrs.get("sizes", ())}, {**binding, **own})["sizes"]

    def run(name: str, inputs: list[Array]) -> list[Array]:
        inner = program.subprograms[at][name]
        segment = inner.first_segment([*map(spec_of, inputs)], numbers)
        local = dict(zip(inner.graph.inputs, inputs))
        inputs.clear()
        _run_segments(device, inner, segment, local)
        return [*map(local.get, inner.graph.outputs)]

    inputs = [values[name] if name else None for name in node.inputs]
    for name in graph.reads(node):
        if program.last_reader[name] == at:
            values.pop(name, None)
    try:
        try:
            outputs = run_control(device, node, inputs, run)
        except MemoryError as error:
            raise device.out_of_memory(error) from None
    except Error as error:
        if error.node is None:
            error.node = node.name or node.op
            error.args = (f"{node.op} ({error.node}): {error}",)
        raise
    values.update(pair for pair in zip(node.outputs, outputs) if pair[0] in program.last_reader)


def _run_segment(device: Device, segment: Segment, values: dict[str, Array]) -> None:
    wiring = segment.wiring
    inputs = [values.pop(name) if dies else values[name] for name, _, dies in wiring.imports]
    if not (profile := profile_of_request.get()):
        outputs = device.replay(
            segment, partial(_run_steps, device, segment.launches, wiring), inputs
        )
    else:
        outputs = _run_steps(device, *_with_timing(segment, profile.spans), inputs)
    for (name, _), array in zip(wiring.exports, outputs):
        values[name] = array


def _run_steps(
    device: Device, launches: Sequence[Launch], wiring: Wiring, inputs: list[Array]
) -> list[Array]:
    registers: list[Array] = [None] * wiring.register_count
    for _, at, _ in reversed(wiring.imports):
        registers[at] = inputs.pop()
    for work, reads, frees, writes, source in wiring.steps:
        checkpoint()
        running_node.set(source)
        arrays = [registers[at] for at in reads]
        for at in frees:  # Before the launch, so that it can tell which inputs it may overwrite.
            registers[at] = None
        try:
            try:
                results = launches[work](device, arrays)
            except MemoryError as error:
                raise device.out_of_memory(error) from None
        except Error as error:
            OPS[source.op].blame(error, source.name)
            raise
        for at, result in zip(writes, results):
            registers[at] = result
        arrays = results = result = registers[DISCARDED] = []
    return [registers[at] for _, at in wiring.exports]


def _with_timing(segment: Segment, spans: list[Span]) -> tuple[list[Launch], Wiring]:
    """A segment's launches and wiring, changed so that each step is timed to its end."""
    plan, steps = segment.plan(), segment.wiring.steps
    prefixes = ["fused " * isinstance(work, FusedLoop) for work in (plan.works if plan else ())]

    def launch(step: Step, device: Device, arrays: list[Array]) -> Sequence[Array | None]:
        start = time.perf_counter()
        results = segment.launches[step.work](device, arrays)
        device.synchronize()
        if len(spans) < MAX_SPANS:
            name = prefixes[step.work] + step.source.op if prefixes else step.source.op
            spans.append(Span("kernel", name, step.source.name, start, time.perf_counter()))
        return results

    numbered = [Step(at, *step[1:]) for at, step in enumerate(steps)]
    return [partial(launch, step) for step in steps], segment.wiring._replace(steps=numbered)
