"""The steps that compute a list of primitives, and when each one's memory is free."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opwire_kernels.fusion.fuser import FusedStep, fuse
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import OWN_MEMORY
from opwire_ops.graph import Node
from opwire_ops.spec import Spec


class KernelStep(NamedTuple):
    """One call of an op's kernel. An output that nothing reads is named ""."""

    node: Node
    specs: Sequence[Spec]
    owns_first: bool

    @property
    def inputs(self) -> Sequence[str]:
        return self.node.inputs


class Step(NamedTuple):
    """Work, the graph's node that its errors name, and the values that are dead after it."""

    work: FusedStep | KernelStep
    source: Node
    frees: Sequence[str]


def schedule(
    nodes: Sequence[Node],
    specs: Mapping[str, Spec],
    sources: Sequence[Node],
    outputs: Collection[str],
) -> list[Step]:
    """The steps for `outputs`. `sources` has the graph's node that each of `nodes` comes from."""
    fused = fuse(nodes, specs, outputs)
    owners = _owners([work for _, work in fused])
    live, live_memory = {"", *outputs}, {owners.get(name) for name in outputs}
    steps = []
    for position, work in reversed(fused):
        checkpoint()
        read = [owners.get(name) for name in work.inputs]
        planned: FusedStep | KernelStep
        if isinstance(work, Node):
            wanted = [name if name in live else "" for name in work.outputs]
            first = work.inputs[0] if work.inputs else ""
            planned = KernelStep(
                Node(work.op, work.inputs, work.attrs, wanted),
                [specs[name] for name in work.outputs],
                owners.get(first) == first and first not in live_memory and read.count(first) == 1,
            )
        else:
            planned = work
        steps.append(Step(planned, sources[position], [*{*work.inputs} - live]))
        live.update(work.inputs)
        live_memory.update(read)
    return steps[::-1]


def _owners(steps: Sequence[Node | FusedStep]) -> dict[str, str]:
    """For each value that may lie in a temporary's memory, that temporary."""
    owners: dict[str, str] = {}
    for work in steps:
        if isinstance(work, FusedStep):
            owners[work.output] = work.output
        elif work.op in OWN_MEMORY:
            owners[work.outputs[0]] = work.outputs[0]
        elif work.inputs and work.inputs[0] in owners:
            owners.update(dict.fromkeys(work.outputs, owners[work.inputs[0]]))
    return owners
