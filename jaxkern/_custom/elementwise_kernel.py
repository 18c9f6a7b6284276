"""A scalar function as an ordinary kernel, whose derivatives are then derived from its code.

That is the route for a function that dual numbers cannot be trusted with.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._custom import elementwise_entry
from jaxkern._custom.declaration import declare
from jaxkern._custom.elementwise_entry import Results
from jaxkern._custom.module import Kernel
from jaxkern._jit.cpp.source import Source
from jaxkern._jit.launch import cpp_type

_THREADS = 256


def apply(
    source: Source, function: str, results: Results, dtype: np.dtype, operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """The function's results in `dtype`, for operands of one shape. Each block is one item."""
    shape, size = operands[0].shape, operands[0].size
    if size == 0:
        return [jnp.zeros(shape, dtype)] * results.count

    def in_rows(x: jax.Array) -> jax.Array:
        x = x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        # The padding repeats an element, so the function sees only real arguments.
        padded = jnp.pad(x.ravel(), (0, -size % _THREADS), mode="edge")
        return padded.reshape(math.ceil(size / _THREADS), _THREADS)

    rows = list(map(in_rows, operands))
    outputs = _kernel(source, function, results, dtype, tuple(x.dtype for x in rows))(*rows)
    return [y.ravel()[:size].reshape(shape) for y in jax.tree.leaves(outputs)]


@functools.lru_cache(maxsize=256)
def _kernel(
    source: Source, function: str, results: Results, dtype: np.dtype, dtypes: tuple[np.dtype, ...]
) -> Kernel:
    inputs = {f"x{i}": own for i, own in enumerate(dtypes)}
    outputs = {f"out{i}": dtype for i in range(results.count)}
    name = f"{function.replace('::', '_')}_elementwise"
    parameters = [f"const {cpp_type(own)}* {x}" for x, own in inputs.items()]
    parameters += [f"{cpp_type(dtype)}* {y}" for y in outputs]
    value = f"jaxkern::partial<C, 0{', 0' * len(inputs)}>"
    arguments = ", ".join(f"{x}[threadIdx.x]" for x in inputs)
    lines = [
        "\n#include <jaxkern/elementwise.h>",
        f"__global__ void {name}({', '.join(parameters)}) {{",
        f"  using C = {cpp_type(dtype)};",
        *elementwise_entry.selectors(function, results),
        *(f"  {y}[threadIdx.x] = {value}(f{i}, {arguments});" for i, y in enumerate(outputs)),
        "}",
    ]
    end = len(source.files[0].text)
    signature = " -> ".join(
        ", ".join(f"{x}({_THREADS}):{own.name}" for x, own in slots.items())
        for slots in (inputs, outputs)
    )
    declaration = declare(
        source.edited({0: [(end, end, "\n".join(lines))]}),
        name,
        signature,
        grid=1,
        block=_THREADS,
        shared_bytes=0,
    )
    return Kernel(declaration, None)
