"""Importing this package registers the rule and the lowering of every ONNX op."""

from opwire_shapes.readers.onnx.ops import attention as attention
from opwire_shapes.readers.onnx.ops import boxes as boxes
from opwire_shapes.readers.onnx.ops import catalog_calls as catalog_calls
from opwire_shapes.readers.onnx.ops import creation as creation
from opwire_shapes.readers.onnx.ops import elementwise as elementwise
from opwire_shapes.readers.onnx.ops import indexing as indexing
from opwire_shapes.readers.onnx.ops import layout as layout
from opwire_shapes.readers.onnx.ops import linalg as linalg
from opwire_shapes.readers.onnx.ops import machine_learning as machine_learning
from opwire_shapes.readers.onnx.ops import microsoft_attention as microsoft_attention
from opwire_shapes.readers.onnx.ops import microsoft_fused as microsoft_fused
from opwire_shapes.readers.onnx.ops import microsoft_quantized as microsoft_quantized
from opwire_shapes.readers.onnx.ops import norms as norms
from opwire_shapes.readers.onnx.ops import quantization as quantization
from opwire_shapes.readers.onnx.ops import recurrent as recurrent
from opwire_shapes.readers.onnx.ops import reductions as reductions
from opwire_shapes.readers.onnx.ops import sequences as sequences
from opwire_shapes.readers.onnx.ops import shaping as shaping
from opwire_shapes.readers.onnx.ops import signals as signals
from opwire_shapes.readers.onnx.ops import slicing as slicing
from opwire_shapes.readers.onnx.ops import text as text
from opwire_shapes.readers.onnx.ops import vision as vision
from opwire_shapes.readers.onnx.ops import windows as windows
