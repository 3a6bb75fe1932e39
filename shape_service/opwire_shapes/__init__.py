"""Symbolic shape inference over graphs. Knows no gRPC."""

from opwire_shapes.infer import infer_graph

__all__ = ["infer_graph"]
