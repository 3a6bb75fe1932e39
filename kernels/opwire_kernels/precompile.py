"""`python -m opwire_kernels.precompile`: fills the kernel cache with the usual ops' kernels.

It covers single ops on float32. A fused chain is particular to its program, and is compiled when
it first runs.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opwire_kernels import cache, self_test
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.cuda.recording import RecordingGpu
from opwire_kernels.device import Device
from opwire_kernels.reference import run_on
from opwire_ops.declaration.op import all_signatures
from opwire_ops.dtypes import HostArray
from opwire_ops.errors import InvalidArgument
from opwire_ops.graph import graph_of_call
from opwire_ops.spec import spec_of

_Call = tuple[str, Sequence[HostArray], dict[str, Any]]


class _AlwaysCompilingCpu(CpuDevice):
    def prefers_tuned(self, work: int, threshold: int) -> bool:
        return super().prefers_tuned(threshold, threshold)


def _structured_calls(x: HostArray) -> list[_Call]:
    rows, columns = x.shape
    indices, lengths = np.zeros(x.shape, "int64"), np.ones(rows, "int64")
    volume = (1, 1, 1, 1, columns)
    image, filters = np.ones((1, 32, 16, 16), x.dtype), np.ones((32, 32, 3, 3), x.dtype)
    return [
        *((op, [x, np.array(0.5, x.dtype)], {}) for op in ("add", "multiply", "divide")),
        *((op, [x], {"axis": [axis]}) for op in ("sum", "mean", "max") for axis in (0, 1)),
        ("lerp", [x, x, np.array(0.5, x.dtype)], {}),
        ("where", [x > 0, x, x], {}),
        ("pad", [x], {"paddings": [4, 4, 4, 4]}),
        ("masked_select", [x, x > 0], {}),
        ("take", [x, lengths], {"axis": 0}),
        ("put_along_axis", [x, indices, x], {"reduce": "add"}),
        ("put_along_axis", [x, indices, x], {}),
        ("one_hot", [lengths], {"num_classes": columns}),
        ("sequence_mask", [lengths], {"max_len": columns}),
        ("sequence_mask", [np.ones(4096, "int64")], {"max_len": 1024}),
        ("split", [np.hstack([x, x])], {"sections": [columns, columns], "axis": 1}),
        ("searchsorted", [x[0], np.tile(x[0], 256)], {}),
        ("topk", [x], {"k": 1}),
        ("cumulative_sum", [x], {"axis": 1}),
        ("unique", [indices], {}),
        ("unique", [np.array([0, 1 << 62])], {}),
        ("unique_consecutive", [indices], {}),
        ("unpool3d", [x[0].reshape(volume), indices[0].reshape(volume)], {"ksize": [1, 1, 1]}),
        *(("matmul", [left, x], {"transpose_y": True}) for left in (x, x[:1])),
        *(("conv", [image, filters], {"padding": 1, "stride": stride}) for stride in (1, 3)),
        *(("conv", [image, filters[:8]], {"stride": stride}) for stride in (1, 2)),
        *((op, [image], {"kernel_size": 2}) for op in ("max_pool", "avg_pool")),
        *(("attention", [query, image, image], {}) for query in (image, image[:, :, :1])),
        ("warpctc", [x[None], lengths[:, None].astype("int32"), lengths, lengths], {}),
    ]


def precompile(device: Device) -> None:
    def run(op: str, inputs: Sequence[HostArray], attrs: dict[str, Any]) -> None:
        run_on(device, graph_of_call(op, [*map(spec_of, inputs)], attrs), inputs)

    x = np.ones((8, 64), "float32")
    for signature in all_signatures():
        with suppress(InvalidArgument):  # These inputs are a guess, which many ops refuse.
            run(signature.name, [x for each in signature.inputs if not each.optional], {})
    for call in _structured_calls(x):
        run(*call)


def precompile_for_gpus(capabilities: Sequence[int]) -> None:
    from opwire_kernels.cuda import nvrtc

    precompile(gpu := RecordingGpu())
    for graph, inputs in (*self_test.calls(), self_test.repeated_call()):
        run_on(gpu, graph, inputs)
    for source in {source for source, _ in gpu.kernels}:
        for capability in capabilities:
            nvrtc.compiled(source, capability)


def main() -> None:
    parser = argparse.ArgumentParser("python -m opwire_kernels.precompile", description=__doc__)
    parser.add_argument(
        "--cuda",
        nargs="*",
        type=int,
        default=[],
        metavar="CAPABILITY",
        help="also compile for GPUs such as 80 and 90, which need not be present",
    )
    capabilities = parser.parse_args().cuda
    precompile(_AlwaysCompilingCpu(1))
    if capabilities:
        precompile_for_gpus(capabilities)
    print(f"Compiled {cache.SETTINGS.compiles} kernels into {cache.directory()}")


if __name__ == "__main__":
    main()
