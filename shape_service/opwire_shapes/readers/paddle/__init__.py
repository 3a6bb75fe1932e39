"""The reader of Paddle's saved programs.

It rewrites each op as a few ONNX nodes, or as a call of the catalog's op of the same meaning. So
one set of rules and lowerings serves both formats, with branches, loops and sizes held in tensors.
"""

from opwire_shapes.readers.paddle.program import infer_program, read_program

__all__ = ["infer_program", "read_program"]
