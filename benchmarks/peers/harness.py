"""What the peers' scripts share. Each may run in an environment of its own.

A script starts its server, and then times its own client whenever calls.py asks.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# Libraries print what they like, so the answers get a descriptor that they do not know.
_answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def say(answer: object) -> None:
    print(json.dumps(answer), file=_answers, flush=True)


def require_isolation() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This peer contacts outside addresses. Run it through benchmarks/calls.py.")


def take_turns(
    name: str, round_trip: Callable[[np.ndarray], Any], is_right: Callable[[np.ndarray, Any], bool]
) -> None:
    """For each line ``floats calls``, answer with the seconds that each call took."""
    say(name)
    x = np.empty(0)
    for line in sys.stdin:
        floats, calls = map(int, line.split())
        if len(x) != floats:
            x = np.random.default_rng(0).random(floats, np.float32)
            assert is_right(x, round_trip(x)), name
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            result = round_trip(x)
            times.append(time.perf_counter() - start)
            del result
        say(times)


def is_incremented(x: np.ndarray, result: Any) -> bool:
    return np.array_equal(result, x + 1)
