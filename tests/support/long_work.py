"""Work that would take minutes, in little memory."""

import time

import numpy as np

import opwire as ow
from support.servers import cpu_seconds, wait_until


def endless():
    """Many short steps."""
    x = ow.full([1024, 1024], fill_value=1 / 1024, dtype="float64")
    for _ in range(2000):
        x = x @ x
    return x.sum()


def one_long_product():
    return (ow.ones((12, 4096, 4096), "float32") @ ow.ones((1, 4096, 4096), "float32")).sum()


def one_narrow_product():
    """Integers have no BLAS, and NumPy keeps the GIL for so small a result."""
    x = ow.ones((12_000_000, 22), "int32")
    return (x.T @ x).sum()


def one_long_sum():
    x = ow.asarray(np.linspace(0, 1, 60_000))
    return ow.tanh(ow.exp(x[:, None] * x)).sum()


def wait_for_rest(pid, seconds=5):
    """Until the process uses next to no CPU."""

    def rests():
        before = cpu_seconds(pid)
        time.sleep(0.3)
        return cpu_seconds(pid) - before < 0.05

    wait_until(rests, seconds)


def wait_for_work(pid):
    before = cpu_seconds(pid)
    wait_until(lambda: cpu_seconds(pid) > before + 0.3)
