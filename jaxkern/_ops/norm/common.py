"""When the row kernels of this family are faster than XLA's."""

from jaxkern._primitive import Problem, Rejection, slower

# About what stays in L2. XLA's kernels make better use of the cache, and fuse with neighbours.
_MIN_GPU_ELEMENTS = 2**23


def check_fills_gpu(problem: Problem) -> Rejection | None:
    if problem.platform == "cuda" and problem.elements < _MIN_GPU_ELEMENTS:
        return slower(f"XLA is faster under {_MIN_GPU_ELEMENTS} elements")
    return None
