"""Handles: the names of a session's tensors and requests, released when nothing refers to them."""

import itertools
import weakref

from opwire_ops.errors import Error


class Handle:
    """
    Attributes:
        error: What the worker holds in place of a tensor, if the work failed.
    """

    __slots__ = ("__weakref__", "error", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.error: Error | None = None


class Ticket(weakref.ref[Handle]):
    """Stands for a handle's number, also after the handle is gone."""

    __slots__ = ("number",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    number: int


class Handles:
    """Needs no lock, and runs no Python when a handle dies: Ctrl-C would be lost there.

    Attributes:
        due: To be released with the next message.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.due: set[Ticket] = set()
        self._unreleased: set[Ticket] = set()

    def new(self) -> tuple[Handle, Ticket]:
        handle = Handle(next(self.numbers))
        ticket = Ticket(handle, self.due.add)
        ticket.number = handle.number
        self._unreleased.add(ticket)
        return handle, ticket

    def confirm(self, released: set[Ticket]) -> None:
        self.due.difference_update(released)
        self._unreleased.difference_update(released)
