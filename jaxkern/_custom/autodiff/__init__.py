"""Derives a kernel's tangent and gradient kernels from its PTX.

importer      PTX to the statements and loops of `ir`, with `instructions` and `objects`
convergence   for reverse mode, has all of a block's threads reach each barrier
activity      which parts of which values carry a derivative
slicing       what a sweep must run; `recomputation` plans what the reverse sweep needs
checkpoints   how long loops keep the stack small; `saving` writes the sweeps that fill it
accumulation  how the reverse sweep keeps long sums accurate
tangent       writes forward mode as CUDA C++, and `gradient` reverse mode, with `sweep`
derived       runs these steps; `declaring` makes the result a kernel, which `rules` calls
"""
