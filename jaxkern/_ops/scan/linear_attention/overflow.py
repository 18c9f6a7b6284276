"""Runs a pass again in float32 if float16 was too narrow for what its kernels keep in between.

The kernels round states and products to the inputs' dtype. In float16 those overflow past 65504,
although the results may fit.
"""

import jax.numpy as jnp

from jaxkern._ops.scan.linear_attention.problem import Operands, Pass
from jaxkern._primitive import Arrays, reference


def or_in_float32(run: Pass, run_in_float32: Pass) -> Pass:
    def guarded(x: Operands) -> Arrays:
        if x.problem.dtype != jnp.float16:
            return run(x)

        def wanted(results: Arrays) -> Arrays:
            types = {result.slot.name: result.dtype for result in x.problem.call.results}
            return {name: results[name].astype(dtype) for name, dtype in types.items()}

        def again() -> Arrays:
            widened = {name: y.astype(jnp.float32) for name, y in x.arrays.items()}
            return wanted(run_in_float32(x.with_arrays(widened)))

        return reference.finite_or(wanted(run(x)), again)

    return guarded
