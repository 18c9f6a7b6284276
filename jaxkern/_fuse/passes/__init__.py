"""Passes over the loop IR, in the order in which they run."""

from collections.abc import Collection

from jaxkern._fuse import ir
from jaxkern._fuse.layout import Layout
from jaxkern._fuse.passes import barriers, branches, dead_code, loads, memory


def optimize(kernel: ir.Kernel, shared_inputs: Collection[ir.Buffer], layout: Layout) -> None:
    """`shared_inputs` are the same for all items."""
    dead_code.eliminate(kernel)
    memory.promote_to_registers(kernel)
    memory.reuse_buffers(kernel)
    loads.hoist_invariant(kernel, layout.registers)
    memory.place(kernel, layout.cohort_size)
    memory.stage_inputs(kernel, shared_inputs, layout.cohort_size)
    memory.pad_rows(kernel)
    loads.pipeline(kernel)
    barriers.insert(kernel)
    branches.merge(kernel)
