"""PEM files for TLS. gRPC says little about a bad one, so Python's ssl module checks them first."""

import os
import ssl
from pathlib import Path
from typing import TypeAlias

from opwire_ops.errors import InvalidArgument, quote

File: TypeAlias = str | os.PathLike[str]


def _bad(problem: str) -> InvalidArgument:
    return InvalidArgument(problem, "BAD_CREDENTIALS")


def _read(path: File, option: str) -> bytes:
    # The value is shown only if it cannot be a key that was given in place of its path.
    if not isinstance(path, str | os.PathLike) or not str(path).isprintable() or "--B" in str(path):
        raise _bad(f"{option} must be the path of a PEM file.")
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise _bad(f"cannot read {option} {quote(str(path), 200)}: {error.strerror}.") from None


def read_authorities(path: File, option: str) -> bytes:
    contents = _read(path, option)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(os.path.expanduser(path))
    except OSError:
        raise _bad(f"{option} {quote(str(path), 200)} holds no PEM certificate.") from None
    return contents


def read_identity(cert: File, key: File, cert_option: str, key_option: str) -> tuple[bytes, bytes]:
    """A private key and its certificate chain, in the order that gRPC takes them."""

    def no_password() -> str:
        raise _bad(f"{key_option} is encrypted. Give a key with no passphrase.")

    chain, secret = read_authorities(cert, cert_option), _read(key, key_option)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), no_password)
    except OSError as error:
        problem = getattr(error, "reason", None) or "it holds no PEM key"
        raise _bad(f"{key_option} is not a usable key for {cert_option} ({problem}).") from None
    return secret, chain
