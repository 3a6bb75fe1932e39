"""Importing this package loads numba and registers every tuned CPU routine."""

from opwire_kernels.cpu.routines import attention as attention
from opwire_kernels.cpu.routines import byte_products as byte_products
from opwire_kernels.cpu.routines import convolution as convolution
from opwire_kernels.cpu.routines import copies as copies
from opwire_kernels.cpu.routines import ctc as ctc
from opwire_kernels.cpu.routines import edges as edges
from opwire_kernels.cpu.routines import fusion as fusion
from opwire_kernels.cpu.routines import indexing as indexing
from opwire_kernels.cpu.routines import masks as masks
from opwire_kernels.cpu.routines import pooling as pooling
from opwire_kernels.cpu.routines import pools as pools
from opwire_kernels.cpu.routines import products as products
from opwire_kernels.cpu.routines import recurrent as recurrent
from opwire_kernels.cpu.routines import search as search
from opwire_kernels.cpu.routines import sorting as sorting
from opwire_kernels.cpu.routines import unique as unique
from opwire_kernels.cpu.routines import unique_counting as unique_counting
