"""Ray Client, calling an actor on a cluster of one node."""

import os
import subprocess
from pathlib import Path

from harness import is_incremented, require_isolation, take_turns

require_isolation()
# These stop Ray from asking a cloud's metadata service and public DNS about the machine.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
(Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
subprocess.run(["ray", "get-auth-token", "--generate"], check=True, capture_output=True)

ADDRESS = "ray://127.0.0.2:10001"
START = (
    "ray start --block --head --node-ip-address=127.0.0.2 --port=26379 --include-dashboard=false "
    "--ray-client-server-port=10001 --num-gpus=0 --object-store-memory=2000000000"
)


class Incrementer:
    def increment(self, x):
        return x + 1


command = [*START.split(), f"--temp-dir={Path.home()}"]
quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
with subprocess.Popen(command, env={**os.environ, "PYTHONUNBUFFERED": "1"}, **quiet) as head:
    try:
        assert any(b"runtime started" in line for line in head.stdout)
        import ray

        try:
            ray.init(ADDRESS)
        except ConnectionAbortedError:  # Now and then, its process for a new client fails to start.
            ray.shutdown()
            ray.init(ADDRESS)
        actor = ray.remote(Incrementer).remote()
        take_turns(
            f"Ray Client {ray.__version__}",
            lambda x: ray.get(actor.increment.remote(x)),
            is_incremented,
        )
        ray.shutdown()
    finally:
        head.terminate()
