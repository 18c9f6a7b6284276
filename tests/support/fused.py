"""Runs fused functions in each of a GPU's layouts, in the emulator too."""

import contextlib

import jax

from jaxkern._fuse import layout
from jaxkern._fuse.layout import Layout
from jaxkern._primitive import settings
from support.helpers import kernel_calls

# The tests' arrays are small, so most of these spread even those over the lanes, or roll the loops.
LAYOUTS = {
    "chosen": None,
    "thread": Layout.of(1),
    "rolled thread": Layout(1, max_replicated=2, max_unrolled=8),
    "lanes": Layout(4, max_replicated=2),
    "rows": Layout(2, max_replicated=1, max_row=16),
    "warp": Layout.of(32),
    "block": Layout(64, max_replicated=1, max_unrolled=20),
}


@contextlib.contextmanager
def laid_out(name, order="forward"):
    """A missing barrier shows in the emulator, which runs each thread as far as it can."""
    with (
        layout.forced(LAYOUTS[name] if isinstance(name, str) else name),
        settings.emulator_check(order),
        jax.default_matmul_precision("highest"),
    ):
        yield


def run_fused(f, *args):
    compiled = jax.jit(f).lower(*args).compile()
    assert set(kernel_calls(compiled.as_text())) == {"fuse_fwd"}
    assert " while(" not in compiled.as_text()
    return jax.device_get(compiled(*args))
