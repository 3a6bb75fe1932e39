"""The CUDA device, and its routines."""
