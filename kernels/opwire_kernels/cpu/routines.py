"""Importing this module loads numba and registers every tuned CPU routine."""

from opwire_kernels.cpu import ctc, fusion, masks, pooling, search, unique

__all__ = ["ctc", "fusion", "masks", "pooling", "search", "unique"]
