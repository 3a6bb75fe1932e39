"""`torch.opwire`: the counterpart of `torch.cuda`. A `device` is an index, a name or None."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from opwire._client.client import current_client
from opwire.torch._aten import Function
from opwire.torch._device import seeds
from opwire.torch._device.places import NAME, index_of, open_places, place_of, workers_of
from opwire.torch._dtypes import Tensor
from opwire_protos.descriptions import WorkerStatus

__all__ = [
    "device_count",
    "empty_cache",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_rng_state",
    "synchronize",
]

_current = ContextVar("device", default=0)
_initialized = True  # Without this, checkpointing would not restore the random state.


def _not_compiled(function: Function) -> Function:
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def is_available() -> bool:
    """Always true: without a server's address, the client starts a private one."""
    return True


def is_initialized() -> bool:
    return bool(open_places())


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


@_not_compiled
def device_count() -> int:
    """The number of the server's workers that are of the kind of the client's own."""
    return len(workers_of(current_client()))


def current_device() -> int:
    """The index that this module's functions default to. For tensors, "opwire" is "opwire:0"."""
    return _current.get()


def set_device(device: Any) -> None:
    if index := index_of(device):
        raise NotImplementedError(f'"{NAME}" always means "{NAME}:0". Write "{NAME}:{index}".')


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    """Change `current_device` for a while."""
    token = _current.set(_index(device))
    try:
        yield
    finally:
        _current.reset(token)


def _index(device: Any) -> int:
    return _current.get() if device is None else index_of(device)


@_not_compiled
def synchronize(device: Any = None) -> None:
    """Compute every live tensor on a device, or on all, wait, and raise the first error."""
    for place in open_places():
        if device is None or place.index == index_of(device):
            place.queue.compute([], fetch=False)


@_not_compiled
def memory_allocated(device: Any = None) -> int:
    """The bytes of the live tensors, whether or not they have been computed yet."""
    return place_of(_index(device)).allocated()


@_not_compiled
def max_memory_allocated(device: Any = None) -> int:
    """The peak of `memory_allocated`. The worker often needs less, since it fuses ops."""
    return place_of(_index(device)).peak


@_not_compiled
def reset_peak_memory_stats(device: Any = None) -> None:
    place = place_of(_index(device))
    place.peak = place.allocated()


def _worker(device: Any) -> WorkerStatus:
    name = place_of(_index(device)).session.device
    return next(each for each in current_client().status().workers if each.name == name)


@_not_compiled
def memory_reserved(device: Any = None) -> int:
    """The bytes that the worker last reported in use, by all its users."""
    return _worker(device).memory_used_bytes


@_not_compiled
def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The worker's free bytes, and its limit."""
    worker = _worker(device)
    return max(worker.memory_limit_bytes - worker.memory_used_bytes, 0), worker.memory_limit_bytes


@_not_compiled
def get_device_name(device: Any = None) -> str:
    return _worker(device).description


@_not_compiled
def empty_cache() -> None:
    """Tell the workers now which tensors have been freed, and not with the next request."""
    for place in open_places():
        place.session.lease.renew_now()


@_not_compiled
def manual_seed(seed: int) -> None:
    """Seed the current device."""
    seeds.states[_current.get()] = seeds.RandomState(int(seed))


@_not_compiled
def manual_seed_all(seed: int) -> None:
    """Seed every device. `torch.manual_seed` calls this."""
    seeds.seed_all(seed)


def seed_all() -> None:
    seeds.seed_all()


@_not_compiled
def initial_seed() -> int:
    return seeds.states[_current.get()].seed


@_not_compiled
def get_rng_state(device: Any = None) -> Tensor:
    return seeds.states[_index(device)].to_tensor()


@_not_compiled
def set_rng_state(state: Tensor, device: Any = None) -> None:
    seeds.states[_index(device)] = seeds.RandomState.from_tensor(state)
