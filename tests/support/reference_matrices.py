"""The oracle for diagonals, factorizations and Fourier transforms."""

import numpy as np

from support.reference import (
    COMPLEX,
    OPS,
    WIDE,
    BadData,
    T,
    axes_of,
    common,
    need,
    op,
    tensor,
    typed,
)


def _real(x):
    return x.a.real.dtype.name


def _complex(x):
    return np.result_type(x.a, np.complex64).name


@op
def diagonal(x, offset=0, axis1=0, axis2=1):
    return T(x.dtype, x.a.diagonal(offset, *axes_of([axis1, axis2], x.ndim)))


@op
def tril(x, offset=0):
    need(x.ndim >= 2, "x must have two dims")
    return T(x.dtype, np.tril(x.a, offset))


@op
def triu(x, offset=0):
    need(x.ndim >= 2, "x must have two dims")
    return T(x.dtype, np.triu(x.a, offset))


def _by_lapack(function, x, *others, square=True):
    typed(WIDE + COMPLEX, x)
    need(x.ndim >= 2 and (not square or x.shape[-1] == x.shape[-2]), "bad shape")
    try:
        return function(x.f, *others)
    except np.linalg.LinAlgError as error:
        raise BadData(str(error)) from None


@op
def solve(x, y):
    typed(WIDE + COMPLEX, x, y)
    need(min(x.ndim, y.ndim) >= 2 and x.shape[-1] == y.shape[-2], "bad shapes")
    common(x.shape[:-2], y.shape[:-2])
    return tensor(x.dtype, _by_lapack(np.linalg.solve, x, y.f))


@op
def inv(x):
    return tensor(x.dtype, _by_lapack(np.linalg.inv, x))


@op
def det(x):
    return tensor(x.dtype, _by_lapack(np.linalg.det, x))


@op
def cholesky(x):
    return tensor(x.dtype, _by_lapack(np.linalg.cholesky, x))


@op
def slogdet(x):
    return map(tensor, (x.dtype, _real(x)), _by_lapack(np.linalg.slogdet, x))


@op
def eigh(x):
    return map(tensor, (_real(x), x.dtype), _by_lapack(np.linalg.eigh, x))


@op
def eig(x):
    return [tensor(_complex(x), each) for each in _by_lapack(np.linalg.eig, x)]


@op
def qr(x, mode="reduced"):
    return [tensor(x.dtype, each) for each in _by_lapack(np.linalg.qr, x, mode, square=False)]


@op
def svd(x, full_matrices=False):
    factors = _by_lapack(np.linalg.svd, x, full_matrices, square=False)
    return map(tensor, (x.dtype, _real(x), x.dtype), factors)


def _transform(name):
    def transformed(x, s=None, axes=(-1,), norm="backward"):
        typed(WIDE if name == "rfftn" else COMPLEX, x)
        axes = axes_of(axes, x.ndim)
        need(axes and (s is None or len(s) == len(axes)), "bad axes")
        if s is None:
            s = [x.shape[axis] for axis in axes]
            s[-1] = 2 * (s[-1] - 1) if name == "irfftn" else s[-1]
        need(min(s) >= 1, "no points")
        padded = np.pad(x.f, [(0, int(a in axes and not n)) for a, n in enumerate(x.shape)])
        out = getattr(np.fft, name)(padded, s, axes, norm)
        return tensor(_real(x) if name == "irfftn" else _complex(x), out)

    return transformed


OPS.update({name: _transform(name) for name in ("fftn", "ifftn", "rfftn", "irfftn")})
