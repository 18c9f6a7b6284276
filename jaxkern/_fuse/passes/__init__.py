"""Passes over the loop IR, in the order in which they run."""

from collections.abc import Collection

from jaxkern._fuse import ir
from jaxkern._fuse.passes import barriers, branches, loads, memory


def optimize(kernel: ir.Kernel, shared_inputs: Collection[ir.Buffer], cohort_size: int) -> None:
    """`shared_inputs` are the same for all items, and `cohort_size` items are in one warp."""
    memory.promote_to_registers(kernel)
    loads.hoist_invariant(kernel)
    memory.place(kernel, cohort_size)
    memory.stage_inputs(kernel, shared_inputs, cohort_size)
    loads.pipeline(kernel)
    barriers.insert(kernel)
    branches.merge(kernel)
