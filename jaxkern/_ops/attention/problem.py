"""What attention's GPU implementations have in common: their limits and their layout."""

import jax
from jax import lax

from jaxkern import _native
from jaxkern._primitive import Arrays, Problem, Rejection, unsupported

_MAX_HEAD_SIZE = _native.CONSTANTS["attention_max_head_size"]
MAX_LENGTH = _native.CONSTANTS["attention_max_length"]


def check_tensor_cores(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    if problem.platform != "cuda":
        return unsupported("this is no GPU")
    if problem.dtype.itemsize != 2:
        return unsupported(f"the dtype is {problem.dtype}")
    if problem.has("bias", "mask"):
        return unsupported("there is a bias or a mask")
    if sizes["d"] % 8 or sizes["d"] > _MAX_HEAD_SIZE:
        return unsupported(f"the head size is no multiple of 8 up to {_MAX_HEAD_SIZE}")
    if max(sizes["t"], sizes["s"]) > MAX_LENGTH:
        return unsupported(f"a sequence is longer than {MAX_LENGTH}")
    return None


def merge_heads(operands: Arrays) -> dict[str, jax.Array]:
    """Joins the axis of key heads with the axis of each one's query heads."""
    merged = dict(operands)
    for name, x in operands.items():
        if name == "logsumexp":
            merged[name] = lax.collapse(x, 2, 4)
        elif name.endswith(("query", "out")):
            merged[name] = lax.collapse(x, 3, 5)
    return merged
