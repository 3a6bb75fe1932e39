"""Times `client.load` models beside ONNX Runtime, with the RPC and on the same threads."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

import opwire as ow
from opwire_kernels.cpu.machine import usable_cores
from report import Goal, heading, row
from servers import serving
from timing import median_seconds

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.onnx_models import MODELS, feeds_for, path_of
from support.published_models import PUBLISHED, published

# At its size in the tests, ONNX Runtime runs many a model in a tenth of a round trip. So each is
# also timed at a working size: its batch is doubled until ONNX Runtime takes this long.
WORKING_SECONDS, MOST_DOUBLINGS = 0.02, 14
ROUNDS = 7


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # In the rival's turns.
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def batch_of(entry: dict) -> list[str]:
    """The symbols that count a model's samples. Kokoro has none."""
    first = next(iter(entry["inputs"].values()))["shape"][0]
    return [name for name in (first, "state_dim1") if name in entry["bindings"][0]]


def working_feeds(entry: dict, peer: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    binding = dict(entry["bindings"][0])
    for _ in range(MOST_DOUBLINGS):
        feeds = feeds_for(entry, binding)
        if median_seconds({"": lambda f=feeds: peer.run(None, f)}, 3)[""] >= WORKING_SECONDS:
            break
        binding |= {name: 2 * binding[name] for name in batch_of(entry)}
    return feeds


def timed(model: ow.Model, peer: onnxruntime.InferenceSession, feeds: dict) -> list[float]:
    """Both times in milliseconds, and their ratio."""
    rivals = {"opwire": lambda: model.run(feeds), "peer": lambda: peer.run(None, feeds)}
    for _ in range(2):
        ours, theirs = (rival() for rival in rivals.values())
    assert [each.shape for each in ours] == [each.shape for each in theirs]
    seconds = median_seconds(rivals, ROUNDS)
    return [1e3 * seconds["opwire"], 1e3 * seconds["peer"], seconds["peer"] / seconds["opwire"]]


def main() -> None:
    models = [(entry, path_of(entry)) for entry in MODELS]
    models += [(e, published(name)) for name, e in PUBLISHED.items() if e["source"] != "skl2onnx"]
    sides = ("opwire, ms", "ONNX Runtime, ms", "Ratio")
    heading("Model", "Load, s", *(f"Test size: {s}" for s in sides), "Batch", *sides)
    ratios: dict[str, tuple[float, float]] = {}
    with serving("--devices=cpu") as address, ow.connect(address) as client:
        for entry, path in models:
            if sys.argv[1:] and entry["id"] not in sys.argv[1:]:
                continue
            start, model = time.perf_counter(), client.load(path)
            loading, peer = time.perf_counter() - start, session_of(path)
            sizes = feeds_for(entry, entry["bindings"][0]), working_feeds(entry, peer)
            for feeds in sizes if entry["id"] == "piper" else ():
                feeds["scales"][::2] = 0  # With no noise, both make as many samples.
            small, large = (timed(model, peer, feeds) for feeds in sizes)
            row(entry["id"], loading, *small, len(next(iter(sizes[1].values()))), *large)
            ratios[entry["id"]] = small[-1], large[-1]
    heading("Geometric mean", "Test size", "Working size")
    real = [name for name in ratios if name in PUBLISHED or name in ("minilm", "kokoro", "piper")]
    for title, names in (("All", [*ratios]), ("Published", real)):
        means = [*map(statistics.geometric_mean, zip(*(ratios[name] for name in names)))]
        row(f"{title} ({len(names)})", *means)
        for size, mean in zip(("test", "working"), means if title == "All" else ()):
            Goal(f"ONNX files against ONNX Runtime, at {size} sizes", mean, 0.7).record()


if __name__ == "__main__":
    main()
