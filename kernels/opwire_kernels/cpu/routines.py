"""Importing this module loads numba and registers every tuned CPU routine."""

from opwire_kernels.cpu import ctc, fusion, indexing, masks, pooling, search, sorting, unique

__all__ = ["ctc", "fusion", "indexing", "masks", "pooling", "search", "sorting", "unique"]
