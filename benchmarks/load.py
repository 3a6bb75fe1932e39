"""Small ops from many clients at once, and from one client beside heavy work."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import opwire as ow
from report import Goal, heading, ms, row
from servers import serving

SECONDS = 5
CLIENTS = 16


def small_op(client: ow.Client, floats: int = 16) -> Callable[[], object]:
    inputs = [np.random.default_rng(0).random(floats, np.float32), np.ones((), np.float32)]
    np.testing.assert_array_equal(client.execute("add", inputs)[0], inputs[0] + 1)
    return lambda: client.execute("add", inputs)


def bulk_transfer(client: ow.Client) -> Callable[[], object]:
    return small_op(client, 16 << 20)


def new_kernel(client: ow.Client) -> Callable[[], object]:
    """Each call has a chain that the worker has not compiled. The first also loads numba."""
    x = ow.asarray(np.random.default_rng(0).random(1 << 18, np.float32))
    chains = itertools.product((ow.tanh, ow.exp, ow.sigmoid, ow.abs), repeat=5)

    def run() -> None:
        y = x
        for step in next(chains):
            y = step(-y)
        ow.evaluate(y)

    return run


def repeat(address: str, prepare: Callable, everyone_is_ready) -> list[float]:
    """A client's process. Gives the seconds of each call."""
    with ow.connect(address) as client:
        work, times = prepare(client), []
        everyone_is_ready.wait(120)
        end = time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            work()
            times.append(time.perf_counter() - start)
        return times


def together(*jobs: Callable) -> tuple[list[list[float]], float]:
    """Each job's times on a new server with an empty kernel cache, and how busy the cores were."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        address = stack.enter_context(serving("--devices=cpu", f"--cache-dir={cache}"))
        ready = stack.enter_context(context.Manager()).Barrier(len(jobs) + 1)
        pool = stack.enter_context(ProcessPoolExecutor(len(jobs), context))
        clients = [pool.submit(repeat, address, job, ready) for job in jobs]
        ready.wait(120)
        percent = psutil.cpu_percent(SECONDS - 0.2, percpu=True)
        busy = np.mean([percent[core] for core in os.sched_getaffinity(0)]) / 100
        return [client.result() for client in clients], float(busy)


def main() -> None:
    columns = ("ops a second", "median, ms", "p99, ms", "worst, ms", "cores busy")
    heading("Small ops from", *columns)
    measured = {}
    for name, small, heavy in (
        ("1 client", 1, []),
        (f"{CLIENTS} clients", CLIENTS, []),
        ("1 client, beside 64 MiB transfers", 1, [bulk_transfer]),
        ("1 client, beside compiles", 1, [new_kernel]),
    ):
        each, busy = together(*[small_op] * small, *heavy)
        times = np.concatenate(each[:small])
        median, p99, worst = ms(np.percentile(times, [50, 99, 100]))
        measured[small, *heavy] = len(times) / SECONDS, busy
        row(name, len(times) / SECONDS, median, p99, worst, f"{busy:.0%}")
        if heavy:
            Goal(f"Small op's p99 {name.partition(', ')[2]}, ms", p99, 20, True).record()
    (alone, _), (many, busy) = measured[1,], measured[CLIENTS,]
    # Either will do: if all cores are busy, the machine is the limit, and not the server.
    Goal(f"{CLIENTS} clients: either ops a second / 1 client's", many / alone, 3).record()
    Goal(f"{CLIENTS} clients: or the share of the cores that is busy", busy, 0.9).record()


if __name__ == "__main__":
    main()
