"""What attention's GPU implementations have in common: their limits and their window."""

from jaxkern import _native
from jaxkern._primitive import Problem, Rejection, unsupported

MAX_LENGTH = _native.CONSTANTS["attention_max_length"]
MAX_HEAD_SIZE = _native.CONSTANTS["attention_max_head_size"]
_UNBOUNDED = _native.CONSTANTS["attention_unbounded_window"]


def check_tensor_cores(problem: Problem, max_head_size: int, target: str) -> Rejection | None:
    """The limits that the kernels and cuDNN share, apart from whether `target` can run."""
    sizes = problem.sizes
    if problem.platform != "cuda" and (problem.platform, target) not in _native.TARGETS:
        return unsupported("the attention kernels need a GPU")
    if problem.dtype.itemsize != 2:
        return unsupported(f"the attention kernels and cuDNN do not take {problem.dtype}")
    if any(sizes[width] % 8 or sizes[width] > max_head_size for width in "dv"):
        return unsupported(f"a head must have up to {max_head_size} channels, in multiples of 8")
    if max(sizes["t"], sizes["s"]) > MAX_LENGTH:
        return unsupported(f"a sequence is longer than {MAX_LENGTH}")
    return None


def integer_window(problem: Problem) -> dict[str, int]:
    """The window's sizes as the handlers take them."""
    options = problem.options
    return {
        side: int(min(max(options[side], -_UNBOUNDED), _UNBOUNDED)) for side in ("left", "right")
    }
