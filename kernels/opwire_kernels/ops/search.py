"""searchsorted."""

import math

import numpy as np

from opwire_kernels.device import Array, Device, dtype_of
from opwire_kernels.fusion.evaluate import cast
from opwire_kernels.kernel import Call, kernel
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
    sequences, sought = (cast(device, each, common).reshape(rows, -1) for each in operands)
    out = call.empty()
    search_rows(device, out.reshape(rows, -1), sequences, sought, right)
    return [out]
