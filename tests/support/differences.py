"""Checks gradients against central differences."""

import numpy as np

import opwire as ow


def _noise_like(x, rng):
    real = rng.normal(size=x.shape)
    return real + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else real


def assert_matches_differences(function, arrays, rng, note=""):
    """Along one random direction for each argument, and with random cotangents."""
    outputs, pullback = ow.vjp(function, *arrays)
    weights = [
        _noise_like(y, rng) if y.dtype in (np.float64, np.complex128) else None for y in outputs
    ]

    def total(*at):
        # An infeasible CTC sequence, or an empty mean, has no finite value and no gradient.
        terms = (
            ow.where(ow.isfinite(y), y, 0) * w
            for y, w in zip(function(*at), weights)
            if w is not None
        )
        return sum((term.sum().real for term in terms), ow.zeros(()))

    directions, differences = [_noise_like(x, rng) for x in arrays], []
    for n, direction in enumerate(directions):
        up, down = (
            [np.asarray(x + h * direction) if m == n else x for m, x in enumerate(arrays)]
            for h in (1e-6, -1e-6)
        )
        differences.append((total(*up) - total(*down)) / 2e-6)
    gradients, differences = ow.fetch((pullback(weights), differences))
    for x, gradient, direction, difference in zip(arrays, gradients, directions, differences):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), note
        np.testing.assert_allclose(
            (gradient * direction).sum().real, difference, 1e-5, 1e-6, err_msg=str(note)
        )
