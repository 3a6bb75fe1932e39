"""Checks that take minutes or gigabytes. `make test-slow` runs them."""

import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from support.cases import ROOT
from support.servers import copy_project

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
    project = copy_project(tmp_path)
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
    assert list(tmp_path.glob("env/lib/*/site-packages/opwire_kernels/cuda/source/thrust/**/*.h"))
    if source == "wheel":
        call("env/bin/opwire", "check", "--device", "cpu", cwd=tmp_path)
        call("env/bin/opwire", "protos", "out", cwd=tmp_path)
        assert (tmp_path / "out/opwire/v1/graph.proto").exists()


_CLIENT_ALONE = """
import importlib.metadata, numpy as np, opwire as ow
print(*sorted(each.name.lower().replace("_", "-") for each in importlib.metadata.distributions()))
with ow.connect() as client:
    step = ow.jit(ow.grad(lambda x: (ow.swiglu(x) ** 2).sum()))
    assert np.asarray(step(ow.ones((2, 4)))).shape == (2, 4)
    graph = ow.capture(lambda x: ow.swiglu(x).reshape(-1), ow.Spec(["B", "2 * H"], "float32"))
    print(*client.infer_graph(graph).outputs)
"""


def test_the_client_wheel_needs_little_and_does_everything_but_serve(tmp_path, server, monkeypatch):
    project = copy_project(tmp_path)
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip = (tmp_path / "env/bin/pip", "--quiet")
    call(*pip, "wheel", "--no-deps", project / "client", cwd=tmp_path)
    [wheel] = tmp_path.glob("opwire_client-*.whl")
    call(*pip, "install", wheel, cwd=tmp_path)
    shutil.rmtree(project)

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for refused in (run("env/bin/opwire", "serve"), run("env/bin/opwire", "run", "abs", "1")):
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "opwire-client, which has no server" in refused.stderr
    monkeypatch.setenv("OPWIRE_SERVER", server.address)
    assert "opwire-client, which has no kernels" in run("env/bin/opwire", "check").stderr
    installed, shape = run("env/bin/python", "-c", _CLIENT_ALONE).stdout.splitlines()
    assert set(installed.split()) - {"pip", "setuptools", "typing-extensions"} == {
        *("opwire-client", "grpcio", "protobuf", "numpy"),
        *("googleapis-common-protos", "ml-dtypes", "safetensors", "tqdm"),
    }
    assert shape == "float32[B * H]"
    assert "[1 2]" in run("env/bin/opwire", "run", "abs", "[-1, 2]").stdout
    np.save(tmp_path / "x.npy", np.zeros((2, 3, 32, 32), "float32"))
    for model in ("onnx/resnet_ts.onnx", "paddle/resnet/model.json"):
        assert (
            "float32[2, "
            in run("env/bin/opwire", "run", ROOT / "tests/data" / model, "x.npy").stdout
        )
    assert run("env/bin/opwire", "protos", "out").returncode == 0
    assert len([*tmp_path.glob("out/opwire/v1/*.proto")]) == len(
        [*ROOT.glob("protos/*/v1/*.proto")]
    )


def test_both_distributions_have_the_same_floors():
    full, client = (
        set(tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"])
        for folder in (ROOT, ROOT / "client")
    )
    assert client < full
