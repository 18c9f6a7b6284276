"""Random calls on quantised weights. Plain JAX widens the weight first."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jaxkern as jk
from jaxkern._bench.sweep import experts, linear
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Function
from jaxkern._ops.quantized.formats import GROUP_SIZES


def _on_quantized(draw_call: Callable[[Draw], Call]) -> Callable[[Draw], Call]:
    """For an op whose second argument is its weight."""

    def drawn(draw: Draw) -> Call:
        call, format = draw_call(draw), draw.one_of(*GROUP_SIZES)

        def arrays() -> tuple[Any, ...]:
            x, weight, *rest = call.arrays()
            return x, jk.quantize(weight, format, transposed="transposed" in call.options), *rest

        def widening(f: Function) -> Function:
            return lambda x, w, *rest, **options: f(x, w.dequantize(), *rest, **options)

        plain = [widening(f) for f in (*call.plain, getattr(jk, call.op))]
        return dataclasses.replace(
            call, arrays=arrays, plain=plain, remarks=[*call.remarks, format]
        )

    return drawn


DRAWS = [_on_quantized(linear.DRAWS[0]), _on_quantized(experts.DRAWS[0])]
