"""Recurrent layers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opwire_ops.declaration.value import Value
from opwire_ops.errors import CannotInfer
from opwire_ops.spec import Spec
from opwire_shapes.contents.context import Context
from opwire_shapes.lowering.builder import Pass, Tensor
from opwire_shapes.lowering.operands import (
    along,
    clipped,
    item,
    moved,
    ops,
    refuse_if,
    with_absent,
)
from opwire_shapes.readers.onnx.ops.elementwise import ACTIVATIONS
from opwire_shapes.readers.onnx.ops.quantization import centred, dynamically_quantized
from opwire_shapes.readers.onnx.registry import (
    MICROSOFT,
    Lowered,
    Node,
    Result,
    Shape,
    lowering,
    rule,
)

# The default activations, and for each of the catalog's gates, the position of ONNX's.
_CELLS = {
    "LSTM": (("Sigmoid", "Tanh", "Tanh"), (0, 2, 3, 1)),
    "GRU": (("Sigmoid", "Tanh"), (1, 0, 2)),
    "RNN": (("Tanh",), (0,)),
}
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    **ACTIVATIONS,
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
}
_PARAMETER_COUNTS = {
    "Affine": 2,
    "ScaledTanh": 2,
    "HardSigmoid": 2,
    "LeakyRelu": 1,
    "ThresholdedRelu": 1,
    "Elu": 1,
}


@rule("GRU", "LSTM", "RNN")
def recurrent(
    ctx: Context, x: Spec, w: Spec, r: Spec, *others: Spec | None, direction: str, layout: int = 0
) -> Result:
    ctx.require(x.rank == w.rank == r.rank == 3, "X, W and R must have three dims")
    ctx.equal(x.shape[2], w.shape[2], "X must have as many features as W")
    length, batch = x.shape[1::-1] if layout else x.shape[:2]
    directions, hidden = 1 + (direction == "bidirectional"), r.shape[2]
    last: Shape = (batch, directions, hidden) if layout else (directions, batch, hidden)
    for initial in filter(None, others[2:4]):
        last = ctx.same_shape(last, initial.shape, "an initial state must fit the batch")
    return [(batch, length, directions, hidden) if layout else (length, *last), last, last]


class _Layer(NamedTuple):
    """One direction of a recurrent node. `biases` are the input's and the hidden state's.

    If `is_quantized`, what multiplies a weight is first rounded to 8 bits.
    """

    input_weight: Value
    hidden_weight: Value
    biases: Sequence[Value]
    state: Sequence[Value]
    peepholes: Value | None
    activations: Sequence[Callable[[Value], Value]]
    is_quantized: bool

    def gates(self, joined: Value, axis: int = -1) -> list[Value]:
        width = self.hidden_weight.shape[1]
        count = self.hidden_weight.shape[0] // width
        assert isinstance(count, int)
        return [along(joined, axis, n * width, (n + 1) * width) for n in range(count)]

    def product(self, x: Value, weight: Value) -> Value:
        if self.is_quantized:
            steps, scale, zero = dynamically_quantized(x)
            x = centred(steps, zero) * scale
        return ops.matmul(x, weight, transpose_y=True)

    def recurred(self, hidden: Value) -> Value:
        return self.product(hidden, self.hidden_weight) + self.biases[1]


def _lstm_step(layer: _Layer, given: Value, state: Sequence[Value], couples: bool) -> list[Value]:
    (hidden, cell), (gate, squash, show) = state, layer.activations
    admit, out, keep, new = layer.gates(given + layer.recurred(hidden))
    peepholes = layer.gates(layer.peepholes) if layer.peepholes else None
    admit = gate(admit + peepholes[0] * cell if peepholes else admit)
    keep = 1 - admit if couples else gate(keep + peepholes[2] * cell if peepholes else keep)
    cell = keep * cell + admit * squash(new)
    return [gate(out + peepholes[1] * cell if peepholes else out) * show(cell), cell]


def _gru_step(
    layer: _Layer, given: Value, state: Sequence[Value], resets_last: bool
) -> list[Value]:
    [hidden], (gate, squash) = state, layer.activations
    own, inputs = layer.gates(layer.recurred(hidden)), layer.gates(given)
    keep, reset = gate(inputs[0] + own[0]), gate(inputs[1] + own[1])
    if resets_last:
        recalled = reset * own[2]
    else:
        weight, bias = layer.gates(layer.hidden_weight, 0)[2], layer.gates(layer.biases[1])[2]
        recalled = ops.matmul(reset * hidden, weight, transpose_y=True) + bias
    return [(1 - keep) * squash(inputs[2] + recalled) + keep * hidden]


def _stepped(
    node: Node,
    layer: _Layer,
    x: Value,
    lengths: Value | None,
    is_reversed: bool,
    step: Callable[[Value, Sequence[Value]], Sequence[Value]],
) -> Sequence[Value]:
    """A layer as a loop on the worker, for the cells that the catalog has no op for."""
    projected = layer.product(x, layer.input_weight) + layer.biases[0]

    def one_step(index: Tensor, before: list[Tensor]) -> Pass:
        time = -index + (x.shape[0] - 1) if is_reversed else index
        after = step(ops.take(projected, time), before)
        if not lengths:
            return Pass(None, after, after[:1])
        counts = (time < lengths.astype("int64")).reshape((x.shape[1], 1))
        state = [ops.where(counts, new, old) for new, old in zip(after, before)]
        return Pass(None, state, [ops.where(counts, after[0], 0)])

    *state, out = node.builder.loop(
        node.builder.full((), x.shape[0], "int64"), None, layer.state, one_step
    )
    return [ops.flip(out, axis=[0]) if is_reversed else out, *state]


def _activations(
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
    op: str,
) -> list[Callable[[Value], Value]]:
    by_lower_case, lists = (
        {name.lower(): name for name in _ACTIVATIONS},
        (iter(alphas), iter(betas)),
    )

    def activation(position: int, given: str) -> Callable[[Value], Value]:
        refuse_if(given.lower() not in by_lower_case, f"with the activation {given}")
        name = by_lower_case[given.lower()]
        found = [
            p
            for each in lists[: _PARAMETER_COUNTS.get(name, 0)]
            if (p := next(each, None)) is not None
        ]
        limit = None if op == "LSTM" and position % 3 == 2 else clip  # The cell is not clipped.
        return lambda x: _ACTIVATIONS[name](clipped(x, -limit, limit) if limit else x, *found)

    return [*itertools.starmap(activation, enumerate(names))]


@lowering("GRU", "LSTM", "RNN", widens=True)
def lower_recurrent(
    node: Node,
    x: Value,
    w: Tensor,
    r: Tensor,
    *others: Tensor | None,
    op: str,
    direction: str,
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> Lowered:
    bias, lengths, *initial, peepholes = with_absent(others, 5)
    is_quantized, op = op == "DynamicQuantizeLSTM", op.removeprefix("DynamicQuantize")
    x, (defaults, order) = moved(x, 1, 0) if layout else x, _CELLS[op]
    count, rows, zeros = 1 + (direction == "bidirectional"), r.shape[1], node.builder.full
    if not isinstance(rows // r.shape[2], int):
        raise CannotInfer("the hidden size must be known before the node runs.")
    names = tuple(each.decode() for each in activations) or defaults * count
    functions = _activations(names, activation_alpha, activation_beta, clip, op)
    is_plain = names == defaults * count and not (clip or peepholes or input_forget or is_quantized)
    results = []
    for n in range(count):
        both = item(bias, 0, n) if bias else zeros([2 * rows], 0, x.dtype)
        blank = zeros((x.shape[1], r.shape[2]), 0, x.dtype)
        layer = _Layer(
            item(w, 0, n),
            item(r, 0, n),
            [along(both, 0, 0, rows), along(both, 0, rows)],
            [item(each, layout, n) if each else blank for each in initial[: 1 + (op == "LSTM")]],
            peepholes and item(peepholes, 0, n),
            functions[n * len(defaults) : (n + 1) * len(defaults)],
            is_quantized,
        )
        is_reversed = bool(n) or direction == "reverse"
        if is_plain and (op == "LSTM" or linear_before_reset):
            parts = [layer.gates(each, 0) for each in (*layer[:2], *layer.biases)]
            weights = [ops.concat(*(gates[at] for at in order)) for gates in parts]
            cell = ops.lstm if op == "LSTM" else ops.gru
            results.append(cell.outputs(x, *weights, *layer.state, lengths, reverse=is_reversed))
            continue

        def step(given: Value, state: Sequence[Value], layer: _Layer = layer) -> Sequence[Value]:
            if op == "LSTM":
                return _lstm_step(layer, given, state, bool(input_forget))
            if op == "GRU":
                return _gru_step(layer, given, state, bool(linear_before_reset))
            return [layer.activations[0](given + layer.recurred(state[0]))]

        results.append(_stepped(node, layer, x, lengths, is_reversed, step))
    steps, *states = zip(*results)
    if lengths:  # As in ONNX Runtime, a sequence with no step ends with zeros.
        has_steps = (lengths > 0).reshape((x.shape[1], 1))
        states = [(*(ops.where(has_steps, last, 0) for last in each),) for each in states]
    out = ops.stack(*steps, axis=1)
    return [
        moved(out, 2, 0) if layout else out,
        *(ops.stack(*each, axis=layout) for each in states),
    ]


@rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def quantized_lstm(
    ctx: Context, x: Spec, w: Spec, r: Spec, *others: Spec | None, direction: str = "forward"
) -> Result:
    ctx.require(w.rank == r.rank == 3, "W and R must have three dims")
    w, r = (Spec.of((each.shape[0], *each.shape[:0:-1]), x.dtype) for each in (w, r))
    shapes: Any = recurrent(ctx, x, w, r, *others, direction=direction)
    return [Spec.of(shape, x.dtype) for shape in shapes]


@lowering("DynamicQuantizeLSTM", domain=MICROSOFT)
def lower_quantized_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    *others: Any,
    op: str,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
) -> Lowered:
    def dequantized(weight: Tensor, *parameters: Tensor) -> Any:
        scale, zero = (each.reshape((weight.shape[0], -1, 1)) for each in parameters)
        return centred(moved(weight, 2, 1), zero) * scale

    weights = dequantized(w, *others[5:7]), dequantized(r, *others[7:9])
    return lower_recurrent(
        node, x, *weights, *others[:5], op=op, direction=direction, input_forget=input_forget
    )
