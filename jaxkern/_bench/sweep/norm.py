"""Random calls of the norms and softmax."""

from functools import partial

import jax
from jax.typing import DTypeLike

from jaxkern._bench.norm import layer_norm, rms_norm
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import accumulator, normal, uniform, widened

_WIDTHS = 64, 128, 384, 768, 1024, 2048, 2560, 4096, 5120, 7168, 8192, 16384


def _rows(draw: Draw, *widths: int) -> tuple[tuple[int, int], DTypeLike]:
    width = draw.width(*widths)
    return (draw.count(draw.elements / width), width), draw.dtype()


def _norm(op: str, draw: Draw) -> Call:
    shape, dtype = _rows(draw, *_WIDTHS)
    parameter = partial(normal, shape[1:], draw.one_of(dtype, accumulator(dtype)))
    names = ["weight", "bias"][: (1 if op == "rms_norm" else 2) - draw.chance(0.2)]
    plain = rms_norm if op == "rms_norm" else layer_norm
    optional = dict.fromkeys(names, parameter)
    return Call(op, shape, dtype, lambda: (normal(shape, dtype),), [plain], optional=optional)


def _add_rms_norm(draw: Draw) -> Call:
    shape, dtype = _rows(draw, *_WIDTHS)
    stream_dtype = draw.one_of(dtype, dtype, accumulator(dtype))

    def plain(x: jax.Array, residual: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
        total = x + residual
        return rms_norm(total, weight).astype(dtype), total

    def arrays() -> tuple[jax.Array, ...]:
        return normal(shape, dtype), normal(shape, stream_dtype), normal(shape[1:], dtype)

    return Call("add_rms_norm", shape, dtype, arrays, [plain])


def _gated_rms_norm(draw: Draw) -> Call:
    shape, dtype = _rows(draw, *_WIDTHS)

    def plain(
        x: jax.Array, gate: jax.Array, weight: jax.Array, gate_first: bool = False
    ) -> jax.Array:
        x, gate = widened(x), jax.nn.silu(widened(gate))
        y = rms_norm(x * gate, weight) if gate_first else rms_norm(x, weight) * gate
        return y.astype(dtype)

    def arrays() -> tuple[jax.Array, ...]:
        return normal(shape, dtype), normal(shape, dtype), normal(shape[1:], dtype)

    return Call("gated_rms_norm", shape, dtype, arrays, [plain], options=draw.some(gate_first=True))


def _softmax(draw: Draw) -> Call:
    shape, dtype = _rows(draw, 8, 64, 128, 1000, 4096, 32000, 50257, 128256, 262144)

    def plain(x: jax.Array, axis: int = -1, where: jax.Array | None = None) -> jax.Array:
        return jax.nn.softmax(widened(x), axis, where).astype(dtype)

    return Call(
        op="softmax",
        shape=shape,
        dtype=dtype,
        arrays=lambda: (normal(shape, dtype),),
        plain=[plain],
        optional=draw.some(where=lambda: uniform(shape) < 0.9),
        options={"axis": 0} if shape[0] > 1 and draw.chance(0.1) else {},
    )


DRAWS = [
    partial(_norm, "rms_norm"),
    partial(_norm, "layer_norm"),
    _add_rms_norm,
    _gated_rms_norm,
    _softmax,
]
