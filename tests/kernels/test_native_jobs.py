"""What the CPU's generated kernels share: packed weights, helper threads and cancellation."""

import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwire as ow
from opwire_kernels.interrupts import Interrupted, Watch
from opwire_kernels.memory.meter import Meter
from opwire_kernels.ops.attention import Scoring, attend
from opwire_kernels.ops.convolution import convolve
from opwire_kernels.ops.linalg import multiply
from opwire_kernels.ops.pooling import Pool, pool_max
from opwire_kernels.ops.windows import Window
from support.devices import TunedCpu, product

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def factors(rows=20):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 900), "float32"), rng.standard_normal((130, 900), "float32")


def test_a_weight_is_packed_on_its_second_use_and_gives_the_same_bits():
    device, (x, weight) = TunedCpu(2), factors()
    first = product(device, x, weight.T)
    assert device.spare_bytes() == 0
    for _ in range(2):
        np.testing.assert_array_equal(product(device, x, weight.T), first)
        assert device.spare_bytes() >= weight.nbytes
    watcher = weakref.ref(weight)
    del weight
    assert (watcher(), device.spare_bytes()) == (None, 0)


def test_a_weight_that_is_written_is_read_afresh():
    device, (x, weight) = TunedCpu(2), factors()
    before = [product(device, x, weight.T) for _ in range(3)][-1]
    for step in (1, 2, 3):
        device.will_write(weight[5:])
        weight *= 2
        np.testing.assert_array_equal(product(device, x, weight.T), before * 2**step)
        assert device.spare_bytes() == 0


def test_products_see_every_change_to_a_resident_weight(client):
    rng = np.random.default_rng(0)
    x, host_weight = (rng.integers(-3, 4, each).astype("f4") for each in ((20, 512), (512, 512)))
    weight = ow.asarray(host_weight.copy())
    changes = [
        lambda w: w.__setitem__(3, 7.0),
        lambda w: w.__imul__(2),
        lambda w: w[:, 5].__iadd__(1),
        lambda w: w.__isub__(abs(w) * 2),
    ]
    for change in changes:
        for each in (weight, host_weight):
            change(each)
        for _ in range(3):
            np.testing.assert_array_equal(ow.asarray(x) @ weight, x @ host_weight)


def test_packed_weights_are_charged_and_can_be_freed():
    def run():
        device, (x, weight), meter = TunedCpu(2), factors(), Meter(1 << 30)
        meter.charge_numpy()
        for _ in range(2):
            product(device, x, weight.T)
        assert meter.used == device.spare_bytes(meter) > 0
        assert not device.free_spare(Meter())
        assert device.free_spare(meter)
        product(device, x, weight.T)
        assert meter.used == 0

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def test_requests_share_the_helpers():
    device, (x, weight) = TunedCpu(3), factors(50)
    calls = [(x[:rows], weight.T) for rows in (1, 3, 7, 50)] * 50
    alone = [product(device, *call) for call in calls[:4]] * 50

    def run(call):
        assert device.each(math.hypot, [(3,), (0,), (3,)], 4) == [5, 4, 5]
        return product(device, *call)

    with ThreadPoolExecutor(6) as pool:
        for got, want in zip(pool.map(run, calls), alone):
            np.testing.assert_array_equal(got, want)


def _ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


def _room(*shape):
    return np.empty(shape, "float32")


_LONG = 2**19
_WIDE = Window((_LONG,), (1,), (1,), (0,), (0,))
ENDLESS = {
    "product": lambda d: multiply(d, _ones(64, 2**40), _ones(2**40, 64), (64, 64), None),
    "depthwise": lambda d: convolve(
        d,
        _room(1, 1, 4 * _LONG),
        _ones(1, 1, 5 * _LONG),
        _ones(1, 1, _LONG).copy(),
        None,
        _WIDE,
        None,
    ),
    "pool": lambda d: pool_max(
        d,
        _room(1, 1, 1, _LONG),
        None,
        _ones(1, 1, 1, 2 * _LONG - 1),
        Pool(Window((1, _LONG), (1, 1), (1, 1), (0, 0), (0, 0))),
    ),
    "attention": lambda d: attend(
        d,
        _room(1, 1, 9, 4),
        _room(1, 1, 9, 2),
        _ones(1, 1, 9, 4),
        *[_ones(1, 1, 2**40, 4)] * 2,
        Scoring(1.0),
    ),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_endless_work_can_be_cancelled(name):
    def cancel():
        checks.append(threading.current_thread())
        if len(checks) == 5:
            raise Interrupted

    device, checks, (x, weight) = TunedCpu(3), [], factors()
    want = product(device, x, weight.T)
    with pytest.raises(Interrupted), Watch(cancel):
        ENDLESS[name](device)
    assert checks == [threading.current_thread()] * 5
    np.testing.assert_array_equal(product(device, x, weight.T), want)
