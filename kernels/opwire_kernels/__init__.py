"""Runs a graph on one device. Knows no gRPC, and loads numba or CuPy only when it needs them."""
