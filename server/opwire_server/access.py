"""Who may call: TLS, client certificates and tokens."""

import logging
from typing import Any

import grpc

from opwire_ops.errors import InvalidArgument, Unauthenticated
from opwire_protos.certificates import read_authorities, read_identity
from opwire_protos.tokens import METADATA_KEY, decode_token
from opwire_server.options import Options
from opwire_server.tokens import Tokens
from opwire_server.watched import Watched

log = logging.getLogger("opwire.front")

ANONYMOUS = "anonymous"  # Everyone, on a server with no users.


def _watch_certificates(cert: str, key: str, client_ca: str | None) -> Watched[Any]:
    def load() -> Any:
        identity = read_identity(cert, key, "--tls-cert", "--tls-key")
        authorities = read_authorities(client_ca, "--tls-client-ca") if client_ca else None
        return grpc.ssl_server_certificate_configuration([identity], authorities)

    return Watched(load, *filter(None, (cert, key, client_ca)))


class Access:
    """Constructing it reads and checks the files."""

    def __init__(self, options: Options) -> None:
        self._admins, self._checks_certificates = options.admins, bool(options.tls_client_ca)
        self._tokens = self._certificates = None
        if path := options.token_file:
            self._tokens = Watched(lambda: Tokens(path), path)
            if not self._tokens.value.users:
                raise InvalidArgument(f"{path} has no users. Add a name:token line for each.")
        if options.tls_cert and options.tls_key:
            files = (options.tls_cert, options.tls_key, options.tls_client_ca)
            self._certificates = _watch_certificates(*files)
        elif not (options.listen.is_local or options.private):
            log.warning("Tokens and tensors cross the network unencrypted. Give --tls-cert.")
        self.watched = [each for each in (self._tokens, self._certificates) if each]

    def credentials(self) -> grpc.ServerCredentials | None:
        if not (watched := self._certificates):
            return None
        in_use = watched.value

        def renewed() -> Any:  # gRPC asks at each new connection.
            nonlocal in_use
            previous, in_use = in_use, watched.value
            return None if in_use is previous else in_use

        return grpc.dynamic_ssl_server_credentials(in_use, renewed, self._checks_certificates)

    @property
    def edition(self) -> object:
        """It changes when a caller who was let in may no longer be."""
        return self._tokens and self._tokens.value

    def identify(self, context: Any) -> str:
        if self._tokens:
            return _token_owner(self._tokens.value, context)
        if not self._checks_certificates:
            return ANONYMOUS
        facts = context.auth_context()
        for field in ("x509_common_name", "x509_subject_alternative_name"):
            if name := next(iter(facts.get(field, ())), b""):
                return str(name.decode(errors="backslashreplace"))
        raise Unauthenticated("the client's certificate has no name. Give it a common name.")

    def is_admin(self, user: str) -> bool:
        return user in self._admins


def _token_owner(tokens: Tokens, context: Any) -> str:
    given = (value for key, value in context.invocation_metadata() or () if key == METADATA_KEY)
    if not (token := decode_token(next(given, ""))):
        raise Unauthenticated(
            "this server needs a token. Set OPWIRE_TOKEN, pass token= to ow.connect(), or send "
            "the metadata 'authorization: Bearer TOKEN'."
        )
    if (user := tokens.owner(token)) is None:
        raise Unauthenticated(
            "the server does not know this token. Ask whoever runs it for yours, and give only "
            "what follows 'name:'."
        )
    return user
