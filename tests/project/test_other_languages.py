"""The .proto files that the command writes, and the Node example that loads them."""

import shutil
import subprocess
import sys

import pytest

from support.cases import ROOT
from support.servers import opwire


def test_the_protos_compile_alone_and_no_edit_is_lost(tmp_path):
    written = opwire("protos", "out", cwd=tmp_path).stdout.split()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iout", "-oall.pb", *written]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    assert opwire("protos", "out", cwd=tmp_path).returncode == 0
    (edited := tmp_path / "out/opwire/v1/spec.proto").write_text("// Mine")
    assert "was edited" in opwire("protos", "out", cwd=tmp_path).stderr
    assert edited.read_text() == "// Mine"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_the_node_example(server, tmp_path):
    for name in ("client.js", "package.json"):
        shutil.copy(ROOT / "examples/node" / name, tmp_path)
    opwire("protos", "protos", cwd=tmp_path)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    output = subprocess.check_output(["node", "client.js", server.address], cwd=tmp_path, text=True)
    assert output.splitlines() == [
        "shape: [ 'B', 'H // 2' ]",
        "requires: H % 2 == 0",
        "piece: [ 1, 2 ]",
        "piece: [ 3, 4 ]",
    ]
