"""`python -m opwire_server`, which `opwire serve` and the private server both run."""

import os
import signal
import sys

from opwire_server import launch, process


def main() -> int:
    """This comes before NumPy and gRPC load, which takes most of the time of a start."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its notes repeat ours, less clearly.
    os.environ.update(launch.ENVIRONMENT)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # A container's first process has none.
    process.allow_many_files()
    process.keep_free_memory()
    if launch.PRIVATE in sys.argv:
        launch.launch_early(launch.SHAPES if "--services=shape" in sys.argv else "cpu")
    from opwire_server import command

    return command.main()


if __name__ == "__main__":
    sys.exit(main())
