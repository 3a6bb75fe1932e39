"""The README, the docs and the demo do what they say."""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opwire as ow
from support.cases import ROOT
from support.servers import serving

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
DOCUMENTED_ADDRESS = "127.0.0.1:50051"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@pages_with("pycon")
def test_python_examples(page, server, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(blocks(page, "pycon")).replace(DOCUMENTED_ADDRESS, server.address)
    session = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert session.examples
    assert not doctest.DocTestRunner(optionflags=LOOSELY).run(session).failed


@pages_with("console")
def test_shell_examples(page, server, tmp_path):
    text = "".join(blocks(page, "console")).replace(DOCUMENTED_ADDRESS, server.address)
    if "$ grpcurl" in text and not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    examples = re.findall(r"^\$ (.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", text, re.M)
    assert examples
    for folder in ("examples", "protos", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for command, shown in examples:
        command = command.replace("\n> ", "\n")
        output = subprocess.check_output(command, shell=True, cwd=tmp_path, env=env, text=True)
        assert doctest.OutputChecker().check_output(shown, output, LOOSELY), output


def test_an_elementwise_op_is_added_in_one_file(tmp_path):
    shutil.copytree(ROOT / "ops/opwire_ops", tmp_path / "opwire_ops")
    [example] = blocks(ROOT / "docs/adding-an-op.md", "python")
    with (tmp_path / "opwire_ops/catalog/activations.py").open("a") as family:
        family.write(example)
    with serving(env={"PYTHONPATH": str(tmp_path)}) as server, ow.connect(server.address) as client:
        x = np.linspace(-9, 9, 100_000)
        np.testing.assert_allclose(client.execute("silu", [x])[0], x / (1 + np.exp(-x)), 1e-14)
        spec = ow.Spec(["N"], "float16")
        assert client.infer("silu", [spec]).outputs == [spec]


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_demo():
    output = subprocess.check_output([sys.executable, ROOT / "examples/speech.py"], text=True)
    assert "WE MEASURED THE TIME BEFORE AND AFTER THE CHANGE" in output
    assert "min(T, 1) <= u0 <= T" in output
