"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from support import oracles
from support.emulation import check, load_kernels
from support.table import LAYER_NORM, SOFTMAX

import jaxkern as jk

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


@pytest.mark.parametrize(
    ("width", "held", "stride", "block"),
    [(64, 4, 1, (4, 32)), (1201, 4, 32, (96, 1)), (777, 0, 32, (64, 1))],
    ids=["rows in a warp", "a block a row", "streamed"],
)
def test_layer_norm(width, held, stride, block):
    x, weight, _ = LAYER_NORM.arguments((37,), width)
    reference = partial(oracles.layer_norm, jnp)
    declare = partial(module.kernel, block=block, constants={"HELD": held, "STRIDE": stride})
    value = declare(
        "layer_norm<HELD, STRIDE>", "x(r,n), w(n) -> y(r,n)", grid=jk.cdiv(37, block[1])
    )
    check(value, x, weight, reference=reference)

    gradient = declare(
        "layer_norm_gradient<HELD, STRIDE>",
        "x(r,n), w(n), d_y(r,n) -> d_x(r,n), parts(2,n)",
        grid=2,
        shared_bytes=4 * 4 * held * block[0],
    )

    def gradients(*args):
        d_x, parts = gradient(*args)
        return d_x, parts.sum(0)

    check(gradients, x, weight, x[::-1], reference=lambda x, w, g: jax.vjp(reference, x, w)[1](g))


@pytest.mark.parametrize(
    ("n", "width", "stride", "block"),
    [(64, 64, 1, (4, 32)), (2501, 1024, 32, (64, 1)), (2049, 1024, 1, (64, 1))],
)
def test_softmax(n, width, stride, block):
    slices, (x,) = jk.cdiv(n, width), SOFTMAX.arguments((5,), n)
    kernel = module.kernel(
        "softmax_derivative<STRIDE, RAGGED>",
        "x(r,n), v(r,n), stats(r,s,3) -> after(r,s,3), out(r,n)",
        grid=jk.cdiv(5, block[1]) * slices,
        block=block,
        constants={"STRIDE": stride, "RAGGED": n % 2 * (stride == 1), "width": width, "phase": 0},
        arguments="x, v, stats, out, r, n, s, width, phase",
        in_place={"after": "stats"},
    )

    def derivative(x, v):
        stats = jnp.zeros((5, slices, 3))
        for phase in (1, 2) if slices > 1 else (0,):
            stats, out = kernel(x, v, stats, phase=phase)
        return out

    check(derivative, x, x[::-1], reference=lambda x, v: jax.jvp(SOFTMAX.reference, (x,), (v,))[1])
