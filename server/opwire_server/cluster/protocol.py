"""What the front, the driver and the keepers say to each other.

A TCP connection to a keeper begins with its secret and one byte, the purpose.

- After LINK, it is a connection to the worker, as link.py describes.
- After START comes a line of settings. The keeper replaces its worker, which lasts as long as that
  connection. It passes on the worker's lines of JSON, and adds its own, each with one key: `pid`
  at once, `log`, `activity` while the worker is silent, and `status` at the end.

The front gives the driver a Demand. The driver answers with lines of JSON: a `slot` with the
`endpoint` of its actor, or with none once that is lost. An `error` may explain that, or stand
alone. `settled` says that the first actors have had their time to start.
"""

import json
import socket
import struct
from typing import NamedTuple

SECRET_BYTES = 32
START, LINK = b"S", b"L"


class Demand(NamedTuple):
    """
    Attributes:
        kinds: Of "cpu" and "cuda".
        cores: What each CPU worker takes. None is its whole node, or with `workers`, one.
        workers: How many of each kind. None is as many as the nodes have room for.
    """

    address: str
    kinds: list[str]
    cores: int | None
    workers: int | None


class Endpoint(NamedTuple):
    """Where a keeper listens, and what it has.

    Attributes:
        secret: In hexadecimal.
        share: Its part of its node's cores.
    """

    node: str
    host: str
    port: int
    secret: str
    kind: str
    cores: int
    share: float


def line_of(message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"


def tune(connection: socket.socket) -> None:
    """Small frames leave at once, and closing resets it, which overtakes any data on its way."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
