"""A kernel for each op with structure, shared by all devices, and its routines' plain forms."""

from opwire_kernels.ops import (
    complex,
    creation,
    ctc,
    factorizations,
    fourier,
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
    "complex",
    "creation",
    "ctc",
    "factorizations",
    "fourier",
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
