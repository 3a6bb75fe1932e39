"""Loss functions."""

import math
from collections.abc import Sequence
from itertools import pairwise

from opwire_ops.attributes import Attr
from opwire_ops.builder import Value
from opwire_ops.catalog.elementwise import abs_, exp, log1p, maximum, not_equal, where
from opwire_ops.catalog.primitives import sum_
from opwire_ops.dtypes import INDEX, WIDE, store
from opwire_ops.op import Op
from opwire_ops.shape_context import ShapeContext
from opwire_ops.signature import Input, Output
from opwire_ops.spec import Spec
from opwire_ops.symbolic import Dim, at_least
from opwire_ops.symbolic.dims import product

sigmoid_loss = Op(
    "sigmoid_cross_entropy_with_logits",
    """Binary cross-entropy of each logit against its label.

    `out = pos_weight * label * softplus(-x) + (1 - label) * softplus(x)`, computed without
    overflow. All inputs have the same shape: nothing broadcasts or is reduced.
    """,
    inputs=[
        Input("x", WIDE, "The logits."),
        Input("label", WIDE, "The targets. Soft labels are allowed."),
        Input("pos_weight", WIDE, "Scales the positive term. 1 if absent.", optional=True),
    ],
    attrs=[
        Attr("normalize", "bool", "Divide by the number of labels that are not ignored.", False),
        Attr("ignore_index", "int", "A label exactly equal to this has a loss of 0.", -100),
    ],
    outputs=[Output("out", "The loss of each element.")],
)


@sigmoid_loss.shape
def sigmoid_loss_shape(
    ctx: ShapeContext, x: Spec, label: Spec, pos_weight: Spec | None, **_: object
) -> Spec:
    shape = x.shape
    for name, other in (("label", label), ("pos_weight", pos_weight)):
        if other:
            requirement = f"x and {name} must have the same shape"
            shape = ctx.same_shape(shape, other.shape, requirement, "This op does not broadcast.")
    return Spec.of(shape, x.dtype)


@sigmoid_loss.decomposition
def sigmoid_loss_parts(
    x: Value, label: Value, pos_weight: Value | None, *, normalize: bool, ignore_index: int
) -> Value:
    dtype = x.spec.dtype
    # No label equals an index that its dtype would round, and none equals NaN.
    is_exact = store([ignore_index], dtype).item() == ignore_index
    counted = not_equal(label, ignore_index if is_exact else math.nan)
    tail = log1p(exp(-abs_(x)))
    if pos_weight:
        loss = pos_weight * label * (maximum(-x, 0) + tail) + (1 - label) * (maximum(x, 0) + tail)
    else:  # The tail's two shares add up to 1, and would cancel badly for a label far from [0, 1].
        loss = label * maximum(-x, 0) + (1 - label) * maximum(x, 0) + tail
    loss = where(counted, loss, 0)
    return loss / maximum(sum_(counted), 1).astype(dtype) if normalize else loss


warpctc = Op(
    "warpctc",
    """The CTC loss of each sequence, and its derivative by the logits.

    The logits are unnormalised: the op applies softmax. Give both lengths (the padded form) or
    both offsets (the packed form). In the padded form, cells past a length are ignored.

    A sequence with fewer frames than its label has entries and adjacent repeats is infeasible.
    Its loss is +inf and its gradient 0, and the rest of the batch is unaffected. A length out
    of range is an error, and so is a used label that is `blank` or outside `[0, C)`.

    To mask a class, use -inf. If every path needs a logit below about -1e15, the gradient is lost
    to rounding.
    """,
    inputs=[
        Input("logits", WIDE, "`[T, B, C]`. Packed: `[R, ...]`, whose trailing dims make `C`."),
        Input("label", INDEX, "`[B, L]`. Packed: `[S, 1]`.", own_dtype=True),
        Input("logits_length", INDEX, "`[B]`: frames in use.", optional=True, own_dtype=True),
        Input("labels_length", INDEX, "`[B]`: labels in use.", optional=True, own_dtype=True),
    ],
    attrs=[
        Attr("blank", "int", "The class that stands for no label.", 0),
        Attr("norm_by_times", "bool", "Concerns backpropagation; changes neither output.", False),
        Attr("logits_offsets", "int", "`B + 1` row boundaries, from 0 to `R`.", is_list=True),
        Attr("label_offsets", "int", "`B + 1` row boundaries, from 0 to `S`.", is_list=True),
    ],
    outputs=[
        Output("loss", "`[B, 1]`: minus the log-probability of each label."),
        Output("warpctcgrad", "`[T, B, C]`, 0 past each end. Packed: `T` is the longest."),
    ],
)


