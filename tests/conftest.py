import os

import pytest

import opwire as ow
from support.cases import ROOT
from support.servers import GPUS, serving

os.environ.pop("OPWIRE_SERVER", None)
os.environ.setdefault("OPWIRE_CACHE_DIR", str(ROOT / "build" / "kernel-cache"))


@pytest.fixture(scope="session")
def server():
    with serving() as running:
        yield running


@pytest.fixture(params=["cpu", *GPUS[:1]])
def client(request, server):
    """A client of the shared server, once for the CPU and once for a GPU if there is one."""
    with ow.connect(server.address, device=request.param, timeout=120) as connected:
        yield connected
