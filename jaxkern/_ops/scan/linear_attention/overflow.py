"""Runs a pass again in float32 if float16 was too narrow for what its kernels keep in between.

The kernels round states and products to the inputs' dtype. In float16 those overflow past 65504,
although the results may fit.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._primitive import Arrays, FlatCall, reference

Run = Callable[[FlatCall], Arrays]


def or_in_float32(run: Run, run_in_float32: Run) -> Run:
    def guarded(flat: FlatCall) -> Arrays:
        if flat.problem.dtype != jnp.float16:
            return run(flat)

        def wanted(results: Arrays) -> dict[str, jax.Array]:
            return {name: results[name].astype(x.dtype) for name, x in flat.results.items()}

        def again() -> Arrays:
            operands = {name: x.astype(jnp.float32) for name, x in flat.operands.items()}
            return wanted(run_in_float32(dataclasses.replace(flat, operands=operands)))

        return reference.finite_or(wanted(run(flat)), again)

    return guarded
