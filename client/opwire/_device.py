"""The value of `Array.device`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from opwire._client import Client


class Device(str):
    """A worker's name, such as ``"cuda:0"``, that also knows its client.

    So ``device=x.device`` puts a new array beside `x`, whichever client is the current one.
    """

    client: Client

    def __new__(cls, name: str, client: Client) -> Self:
        device = super().__new__(cls, name)
        device.client = client
        return device

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self
