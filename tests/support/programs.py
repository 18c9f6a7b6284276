"""Seeded random programs for `fuse`. Each piece maps two float vectors of 4 to a third."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import linalg, special

TABLE = np.sin(np.arange(600, dtype=np.float32)).reshape(300, 2)


def _index(x, y):
    """From -6 to 6, so some are negative and some out of range."""
    return (6.5 * jnp.tanh(3 * (x - y))).astype(jnp.int32)


def _matrix(x, y):
    return jnp.stack([x, y, x * y])


def _key(x):
    return jax.random.fold_in(jax.random.key(7), (x[0] > 0).astype(jnp.int32))


@jax.custom_jvp
def _steep(x):
    return jnp.sin(x)


_steep.defjvps(lambda d_x, _, x: 3 * jnp.cos(x) * d_x)


def _series(x, y):
    """Arrays too large for registers, into and out of a scan."""
    times = jnp.linspace(0, 1, 300)[:, None] * jnp.flip(TABLE, 0)
    noise = jax.random.uniform(_key(x), (300,))
    _, ys = lax.scan(
        lambda c, t: (0.9 * c + 0.1 * y * t[0].sum() + 0.01 * t[1], c), x, (times, noise)
    )
    padded = jnp.concatenate([jnp.pad(ys[::2], [(3, 1), (0, 0)]), jnp.cumsum(ys, 0)[-100:] / 300])
    return padded.reshape(-1, 2, 2).mean(0).ravel() + ys.T[:, jnp.argmax(noise)]


def _complex(x, y):
    z, w = lax.complex(x, y), (y + 2).astype(jnp.complex64)
    found = jnp.exp(z * jnp.conj(z - 1) / w) + jnp.log(-(z**2) + 3)
    return found.real - found.imag + jnp.abs(w + z)


def _definite(x, y):
    """A 4 x 4 matrix whose eigenvalues are well apart."""
    return 0.1 * (jnp.outer(x, x) + jnp.outer(y, y)) + jnp.diag(jnp.arange(1.0, 8.0, 2.0))


def _solves(x, y):
    a = _definite(x, y)
    shuffled = a[::-1] + 0.1 * jnp.outer(x, y)
    return (
        jnp.linalg.solve(shuffled, y)
        + linalg.cho_solve(linalg.cho_factor(a), x) * jnp.linalg.slogdet(shuffled)[1] / 4
        + lax.linalg.tridiagonal_solve(x.at[0].set(0), y + 4, y.at[3].set(0), x[:, None])[:, 0]
    )


def _decompositions(x, y):
    a = _definite(x, y)
    values, vectors = jnp.linalg.eigh(a)
    left, singular, right = jnp.linalg.svd(a[:, :3] + 0.1 * y[:3], full_matrices=False)
    q, r = jnp.linalg.qr(a + 0.2 * x)
    return (
        (vectors * jnp.log(values)) @ vectors.T @ x + (left / singular) @ right @ y[:3] + q @ r[0]
    )


def _ordered(x, y):
    wide = jnp.outer(x, y + 1).ravel()[:13]
    values, indices = lax.top_k(wide, 6)
    return (
        jnp.sort(wide)[1::3]
        + y[jnp.argsort(x)] * lax.top_k(x, 2)[0][1]
        + (values * indices)[2:] / 9
    )


def _convolutions(x, y):
    image, filters = jnp.outer(x, y).reshape(1, 2, 4, 2), jnp.stack([x, y, x * y, -x])
    features = lax.conv_general_dilated(
        image, filters.reshape(4, 1, 2, 2), (2, 1), [(1, 0), (1, 1)], (1, 2), (2, 1), None, 2
    )
    return features.sum((0, 2, 3)) + jnp.convolve(x, y[:3], "same")


def _special(x, y):
    return (
        special.gammainc(x + 2, 2 * y + 3)
        - special.gammaincc(y + 1.5, x + 1)
        + special.betainc(2.5, 0.7, x / 4 + 0.5)
        + special.polygamma(1, y + 2) * lax.zeta(3.0, lax.stop_gradient(x) + 2)
        + special.i0e(3 * x + 4) * special.i1e(y)
        + lax.cumlogsumexp(x) / 4
    )


def _gamma_samples(x, y):
    return (jax.random.gamma(_key(x), y + 1.5) + jax.random.beta(_key(y), x + 2, 3.0)) / 4


def _network(x, y):
    """Widths that leave some lanes idle, and carries that read each other."""
    weights = jnp.asarray(TABLE).ravel()[:555].reshape(15, 37) / 6 + x[0] / 9
    initial = jnp.outer(x, y).ravel()[1:], jnp.tile(y, 10)[:37], jnp.outer(x[:3], y[:3])

    def step(state, t):
        narrow, wide, square = state
        hidden = jnp.tanh(narrow @ weights + jnp.roll(wide, 1))
        return (weights @ wide * t, hidden / jnp.linalg.norm(hidden), square.T * t), hidden[::4]

    (narrow, wide, square), rows = lax.scan(step, initial, jnp.linspace(0.5, 1, 17))
    return narrow[3:7] + wide[-4:] + square.ravel()[:4] + rows.mean(0)[:4] + (weights**2).mean()


def _table_updates(x, y):
    """A large carry that is updated in place, while older copies and parts of it are in use."""
    first = jnp.asarray(TABLE[:60]).reshape(10, 12) * x[0]

    def step(i, table):
        row = (3 * i + _index(x, y)[0]) % 10
        before = table[row]
        table = table.at[row].set(table[9 - row][::-1] * y[1]).at[:, i].add(x[1] * before[:10])
        table = lax.cond(y[i % 4] > 0, lambda t: t.at[i % 10, :9].add(x[2]), lambda t: t, table)
        return table.at[_index(y, x) % 3].add(before * x[:, None] / 4)

    return (lax.fori_loop(0, 7, step, first) - first).reshape(4, -1).mean(1)


SMOOTH = [
    lambda x, y: x * y - x / (2 + y**2) + (-x) ** 3 + (y + 2) ** -2 + jnp.square(x),
    lambda x, y: jnp.sin(x) * jnp.cos(y) + jnp.tan(x) + jnp.sinh(y) - jnp.cosh(x),
    lambda x, y: jnp.arcsin(x / 2) + jnp.arccos(y / 2) * jnp.arctan(x) + jnp.arctan2(x, y + 2),
    lambda x, y: jnp.arcsinh(x) + jnp.arccosh(y + 3) - jnp.arctanh(x / 2) - 1,
    lambda x, y: (
        jnp.exp(x)
        - lax.exp2(y)
        + jnp.expm1(y) * jnp.log(x + 2)
        + jnp.log1p(y / 2)
        + jnp.log2(y + 2)
    ),
    lambda x, y: jnp.sqrt(x + 2) - lax.rsqrt(y + 2) * jnp.cbrt(x + 2) - (x + 2) ** y,
    lambda x, y: (
        lax.erf(x) * lax.erfc(y) + lax.erf_inv(x / 2) + lax.lgamma(y + 2) + jax.nn.sigmoid(x)
    ),
    lambda x, y: (
        jnp.maximum(x, y) - jnp.minimum(x, 0.1) + lax.clamp(-0.3, y, 0.4) * jnp.abs(x) * jnp.sign(y)
    ),
    lambda x, y: x * (jnp.floor(3 * y) + jnp.ceil(y) + jnp.round(2 * y)) / 4 + jnp.fmod(x, 0.3),
    lambda x, y: jnp.where((x < y) & (x >= -0.5) | ~(y > 0.2) ^ (y <= x), x, y) + jnp.isfinite(x),
    lambda x, y: lax.select_n(jnp.abs(_index(x, y)) % 3, x, y, x * y),
    lambda x, y: (
        _matrix(x, y).T.reshape(2, 6)[::-1, 1::3].ravel()
        + lax.reshape(_matrix(x, y), (12,), (1, 0))[5:9]
    ),
    lambda x, y: (
        jnp.roll(jnp.tile(x[:2], 2), 1) + lax.pad(y, x[0], [(-2, 1, 1)])[2:] * jnp.arange(4)
    ),
    lambda x, y: (
        jnp.concatenate(jnp.split(x, [1])[::-1]) * jnp.unstack(_matrix(y, x))[2]
        + jnp.empty(4).at[:].set(0)
    ),
    lambda x, y: (
        x[_index(x, y)] + y.at[_index(y, x)].get(mode="fill", fill_value=0.5) * y[_index(x, y)[0]]
    ),
    lambda x, y: (
        _matrix(x, y)[_index(x, y)[1], ::-1]
        + jnp.take_along_axis(_matrix(x, y), _index(x, y)[None] % 3, 0)[0]
    ),
    lambda x, y: lax.dynamic_update_slice(
        x, lax.dynamic_slice(y, _index(x, y)[:1], [2]), _index(y, x)[1:2]
    ),
    lambda x, y: (
        x.at[_index(x, y)]
        .add(y)
        .at[_index(y, x)[2]]
        .set(x[0])
        .at[_index(y, x)]
        .subtract(x, mode="clip")
    ),
    lambda x, y: (
        x.at[_index(x, y)].max(y).at[_index(y, x)].min(y * y).at[1].mul(y[0], unique_indices=True)
    ),
    lambda x, y: (
        jnp.asarray(TABLE)[40 * _index(x, y), 1] * x
        + jnp.interp(y, jnp.linspace(-2, 2, 300), TABLE[:, 0] / 99)
    ),
    lambda x, y: (
        _matrix(x, y).sum(0) * x.max()
        - _matrix(x, y).min()
        + y.prod()
        + jnp.any(x > 0)
        - jnp.all(y < 0.9)
    ),
    lambda x, y: jnp.cumsum(x) + jnp.cumprod(y) - lax.cummax(x, reverse=True) * lax.cummin(y),
    lambda x, y: (
        x * jnp.argmax(y) / 4
        + y * jnp.argmin(_matrix(x, y), 0) / 4
        + jax.nn.softmax(x)
        + jnp.linalg.norm(y)
    ),
    lambda x, y: (
        (x @ y) * jnp.einsum("bij,bjk->kb", *[jnp.stack([x, y]).reshape(2, 2, 2)] * 2).ravel()
        + x @ jnp.outer(x, y)
    ),
    lambda x, y: (
        _steep(x) + jax.nn.relu(y) + lax.stop_gradient(x * y) + checkpoint_name(jnp.copy(x), "x")
    ),
    lambda x, y: (
        jax.random.normal(jax.random.split(_key(x))[1], (4,)) * y
        + jax.random.randint(_key(y), (4,), 0, 3) * x
    ),
    lambda x, y: (
        lax.optimization_barrier(x) * lax.platform_dependent(y, tpu=jnp.sin, default=jnp.cos)
    ),
    _series,
    _complex,
    _solves,
    _decompositions,
    _ordered,
    _convolutions,
    _special,
    _gamma_samples,
    _network,
    _table_updates,
]


def _scan(inner, other):
    def piece(x, y):
        last, ys = lax.scan(lambda c, t: (inner(c, y * t), c[:2]), x, y[:3], reverse=True)
        return other(last, ys[1:].ravel())

    return piece


def _while(inner, other):
    def piece(x, y):
        return lax.while_loop(
            lambda s: s[1] < _index(x, y)[0], lambda s: (inner(s[0], y), s[1] + 2), (other(x, y), 0)
        )[0]

    return piece


CONTROL = [
    _scan,
    lambda inner, other: (
        lambda x, y: lax.fori_loop(0, 2, lambda i, c: inner(c, y / (i + 1)), other(x, y))
    ),
    lambda inner, other: lambda x, y: lax.cond(x[0] > y[1], inner, other, x, y),
    lambda inner, other: lambda x, y: lax.switch(_index(x, y)[3], [inner, jnp.add, other], x, y),
    lambda inner, other: lambda x, y: jax.jit(inner)(x, jax.checkpoint(other)(y, x)),
    _while,
]


SEEDS_PER_ROUND = 10


def program(seed):
    """A function, and whether it has a reverse mode. Each round of seeds uses every piece."""
    rng, used = np.random.default_rng(seed), []
    number, position = divmod(seed, SEEDS_PER_ROUND)
    order = np.random.default_rng(number).permutation(4 * SEEDS_PER_ROUND) % len(SMOOTH)
    leading = (SMOOTH[i] for i in order[4 * position :])

    def build(depth, control=None):
        if depth == 0:
            piece = next(leading)
        else:
            control = control or CONTROL[rng.integers(len(CONTROL))]
            used.append(control)
            piece = control(build(depth - 1), build(0))
        return lambda x, y: 0.9 * jnp.sin(piece(x, y))

    outer, last = build(2, CONTROL[seed % len(CONTROL)]), build(0)
    return (lambda x, y: last(outer(x, y), y)), _while not in used
