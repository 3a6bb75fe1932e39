"""The server's log, on standard error."""

import logging


def configure() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
