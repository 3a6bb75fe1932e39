"""What each op means: its signature, shape rule and decomposition. Computes nothing."""

from opwire_ops import catalog

__all__ = ["catalog"]
