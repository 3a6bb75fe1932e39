"""Generates the Python stubs of the protos."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from generated_files import ROOT, write_or_check

PROTOS = ROOT / "protos"
STUBS = PROTOS / "opwire_protos" / "v1"

# The proto package stays opwire.v1, but in Python that name belongs to the client.
_PYTHON_PACKAGE = re.compile(r"\bopwire\.v1(?= import |\.\w+_pb2\b)")


def protoc(pattern: str, *options: str) -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={PROTOS}", *options]
    for plugin in ("protoc-gen-mypy", "protoc-gen-mypy_grpc"):
        command.append(f"--plugin={plugin}={Path(sys.executable).with_name(plugin)}")
    subprocess.run([*command, *sorted(PROTOS.glob(f"opwire/v1/{pattern}"))], check=True)


def generate() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as out:
        protoc("*.proto", f"--python_out={out}", f"--mypy_out=quiet:{out}")
        protoc("*_service.proto", f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}")
        return {
            STUBS / path.name: _PYTHON_PACKAGE.sub("opwire_protos.v1", path.read_text())
            for path in Path(out, "opwire", "v1").iterdir()
        }


if __name__ == "__main__":
    write_or_check(generate(), __doc__)
