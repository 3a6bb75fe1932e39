"""The kernels of the ops that are not fused, shared by all devices, with their NumPy routines."""

from opwire_kernels.ops import attention as attention
from opwire_kernels.ops import bitcast as bitcast
from opwire_kernels.ops import byte_products as byte_products
from opwire_kernels.ops import complex as complex
from opwire_kernels.ops import convolution as convolution
from opwire_kernels.ops import creation as creation
from opwire_kernels.ops import ctc as ctc
from opwire_kernels.ops import edges as edges
from opwire_kernels.ops import factorizations as factorizations
from opwire_kernels.ops import fourier as fourier
from opwire_kernels.ops import indexing as indexing
from opwire_kernels.ops import lattices as lattices
from opwire_kernels.ops import linalg as linalg
from opwire_kernels.ops import masks as masks
from opwire_kernels.ops import movement as movement
from opwire_kernels.ops import pooling as pooling
from opwire_kernels.ops import recurrent as recurrent
from opwire_kernels.ops import reductions as reductions
from opwire_kernels.ops import search as search
from opwire_kernels.ops import sorting as sorting
from opwire_kernels.ops import unique as unique
