"""`opwire status`."""

import argparse
import dataclasses
import datetime
import json

from opwire._client import connect
from opwire.cli import arguments
from opwire.cli.tables import format_table
from opwire_protos.addresses import DEFAULT_ADDRESS

DESCRIPTION = "Show a running server's version and workers."

EPILOG = """\
examples:
  opwire status
  opwire status --server gpu-box:50051 --json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_server(parser, DEFAULT_ADDRESS)
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> None:
    with connect(options.server or DEFAULT_ADDRESS) as client:
        status = client.status()
    if options.json:
        print(json.dumps(dataclasses.asdict(status), indent=2))
        return
    uptime = datetime.timedelta(seconds=round(status.uptime_seconds))
    print(f"opwire {status.version} at {client.address}, up {uptime}\n")
    rows: list[tuple[object, ...]] = [
        ("worker", "state", "pid", "active", "finished", "restarts", "resident", "description")
    ]
    for w in status.workers:
        state = "ready" if w.ready else "starting"
        counts = (w.active_requests, w.finished_requests, w.restarts)
        resident = f"{w.resident_bytes / 2**20:.1f} MiB"
        rows.append((w.name, state, w.pid, *counts, resident, w.description))
    print(format_table(rows))
