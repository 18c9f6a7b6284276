"""Matmuls with FP8's rounding, a block at a time in NumPy's float64."""

import jax.numpy as jnp
import numpy as np


def rounded(x, rows, columns):
    """A matrix, with one scale for each block of this shape."""
    x = np.array(x, np.float64)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            block = x[i : i + rows, j : j + columns]
            if largest := np.abs(block).max():
                if columns == 1:  # The scale is a power of two.
                    largest = 2 ** np.floor(np.log2(largest)) * 448 / 128
                # A tie is decided by the product in float32.
                scaled = np.float32(block) * (np.float32(448) / np.float32(largest))
                block[:] = np.float64(scaled.astype(jnp.float8_e4m3fn)) * largest / 448
    return x


def times_weight(x, weight):
    return rounded(x, 1, 128) @ rounded(weight, 128, 128)


def over_rows(a, b):
    return rounded(a, 128, 1).T @ rounded(b, 128, 1)


def ragged_passes(x, weights, sizes, cotangent):
    """The value and both gradients."""
    y, d_x, d_weights = np.zeros(cotangent.shape), np.zeros(x.shape), np.zeros(weights.shape)
    for i, (weight, end) in enumerate(zip(weights, np.cumsum(sizes), strict=True)):
        rows = slice(end - sizes[i], end)
        y[rows], d_x[rows] = times_weight(x[rows], weight), times_weight(cotangent[rows], weight.T)
        d_weights[i] = over_rows(x[rows], cotangent[rows])
    return y, d_x, d_weights


def assert_same_rounding(found, expected, tolerance=6e-3):
    """Other scales, or none, would differ by about 0.03."""
    for i, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert x.shape == y.shape
        error = np.linalg.norm(np.float64(x) - y) / np.linalg.norm(y)
        assert error <= tolerance, f"result {i} is off by {error}"
