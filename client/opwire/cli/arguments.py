"""Arguments that several commands share."""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from opwire._client.client import Client
from opwire._client.connection import DEFAULT_TIMEOUT
from opwire._host.private_server import PrivateServer
from opwire._transport.channel import GrpcTransport
from opwire._transport.credentials import Access
from opwire_ops.declaration.attributes import Attr
from opwire_ops.declaration.op import OPS, find_op
from opwire_ops.declaration.signature import Signature
from opwire_ops.errors import InvalidArgument, quote
from opwire_ops.symbolic.parser import split_at_commas

ABSENT = ("-", "none", "null")
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def add_server(parser: argparse.ArgumentParser, fallback: str) -> None:
    group = parser.add_argument_group(
        "connecting", "Each is also a variable, such as OPWIRE_TOKEN."
    )
    group.add_argument(
        "--server",
        metavar="ADDRESS",
        default=os.environ.get("OPWIRE_SERVER") or None,
        help=f"HOST:PORT or unix:PATH (default: $OPWIRE_SERVER, or else {fallback})",
    )
    group.add_argument("--token", help="your secret; prefer $OPWIRE_TOKEN, which ps does not show")
    group.add_argument(
        "--tls",
        action=argparse.BooleanOptionalAction,
        help="encrypt; by default, if a token would leave this machine",
    )
    group.add_argument("--tls-ca", metavar="FILE", help="encrypt, and trust these authorities")
    group.add_argument("--tls-server-name", metavar="NAME", help="the name on its certificate")
    group.add_argument("--client-cert", metavar="FILE", help="your certificate, if it needs one")
    group.add_argument("--client-key", metavar="FILE", help="that certificate's private key")


def connect(
    options: argparse.Namespace,
    fallback: str | Sequence[str] = (),
    device: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Client:
    """A client of `--server`, or else of `fallback`: an address, or a private server's flags."""
    access = Access(*(getattr(options, each.name) for each in dataclasses.fields(Access)))
    server = options.server or (fallback if isinstance(fallback, str) else PrivateServer(fallback))
    return Client(GrpcTransport(server, timeout, access), device)


def add_attrs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--attr",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute, such as axis=-1, right=true or paddings=1,2,0,0; repeat for more",
    )


def find_signature(op: str, options: argparse.Namespace) -> Signature:
    if op not in OPS and options.server:  # The server may be newer than this client.
        with connect(options) as client:
            for signature in client.ops():
                if signature.name == op:
                    return signature
    return find_op(op).signature


def split_list(text: str) -> list[str]:
    """A list's items. It may be empty, or end in a comma."""
    items = split_at_commas(text)
    return items if items[-1] else items[:-1]


def read_item(text: str) -> Any:
    """A number, a truth value, null, or else the text itself."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    readers: tuple[Callable[[str], Any], ...] = (int, float)
    for read in readers:
        try:
            return read(text)
        except ValueError:
            continue
    return text.strip("'\"")


def _read_value(text: str, declared: Attr | None) -> Any:
    bracketed = re.fullmatch(r"\s*\[(.*)\]\s*|\s*\((.*,.*)\)\s*", text, re.S)
    if bracketed:
        return [*map(read_item, split_list(bracketed[1] or bracketed[2] or ""))]
    items = [*map(read_item, split_list(text))]
    is_list = len(items) != 1 or bool(declared and declared.is_list and items != [None])
    return items if is_list else items[0]


def read_attrs(signature: Signature, pairs: Sequence[str]) -> dict[str, Any]:
    declared = {attr.name: attr for attr in signature.attrs}
    attrs = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InvalidArgument(f"--attr takes NAME=VALUE, such as axis=0, not {quote(pair)}.")
        if name in attrs:
            raise InvalidArgument(f"--attr {name} is given twice. Keep one.")
        attrs[name] = _read_value(text, declared.get(name))
    return attrs


def is_model(word: str, inputs: Sequence[str]) -> bool:
    """Whether the first argument names a model's file, and not an op."""
    has_suffix = word.lower().endswith((".onnx", ".json", ".pdmodel"))
    looks_like_one = has_suffix or (not inputs and ("." in word or os.sep in word))
    return word not in OPS and (looks_like_one or os.path.isfile(word))
