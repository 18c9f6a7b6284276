"""Nothing crosses between packed documents: not from an operand, a tangent or a cotangent."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import emulation

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for

STEPS = 152
IDS = np.searchsorted([40, 100], np.arange(STEPS), "right")
KEPT = IDS == 1
A = -np.ones((3, 2), np.float32)
HEAD = (1, 16)


def attend(q, k, v):
    return jk.dot_product_attention(q[None], k[None], v[None], segment_ids=IDS[None])[0]


def delta_rule(q, k, v, decay, beta):
    return jk.gated_delta_rule(q, k, v, -decay, beta, segment_ids=IDS, normalize_qk=True)[0]


# Each function, and the shape of one step of each operand.
OPS = {
    "attention": (attend, [HEAD] * 3),
    "causal_conv1d": (lambda x: jk.causal_conv1d(x, A, activation="silu", segment_ids=IDS)[0], [2]),
    "selective_scan": (
        lambda x, dt, b, c: jk.selective_scan(x, dt, A, b, c, segment_ids=IDS)[0],
        [3, 3, 2, 2],
    ),
    "linear_attention": (
        lambda q, k, v, decay: jk.linear_attention(q, k, v, -decay, segment_ids=IDS)[0],
        [HEAD, HEAD, HEAD, 1],
    ),
    "gated_delta_rule": (delta_rule, [HEAD, HEAD, HEAD, 1, 1]),
    "gated_delta_rule by channel": (delta_rule, [HEAD, HEAD, HEAD, HEAD, 1]),
}


def passes(f, primals, tangents, cotangent):
    return jax.jvp(f, primals, tangents), jax.vjp(f, *primals)[1](cotangent)


def second_order(f, primals, tangents, cotangent):
    return jax.jvp(lambda *x: jax.vjp(f, *x)[1](cotangent), primals, tangents)[1]


def assert_documents_are_apart(name, transform, dtype, place=lambda x: x):
    f, shapes = OPS[name]
    rng = np.random.default_rng(0)

    def draw(shape):
        return np.asarray(rng.uniform(0.05, 0.5, (STEPS, *np.atleast_1d(shape))), dtype)

    args = tuple(map(draw, shapes)), tuple(map(draw, shapes)), draw(shapes[0])
    leaves, tree = jax.tree.flatten(args)
    compiled = jax.jit(partial(transform, f))

    def kept_results(leaves):
        results = compiled(*tree.unflatten(map(place, leaves)))
        return [np.asarray(x)[KEPT] for x in jax.tree.leaves(results)]

    expected = kept_results(leaves)
    assert all(np.isfinite(np.float32(x)).all() for x in expected)
    for i in range(len(leaves)):
        spoiled = [x.copy() for x in leaves]
        spoiled[i][[3, 39, 100, -1]] = np.nan if i % 2 else np.inf
        assert_close(kept_results(spoiled), expected, 4 * tolerance_for(leaves), f"array {i}")


@pytest.mark.quick(6)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("choice", ["auto", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_first_order(name, choice, dtype):
    with jk.implementation(choice):
        assert_documents_are_apart(name, passes, jnp.dtype(dtype))


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", list(OPS)[3:])
@pytest.mark.on_cpu
def test_emulated_kernels(name, monkeypatch):
    jax.clear_caches()
    emulation.emulate(monkeypatch, "linear_attention")
    assert_documents_are_apart(name, passes, jnp.bfloat16)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", OPS)
def test_second_order(name):
    with jk.implementation("auto"):
        assert_documents_are_apart(name, second_order, jnp.float32)


@pytest.mark.slow
@pytest.mark.quick(2)
@pytest.mark.parametrize("name", OPS)
@pytest.mark.on_cpu
def test_sharded_time(name):
    mesh = jax.make_mesh((4,), ("time",), (AxisType.Auto,), devices=jax.devices("cpu"))
    place = partial(jax.device_put, device=NamedSharding(mesh, P("time")))
    with jk.implementation("auto"):
        assert_documents_are_apart(name, passes, jnp.float32, place)
