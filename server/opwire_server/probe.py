"""`python -m opwire_server.probe`: exits with 0 if the server at OPWIRE_METRICS_LISTEN is healthy.

It is the images' health check. It needs no token or certificate, and loads nothing heavy.
"""

import http.client
import os
import sys

_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def main() -> str | None:
    host, _, port = os.environ.get("OPWIRE_METRICS_LISTEN", "").strip().rpartition(":")
    if not host:
        return "Set OPWIRE_METRICS_LISTEN, for the server and for this check."
    try:
        connection = http.client.HTTPConnection(f"{_OWN_ADDRESS.get(host, host)}:{port}", timeout=4)
        connection.request("GET", "/health")
        return None if connection.getresponse().status == http.client.OK else "NOT_SERVING"
    except (OSError, http.client.HTTPException) as error:
        return f"No answer from {host}:{port}: {error}"


if __name__ == "__main__":
    sys.exit(main())
