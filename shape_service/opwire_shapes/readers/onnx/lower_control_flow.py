"""The lowerings of If, Loop and Scan, to the `if` and `loop` that a worker runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from opwire_ops import dtypes
from opwire_ops.declaration.value import Value as CatalogValue
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_shapes.contents.tensors import SequenceSpec
from opwire_shapes.engine.values import Value
from opwire_shapes.lowering.builder import ModelBuilder, Pass, Tensor
from opwire_shapes.lowering.operands import Unsupported, is_known, moved, number, ops
from opwire_shapes.readers.onnx.ops.sequences import Stack, as_stack
from opwire_shapes.readers.onnx.trace import Subgraphs, Trace, TracedNode


class Lowerer(Protocol):
    builder: ModelBuilder

    def spec_of(self, value: Value) -> Spec: ...
    def inline(self, trace: Trace, inputs: Sequence[Any] = ()) -> list[Any]: ...
    def nested(self, trace: Trace, inputs: Sequence[Any] = ()) -> list[Any]: ...


def lower_control_flow(lowerer: Lowerer, node: TracedNode, inputs: Sequence[Any]) -> Sequence[Any]:
    assert isinstance(node.call, Subgraphs)
    if not (lower := {"If": _if, "Loop": _loop, "Scan": _scan}.get(node.step.op)):
        raise Unsupported("")
    specs = [*map(lowerer.spec_of, node.outputs)]
    return lower(lowerer, node.call.attrs, node.call.traces, inputs, specs)


def _item_rank(spec: SequenceSpec) -> int:
    if spec.is_optional or (spec.any_item and spec.any_item.dims is None):
        raise Unsupported("with an optional, or a sequence whose items differ in rank")
    return spec.any_item.rank if spec.any_item else 0


def _packed(results: Sequence[Any], specs: Sequence[Spec]) -> list[CatalogValue]:
    """Values as they pass in and out of a subgraph: each sequence as one tensor."""
    return [
        as_stack(each, _item_rank(spec)).tensor if isinstance(spec, SequenceSpec) else each
        for each, spec in zip(results, specs, strict=True)
    ]


def _unpacked(builder: ModelBuilder, tensors: Sequence[Any], specs: Sequence[Spec]) -> list[Any]:
    def stack(tensor: Tensor, spec: SequenceSpec) -> Stack:
        shape = [builder.measured(tensor, axis) for axis in range(_item_rank(spec) + 1)]
        return Stack(tensor.described(Spec.of(shape, tensor.dtype)))

    pairs = zip(tensors, specs, strict=True)
    return [stack(each, spec) if isinstance(spec, SequenceSpec) else each for each, spec in pairs]


def _only_if(condition: CatalogValue, results: Sequence[Any]) -> list[Any]:
    """`results`, or an error if the data asks for a subgraph that inference found cannot run."""
    message = "the data chose a subgraph that cannot run on these shapes."
    return [
        ops.require(each, condition, message=message) if isinstance(each, Tensor) else each
        for each in results
    ]


def _if(
    lowerer: Lowerer,
    attrs: Mapping[str, Any],
    traces: Mapping[str, Trace],
    inputs: Sequence[Tensor],
    specs: Sequence[Spec],
) -> Sequence[Any]:
    [condition], builder = inputs, lowerer.builder
    if is_known(condition) and (
        taken := traces.get("then_branch" if number(condition) else "else_branch")
    ):
        return lowerer.inline(taken)
    if len(traces) == 1:
        [(name, trace)] = traces.items()
        results = lowerer.inline(trace)
        return _only_if(condition if name == "then_branch" else ops.logical_not(condition), results)
    outputs = builder.branch(
        condition,
        lambda: _packed(lowerer.nested(traces["then_branch"]), specs),
        lambda: _packed(lowerer.nested(traces["else_branch"]), specs),
    )
    return _unpacked(builder, outputs, specs)


def _never_entered(state: Sequence[Any], specs: Sequence[Spec], skips: CatalogValue) -> list[Any]:
    empty = [skips.builder.full([0], 0, spec.dtype) for spec in specs[len(state) :]]
    return _only_if(skips, [*state, *empty])


def _loop(
    lowerer: Lowerer,
    attrs: Mapping[str, Any],
    traces: Mapping[str, Trace],
    inputs: Sequence[Any],
    specs: Sequence[Spec],
) -> Sequence[Any]:
    (count, condition, *state), builder = inputs, lowerer.builder
    if not (trace := traces.get("body")):
        skips = ops.logical_not(condition) if condition else builder.full((), False, "bool")
        return _never_entered(state, specs, skips | (count < 1) if count else skips)
    index_spec, flag_spec, *all_specs = map(lowerer.spec_of, trace.inputs)
    # What a pass only hands on, as Paddle's exporter does with weights, is read from outside.
    pairs = enumerate(zip(trace.inputs[2:], trace.outputs[1:]))
    changing = [n for n, (before, after) in pairs if before.number != after.number]
    carried = [all_specs[n] for n in changing]

    def with_changes(new: Sequence[Any]) -> list[Any]:
        return [*(dict(enumerate(state)) | dict(zip(changing, new))).values()]

    def body(index: Tensor, before: list[Tensor]) -> Pass:
        given = [index.reshape(index_spec.shape), builder.full(flag_spec.shape, True, "bool")]
        continues, *rest = lowerer.nested(
            trace, [*given, *with_changes(_unpacked(builder, before, carried))]
        )
        return Pass(continues, _packed([rest[n] for n in changing], carried), rest[len(state) :])

    if count and is_known(count) and number(count) == dtypes.INT64_MAX:
        count = None
    always = lowerer.spec_of(trace.outputs[0]).values == (True,)
    if always and condition and is_known(condition) and number(condition):
        condition = None  # A GPU need then not be waited for at each pass.
    elif not condition and not always:  # As in ONNX Runtime, the body's condition still counts.
        condition = builder.full((), True, "bool")
    first = _packed([state[n] for n in changing], carried)
    outputs = builder.loop(count, condition, first, body, keeps_shapes=False)
    last = _unpacked(builder, outputs[: len(changing)], [specs[n] for n in changing])
    return [*with_changes(last), *outputs[len(changing) :]]


def _scan(
    lowerer: Lowerer,
    attrs: Mapping[str, Any],
    traces: Mapping[str, Trace],
    inputs: Sequence[Tensor],
    specs: Sequence[Spec],
) -> Sequence[Any]:
    builder, kept = lowerer.builder, len(inputs) - attrs["num_scan_inputs"]
    if any(each.spec.dims is None for each in inputs[kept:]):
        raise CannotInfer("the rank of a scanned input is unknown.")

    def listed(name: str) -> Sequence[int]:
        return attrs.get(f"scan_{name}") or [0] * (len(inputs) + len(specs))

    def turned(x: CatalogValue, is_reversed: int) -> CatalogValue:
        return ops.flip(x, axis=[0]) if is_reversed else x

    layouts = zip(inputs[kept:], listed("input_axes"), listed("input_directions"))
    scanned = [turned(moved(x, axis, 0), is_reversed) for x, axis, is_reversed in layouts]
    count = builder.full((), scanned[0].shape[0], "int64")
    if not (trace := traces.get("body")):
        return _never_entered(inputs[:kept], specs, count < 1)

    def body(index: Tensor, before: list[Tensor]) -> Pass:
        after = lowerer.nested(trace, [*before, *(ops.take(x, index) for x in scanned)])
        return Pass(None, after[:kept], after[kept:])

    outputs = builder.loop(count, None, inputs[:kept], body, keeps_shapes=False)
    stacks = zip(outputs[kept:], listed("output_axes"), listed("output_directions"))
    return [*outputs[:kept], *(moved(turned(x, back), 0, axis) for x, axis, back in stacks)]
