"""Runs a graph's `if` and `loop` nodes, whose attributes hold graphs. docs/wire.md defines them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import contiguous, copy
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.memory.overhead import charge_for_values
from opwire_ops.errors import InvalidArgument, ShapeError
from opwire_ops.graph import Graph, Node
from opwire_ops.spec import spec_of
from opwire_ops.symbolic import Expr

# Runs the graph in the attribute of that name. It empties the list, so that inputs can be reused.
RunGraph: TypeAlias = Callable[[str, list[Array]], list[Array]]


def subgraphs_of(node: Node) -> Mapping[str, Graph]:
    """The graphs of an `if` or a `loop`. Raises unless they fit the node."""
    names = ("then", "else") if node.op == "if" else ("body", "empty")
    graphs = {name: graph for name in names if isinstance(graph := node.attrs.get(name), Graph)}
    sizes, carried = node.attrs.get("sizes", ()), node.attrs.get("carried", 0)
    inputs, outputs = len(node.inputs), len(node.outputs)
    counts = [(len(graph.inputs), len(graph.outputs)) for graph in graphs.values()]
    if node.op == "if":
        fits = all(node.inputs) and counts == [(inputs - 1, outputs)] * 2
    else:
        fits = type(carried) is int and 0 <= carried <= min(outputs, inputs - 2)
        fits = fits and counts == [(inputs - 1, outputs + 1), (0, outputs - carried)]
        fits = fits and all(node.inputs[2:])
    if not (fits and type(sizes) is tuple and all(type(each) in (int, Expr) for each in sizes)):
        problem = f"the graph is malformed: the attributes of this {node.op} do not fit it."
        raise InvalidArgument(problem, "BAD_GRAPH", node.name or node.op)
    return graphs


def run_control(device: Device, node: Node, inputs: list[Array], run: RunGraph) -> list[Array]:
    """The outputs of an `if` or a `loop`. An absent input is None."""
    if node.op == "if":
        return run("then" if _number(device, inputs.pop(0)) else "else", inputs)
    most, condition = inputs.pop(0), inputs.pop(0)
    count = node.attrs.get("carried", 0)
    state, captured = inputs[:count], inputs[count:]
    inputs.clear()
    stacks: list[list[Array]] = [[] for _ in node.outputs[count:]]
    for index in itertools.count() if most is None else range(int(_number(device, most))):
        if condition is not None and not _number(device, condition):
            break
        checkpoint()
        state = run("body", _handed_over(device.upload(np.array(index, "int64")), state, captured))
        condition = state[0] if condition is not None else None
        for stack, item in zip(stacks, state[1 + count :]):
            charge_for_values(1, item.ndim)
            stack.append(item)
        state = state[1 : 1 + count]
    if stacks and not stacks[0]:
        return [*state, *run("empty", [])]
    return [*state, *(_stacked(device, stack) for stack in stacks)]


def _handed_over(index: Array, state: list[Array], captured: Sequence[Array]) -> list[Array]:
    inputs = [index, *state, *captured]
    state.clear()
    return inputs


def _number(device: Device, array: Array) -> float:
    if array.size != 1 or array.dtype.kind not in "biu":
        raise ShapeError(f"a condition or a count must be one bool or int, not {spec_of(array)}.")
    return device.download(contiguous(device, array)).item()  # type: ignore[no-any-return]


def _stacked(device: Device, items: list[Array]) -> Array:
    first = spec_of(items[0])
    out = device.empty((len(items), *first.sizes), dtype_of(items[0]))
    while items:
        checkpoint()
        if spec_of(item := items.pop()) != first:
            raise ShapeError(
                f"the passes of a loop give both {first} and {spec_of(item)} to stack."
            )
        copy(device, out[len(items), ...], item)
    return out
