"""Runs every benchmark, each in a process of its own, and then lists the ratios with a goal."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil

from report import GOALS_FILE, Goal, heading, row

SECTIONS = {
    "Whole calls": "calls.py",
    "Large ops": "large_ops.py",
    "Shortcuts": "shortcuts.py",
    "A transformer block": "transformer.py",
    "Whole models": "models.py",
    "Model files": "model_files.py",
    "PyTorch programs": "torch_programs.py",
    "Chains of ops": "chains.py",
    "scikit-learn": "estimators.py",
    "On a slow link": "network.py",
    "Under load": "load.py",
    "Memory and start-up": "footprint.py",
    "On a Ray cluster": "cluster.py",
    "Shape inference": "shapes.py",
}
PACKAGES = ("opwire", "numpy", "numba", "grpcio", "protobuf", "torch", "onnxruntime")
PACKAGES += ("pyarrow", "scikit-learn", "transformers")


def describe_machine() -> None:
    info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info, re.M))
    name = fields.get("model name", platform.machine())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    vectors = ", AVX-512" * ("avx512f" in info) or ", AVX2" * ("avx2" in info)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    print(f"{name}{vectors}, {cores} cores, {memory:.0f} GiB, Linux {platform.release()}")
    print(f"Python {platform.python_version()},", ", ".join(f"{p} {version(p)}" for p in PACKAGES))


def main() -> None:
    describe_machine()
    failed = []
    with tempfile.NamedTemporaryFile("r") as goals:
        for title, script in SECTIONS.items():
            print(f"\n## {title}", flush=True)
            command = [sys.executable, Path(__file__).with_name(script)]
            if subprocess.run(command, env=os.environ | {GOALS_FILE: goals.name}).returncode:
                failed.append(script)
        print("\n## Goals")
        heading("Ratio", "Goal", "Measured", "Met", words=2)
        for goal in (Goal(*json.loads(line)) for line in goals):
            bound = f"{'≤' if goal.is_ceiling else '≥'} {goal.bound:g}"
            row(goal.name, bound, goal.ratio, "yes" if goal.is_met else "**no**")
    if failed:
        sys.exit(f"These failed, so their goals are missing: {', '.join(failed)}")


if __name__ == "__main__":
    main()
