"""Importing this package registers every rule."""

from opwire_shapes.onnx.rules import (
    attention,
    creation,
    elementwise,
    indexing,
    layout,
    linalg,
    reductions,
    sequences,
    shaping,
    signals,
    slicing,
    vision,
    windows,
)

__all__ = [
    "attention",
    "creation",
    "elementwise",
    "indexing",
    "layout",
    "linalg",
    "reductions",
    "sequences",
    "shaping",
    "signals",
    "slicing",
    "vision",
    "windows",
]
