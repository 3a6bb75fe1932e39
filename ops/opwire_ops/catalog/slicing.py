"""Python's slice arithmetic, for sizes that may be symbolic."""

from collections.abc import Sequence
from dataclasses import replace

from opwire_ops.attributes import Attr
from opwire_ops.errors import CannotInfer
from opwire_ops.shape_context import ShapeContext
from opwire_ops.symbolic import Dim, at_least, maximum, minimum

# No tensor is this long, so such a bound means "to the end".
_ENDLESS = 2**62

AXES = Attr("axes", "int", "The axes to restrict. Others are taken whole.", (), is_list=True)
STARTS = replace(AXES, name="starts", doc="For each of `axes`, the first index.")
ENDS = replace(AXES, name="ends", doc="For each of `axes`, the index to stop before.")
STEPS = replace(AXES, name="steps", doc="For each of `axes`, a non-zero step. Empty means all 1.")


def _from_end(bound: Dim) -> bool:
    from_front = at_least(bound, 0)
    if not isinstance(from_front, bool):
        raise CannotInfer(f"the slice bound {bound} may or may not be negative.")
    return not from_front


def _is_endless(bound: Dim) -> bool:
    return isinstance(bound, int) and abs(bound) >= _ENDLESS


def slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    """``len(range(size)[start:end:step])``."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[start:end:step])
    if step < 0:  # Mirror the axis.
        start, end, step = -1 - start, -1 - end, -step
    if (_is_endless(start) and not _from_end(start)) or (_is_endless(end) and _from_end(end)):
        return 0
    # The slice starts at the greatest of `firsts` and stops at the least of `stops`.
    firsts = [0] if _is_endless(start) else [size + start, 0] if _from_end(start) else [start]
    stops = [size] if _is_endless(end) else [size + end] if _from_end(end) else [size, end]
    span = minimum(*(stop - first for stop in stops for first in firsts))
    if _is_endless(step):
        return minimum(maximum(0, span), 1)
    return maximum(0, (span + step - 1) // step)


def sliced_shape(
    ctx: ShapeContext,
    shape: Sequence[Dim],
    axes: Sequence[int],
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    steps: Sequence[int],
) -> list[Dim]:
    """The shape of the region that the four attributes select."""
    steps = steps or (1,) * len(axes)
    for name, given in (("starts", starts), ("ends", ends), ("steps", steps)):
        requirement = f"{name} must have one entry for each of the {len(axes)} axes"
        ctx.require_attr(len(given) == len(axes), requirement, given)
    ctx.require_attr(0 not in steps, "steps must be non-zero", steps)
    region = list(shape)
    for axis, start, end, step in zip(ctx.axes(axes, len(shape)), starts, ends, steps):
        region[axis] = slice_length(shape[axis], start, end, step)
    return region
