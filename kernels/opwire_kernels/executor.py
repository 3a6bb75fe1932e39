"""Runs a graph: checks each node with its shape rule, and frees values after their last use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from opwire_kernels import ops as _registers_kernels  # noqa: F401
from opwire_kernels.device import Array, Device
from opwire_kernels.fusion.evaluate import contiguous, run_fusion
from opwire_kernels.fusion.fuser import FusedStep, fuse
from opwire_kernels.kernel import KERNELS, Call
from opwire_ops.attributes import Attrs
from opwire_ops.binding import bind_symbols, with_symbols
from opwire_ops.builder import decompose
from opwire_ops.errors import ResourceExhausted
from opwire_ops.graph import Graph, Node
from opwire_ops.inference import Ledger
from opwire_ops.op import Op, find_op
from opwire_ops.spec import Spec, spec_of


def run_graph(
    device: Device,
    graph: Graph,
    inputs: Sequence[Array],
    between_nodes: Callable[[], None] = lambda: None,
) -> list[Array]:
    """The graph's outputs, C-contiguous. `between_nodes` may raise to abandon the run."""
    binding = bind_symbols(graph, [*map(spec_of, inputs)])
    values = dict(zip(graph.inputs, inputs))
    last_reader: dict[str, Node | None] = dict.fromkeys(graph.outputs)
    needed: list[Node] = []
    for node in reversed(graph.nodes):
        if any(name in last_reader for name in node.outputs):
            needed.append(node)
            last_reader.update({n: node for n in node.inputs if n and n not in last_reader})

    with np.errstate(all="ignore"):
        for node in reversed(needed):
            if node is not needed[-1]:
                between_nodes()
            values.update(_run_node(device, node, values, binding, last_reader))
            for name in node.inputs:
                if last_reader.get(name) is node:
                    values.pop(name, None)
        return [contiguous(device, values[name]) for name in graph.outputs]


def _run_node(
    device: Device,
    node: Node,
    values: Mapping[str, Array],
    binding: Mapping[str, int],
    read_later: Mapping[str, object],
) -> dict[str, Array]:
    op = find_op(node.op)
    with op.blamed(node.name):
        arrays = op.bind_inputs([values.get(name) for name in node.inputs])
        attrs = with_symbols(op.bind_attrs(node.attrs), binding)
        specs = tuple(
            None if array is None else declared.describe(array)
            for declared, array in zip(op.signature.inputs, arrays)
        )
        try:
            if op.decompose or op.elementwise:
                node.check_output_count(1)
                results = [_run_plan(device, op, arrays, _plan(op, specs, _AttrsKey(attrs)))]
            else:
                outputs = op.infer(specs, attrs, Ledger())
                node.check_output_count(len(outputs))
                wanted = [name in read_later for name in node.outputs]
                wanted += [False] * (len(outputs) - len(wanted))
                results = list(KERNELS[op.name](Call(device, outputs, wanted), *arrays, **attrs))
        except MemoryError as error:
            raise ResourceExhausted(
                f"the {device.kind} worker ran out of memory ({error}). Work in smaller pieces.",
                "OUT_OF_MEMORY",
            ) from None
    return {name: result for name, result in zip(node.outputs, results) if name in read_later}


@dataclass(unsafe_hash=True)
class _AttrsKey:
    """Attributes as a cache key. Their text tells 0.0 from -0.0, and matches NaN with NaN."""

    attrs: Attrs = field(compare=False)
    text: str = ""

    def __post_init__(self) -> None:
        self.text = repr(self.attrs)


@dataclass(frozen=True)
class _Plan:
    steps: Sequence[Node | FusedStep]
    specs: Mapping[str, Spec]
    output: str


@functools.lru_cache(maxsize=1024)
def _plan(op: Op, inputs: tuple[Spec | None, ...], key: _AttrsKey) -> _Plan:
    """Check a call, decompose it and fuse its primitives."""
    graph, specs = decompose(op, inputs, key.attrs)
    return _Plan(fuse(graph, specs), specs, graph.outputs[0])


def _run_plan(device: Device, op: Op, arrays: Sequence[Array | None], plan: _Plan) -> Array:
    values = {each.name: array for each, array in zip(op.signature.inputs, arrays)}
    for step in plan.steps:
        operands = [values.get(name) for name in step.inputs]
        call = Call(device, [plan.specs[name] for name in step.outputs], [True])
        if isinstance(step, FusedStep):
            result = call.empty()
            run_fusion(device, result, step.fusion, operands, step.scalars)
        else:
            [result] = KERNELS[step.op](call, *operands, **step.attrs)
        values[step.outputs[0]] = result
    return values[plan.output]
