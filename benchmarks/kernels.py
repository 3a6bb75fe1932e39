"""Times large ops on resident inputs, through a real client and server, beside local torch.

A CPU worker reuses freed memory, and torch takes fresh pages for each large result. So on the CPU
every op is timed again "with reuse", after giving this process the worker's malloc settings.
"""

import argparse
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch_setup import can_use, finished, to_torch, torch

# isort: split
import numpy as np

import opwire as ow
from opwire._convert import to_numpy
from opwire_server.process import keep_free_memory
from report import Goal, heading, ms, row
from servers import each_device
from timing import median_seconds
from workloads import Workload, core_workloads, model_workloads

STREAMING = (
    "lerp",
    "swiglu",
    "sigmoid_cross_entropy_with_logits",
    "pad",
    "one_hot",
    "sequence_mask",
)
COPY_BYTES = 256 << 20
QUEUED = 8  # On a GPU, this many calls share one round trip.


class Result(NamedTuple):
    op: str
    size: str
    moved_bytes: int
    seconds: dict[str, float]

    def speedup(self, peer: str = "torch") -> float:
        return self.seconds[peer] / self.seconds["opwire"]


def check(work: Workload, ours: list[np.ndarray], theirs: Any) -> None:
    theirs = theirs if isinstance(theirs, list | tuple) else [theirs]
    for got, want in zip(ours, theirs, strict=True):
        want = to_numpy(want.cpu(), work.op)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), work.op
        # torch runs CTC's recursion in float32, and rounds bfloat16 at every step.
        slack = 2e-2 if work.op == "warpctc" or got.dtype.name == "bfloat16" else 1e-5
        if not np.array_equal(got, want):
            assert got.dtype.kind != "i", work.op
            assert np.allclose(*(np.asarray(each, "f4") for each in (got, want)), slack, slack)


def recorded(work: Workload, inputs: list[ow.Array]) -> list[ow.Array]:
    outputs = ow.call(work.op, *inputs, **work.attrs)
    return [outputs[n] for n in work.outputs or range(len(outputs))]


def gpu_rivals(work: Workload, tensors: list[torch.Tensor]) -> dict[str, Callable[[], Any]]:
    """Each does the work `QUEUED` times, but for the last."""
    # With inputs of its own, no call can be merged with another.
    copies = [[*map(ow.asarray, work.inputs)] for _ in range(QUEUED)]
    ow.evaluate(copies)
    compiled = torch.compile(work.with_torch)
    return {
        "opwire": lambda: ow.evaluate([recorded(work, inputs) for inputs in copies]),
        "torch": lambda: finished([work.with_torch(*tensors) for _ in copies]),
        "torch.compile": lambda: finished([compiled(*tensors) for _ in copies]),
        "one call": lambda: ow.evaluate(recorded(work, copies[0])),
    }


def measure(device: str, work: Workload, rounds: int) -> Result:
    arrays, tensors = [*map(ow.asarray, work.inputs)], [to_torch(x, device) for x in work.inputs]
    ow.evaluate(arrays)
    ours = ow.fetch(recorded(work, arrays))
    check(work, ours, work.with_torch(*tensors))
    moved_bytes = sum(each.nbytes for each in (*work.inputs, *ours))
    del ours
    rivals = {
        "opwire": lambda: ow.evaluate(recorded(work, arrays)),
        "torch": lambda: work.with_torch(*tensors),
    }
    if device != "cpu":
        rivals = gpu_rivals(work, tensors)
    median_seconds(rivals, 2)
    if work.op in STREAMING:
        rivals |= copiers(device)
    seconds = median_seconds(rivals, rounds)
    for name in ("opwire", "torch", "torch.compile") if device != "cpu" else ():
        seconds[name] /= QUEUED
    return Result(work.op, work.size, moved_bytes, seconds)


def copiers(device: str) -> dict[str, Callable[[], Any]]:
    """Ways to copy `COPY_BYTES` between buffers that are already in use."""
    source, target = torch.ones(2, COPY_BYTES // 4, device=device)
    ways = {"copy by torch": lambda: finished(target.copy_(source))}
    if device == "cpu":
        threads = torch.get_num_threads()
        pool = ThreadPoolExecutor(threads)
        parts = [np.array_split(each.numpy(), threads) for each in (target, source)]
        ways["copy by memcpy"] = lambda: list(pool.map(np.copyto, *parts))
    return ways


def report(title: str, results: list[Result], again: list[Result]) -> None:
    """`again` has the same ops beside a torch that reuses memory, or on a GPU, nothing."""
    timed = ("opwire", "torch", *(() if again else ("torch.compile", "one call")))
    runs = [results, again] if again else [results]
    ratios = ("torch / opwire", "with reuse")[: len(runs)]
    heading(title, "Size", *(f"{name}, ms" for name in timed), *ratios, words=2)
    for each, *others in zip(*runs):
        times = ms(each.seconds[name] for name in timed)
        row(each.op, each.size, *times, *map(Result.speedup, (each, *others)))
    means = (statistics.geometric_mean(map(Result.speedup, run)) for run in runs)
    row("Geometric mean", "", *[""] * len(timed), *means)


def record_goals(name: str, results: list[Result], floor: float) -> None:
    speedups = [*map(Result.speedup, results)]
    Goal(f"{name} / opwire, geometric mean", statistics.geometric_mean(speedups), 2).record()
    Goal(f"{name} / opwire, worst op", min(speedups), floor).record()


def report_bandwidth(device: str, results: list[Result]) -> None:
    heading("Streaming op", "Size", "GB/s", "copy, GB/s", "op / copy", words=2)
    shares = []
    for each in results:
        copy = min(time for name, time in each.seconds.items() if name.startswith("copy"))
        ours, best = each.moved_bytes / each.seconds["opwire"] / 1e9, 2 * COPY_BYTES / copy / 1e9
        shares.append(ours / best)
        row(each.op, each.size, ours, best, shares[-1])
    Goal(f"Streaming ops on {device}: bandwidth / copy's, worst op", min(shares), 0.8).record()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the ops to time (default: all)")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=int, default=4, help="the size, in units of 16 Mi elements")
    options = parser.parse_args()

    def results(device: str) -> list[list[Result]]:
        return [
            [
                measure(device, work, options.rounds)
                for work in table(options.scale)
                if not options.ops or work.op in options.ops
            ]
            for table in (core_workloads, model_workloads)
        ]

    for client in each_device():
        if not can_use(device := client.device):
            continue
        (core, model), core_again, model_again = results(device), [], []
        if device == "cpu":
            keep_free_memory()
            core_again, model_again = results(device)
        if core:
            report("Core op", core, core_again)
            record_goals(f"Core ops on {device}: torch", core, 0.8 if device == "cpu" else 0.9)
        if core_again:
            record_goals("Core ops on cpu: torch with reuse", core_again, 0.8)
        if streaming := [each for each in core if each.op in STREAMING]:
            report_bandwidth(device, streaming)
        if model:
            report("Model op", model, model_again)


if __name__ == "__main__":
    main()
