"""Checks that take minutes or gigabytes. `make test-slow` runs them."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from support.cases import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_a_tensor_of_more_than_two_gibibytes_goes_there_and_back(client):
    count = 2**31 + 12345  # Offsets pass 32 bits too.
    x = np.resize(np.arange(251, dtype="uint8"), count)
    [out] = client.execute("pad", [x], {"paddings": [1, 0], "pad_value": 9})
    assert (out.shape, out[0]) == ((count + 1,), 9)
    step = 1 << 26
    assert all(
        np.array_equal(out[1:][n : n + step], x[n : n + step]) for n in range(0, count, step)
    )


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run([*map(str, command)], cwd=cwd, env=env, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs(tmp_path, source):
    # A copy, so that what is tested is the working tree and not the last commit.
    project = tmp_path / "project"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".venv*", ".git", "build", ".*_cache")
    )
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip = (tmp_path / "env/bin/pip", "--quiet")
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", project, cwd=tmp_path)
        [requirement] = tmp_path.glob("opwire-*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (
            ["init", "--quiet"],
            ["add", "."],
            [*author, "commit", "--quiet", "-m", "Copy"],
        ):
            call("git", *step, cwd=project)
        requirement = f"git+file://{project}"
    call(*pip, "install", requirement, cwd=tmp_path)
    shutil.rmtree(project)

    x = np.random.default_rng(0).standard_normal((512, 512))
    np.save(tmp_path / "x.npy", x)
    call("env/bin/opwire", "run", "swiglu", "x.npy", "--out", "y.npy", cwd=tmp_path)
    a, b = np.split(x, 2, axis=1)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), a / (1 + np.exp(-a)) * b, rtol=1e-12)
    assert list(tmp_path.glob("env/lib/*/site-packages/opwire_kernels/cuda/source/ctc.cu"))
