"""The CPU's tuned routines against their plain forms."""

import bisect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opwire as ow
from opwire_kernels.cpu import routines as _registers_forms  # noqa: F401
from opwire_kernels.cpu.device import CpuDevice
from opwire_kernels.routine import NEVER, ROUTINES
from opwire_server.check.cases.routine_calls import ROUTINE_CALLS, routine_call
from opwire_server.check.cases.sizes import first_compiled_size
from support.cases import ROOT, assert_same
from support.devices import (
    JOB_FUNCTIONS,
    TUNED,
    assert_fused_is_unfused,
    assert_matches_plain,
    execute,
)


def test_every_routine_has_a_cpu_form_and_a_routine_call():
    tuned = [routine for routine in ROUTINES if routine.threshold != NEVER]
    assert all("cpu" in routine.forms for routine in tuned)
    assert {name.split("/")[0] for name in ROUTINE_CALLS} == {routine.name for routine in tuned}


@pytest.mark.parametrize("name", ROUTINE_CALLS)
@pytest.mark.kernels
def test_both_sides_of_each_threshold(name, monkeypatch):
    """Finds the sizes at which the routine turns compiled, and then threaded."""
    [routine] = [each for each in ROUTINES if name.startswith(f"{each.name}/")]
    compiled, device, stages = routine.forms["cpu"], CpuDevice(4), []

    def watched(_, *args):
        spy = CpuDevice(4)
        spy.each = lambda loop, parts, *rest: (
            stages.append(len(parts)) or device.each(loop, parts, *rest)
        )
        spy.run = lambda job, *words: (
            stages.append(min(job.threads, job.tasks)) or device.run(job, *words)
        )
        stages.append(1)
        return compiled(spy, *args)

    def stage(n):
        """0 for the plain form, and else the number of threads."""
        stages.clear()
        execute(device, *routine_call(name, n))
        return max(stages, default=0)

    monkeypatch.setitem(routine.forms, "cpu", watched)
    for threads in (1, 2, 3):
        ceiling = next(n for n in (4**power for power in range(1, 12)) if stage(n) >= threads)
        first = bisect.bisect_left(range(ceiling), threads, lo=1, key=stage)
        assert stage(first - 1) < threads <= stage(first)
        assert threads > 1 or first == first_compiled_size(name)  # Where `opwire check` looks.
        for n in (first - 1, first):
            assert_matches_plain(device, *routine_call(name, n))
    assert_matches_plain(device, *routine_call(name, 2 * first + 1))


@pytest.mark.parametrize("name", ["mark_classes/int32", "scatter_last/repeats"])
def test_threads_report_the_first_bad_index(name):
    op, inputs, attrs = routine_call(name, 300)
    inputs[-1].reshape(-1)[[-2, -150, -5]] = [-1, 2**30, -9]
    assert_matches_plain(TUNED, op, inputs, attrs)


@pytest.mark.kernels
def test_requests_can_share_the_thread_pool():
    calls = [routine_call(name, 600) for name in ROUTINE_CALLS] * 3
    alone = [execute(TUNED, *call) for call in calls]
    with ThreadPoolExecutor(6) as pool:
        for got, want in zip(pool.map(lambda call: execute(TUNED, *call), calls), alone):
            assert_same(got, want)


_LERP = """
import sys, numpy as np
from opwire_kernels.cache import SETTINGS
from support.devices import CpuDevice, execute
x = np.ones(int(sys.argv[1]), "float32")
assert execute(CpuDevice(), "lerp", [x, 3 * x, x / 2], {})[0].min() == 2
print("numba" in sys.modules, SETTINGS.compiles)
"""


def lerp_in_new_process(size, cache):
    env = {**os.environ, "OPWIRE_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", _LERP, str(size)]
    return subprocess.check_output(command, env=env, cwd=ROOT / "tests", text=True)


@pytest.mark.parametrize(("op", "is_compiled"), [(ow.sqrt, True), (ow.exp, False)])
def test_a_long_chain_is_compiled_sooner_only_if_that_changes_no_bit(op, is_compiled):
    class Watched(CpuDevice):
        jobs = 0

        def run(self, job, *words):
            self.jobs += 1
            super().run(job, *words)

    def chain(x):
        for n in range(2, 6):
            x = op(x * x + 0.3) / n
        return x

    x, device = np.random.default_rng(0).random(40_001, "float32"), Watched(2)
    assert_fused_is_unfused(device, ow.capture(chain, ow.Spec(x.shape, "float32")), [x])
    assert device.jobs == is_compiled


def test_small_work_loads_no_compiler(tmp_path):
    assert lerp_in_new_process(100, tmp_path) == "False 0\n"


@pytest.mark.slow
def test_kernels_are_compiled_once_unless_their_file_is_damaged(tmp_path):
    assert lerp_in_new_process(200_000, tmp_path / "here") == f"True {1 + JOB_FUNCTIONS}\n"
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert lerp_in_new_process(300_001, moved) == "True 0\n"
    kernel = max(moved.rglob("*.kernel"), key=os.path.getsize)
    kernel.write_bytes(kernel.read_bytes()[:-9])
    assert lerp_in_new_process(200_000, moved) == "True 1\n"


@pytest.mark.slow
def test_an_unusable_cache_folder_is_no_obstacle(tmp_path):
    (tmp_path / "file").touch()
    assert (
        lerp_in_new_process(200_000, tmp_path / "file" / "cache") == f"True {1 + JOB_FUNCTIONS}\n"
    )
