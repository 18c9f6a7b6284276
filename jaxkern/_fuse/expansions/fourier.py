"""Fourier transforms, by Cooley and Tukey's splitting into short ones."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._fuse.expansions.registry import Params, UnsupportedOperation, expansion

_MAX_LENGTH, _MAX_PRIME = 4096, 61  # A prime factor's transform is a table of its square.
_SHORT = 4


def _roots(rows: int, columns: int, order: int, dtype: np.dtype) -> np.ndarray:
    turns = np.outer(np.arange(rows), np.arange(columns)) % order / order
    return np.exp(-2j * np.pi * turns).round(16).astype(dtype)  # Quarter turns become exact.


def _along_last(x: jax.Array) -> jax.Array:
    *batch, n = x.shape
    rows = next((p for p in range(math.isqrt(n), 1, -1) if n % p == 0), 1)
    if n > _MAX_LENGTH or (rows == 1 and n > _MAX_PRIME):
        raise UnsupportedOperation(
            f"a length can be {_MAX_LENGTH} at most, with no prime factor over {_MAX_PRIME}"
        )
    if rows == 1 or n <= _SHORT:
        return jnp.matmul(x, _roots(n, n, n, x.dtype))
    inner = _along_last(x.reshape(*batch, n // rows, rows).mT) * _roots(rows, n // rows, n, x.dtype)
    return _along_last(inner.mT).mT.reshape(x.shape)


def _transformed(x: jax.Array, axes: range, is_inverse: bool) -> jax.Array:
    for axis in axes:
        y = jnp.moveaxis(x, axis, -1)
        y = _along_last(y.conj()).conj() * (1 / y.shape[-1]) if is_inverse else _along_last(y)
        x = jnp.moveaxis(y, -1, axis)
    return x


@expansion("fft")
def _fft(params: Params, x: jax.Array) -> jax.Array:
    kind, lengths = params["fft_type"], params["fft_lengths"]
    axes, last = range(-len(lengths), 0), lengths[-1]
    if kind == lax.FftType.RFFT:
        return _transformed(lax.complex(x, jnp.zeros_like(x)), axes, False)[..., : last // 2 + 1]
    if kind == lax.FftType.IRFFT:
        half = _transformed(x, axes[:-1], True)
        whole = jnp.concatenate([half, half[..., 1 : (last + 1) // 2][..., ::-1].conj()], -1)
        return _transformed(whole, axes[-1:], True).real
    return _transformed(x, axes, kind == lax.FftType.IFFT)
