"""What each op means: signature, shape rule, decomposition and gradient. Computes nothing."""

from opwire_ops import catalog

__all__ = ["catalog"]
