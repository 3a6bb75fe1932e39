"""cuBLAS, cuFFT, Thrust and cuSOLVER in NumPy, with the limits and quirks of the real ones."""

import ctypes
import functools
import inspect
import math
import threading
from types import SimpleNamespace

import numpy as np

from opwire_ops.dtypes import NUMPY, compute_type

CUBLAS_CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_64F": 70,
    "CUBLAS_GEMM_DEFAULT": -1,
}
CUFFT_CONSTANTS = {
    "CUFFT_C2C": 0x29,
    "CUFFT_R2C": 0x2A,
    "CUFFT_C2R": 0x2C,
    "CUFFT_Z2Z": 0x69,
    "CUFFT_D2Z": 0x6A,
    "CUFFT_Z2D": 0x6C,
    "CUFFT_FORWARD": -1,
    "CUFFT_INVERSE": 1,
}
_DATA_TYPES = {0: "float32", 1: "float64", 2: "float16", 4: "complex64", 5: "complex128"}
_DATA_TYPES[14] = "bfloat16"
_TRANSFORMS = {0x29: "FF", 0x2A: "fF", 0x2C: "Ff", 0x69: "DD", 0x6A: "dD", 0x6C: "Dd"}
_SOLVERS = "cholesky det eig eigh eigvals eigvalsh inv qr slogdet solve svd"
HANDLE_BYTES = 32 << 20


def at_address(address, dtype, shape, steps=None):
    """A NumPy array over the emulated GPU's memory. `steps` are in elements."""
    dtype = np.dtype(dtype)
    steps = steps or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if not math.prod(shape):
        return np.empty(shape, dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in steps])


