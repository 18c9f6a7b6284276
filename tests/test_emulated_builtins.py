"""Built-in CUDA kernels with barriers, run by the emulator, so that CI tests them with no GPU."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import oracles
import pytest
from table import CROSS_ENTROPY, LAYER_NORM, LINEAR_SCAN

import jaxkern as jk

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
