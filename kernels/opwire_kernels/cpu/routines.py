"""Importing this module loads numba and registers every tuned CPU routine."""

from opwire_kernels.cpu import (
    copies,
    ctc,
    fusion,
    indexing,
    masks,
    pooling,
    search,
    sorting,
    tally,
    unique,
)

__all__ = [
    "copies",
    "ctc",
    "fusion",
    "indexing",
    "masks",
    "pooling",
    "search",
    "sorting",
    "tally",
    "unique",
]
