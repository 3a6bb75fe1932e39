"""Groups the elementwise nodes of a graph of primitives into fused steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opwire_kernels.fusion.program import Fusion, Instruction
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray
from opwire_ops.graph import Graph, Node
from opwire_ops.op import OPS
from opwire_ops.spec import Spec


@dataclass(frozen=True)
class FusedStep:
    """Computes one value in a single pass over `inputs`."""

    fusion: Fusion
    inputs: Sequence[str]
    scalars: Sequence[HostArray]
    outputs: Sequence[str]


def _is_fusable(node: Node) -> bool:
    return OPS[node.op].elementwise or node.op == "full"


def fuse(graph: Graph, specs: Mapping[str, Spec]) -> list[Node | FusedStep]:
    """The steps that compute the graph's outputs.

    An elementwise value is stored only if it is an output or another kind of op reads it.
    Fused steps compute all others again, which costs less than a trip to memory.
    """
    producers = {node.outputs[0]: node for node in graph.nodes if _is_fusable(node)}
    stored = set(graph.outputs)
    stored.update(name for node in graph.nodes if not _is_fusable(node) for name in node.inputs)
    steps: list[Node | FusedStep] = []
    for node in graph.nodes:
        if not _is_fusable(node):
            steps.append(node)
        elif node.outputs[0] in stored:
            steps.append(_fused_step(node.outputs[0], producers, specs))
    return steps


def _fused_step(output: str, producers: Mapping[str, Node], specs: Mapping[str, Spec]) -> FusedStep:
    reached = {output: None}
    for name, node in reversed(list(producers.items())):
        if name in reached:
            reached.update(dict.fromkeys(node.inputs))
    inputs = [name for name in reached if name not in producers]
    members = [name for name in producers if name in reached]
    constants = [name for name in members if producers[name].op == "full"]
    computed = [name for name in members if producers[name].op != "full"]
    register = {name: number for number, name in enumerate([*inputs, *constants, *computed])}

    def instruction(name: str) -> Instruction:
        operands = tuple(register[operand] for operand in producers[name].inputs)
        return Instruction(producers[name].op, operands, specs[name].dtype)

    fusion = Fusion(
        tuple(specs[name].dtype for name in inputs),
        tuple(specs[name].dtype for name in constants),
        tuple(map(instruction, computed)),
    )
    scalars = [
        dtypes.store([producers[name].attrs["fill_value"]], specs[name].dtype).reshape(())
        for name in constants
    ]
    return FusedStep(fusion, inputs, scalars, [output])
