"""The cases that the onnx package builds for each of its ops, and variations on them."""

import contextlib
import functools
import io
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


class NodeCase(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: dict
    tolerances: tuple


@functools.cache
def node_cases():
    """Those whose inputs and outputs are tensors."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        collected = collect_testcases(None)
    found = []
    for case in collected:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if all(each.type.HasField("tensor_type") for each in (*graph.input, *graph.output)):
            for each in graph.output:
                each.ClearField("type")
            del graph.value_info[:]
            arrays = {each.name: as_array(value) for each, value in zip(graph.output, outputs)}
            given, tolerances = [*map(as_array, inputs)], (case.rtol, case.atol)
            found.append(NodeCase(case.name, case.model, given, arrays, tolerances))
    return found


def variant(model, inputs, rng, gives_constants, hides_sizes):
    """`model`, perhaps with its small inputs as constants and its dims as symbols."""
    changed, binding = onnx.ModelProto(), {}
    changed.CopyFrom(model)
    del changed.graph.input[:]
    for declared, array in zip(model.graph.input, inputs):
        if gives_constants and array.ndim <= 1 and array.size <= 16 and array.dtype.kind in "ifb":
            changed.graph.initializer.append(numpy_helper.from_array(array, declared.name))
            continue
        changed.graph.input.append(declared)
        for dim, size in zip(changed.graph.input[-1].type.tensor_type.shape.dim, array.shape):
            dim.dim_value = size
            if hides_sizes and rng.random() < 0.8:
                dim.dim_param = rng.choice([f"n{size}", f"s{len(binding)}"])
                binding[dim.dim_param] = size
    return changed, binding


def mutated(model, rng):
    """`model`, with one thing about it made strange."""
    node, inputs = rng.choice(model.graph.node), model.graph.input
    number = rng.choice([0, 1, -1, 2, -3, 7, 64, 2**31, 2**63 - 1, -(2**63)])
    match rng.randrange(8):
        case 0 | 1 if node.attribute:
            each = rng.choice(node.attribute)
            each.i, each.f, each.s = number, rng.choice([0, -1, np.nan, np.inf]), b"\xff"
            each.ints[:] = [rng.choice([number, n]) for n in each.ints][: rng.choice([1, 9, 9])]
        case 2 if node.attribute:
            del node.attribute[rng.randrange(len(node.attribute))]
        case 3 if model.graph.initializer:
            tensor = rng.choice(model.graph.initializer)
            array = np.resize(as_array(tensor), rng.choice([tensor.dims[:], (), 0, 3, (2, 2)]))
            with np.errstate(all="ignore"):
                array[...] = np.array(rng.choice([number, np.nan, np.inf])).astype(array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 4 if node.input:
            names = ["", *(each.name for each in (*inputs, *model.graph.initializer))]
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 5:
            rng.choice(
                [lambda: node.output.append("extra"), lambda: node.input and node.input.pop()]
            )()
        case 6:
            model.opset_import[0].version = rng.randrange(0, 31)
        case _ if inputs:
            tensor = rng.choice(inputs).type.tensor_type
            if rng.random() < 0.2:
                tensor.ClearField(rng.choice(["shape", "elem_type"]))
            elif tensor.shape.dim and rng.random() < 0.5:
                del tensor.shape.dim[rng.randrange(len(tensor.shape.dim)) :]
            else:
                dims = tensor.shape.dim
                (rng.choice(dims) if dims and rng.random() < 0.6 else dims.add()).dim_value = (
                    abs(number) % 2**63
                )
    return model
