"""Importing this package registers the translation of every Paddle op."""

from opwire_shapes.readers.paddle.ops import creation as creation
from opwire_shapes.readers.paddle.ops import elementwise as elementwise
from opwire_shapes.readers.paddle.ops import indexing as indexing
from opwire_shapes.readers.paddle.ops import layers as layers
from opwire_shapes.readers.paddle.ops import shaping as shaping
