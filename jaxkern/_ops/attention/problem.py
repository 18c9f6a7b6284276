"""What attention's implementations have in common: a call's options, and the GPU's limits."""

import dataclasses

from jax import lax

from jaxkern import _native
from jaxkern._ops.attention.functions import PairFunction
from jaxkern._primitive import Problem, Rejection, unsupported

MAX_LENGTH = _native.CONSTANTS["attention_max_length"]
MAX_HEAD_SIZE = _native.CONSTANTS["attention_max_head_size"]
# A wider head is cut into slices, which only the flash kernels do.
MAX_SLICE_WIDTH = _native.CONSTANTS["attention_max_slice_width"]
TILE_ROWS = _native.CONSTANTS["attention_tile_rows"]
PACK_SIZE = 8  # The kernels copy 16 bytes at a time.
SCORE_AXES = "kgts"  # Key heads, the query heads of each, queries and keys.
_UNBOUNDED = _native.CONSTANTS["attention_unbounded_window"]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    left: float  # Query i sees the keys from i - left to i + right.
    right: float
    softcap: float  # 0 is none.
    dropout_rate: float
    precision: str | lax.DotAlgorithm
    mask_mod: PairFunction | None
    score_mod: PairFunction | None


def check_tensor_cores(
    problem: Problem, target: str, max_width: int = MAX_SLICE_WIDTH
) -> Rejection | None:
    """The limits that the kernels and cuDNN share, apart from whether `target` can run."""
    sizes = problem.sizes
    if problem.platform != "cuda" and (problem.platform, target) not in _native.TARGETS:
        return unsupported("the attention kernels need a GPU")
    if problem.dtype.itemsize > 4:
        return unsupported(f"tensor cores do not take {problem.dtype}")
    if max(sizes["d"], sizes["v"]) > max_width:
        return unsupported(f"a head has over {max_width} channels")
    if max(sizes["t"], sizes["s"]) > MAX_LENGTH:
        return unsupported(f"a sequence is longer than {MAX_LENGTH}")
    return None


def has_packed_halves(problem: Problem) -> bool:
    """Whether the operands have 16 bits, and rows of whole packs."""
    is_packed = all(problem.sizes[width] % PACK_SIZE == 0 for width in "dv")
    return is_packed and problem.dtype.itemsize == 2


def is_modified(problem: Problem) -> bool:
    """Whether the kernels need a score function. They have faster code for a softcap alone."""
    return problem.has("bias", "factor") or bool(problem.options["score_mod"])


def has_mask(problem: Problem) -> bool:
    return problem.has("mask") or bool(problem.options["mask_mod"])


def axes_of(problem: Problem, name: str) -> set[str]:
    """Which of "head", "query" and "key" the bias or the mask varies along."""
    axes = {"k": "head", "g": "head", "t": "query", "s": "key"}
    found = {axes[axis] for slot in problem.call.inputs if slot.name == name for axis in slot.core}
    function = problem.options["mask_mod"] if name == "mask" else None
    return found | (set(function.uses) - {"batch"} if function else set())


def handler_options(problem: Problem) -> dict[str, int | float]:
    options = problem.options
    window = {
        side: int(min(max(options[side], -_UNBOUNDED), _UNBOUNDED)) for side in ("left", "right")
    }
    return {"scale": options["scale"], "softcap": options["softcap"], **window}
