"""What the tests of attention's options have in common."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for
from support import oracles
from support.helpers import all_kernel_calls, exactly, three_passes

KERNELS = {f"flash_attention_{kind}" for kind in ("fwd", "jvp", "vjp")}
rng = np.random.default_rng
oracle = partial(oracles.dot_product_attention, jnp)


def normal(*shape, dtype="float32", seed=9):
    return np.asarray(rng(seed).normal(size=shape), jnp.dtype(dtype))


def operands(queries, keys, heads, key_heads, width, value_width, dtype="float16", batch=()):
    """The query, the key, the value and the sinks."""
    shapes = (queries, heads, width), (keys, key_heads, width), (keys, key_heads, value_width)
    arrays = [normal(*batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    return [*arrays, np.float32(rng(3).normal(2, 1, heads))]


def documents(length, *starts):
    return np.int32(np.searchsorted(starts, np.arange(length), "right"))


def assert_passes(path, call, args, tolerance=None):
    """Compares all three passes of `call(attend, *args)` for the op and for its oracle."""
    ours, exact = (three_passes(partial(call, f)) for f in (jk.dot_product_attention, oracle))
    compiled = jax.jit(ours).lower(*args).compile()
    targets = set(all_kernel_calls(compiled.as_text())) - {
        "attention_mask_tiles",
        "cudnn_repair_fwd",
    }
    assert targets == (set() if path == "jax" else KERNELS)
    # The gradient of a query with few keys cancels, after its terms were rounded.
    assert_close(compiled(*args), exactly(exact, *args), tolerance or 3 * tolerance_for(args))
