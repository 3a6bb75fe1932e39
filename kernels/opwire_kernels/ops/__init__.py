"""A kernel for each op with structure, shared by all devices, and its routines' plain forms."""

from opwire_kernels.ops import (
    creation,
    ctc,
    indexing,
    lattices,
    linalg,
    masks,
    movement,
    pooling,
    reductions,
    search,
    sorting,
    unique,
)

__all__ = [
    "creation",
    "ctc",
    "indexing",
    "lattices",
    "linalg",
    "masks",
    "movement",
    "pooling",
    "reductions",
    "search",
    "sorting",
    "unique",
]
