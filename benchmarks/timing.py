"""Times rivals in turns, so that a busy spell on the machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Each rival's median time for one call. Warm them up first."""
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            for _ in range(calls):
                start = time.perf_counter()
                result = rival()
                samples[name].append(time.perf_counter() - start)
                del result
    return {name: statistics.median(times) for name, times in samples.items()}
