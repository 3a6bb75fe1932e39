"""`opwire protos`."""

import argparse
from pathlib import Path

from google.rpc import status_pb2

import opwire_protos
from opwire._host.files import bad_file, holds_data, replacing

DESCRIPTION = """\
Write the .proto files of the protocol, for a client in another language.

FOLDER becomes their import root. It gets opwire/v1, and google/rpc's files for errors."""

EPILOG = """\
examples:
  opwire protos protos
  protoc -I protos --cpp_out=. protos/opwire/v1/*.proto"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="made if it is missing")


def _sources() -> dict[str, bytes]:
    own = Path(opwire_protos.__file__).parents[1] / "opwire/v1"
    errors = Path(status_pb2.__file__).parent
    paths = [*sorted(own.glob("*.proto")), errors / "status.proto", errors / "error_details.proto"]
    return {"/".join(path.parts[-3:]): path.read_bytes() for path in paths}


def main(options: argparse.Namespace) -> None:
    files = {options.folder / name: data for name, data in _sources().items()}
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if holds_data(path) and path.read_bytes() != data:
            raise bad_file(f"{path} is another version, or was edited. Delete it first.")
    for path, data in files.items():
        with replacing(path) as partial:
            partial.write_bytes(data)
        print(path.as_posix())
