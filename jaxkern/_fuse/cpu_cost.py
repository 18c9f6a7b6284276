"""Whether a fused kernel or XLA is faster on a CPU, where a kernel is scalar code."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxkern import _jaxpr
from jaxkern._fuse import checkpointing, cost, graph
from jaxkern._fuse.graph import Region

_VECTORISED_ITEMS = 8  # From here on, XLA fills a CPU's vectors with items.
_MATMUL_TERMS = 2**11  # From here on, a matmul library beats a scalar loop.
# Up to these sizes, LAPACK's cost for each call outweighs its vector code.
_MAX_ROWS = dict(lu=7, cholesky=7, triangular_solve=7, geqrf=7, qr=7, eigh=4, svd=4)
_MAX_ROWS_WITH_A_LOOP = 16
_MANY_OPERATIONS = 2000  # XLA passes so many small arrays through memory, as in a physics step.


def why_xla_is_faster(
    jaxpr: _jaxpr.ClosedJaxpr,
    function: Region,
    items: int,
    is_mapped: Sequence[bool],
    is_gradient: bool,
) -> str | None:
    """A kernel beats a batched `while_loop`, a scan's gradient, and many small calls of LAPACK."""
    if cost.largest_matmul(function) >= _MATMUL_TERMS:
        return "on a CPU, XLA's matmuls are faster"
    has_loop = checkpointing.contains(jaxpr, "while")
    matrices = list(_lapack_calls(jaxpr))
    for name, rows in matrices:
        if rows > (_MAX_ROWS_WITH_A_LOOP if has_loop else _MAX_ROWS[name]):
            return f"on a CPU, LAPACK is faster for a matrix of size {rows}"
    if items < _VECTORISED_ITEMS:
        return None
    own = graph.depending_on(function, itertools.compress(function.arguments, is_mapped))
    if 2 * cost.elements_of(function, own) < cost.elements_of(function):
        return "most of the work is the same for all items, and XLA does it once"
    is_long = sum(1 for _ in graph.walk(function)) > _MANY_OPERATIONS
    if not (has_loop or is_gradient or matrices or is_long):
        return "on a CPU, XLA runs many items at once in vectors"
    return None


def _lapack_calls(jaxpr: _jaxpr.ClosedJaxpr) -> Iterator[tuple[str, int]]:
    for eqn in _jaxpr.equations(_jaxpr.open_jaxpr(jaxpr)):
        if eqn.primitive.name in _MAX_ROWS:
            matrix: Any = eqn.invars[0].aval
            yield eqn.primitive.name, min(matrix.shape[-2:])
