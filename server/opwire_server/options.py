"""The flags of `opwire serve`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from opwire_ops.errors import InvalidArgument
from opwire_protos.addresses import DEFAULT_ADDRESS, Address, parse_address

_DESCRIPTION = """\
Run a server: a gRPC front, a worker process for each device, and one for shape inference.
It prints its address when it is ready. Ctrl-C or SIGTERM lets running requests finish."""

_EPILOG = """\
examples:
  opwire serve                               the CPU and every GPU, for this machine only
  opwire serve --devices cuda:0,cuda:1       two GPUs, or an error if one is missing
  opwire serve --listen 127.0.0.1:0          any free port
  opwire serve --services shape              shape inference alone

environment:
  OPWIRE_CACHE_DIR    where compiled kernels are kept (default: ~/.cache/opwire)"""


@dataclass(frozen=True)
class Options:
    listen: Address
    devices: Sequence[str] | None
    shapes: bool
    threads: int | None
    private: bool
    lease: float  # Seconds. 0 is for good.


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "opwire serve",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--listen",
        default=DEFAULT_ADDRESS,
        metavar="ADDRESS",
        help="HOST:PORT or unix:PATH (default: %(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=_names,
        metavar="LIST",
        help="any of cpu, cuda (every GPU), cuda:0, cuda:1, ... (default: all that are found)",
    )
    parser.add_argument(
        "--services",
        type=_names,
        default=["op", "shape"],
        metavar="LIST",
        help="op, shape, or both (default: op,shape)",
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="threads for CPU kernels (default: every core)"
    )
    parser.add_argument(
        "--session-timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="how long a client's arrays outlive its connection (default: %(default)s)",
    )
    parser.add_argument(
        "--insecure",
        action="store_true",
        help="allow an address that other machines can reach, though anyone there can then use "
        "the server and read its traffic",
    )
    # For ow.connect(): listen on a fresh socket, and end when standard input closes.
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    return parser


def parse_options(arguments: Sequence[str] | None = None) -> Options:
    parser = _parser()
    flags = parser.parse_args(arguments)
    if not set(flags.services) <= {"op", "shape"}:
        parser.error("--services takes op, shape or op,shape")
    if flags.devices and "op" not in flags.services:
        parser.error("--devices has no use without the op service")
    if flags.threads is not None and not 1 <= flags.threads <= 4096:
        parser.error("--threads must be from 1 to 4096")
    if not 0.1 <= flags.session_timeout <= 1e8:
        parser.error("--session-timeout must be from 0.1 to 100000000 seconds")
    address = parse_address(flags.listen)
    if not (address.is_local or flags.insecure):
        raise InvalidArgument(
            f"other machines can reach {address}, and opwire does not check who calls it. "
            "Listen on loopback and use an SSH tunnel, or add --insecure on a network you trust."
        )
    devices = flags.devices if "op" in flags.services else []
    lease = 0 if flags.private else flags.session_timeout  # A private server ends with its client.
    return Options(address, devices, "shape" in flags.services, flags.threads, flags.private, lease)
