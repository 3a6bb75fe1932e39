"""Symbolic shape inference over graphs. Knows no gRPC."""

from opwire_shapes.decompose import decompose_graph
from opwire_shapes.infer import infer_graph

__all__ = ["decompose_graph", "infer_graph"]
