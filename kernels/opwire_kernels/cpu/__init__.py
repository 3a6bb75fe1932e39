"""The CPU device, and its numba routines."""
