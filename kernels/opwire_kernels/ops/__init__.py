"""A kernel for each op with structure, shared by all devices, and its routines' plain forms."""

from opwire_kernels.ops import ctc, masks, movement, pooling, reductions, search, unique

__all__ = ["ctc", "masks", "movement", "pooling", "reductions", "search", "unique"]
