"""Times whole calls of `x + 1`, small and large, beside other ways to compute remotely.

Ray, Triton and torch RPC contact outside addresses unasked. So this script moves into a network
namespace that has only loopback, and leaves those three out if it cannot.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from report import Goal, heading, ms, row
from servers import enter_namespace, is_isolated, serving, started

HERE = Path(__file__).resolve().parent
# The floats, the calls in a turn, and the turns.
SIZES = {"16 floats": (16, 100, 25), "64 MiB": (16 << 20, 1, 11)}
# The peers get the settings by which opwire's server reuses freed memory. Some double their speed.
REUSE = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def _python_in(folder: str) -> Path | None:
    return (
        HERE.parent / folder / "bin/python" if (HERE.parent / folder / ".ready").exists() else None
    )


# Each peer's Python, and whether it must be kept from the network.
PEERS = {
    "echo": (sys.executable, False),
    "flight": (sys.executable, False),
    "torch_rpc": (sys.executable, True),
    "triton": (_python_in(".venv-triton"), True),
    "ray": (_python_in(".venv-ray"), True),
}


class Caller:
    """A script in peers/, which times calls in a process of its own."""

    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self._process, self._log = process, log
        self.name = self._hear()

    def _hear(self):
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._process.args[1]} failed:\n{self._log.read_text()[-4000:]}")
        return json.loads(line)

    def seconds(self, floats: int, calls: int) -> list[float]:
        print(floats, calls, file=self._process.stdin, flush=True)
        return self._hear()


@contextlib.contextmanager
def calling(name: str, *arguments: str, python: str | Path = sys.executable) -> Iterator[Caller]:
    with tempfile.TemporaryDirectory() as home, open(log := Path(home, "log"), "w") as errors:
        # Triton loads libpython by name, and must find this Python's.
        libraries = filter(None, (sysconfig.get_config_var("LIBDIR"), os.getenv("LD_LIBRARY_PATH")))
        env = os.environ | {"PATH": f"{Path(python).parent}:{os.environ['PATH']}"}
        if name in PEERS:
            env |= REUSE
        if python != sys.executable:
            env |= {"HOME": home, "LD_LIBRARY_PATH": ":".join(libraries)}
        script = HERE / "peers" / f"with_{name}.py"
        with started(python, script, *arguments, env=env, stderr=errors) as process:
            yield Caller(process, log)
            process.stdin.close()
            process.wait(60)


def in_turns(callers: list[Caller], size: str) -> list[float]:
    """Each one's median. The first turn is only for warming up."""
    floats, calls, turns = SIZES[size]
    rounds = [[each.seconds(floats, calls) for each in callers] for _ in range(1 + turns)]
    return [statistics.median(t for turn in own for t in turn) for own in zip(*rounds[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", help=f"some of {', '.join(PEERS)} (default: all)")
    options = parser.parse_args()
    enter_namespace()

    ratios, left_out = {}, []
    heading("Peer", "Size", "peer, ms", "opwire over TCP, ms", "peer / opwire", words=2)
    with serving("--devices=cpu") as address, calling("opwire", address) as ours:

        def compare(name: str, peer: Caller) -> None:
            for size in SIZES:
                theirs, own = in_turns([peer, ours], size)
                ratios[name, size] = theirs / own
                row(peer.name, size, *ms([theirs, own]), theirs / own)

        for name in options.peers or PEERS:
            python, must_be_isolated = PEERS[name]
            if python and (is_isolated() or not must_be_isolated):
                with calling(name, python=python) as peer:
                    compare(name, peer)
            else:
                left_out.append(name)
        with calling("opwire") as private:
            private.name = "opwire's private server"
            compare("private", private)
    if left_out:
        print("\nLeft out, for want of a namespace or of `make bench-peers`:", *left_out)

    for key, name, bound, is_inverse, is_ceiling in (
        (("echo", "16 floats"), "Small call: opwire / grpcio echo", 1.3, True, True),
        (("triton", "16 floats"), "Small call: PyTriton / opwire", 1, False, False),
        (("ray", "16 floats"), "Small call: Ray Client / opwire", 1, False, False),
        (("flight", "64 MiB"), "64 MiB each way: Arrow Flight / opwire", 1, False, False),
        (("private", "64 MiB"), "64 MiB each way: TCP / private server", 3, True, False),
    ):
        if key in ratios:
            Goal(name, 1 / ratios[key] if is_inverse else ratios[key], bound, is_ceiling).record()


if __name__ == "__main__":
    main()
