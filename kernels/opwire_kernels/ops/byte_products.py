"""byte_matmul, and its plain form by products of floats."""

from opwire_kernels.device import Array, Device
from opwire_kernels.fusion.evaluate import cast, contiguous, fill, run_fusion
from opwire_kernels.fusion.program import Fusion, Instruction
from opwire_kernels.interrupts import checkpoint
from opwire_kernels.kernel import Call, kernel
from opwire_kernels.ops.linalg import matrix_product
from opwire_kernels.routine import routine
from opwire_ops.catalog import linalg

# A float32 holds each sum of this many products of two bytes exactly.
_EXACT_TERMS = 512
_ADD_TO_TOTAL = Fusion(
    ("int32", "float32"),
    (),
    (Instruction("astype", (1,), "int32"), Instruction("add", (0, 2), "int32")),
)


@routine(1 << 21, lambda out, x, weight: out.size * x.shape[1] + 16 * weight.size)
def multiply_bytes(device: Device, out: Array, x: Array, weight: Array) -> None:
    """``out[...] = x @ weight.T``, for C-contiguous matrices. `weight` may be float32 already."""
    x, weight = cast(device, x, "float32"), cast(device, weight, "float32")
    fill(device, out, 0)
    for start in range(0, x.shape[1], _EXACT_TERMS):
        checkpoint()
        left, right = (each[:, start : start + _EXACT_TERMS] for each in (x, weight))
        sums = matrix_product(device, left, right.T, out.shape)
        run_fusion(device, out, _ADD_TO_TOTAL, [out, sums], ())


@kernel(linalg.products.byte_matmul)
def byte_matmul(call: Call, x: Array, weight: Array) -> list[Array]:
    device, out = call.device, call.empty()
    if x.size and weight.size:
        x, weight = contiguous(device, x).reshape(-1, x.shape[-1]), contiguous(device, weight)
        multiply_bytes(device, out.reshape(len(x), -1), x, weight)
    else:
        fill(device, out, 0)
    return [out]
