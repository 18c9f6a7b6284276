"""What attention's GPU implementations have in common: their limits and their window."""

from jaxkern import _native
from jaxkern._primitive import Problem, Rejection, unsupported

MAX_LENGTH = _native.CONSTANTS["attention_max_length"]


def check_tensor_cores(problem: Problem, max_head_size: int) -> Rejection | None:
    sizes = problem.sizes
    if problem.platform != "cuda":
        return unsupported("this is no GPU")
    if problem.dtype.itemsize != 2:
        return unsupported(f"the dtype is {problem.dtype}")
    if sizes["d"] % 8 or sizes["d"] > max_head_size:
        return unsupported(f"the head size is no multiple of 8 up to {max_head_size}")
    if max(sizes["t"], sizes["s"]) > MAX_LENGTH:
        return unsupported(f"a sequence is longer than {MAX_LENGTH}")
    return None


def integer_window(problem: Problem) -> dict[str, int]:
    """The window's sizes as the handlers take them."""
    options = problem.options
    return {
        side: int(min(max(options[side], -MAX_LENGTH), MAX_LENGTH)) for side in ("left", "right")
    }
