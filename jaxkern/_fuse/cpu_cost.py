"""Whether a fused kernel or XLA is faster on a CPU, where a kernel is scalar code."""

from typing import Any

from jaxkern import _jaxpr
from jaxkern._fuse import checkpointing, cost
from jaxkern._fuse.graph import Region

_VECTORISED_ITEMS = 8  # From here on, XLA fills a CPU's vectors with items.
_MATMUL_TERMS = 2**11  # From here on, a matmul library beats a scalar loop.
# Up to these sizes, LAPACK's cost for each call outweighs its vector code.
_MAX_ROWS, _MAX_ROWS_WITH_A_LOOP = 7, 16
_LAPACK_PRIMITIVES = ("lu", "cholesky", "triangular_solve", "geqrf", "qr", "eigh", "svd")


def why_xla_is_faster(
    jaxpr: _jaxpr.ClosedJaxpr, function: Region, items: int, is_gradient: bool
) -> str | None:
    """A kernel beats a batched `while_loop`, a scan's gradient, and many small calls of LAPACK."""
    if cost.largest_matmul(function) >= _MATMUL_TERMS:
        return "on a CPU, XLA's matmuls are faster"
    rows, has_loop = _largest_lapack_matrix(jaxpr), checkpointing.contains(jaxpr, "while")
    if rows > (_MAX_ROWS_WITH_A_LOOP if has_loop else _MAX_ROWS):
        return f"on a CPU, LAPACK is faster for a matrix of size {rows}"
    if items >= _VECTORISED_ITEMS and not (has_loop or is_gradient or rows):
        return "on a CPU, XLA runs many items at once in vectors"
    return None


def _largest_lapack_matrix(jaxpr: _jaxpr.ClosedJaxpr) -> int:
    equations = _jaxpr.equations(_jaxpr.open_jaxpr(jaxpr))
    matrices: list[Any] = [
        eqn.invars[0].aval for eqn in equations if eqn.primitive.name in _LAPACK_PRIMITIVES
    ]
    return max((min(matrix.shape[-2:]) for matrix in matrices), default=0)
