"""Every op's declaration, one module to a family. Importing a module registers its ops."""

from opwire_ops.catalog import (
    activations,
    assignment,
    elementwise,
    layout,
    losses,
    masks,
    pooling,
    primitives,
    search,
)

__all__ = [
    "activations",
    "assignment",
    "elementwise",
    "layout",
    "losses",
    "masks",
    "pooling",
    "primitives",
    "search",
]
