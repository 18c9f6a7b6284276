"""Built-in CUDA kernels with barriers, run by the emulator, so that CI tests them with no GPU."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from rankings import KINDS, assert_ranks_as_lax, hard_rows
from table import CROSS_ENTROPY, LAYER_NORM, LINEAR_SCAN, SOFTMAX

import jaxkern as jk
from jaxkern._primitive import setting

TESTS = Path(__file__).parent
module = jk.Module.from_file(
    TESTS / "kernels/builtin.cu", [TESTS.parent / "ffi"], ["-U__CUDA_ARCH__"]
)
check = partial(jk.testing.check, transforms=["jit"])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("width", "held", "spread", "block"),
    [(64, 4, 1, (4, 32)), (1201, 4, 32, (96, 1)), (777, 0, 32, (64, 1))],
    ids=["teams in a warp", "a block a row", "streamed"],
)
def test_layer_norm(width, held, spread, block):
    x, weight, _ = LAYER_NORM.arguments((37,), width)
    reference = partial(oracles.layer_norm, jnp)
    declare = partial(module.kernel, block=block, constants={"HELD": held, "SPREAD": spread})
    value = declare(
        "layer_norm<HELD, SPREAD>", "x(r,n), w(n) -> y(r,n)", grid=jk.cdiv(37, block[1])
    )
    check(value, x, weight, reference=reference)

    gradient = declare(
        "layer_norm_gradient<HELD, SPREAD>",
        "x(r,n), w(n), d_y(r,n) -> d_x(r,n), parts(2,n)",
        grid=2,
        shared_bytes=4 * 4 * held * block[0],
    )

    def gradients(*args):
        d_x, parts = gradient(*args)
        return d_x, parts.sum(0)

    check(gradients, x, weight, x[::-1], reference=lambda x, w, g: jax.vjp(reference, x, w)[1](g))


def test_cross_entropy():
    kernel = module.kernel("cross_entropy", "z(r,n), y(r):int32 -> loss(r)", grid=7, block=96)
    args = CROSS_ENTROPY.arguments((7,), 2001)
    # The kernel knows an ignored row by the label -1.
    check(lambda z, y: kernel(z, jnp.maximum(y, -1)), *args, reference=CROSS_ENTROPY.reference)


def test_linear_scan():
    kernel = module.kernel("linear_scan", "a(t,c), b(t,c) -> h(t,c)", grid=2, block=(32, 8))
    a, b, _ = LINEAR_SCAN.arguments((), (119, 35))
    check(kernel, a, b, reference=partial(oracles.linear_scan, jnp, axis=0))


def test_cross_entropy_in_place():
    kernel = module.kernel(
        "cross_entropy_in_place",
        "z(r,n), y(r):int32, d_loss(r) -> d_z(r,n), loss(r), saved(r,2)",
        grid=7,
        block=96,
        arguments="z, y, d_loss, loss, saved, r, n",
        in_place={"d_z": "z"},
    )

    def reference(z, y, d_loss):
        loss, pull = jax.vjp(lambda z: CROSS_ENTROPY.reference(z, y), z)
        return *pull(d_loss), loss

    args = *CROSS_ENTROPY.arguments((7,), 2001), jnp.arange(7.0)
    check(lambda z, y, g: kernel(z, jnp.maximum(y, -1), g)[:2], *args, reference=reference)


@pytest.mark.parametrize(
    ("n", "width", "spread", "block"), [(64, 64, 1, (4, 32)), (2501, 1024, 32, (64, 1))]
)
def test_softmax(n, width, spread, block):
    slices, (x,) = jk.cdiv(n, width), SOFTMAX.arguments((5,), n)
    kernel = module.kernel(
        "softmax_derivative<SPREAD>",
        "x(r,n), v(r,n), masses(r,s,3) -> after(r,s,3), out(r,n)",
        grid=jk.cdiv(5, block[1]) * slices,
        block=block,
        constants={"SPREAD": spread, "width": width, "phase": 0},
        arguments="x, v, masses, out, r, n, s, width, phase",
        in_place={"after": "masses"},
    )

    def derivative(x, v):
        masses = jnp.zeros((5, slices, 3))
        for phase in (1, 2) if slices > 1 else (0,):
            masses, out = kernel(x, v, masses, phase=phase)
        return out

    check(derivative, x, x[::-1], reference=lambda x, v: jax.jvp(SOFTMAX.reference, (x,), (v,))[1])


@pytest.fixture(params=["forward", "reversed"])
def between_guards(request):
    with setting.checking(request.param):
        yield


RANKED, ROWS = "values(r,k), indices(r,k):int32", len(KINDS)


@pytest.mark.parametrize(("n", "block"), [(61, (8, 16)), (700, (96, 1))])
def test_top_k_of_short_rows(n, block, between_guards):
    grid = jk.cdiv(ROWS, block[1])
    kernel, x = (
        module.kernel("top_k_short", f"x(r,n) -> {RANKED}", grid=grid, block=block),
        hard_rows(n),
    )
    assert_ranks_as_lax(x, *kernel(x, k=8))


@pytest.mark.parametrize(("k", "pieces"), [(50, 2), (100, 3), (4100, 1)])
def test_top_k_in_rounds(k, pieces, between_guards):
    x, keys = hard_rows(150_001 if k == 50 else 14_001), "keys(r,p,k,2):uint32"
    first = module.kernel("top_k_first", f"x(r,n) -> {keys}", grid=ROWS * pieces, block=64)
    winners = first(x, k=k, p=pieces)
    if pieces > 1:
        last = module.kernel("top_k_last", f"x(r,n), {keys} -> {RANKED}", grid=ROWS, block=128)
        return assert_ranks_as_lax(x, *last(x, winners))
    merge = module.kernel(
        "top_k_merge",
        f"x(r,n), {keys}, run():int32 -> to(r,p,k,2):uint32, {RANKED}",
        grid=jk.cdiv(ROWS * k, 256),
        block=256,
        arguments="x, keys, run, to, values, indices, r, n, k",
    )
    for level in range((k - 1).bit_length()):
        winners, *ranked = merge(x, winners, 2**level)
    assert_ranks_as_lax(x, *ranked)


@pytest.mark.parametrize(("n", "block"), [(7, 32), (20_001, 1024)])
def test_sample(n, block, between_guards):
    signature = "z(r,n), seed(r,2):int32, top_k():int32, top_p() -> token(r):int32"
    kernel, key = module.kernel("sample", signature, grid=ROWS, block=block), jax.random.key(0)
    seed, x = jax.random.bits(key, (ROWS, 2)).view(jnp.int32), hard_rows(n)
    for top_k, top_p in (n, 0.2), (5, 1.0), (5000, 0.9):
        with jk.implementation("reference"):
            expected = jk.sample(key, x, top_k=top_k, top_p=top_p)
        np.testing.assert_array_equal(kernel(x, seed, top_k, top_p), expected)
