"""The registry of kernels: one for each op that has no decomposition or formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opwire_kernels.device import Array, Device
from opwire_ops.op import Op
from opwire_ops.spec import Spec

Kernel = Callable[..., Sequence[Array | None]]
K = TypeVar("K", bound=Kernel)

KERNELS: dict[str, Kernel] = {}


@dataclass(frozen=True)
class Call:
    """What a kernel is told, beside its checked inputs and attributes.

    Attributes:
        outputs: From the shape rule. Only sizes that depend on data are still symbolic.
        wanted: Which outputs are read. The kernel may give None for the others.
    """

    device: Device
    outputs: Sequence[Spec]
    wanted: Sequence[bool]

    def empty(self, position: int = 0) -> Array:
        """Memory for one of the outputs."""
        return self.device.empty(self.outputs[position].sizes, self.outputs[position].dtype)


def kernel(op: Op) -> Callable[[K], K]:
    """Register ``function(call, *arrays, **attrs)``, which gives the op's outputs."""

    def register(function: K) -> K:
        if KERNELS.setdefault(op.name, function) is not function:
            raise ValueError(f"op {op.name} has two kernels")
        return function

    return register
