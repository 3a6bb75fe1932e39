"""The version handshake, which both sides check on GetStatus."""

from opwire_ops.errors import Unavailable, quote
from opwire_protos.v1.op_service_pb2 import Protocols

SPOKEN = Protocols(oldest=1, newest=2)
MANAGES_SESSIONS = Protocols(oldest=2, newest=SPOKEN.newest)


def check_protocols(
    client: Protocols, client_version: str, server: Protocols, server_version: str
) -> None:
    """A side that names no protocol speaks the first."""
    for behind, older, newer in (("server", server, client), ("client", client, server)):
        if max(older.newest, 1) < newer.oldest:
            raise Unavailable(
                f"the {behind} is too old: it speaks protocol {max(older.newest, 1)}, and "
                f"{newer.oldest} is needed. The client is opwire {quote(client_version, 30)} and "
                f"the server {quote(server_version, 30)}. Upgrade the {behind}.",
                "VERSION_MISMATCH",
            )
