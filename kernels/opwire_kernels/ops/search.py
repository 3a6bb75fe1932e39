"""searchsorted and repeat_indices."""

import math

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.indices import first_outside, refuse_index
from opwire_kernels.ops.unique import sortable
from opwire_kernels.routine import routine
from opwire_ops import catalog, dtypes


@routine(1 << 12)
def search_rows(device: Device, out: Array, sequences: Array, values: Array, right: bool) -> None:
    """Search each row of `sequences` for the same row of `values`. NaN sorts last."""
    for row in range(len(out)):
        out[row] = np.searchsorted(sequences[row], values[row], "right" if right else "left")


@kernel(catalog.search.searchsorted)
def searchsorted(
    call: Call, sorted_sequence: Array, values: Array, *, right: bool, **_: object
) -> list[Array]:
    device, [spec] = call.device, call.outputs
    if not (values.size and sorted_sequence.size):
        return [device.zeros(spec.sizes, spec.dtype)]
    operands = (sorted_sequence, values)
    common = dtypes.name_of(np.result_type(*(dtypes.compute_type(dtype_of(a)) for a in operands)))
    rows = math.prod(sorted_sequence.shape[:-1])
    sequences, sought = (
        sortable(device, cast(device, each, common)).reshape(rows, -1) for each in operands
    )
    out = call.empty()
    search_rows(device, out.reshape(rows, -1), sequences, sought, right)
    return [out]


@kernel(catalog.search.repeat_indices)
def repeat_indices(call: Call, counts: Array) -> list[Array]:
    device, counts = call.device, cast(call.device, counts, "int64")
    if not counts.size:
        return [counts]
    bad = first_outside(counts, dtypes.INT64_MAX)
    refuse_index("counts", counts, bad, dtypes.INT64_MAX, "A count must not be negative.")
    device.check_room([int(counts.sum(dtype="float64"))], "int64")  # The exact sum might wrap.
    ends = device.xp.cumsum(counts)
    out = device.empty([int(ends[-1])], "int64")
    if out.size:
        search_rows(device, out[None], ends[None], device.xp.arange(out.size)[None], True)
    return [out]
