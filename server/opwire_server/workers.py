"""The server's workers: which ones to start, and which one gets a request."""

import asyncio
import logging
import re
from collections.abc import Sequence

from opwire_kernels.discovery import Gpus, find_gpus
from opwire_ops.errors import InvalidArgument, Unavailable, quote
from opwire_server.launch import SHAPES
from opwire_server.options import Options
from opwire_server.worker_process import WorkerProcess

log = logging.getLogger("opwire.front")

_DEVICE = re.compile(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?")


def _check_spelling(device: str) -> None:
    if not _DEVICE.fullmatch(device):
        raise InvalidArgument(
            f"{quote(device)} is not a device. Use cpu, cuda, or cuda:0, cuda:1 and so on.",
            "NO_SUCH_DEVICE",
        )


def _choose(requested: Sequence[str], gpus: Gpus) -> list[str]:
    chosen: list[str] = []
    for device in requested:
        _check_spelling(device)
        if device != "cpu" and (not gpus.names or device not in ("cuda", *gpus.names)):
            why = gpus.why_none or f"its GPUs are {', '.join(gpus.names)}"
            raise InvalidArgument(f"this server cannot use {device}: {why}.", "NO_SUCH_DEVICE")
        chosen += gpus.names if device == "cuda" else [device]
    return list(dict.fromkeys(chosen))


def _load(worker: WorkerProcess) -> tuple[int, ...]:
    return not worker.is_healthy, worker.active, worker.usage.get("resident_bytes", 0)


class Workers:
    def __init__(self, options: Options) -> None:
        # None is the CPU and every GPU that works.
        devices = options.devices if "op" in options.services else []
        wants_gpus = devices is None or any(device != "cpu" for device in devices)
        gpus = find_gpus() if wants_gpus else Gpus((), "it was not started with one")
        names = ["cpu", *gpus.names] if devices is None else _choose(devices, gpus)
        self._optional = gpus.names if devices is None else ()
        self._why_no_gpu = gpus.why_none
        self.changed = asyncio.Event()
        self.all = {
            name: WorkerProcess(name, options, self.changed.set)
            for name in [*names, *[SHAPES] * ("shape" in options.services)]
        }
        # Someone is waiting for a private server's first result, which is seldom a shape.
        self._late = [SHAPES] if options.private and names and SHAPES in self.all else []

    @property
    def devices(self) -> list[WorkerProcess]:
        return [worker for name, worker in self.all.items() if name != SHAPES]

    async def start(self) -> None:
        names = [name for name in self.all if name not in self._late]
        starts = (self.all[name].start() for name in names)
        for name, failure in zip(names, await asyncio.gather(*starts, return_exceptions=True)):
            if isinstance(failure, Unavailable) and name in self._optional:
                log.warning("Serving without a GPU", extra={"worker": name, "error": failure})
                self._why_no_gpu = str(failure)
                del self.all[name]
            elif failure:
                raise failure

    def start_the_rest(self) -> None:
        for name in self._late:
            self.all[name].start_in_background()

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.all.values()))

    def for_device(self, device: str) -> WorkerProcess:
        """The worker for a request's `device`. A GPU is never swapped for the CPU."""
        if device != SHAPES and device in self.all:
            return self.all[device]
        if device:
            _check_spelling(device)
        elif "cpu" in self.all and len(self.all) == 1 + (SHAPES in self.all):
            return self.all["cpu"]
        gpus = [worker for worker in self.devices if worker.name != "cpu"]
        if gpus and device in ("", "cuda"):
            return min(gpus, key=_load)
        if not self.devices:
            raise Unavailable(
                "this server only infers shapes. Connect to one with the op service.",
                "NO_SUCH_SERVICE",
            )
        why = f": {self._why_no_gpu}" if device != "cpu" and not gpus else ""
        names = " or ".join(worker.name for worker in self.devices)
        raise InvalidArgument(f"the server has no {device}{why}. Use {names}.", "NO_SUCH_DEVICE")

    def for_session(self, device: str) -> WorkerProcess:
        worker = self.for_device(device)
        if worker.name != device:
            raise InvalidArgument(
                f"a session must name one worker, such as {worker.name}.", "BAD_SESSION"
            )
        return worker

    def for_shapes(self) -> WorkerProcess:
        if SHAPES not in self.all:
            raise Unavailable(
                "this server only runs ops. Connect to one with the shape service.",
                "NO_SUCH_SERVICE",
            )
        return self.all[SHAPES]
