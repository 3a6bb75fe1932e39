"""viterbi_decode and warprnnt.

Both are recursions whose every step is a few array operations over the whole batch, so NumPy
and CuPy run the same code. They work in float64, whatever the inputs are.
"""

from typing import Any, NamedTuple

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast, contiguous
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.indices import check_labels, first_outside, on_host, refuse_index
from opwire_ops import catalog
from opwire_ops.dtypes import HostArray


def _lengths(device: Device, name: str, lengths: Array, least: int, most: int) -> HostArray:
    given = on_host(device, lengths)
    bad = first_outside(given, most + 1, least)
    refuse_index(name, given, bad, most + 1, "It counts the steps in use.", least)
    return given


@kernel(catalog.sequences.viterbi_decode)
def viterbi_decode(
    call: Call, potentials: Array, transitions: Array, lengths: Array, *, include_bos_eos_tag: bool
) -> list[Array]:
    device, xp, (batch, steps, tags) = call.device, call.device.xp, potentials.shape
    counts = _lengths(device, "lengths", lengths, 1, steps)
    longest = int(counts.max(initial=0))
    path = device.zeros((batch, longest), "int64")
    if not batch:
        return [call.empty(), path]
    device.check_room((batch, tags, tags), "float64")
    emitted, moves = cast(device, potentials, "float64"), cast(device, transitions, "float64")
    is_live = device.upload(np.arange(longest)[:, None] < counts)
    origins = device.empty((longest, batch, tags), "int64")

    best = emitted[:, 0] + (moves[-1] if include_bos_eos_tag else 0)
    for t in range(1, longest):
        checkpoint()
        arrivals = best[:, :, None] + moves
        origins[t] = arrivals.argmax(1)
        best = xp.where(is_live[t][:, None], arrivals.max(1) + emitted[:, t], best)
    if include_bos_eos_tag:
        best = best + moves[-2]
    scores, tag, rows = best.max(1), best.argmax(1), xp.arange(batch)
    is_possible = scores != -np.inf  # Else every path ties.
    for t in reversed(range(longest)):
        checkpoint()
        path[:, t] = xp.where(is_live[t] & is_possible, tag, 0)
        if t:
            tag = xp.where(is_live[t], origins[t][rows, tag], tag)
    return [cast(device, scores, dtype_of(potentials)), path]


class _Lattice(NamedTuple):
    """A transducer's lattices, skewed so that ``[d, b, u]`` is the node ``t = d - u``.

    Every step then leads from one `d` to the next. A step that leaves a lattice weighs -inf.
    """

    blanks: Array
    labels: Array
    classes: Array
    is_end: Array
    arrivals: Array
    total: Array


def _lattice(device: Device, input: Array, *integers: Array, blank: int) -> _Lattice:
    xp, (batch, steps, slots, width) = device.xp, input.shape
    frames = _lengths(device, "input_lengths", integers[1], 1, steps)
    lengths = _lengths(device, "label_lengths", integers[2], 0, slots - 1)
    label, used = on_host(device, integers[0]), np.arange(slots) < lengths[:, None]
    check_labels(label, used[:, :-1], width, blank)
    classes = device.upload(np.where(used, np.pad(label, ((0, 0), (0, 1))), blank))

    arrivals = device.empty((steps + slots, batch, slots), "float64")
    b, u = xp.arange(batch)[:, None], xp.arange(slots)
    t = xp.arange(len(arrivals))[:, None, None] - u
    frames, lengths = device.upload(frames)[:, None], device.upload(lengths)[:, None]
    inside, at = (t >= 0) & (t < frames), t.clip(0, steps - 1)
    may_wait = (u == lengths) | ((u < lengths) & (t < frames - 1))
    scores = contiguous(device, input)
    blanks, labels = (
        xp.where(inside & fits, scores[b, at, u, emitted].astype("float64"), -np.inf)
        for fits, emitted in ((may_wait, xp.full_like(u, blank)), (u < lengths, classes))
    )

    arrivals[0] = xp.where(u == 0, 0.0, -np.inf)
    for d in range(1, len(arrivals)):
        checkpoint()
        arrivals[d] = arrivals[d - 1] + blanks[d - 1]
        if slots > 1:
            by_label = (arrivals[d - 1] + labels[d - 1])[:, :-1]
            arrivals[d, :, 1:] = xp.logaddexp(arrivals[d, :, 1:], by_label)
    total = arrivals[frames + lengths, b, lengths]
    return _Lattice(blanks, labels, classes, (t == frames) & (u == lengths), arrivals, total)


@kernel(catalog.sequences.warprnnt)
def warprnnt(call: Call, input: Array, *integers: Array, blank: int, **_: Any) -> list[Array]:
    if not len(input):
        return [call.empty()]
    total = _lattice(call.device, input, *integers, blank=blank).total
    return [cast(call.device, 0 - total[:, 0], dtype_of(input))]


@kernel(catalog.sequences.warprnnt_grad)
def warprnnt_grad(
    call: Call, input: Array, *integers: Array, blank: int, fastemit_lambda: float
) -> list[Array]:
    device, xp, (batch, steps, slots, _) = call.device, call.device.xp, input.shape
    out = device.zeros(input.shape, dtype_of(input))
    if not batch:
        return [out]
    blanks, labels, classes, is_end, arrivals, total = _lattice(
        device, input, *integers, blank=blank
    )

    # Going backwards, each step's weight takes in that of all the ways from it to the end.
    onward = xp.where(is_end[-1], 0.0, -np.inf)
    for d in reversed(range(len(arrivals) - 1)):
        checkpoint()
        blanks[d] += onward
        labels[d, :, :-1] += onward[:, 1:]
        onward = xp.where(is_end[d], 0.0, xp.logaddexp(blanks[d], labels[d]))

    b, t, u = xp.arange(batch)[:, None, None], xp.arange(steps)[:, None], xp.arange(slots)
    before = arrivals - xp.where(total == -np.inf, np.inf, total)
    by_label, by_blank = (-xp.exp(before + each)[t + u, b, u] for each in (labels, blanks))
    out[b, t, u, classes[:, None]] = (by_label * (1 + fastemit_lambda)).astype(out.dtype)
    out[..., blank] = by_blank.astype(out.dtype)  # Last, since unused labels stand as blanks.
    return [out]
