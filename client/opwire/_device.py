"""The value of `Array.device`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from opwire._client import Client
    from opwire._session import Session


class Device(str):
    """A worker's name, such as ``"cuda:0"``, that also knows its client.

    So ``device=x.device`` puts a new array beside `x`, whichever client is the current one.
    """

    client: Client
    session: Session | None  # It still leads there if the session has moved to another worker.

    def __new__(cls, name: str, client: Client, session: Session | None = None) -> Self:
        device = super().__new__(cls, name)
        device.client, device.session = client, session
        return device

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self
