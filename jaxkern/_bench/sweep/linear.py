"""Random calls of `linear`."""

from functools import partial
from typing import Any

import jax

from jaxkern._bench.experts import ACTIVATIONS
from jaxkern._bench.norm import rms_norm
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import normal

_WIDTHS = 256, 768, 1024, 2048, 2880, 4096, 14336


def _plain(
    x: jax.Array, weight: jax.Array, activation: str | None, norm: Any = None, **terms: jax.Array
) -> jax.Array:
    y = (x if norm is None else rms_norm(x, norm)) @ weight + terms.get("bias", 0)
    return (ACTIVATIONS[activation](y) if activation else y) + terms.get("residual", 0)


def _linear(draw: Draw) -> Call:
    inputs, dtype = draw.width(*_WIDTHS[:-1], most=draw.elements / 2 / _WIDTHS[0]), draw.dtype()
    outputs = draw.width(*_WIDTHS, most=draw.elements / 2 / inputs)
    activation = draw.one_of(None, None, "swiglu", "gelu")
    columns = 2 * outputs if activation == "swiglu" else outputs
    rows = draw.count(min(draw.multiplications / inputs, draw.elements) / max(inputs, columns))
    shapes = {"bias": (columns,), "norm": (inputs,), "residual": (rows, outputs)}

    def arrays() -> tuple[jax.Array, ...]:
        return normal((rows, inputs), dtype), normal((inputs, columns), dtype) * inputs**-0.5

    call = Call(
        op="linear",
        shape=(rows, inputs, outputs),
        dtype=dtype,
        arrays=arrays,
        plain=[_plain],
        optional=draw.some(**{name: partial(normal, x, dtype) for name, x in shapes.items()}),
        options={"activation": activation},
        flops=2 * rows * inputs * columns,
    )
    return call.transposed(1) if draw.chance(0.3) else call


DRAWS = [_linear]