@warpctc.shape
def warpctc_shape(
    ctx: ShapeContext,
    logits: Spec,
    label: Spec,
    logits_length: Spec | None,
    labels_length: Spec | None,
    *,
    blank: int,
    norm_by_times: bool,
    logits_offsets: Sequence[int] | None,
    label_offsets: Sequence[int] | None,
) -> list[Spec]:
    forms = {
        "logits_length": logits_length,
        "labels_length": labels_length,
        "logits_offsets": logits_offsets,
        "label_offsets": label_offsets,
    }
    given = [name for name, value in forms.items() if value is not None]
    ctx.require_attr(
        given in (list(forms)[:2], list(forms)[2:]), "give both lengths or both offsets", given
    )
    if logits_length and labels_length:
        frames, batch, classes = _padded_sizes(ctx, logits, label, logits_length, labels_length)
    else:
        frames, batch, classes = _packed_sizes(
            ctx, logits, label, logits_offsets or (), label_offsets or ()
        )
    ctx.require_attr(blank >= 0, "blank must be at least 0", blank)
    ctx.require(at_least(classes - 1, blank), f"blank ({blank}) must be below the class count")
    return [Spec.of((batch, 1), logits.dtype), Spec.of((frames, batch, classes), logits.dtype)]


def _padded_sizes(
    ctx: ShapeContext, logits: Spec, label: Spec, logits_length: Spec, labels_length: Spec
) -> tuple[Dim, Dim, Dim]:
    ctx.require(logits.rank == 3, "logits must be [T, B, C]")
    ctx.require(label.rank == 2, "label must be [B, L]")
    frames, batch, classes = logits.shape
    remedy = "Time comes first in logits: [T, B, C]."
    batch = ctx.equal(batch, label.shape[0], "logits and label must have one batch size", remedy)
    for name, lengths in (("logits_length", logits_length), ("labels_length", labels_length)):
        [batch] = ctx.same_shape([batch], lengths.shape, f"{name} must be [B]", remedy)
    return frames, batch, classes


def _packed_sizes(
    ctx: ShapeContext,
    logits: Spec,
    label: Spec,
    logits_offsets: Sequence[int],
    label_offsets: Sequence[int],
) -> tuple[Dim, Dim, Dim]:
    ctx.require(logits.rank >= 2, "packed logits must be [R, C]")
    ctx.same_shape(label.shape[1:], [1], "a packed label must be [S, 1]")
    ctx.require_attr(
        len(label_offsets) == len(logits_offsets),
        f"label_offsets must have {len(logits_offsets)} entries like logits_offsets",
        label_offsets,
    )
    for name, spec, offsets in (
        ("logits", logits, logits_offsets),
        ("label", label, label_offsets),
    ):
        rises = bool(offsets) and offsets[0] == 0 and all(a <= b for a, b in pairwise(offsets))
        ctx.require_attr(rises, f"{name}_offsets must start at 0 and never fall", offsets)
        requirement = f"{name} must have as many rows as its last offset, {offsets[-1]}"
        ctx.equal(spec.shape[0], offsets[-1], requirement)
    longest = max((b - a for a, b in pairwise(logits_offsets)), default=0)
    return longest, len(logits_offsets) - 1, product(logits.shape[1:])