def on_host(array):
    return at_address(
        array.data.ptr, array.dtype, array.shape, [s // array.itemsize for s in array.strides]
    )


def _chosen_otherwise(name, found):
    """Other signs, orders and bases than NumPy's, where a library is free to choose."""
    if name == "eigh":
        return found[0], -found[1]
    if name == "eig":
        return found[0][..., ::-1], found[1][..., ::-1]
    if name == "svd" and isinstance(found, tuple):
        u, s, vh = -found[0], found[1], -found[2]
        for rest in (u[..., s.shape[-1] :], vh.mT[..., s.shape[-1] :]):
            rest[...] = rest[..., ::-1]
        return u, s, vh
    return found


class Libraries:
    def __init__(self, emulated, cupy):
        self.emulated, self.cupy, self.handles = emulated, cupy, threading.local()

    def enqueue(self, name, work):
        self.emulated.calls[name] += 1
        stream = self.cupy.cuda.get_current_stream().ptr
        if self.emulated.streamIsCapturing(stream):
            raise NotImplementedError("CuPy calls no library while a stream is captured")
        self.emulated.enqueue(stream, np.errstate(all="ignore")(work))

    def gemm(self, _handle, op_a, op_b, m, n, k, alpha, *rest):
        """cublasGemmStridedBatchedEx, whose matrices are by columns."""
        a, b, beta, c, (count, compute, _algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        dtype = _DATA_TYPES[a[1]]
        assert a[1] == b[1]
        assert _DATA_TYPES[c[1]] in (dtype, compute_type(dtype))
        assert compute == (70 if dtype in ("float64", "complex128") else 68)
        assert dtype != "bfloat16" or self.emulated.capability >= (8, 0)
        assert all(0 < size < 2**31 for size in (m, n, k, a[2], b[2], c[2], count))
        alpha, beta = (at_address(x, compute_type(dtype), ()).item() for x in (alpha, beta))
        assert (alpha, beta) in ((1, 0), (1, 1))

        def matrices(address, kind, leading, stride, rows, columns, transposed=0):
            assert leading >= (columns if transposed else rows)
            steps = (stride, leading, 1) if transposed else (stride, 1, leading)
            return at_address(address, NUMPY[_DATA_TYPES[kind]], (count, rows, columns), steps)

        factors, out = (matrices(*a, m, k, op_a), matrices(*b, k, n, op_b)), matrices(*c, m, n)

        def multiply():
            product = np.matmul(*(x.astype(compute_type(dtype)) for x in factors))
            out[...] = product + out if beta else product

        self.enqueue(f"gemm {dtype}", multiply)

    def gemm_of_one(self, *arguments):
        head, a, b, beta, c, tail = np.split(np.array(arguments, object), [7, 10, 13, 14, 17])
        self.gemm(*head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)

    def plan(self, length, kind, rows):
        assert 0 < length * rows < 2**31
        self.emulated.calls["Plan1d"] += 1
        source, target = map(np.dtype, _TRANSFORMS[kind])
        work_area = self.cupy.cuda.alloc(length * rows * max(source.itemsize, target.itemsize))

        def fft(lines, out, direction):
            assert (lines.dtype, out.dtype) == (source, target)
            assert not (lines.data.ptr | out.data.ptr) % max(source.itemsize, target.itemsize)
            x, y = (
                at_address(a.data.ptr, a.dtype, (rows, length // 2 + 1 if is_half else length))
                for a, is_half in ((lines, target.kind == "f"), (out, source.kind == "f"))
            )

            def transform():
                if source.kind == "f":
                    y[...] = np.fft.rfft(x)
                elif target.kind == "f":
                    edges = x[:, [0, -1][: 2 - length % 2]].imag.sum(1, keepdims=True)
                    y[...] = (
                        np.fft.irfft(x, length, norm="forward") + edges
                    )  # It may not ignore them.
                    x[...] = np.nan  # It works in its input.
                else:
                    y[...] = np.fft.fft(x) if direction < 0 else np.fft.ifft(x, norm="forward")

            self.enqueue("fft", transform)

        return SimpleNamespace(work_area=work_area, fft=fft)

    def _sort(self, name, size, work):
        try:
            self.cupy.cuda.alloc(2 * size)
        except MemoryError:
            pass
        else:
            self.enqueue(name, work)
            return
        raise MemoryError("std::bad_alloc")

    def argsort(self, dtype, order, data, row_numbers, shape):
        assert dtype.kind == "i"
        assert bool(row_numbers) == (len(shape) > 1)
        out, keys = at_address(order, np.int64, shape), at_address(data, dtype, shape)

        def sort():
            out[...] = np.argsort(keys, kind="stable")
            keys.sort()

        self._sort("argsort", out.nbytes + keys.nbytes, sort)

    def lexsort(self, dtype, order, data, columns, count):
        out, keys = at_address(order, np.int64, [count]), at_address(data, dtype, (columns, count))
        self._sort("lexsort", out.nbytes, lambda: np.copyto(out, np.lexsort(keys)))

    def solver(self, name, real, *arguments, **options):
        """One of cupy.linalg's functions, which computes in the dtype that it is given."""
        inspect.signature(real).bind(*arguments, **options)
        cupy, emulated = self.cupy, self.emulated
        if not hasattr(self.handles, "solver"):
            if emulated.memGetInfo()[0] < HANDLE_BYTES:
                raise RuntimeError("CUSOLVER_STATUS_INTERNAL_ERROR")
            self.handles.solver = emulated.malloc(HANDLE_BYTES)
            emulated.calls["cusolverDnCreate"] += 1
        matrices = [each for each in arguments if isinstance(each, cupy.ndarray)]
        assert all(x.size and x.dtype in (np.float64, np.complex128) for x in matrices)
        emulated.calls[name] += 1
        emulated.streamSynchronize(stream := cupy.cuda.get_current_stream().ptr)
        try:
            given = (*map(on_host, matrices), *arguments[len(matrices) :])
            found = getattr(np.linalg, name)(*given, **options)
        except np.linalg.LinAlgError:
            from cupyx._ufunc_config import get_config_linalg

            assert get_config_linalg() == "raise", "CuPy would give garbage"
            raise

        found = _chosen_otherwise(name, found)

        def transposed_view(result):
            dtype = np.complex128 if name in ("eig", "eigvals") else result.dtype
            out = cupy.empty(result.shape[::-1], dtype).T
            # Another request may have freed this memory while work on it is still queued.
            emulated.enqueue(stream, functools.partial(np.copyto, on_host(out), result))
            return out

        return (
            tuple(map(transposed_view, found))
            if isinstance(found, tuple)
            else transposed_view(found)
        )


def install(emulated):
    from opwire_kernels.cuda.binding import cupy

    libraries = Libraries(emulated, cupy)
    cupy.cuda.cublas = SimpleNamespace(
        **CUBLAS_CONSTANTS,
        create=lambda: 1,
        setMathMode=lambda handle, mode: None,
        gemmEx=libraries.gemm_of_one,
        gemmStridedBatchedEx=libraries.gemm,
    )
    cupy.cuda.cufft = SimpleNamespace(**CUFFT_CONSTANTS, Plan1d=libraries.plan)
    cupy.cuda.thrust = SimpleNamespace(argsort=libraries.argsort, lexsort=libraries.lexsort)
    for name in _SOLVERS.split():
        real = getattr(cupy.linalg, name)
        setattr(cupy.linalg, name, functools.partial(libraries.solver, name, real))
