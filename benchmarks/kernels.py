"""Times each op's kernel beside torch and NumPy, in one process and on the same threads.

opwire's time is the worker's whole job for resident inputs: finding the plan, allocating and
computing. Every result is compared with the peers' before anything is timed.
"""

import os

# NumPy asks for huge pages by itself, and torch only if told. Page faults would decide otherwise.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
# Idle OpenMP threads would spin on the cores during the next rival's turn.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import argparse
import contextvars
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from opwire import Spec
from opwire._convert import to_numpy
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.device import Device
from opwire_kernels.discovery import find_gpus
from opwire_kernels.executor import run_program
from opwire_kernels.memory.meter import Meter
from opwire_kernels.planner import Program
from opwire_ops.graph import graph_of_call
from timing import median_seconds
from workloads import Workload, model_workloads, workloads

METER = Meter()


def to_torch(array: np.ndarray, device: str) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def check(work: Workload, ours: list[np.ndarray], theirs: Any) -> None:
    theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
    for got, want in zip(ours, theirs, strict=True):
        want = to_numpy(want.cpu() if isinstance(want, torch.Tensor) else want, work.op)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), work.op
        # torch runs CTC's recursion in float32, and rounds bfloat16 at every step.
        slack = 2e-2 if work.op == "warpctc" or got.dtype.name == "bfloat16" else 1e-5
        if not np.array_equal(got, want):
            assert got.dtype.kind != "i", work.op
            np.testing.assert_allclose(got.astype("f4"), want.astype("f4"), slack, slack)


def measure(device: Device, work: Workload, rounds: int) -> dict[str, float]:
    specs = [Spec(array.shape, array.dtype) for array in work.inputs]
    program = Program(graph_of_call(work.op, specs, work.attrs, work.outputs))
    arrays = [device.upload(array) for array in work.inputs]
    tensors = [to_torch(array, device.kind) for array in work.inputs]

    def finished(result: Any) -> Any:
        if device.kind == "cuda":
            torch.cuda.synchronize()
        return result

    as_worker = contextvars.Context()  # Only opwire's arrays come from its allocator.
    as_worker.run(device.charge, METER, METER)
    rivals: dict[str, Callable[[], Any]] = {
        "opwire": lambda: finished(as_worker.run(run_program, device, program, arrays)),
        "torch": lambda: finished(work.with_torch(*tensors)),
    }
    if work.with_numpy and device.kind == "cpu":
        rivals["numpy"] = lambda: work.with_numpy(*work.inputs)
    ours = [device.download(array) for array in rivals["opwire"]()]
    for name in list(rivals)[1:]:
        check(work, ours, rivals[name]())
    return median_seconds(rivals, rounds)


def report(device: Device, scale: int, options: argparse.Namespace) -> None:
    peers = f"torch {torch.__version__}, NumPy {np.__version__}"
    print(f"\n{device.kind}: {device.description}; {peers}\n")
    for table in (workloads, model_workloads):
        chosen = (work for work in table(scale) if not options.ops or work.op in options.ops)
        print_table(device, chosen, options.rounds)


def print_table(device: Device, works: Iterable[Workload], rounds: int) -> None:
    print("| Op | Size | opwire, ms | torch, ms | NumPy, ms | torch / opwire |")
    print("|---|---|--:|--:|--:|--:|")
    ratios = []
    for work in works:
        times = measure(device, work, rounds)
        ratios.append(times["torch"] / times["opwire"])
        cells = [
            f"{times[n] * 1e3:.2f}" if n in times else "" for n in ("opwire", "torch", "numpy")
        ]
        print(f"| {work.op} | {work.size} | {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
    if ratios:
        print(f"\nGeometric mean of torch / opwire: {statistics.geometric_mean(ratios):.2f}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the ops to time (default: all)")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    cpu = CpuDevice()
    torch.set_num_threads(cpu.threads)
    report(cpu, 1, options)
    if find_gpus().names and torch.cuda.is_available():
        from opwire_kernels.cuda.device import CudaDevice

        report(CudaDevice(0), 4, options)


if __name__ == "__main__":
    main()
