"""This family's CUDA kernels, run by the emulator so that they are tested with no GPU."""

import jax
import jax.numpy as jnp
import pytest
from support.emulation import check, load_kernels
from support.table import CROSS_ENTROPY

module = load_kernels(__file__)
pytestmark = pytest.mark.on_cpu


def test_cross_entropy():
    kernel = module.kernel("cross_entropy", "z(r,n), y(r):int32 -> loss(r)", grid=7, block=96)
    args = CROSS_ENTROPY.arguments((7,), 2001)
    # The kernel knows an ignored row by the label -1.
    check(lambda z, y: kernel(z, jnp.maximum(y, -1)), *args, reference=CROSS_ENTROPY.reference)


@pytest.mark.parametrize("held", [0, 1], ids=["read twice", "held in registers"])
def test_cross_entropy_in_place(held):
    kernel = module.kernel(
        f"cross_entropy_in_place<{held}>",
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
