"""The gRPC front, and the worker processes behind it. `python -m opwire_server` runs it."""
