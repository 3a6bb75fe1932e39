"""A certificate authority for one test, and the files that it signs."""

import trustme


class Authority:
    def __init__(self, folder, name="ca"):
        self._folder, self._ca = folder, trustme.CA()
        self.file = folder / f"{name}.pem"
        self._ca.cert_pem.write_to_path(self.file)

    def issue(self, stem, *names, **fields):
        """The paths of a new certificate and of its key."""
        issued = self._ca.issue_cert(*names, **fields)
        cert, key = self._folder / f"{stem}.crt", self._folder / f"{stem}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key

    def server_flags(self):
        cert, key = self.issue("server", "localhost", "127.0.0.1")
        return "--tls-cert", str(cert), "--tls-key", str(key)

    def client_options(self, user):
        cert, key = self.issue(user, f"{user}.example.invalid", common_name=user)
        return {"client_cert": cert, "client_key": key}
