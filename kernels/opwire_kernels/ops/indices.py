"""The check on indices that come from data, worded once for every device."""

import numpy as np

from opwire_kernels.device import Array
from opwire_ops.errors import InvalidArgument
from opwire_ops.spec import format_dims


def first_outside(indices: Array, limit: int) -> int | None:
    """The flat position of the first index outside ``[0, limit)``, if there is one."""
    outside = (indices < 0) | (indices >= limit)
    return int(outside.argmax()) if outside.any() else None


def refuse_index(name: str, indices: Array, position: int | None, limit: int, remedy: str) -> None:
    """Raise for the index at a flat `position`, if a routine found one."""
    if position is not None:
        index = [*map(int, np.unravel_index(position, indices.shape))]
        raise InvalidArgument(
            f"{name}{format_dims(index) if index else ''} is {indices[tuple(index)].item()}, "
            f"outside [0, {limit}). {remedy}",
            "BAD_DATA",
        )
