"""Functions of complex numbers, from those of real ones. The inverse ones follow Kahan."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_Function = Callable[[jax.Array], jax.Array]


def _sqrt(z: jax.Array) -> jax.Array:
    larger = jnp.sqrt(abs(z.real) / 2 + abs(z * 0.5))
    smaller = jnp.where(larger == 0, 0, abs(z.imag) / (2 * larger))
    real, imag = jnp.where(z.real >= 0, larger, smaller), jnp.where(z.real >= 0, smaller, larger)
    return lax.complex(real, jnp.copysign(imag, z.imag))


def _sinh(z: jax.Array) -> jax.Array:
    return lax.complex(jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag))


def _cosh(z: jax.Array) -> jax.Array:
    return lax.complex(jnp.cosh(z.real) * jnp.cos(z.imag), jnp.sinh(z.real) * jnp.sin(z.imag))


def _tanh(z: jax.Array) -> jax.Array:
    x = jnp.clip(z.real, -40, 40)  # Past that it is 1 or -1, and the squares could overflow.
    below = jnp.sinh(x) ** 2 + jnp.cos(z.imag) ** 2
    return lax.complex(jnp.sinh(2 * x) / (2 * below), jnp.sin(2 * z.imag) / (2 * below))


def _expm1(z: jax.Array) -> jax.Array:
    real = jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.sin(z.imag / 2) ** 2
    return lax.complex(real, jnp.where(z.imag == 0, z.imag, jnp.exp(z.real) * jnp.sin(z.imag)))


def _log1p(z: jax.Array) -> jax.Array:
    x, y = z.real, z.imag
    near_zero = jnp.log1p(x * (2 + x) + y * y) / 2
    real = jnp.where(abs(z) < 0.5, near_zero, jnp.log(jnp.hypot(1 + x, y)))
    return lax.complex(real, jnp.arctan2(y, 1 + x))


def _plus(z: jax.Array, x: float) -> jax.Array:
    """It keeps the sign of a zero imaginary part, which picks the side of a branch cut."""
    return lax.complex(z.real + x, z.imag)


def _asin(z: jax.Array) -> jax.Array:
    a, b = _sqrt(_plus(-z, 1)), _sqrt(_plus(z, 1))
    return lax.complex(jnp.arctan2(z.real, (a * b).real), jnp.arcsinh((a.conj() * b).imag))


def _acos(z: jax.Array) -> jax.Array:
    a, b = _sqrt(_plus(-z, 1)), _sqrt(_plus(z, 1))
    return lax.complex(2 * jnp.arctan2(a.real, b.real), jnp.arcsinh((b.conj() * a).imag))


def _acosh(z: jax.Array) -> jax.Array:
    a, b = _sqrt(_plus(z, -1)), _sqrt(_plus(z, 1))
    return lax.complex(jnp.arcsinh((a.conj() * b).real), 2 * jnp.arctan2(a.imag, b.real))


def _atanh(z: jax.Array) -> jax.Array:
    x, y = abs(z.real), z.imag
    real = jnp.copysign(jnp.log1p(4 * x / ((1 - x) ** 2 + y * y)) / 4, z.real)
    return lax.complex(real, jnp.arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2)


def _sign(z: jax.Array) -> jax.Array:
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


def _times_i(z: jax.Array) -> jax.Array:
    return lax.complex(-z.imag, z.real)


def _rotated(function: _Function) -> _Function:
    return lambda z: -_times_i(function(_times_i(z)))


FUNCTIONS: dict[str, _Function] = {
    "sqrt": _sqrt,
    "rsqrt": lambda z: 1 / _sqrt(z),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _rotated(_sinh),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": _rotated(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _rotated(_atanh),
    "asinh": _rotated(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda z: (1 + _tanh(z / 2)) / 2,
    "one_minus_square": lambda z: (1 - z) * (1 + z),
    "sign": _sign,
}
