"""Random calls of the scans."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._bench import linear_attention, scan
from jaxkern._bench.sweep.call import Call, documents
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Function, accumulator, f64, normal, widened

_CHANNELS = 64, 256, 768, 1536, 2048, 4096, 8192
# The most steps for which a loop can be the fastest plain JAX on a GPU.
_LONGEST_LOOP = 2048


def _carried(draw: Draw, batch: int, steps: int, initial: Function) -> dict[str, Function]:
    """A step of decoding always has a state. A longer call may have one, or packed documents."""
    if steps == 1:
        return {"initial": initial}
    return draw.some(initial=initial, segment_ids=partial(documents, (batch, steps)))


def _first_unless_carried(optional: dict[str, Function]) -> Function:
    """Only a caller that passes a state uses the one that comes back."""
    return lambda results: results if "initial" in optional else results[0]


def _linear_scan(draw: Draw) -> Call:
    channels, dtype = draw.width(1, 16, *_CHANNELS), draw.dtype()
    shape = *draw.batch_and_steps(draw.elements / 2 / channels), channels
    decay_shape = draw.one_of(shape, shape, shape[2:])

    def plain(form: Function, a: jax.Array, b: jax.Array, axis: int, reverse: bool = False) -> Any:
        def ordered(x: jax.Array) -> jax.Array:
            return jnp.flip(x, axis) if reverse else x

        a = jnp.broadcast_to(a, shape)
        return ordered(form(ordered(widened(a)), ordered(widened(b)))).astype(dtype)

    has_loop = shape[1] <= _LONGEST_LOOP or not draw.on_gpu
    return Call(
        op="linear_scan",
        shape=shape,
        dtype=dtype,
        arrays=lambda: (jax.nn.sigmoid(normal(decay_shape, dtype)), normal(shape, dtype)),
        plain=[partial(plain, form) for form in [scan.tree_scan, *[scan.loop_scan] * has_loop]],
        options={"axis": 1} | draw.some(reverse=True),
    )


def _selective_scan(draw: Draw) -> Call:
    channels, states, dtype = draw.width(*_CHANNELS), draw.width(4, 16, 16, 16, 64), draw.dtype()
    batch, steps = draw.batch_and_steps(draw.elements / channels / states)
    initial = partial(normal, (batch, channels, states), accumulator(dtype))
    optional = _carried(draw, batch, steps, initial)
    forms: list[Function] = [
        scan.tree_selective_scan,
        *[scan.loop_selective_scan] * (steps <= _LONGEST_LOOP),
    ]
    shape = batch, steps, channels, states
    return Call(
        op="selective_scan",
        shape=shape,
        dtype=dtype,
        arrays=partial(scan.selective_scan_arguments, shape, dtype),
        plain=[] if optional or dtype == f64 else [_without_state(form) for form in forms],
        optional=optional,
        result=_first_unless_carried(optional),
    )


def _without_state(form: Function) -> Function:
    return lambda *args, **kwargs: (form(*args, **kwargs), None)


def _causal_conv1d(draw: Draw) -> Call:
    channels, taps, dtype = draw.width(*_CHANNELS), draw.one_of(2, 3, 4, 4, 4, 7), draw.dtype()
    batch, steps = draw.batch_and_steps(draw.elements / channels)
    carried = _carried(draw, batch, steps, partial(normal, (batch, taps - 1, channels), dtype))
    shape = batch, steps, channels
    return Call(
        op="causal_conv1d",
        shape=(*shape, taps),
        dtype=dtype,
        arrays=lambda: (normal(shape, dtype), normal((taps, channels), dtype)),
        plain=[] if carried else [_without_state(scan.shifted_convolution)],
        optional=carried | draw.some(bias=partial(normal, (channels,), dtype)),
        options={"activation": draw.one_of("silu", "silu", None)},
        result=_first_unless_carried(carried),
    )


def _in_whole_chunks(
    form: Function, size: int, key_heads: int, *args: jax.Array, scale: int
) -> Any:
    """A chunked baseline, for any length. It takes `key_heads` heads of queries and keys."""
    q, k = (jnp.repeat(x, key_heads // x.shape[2], 2) for x in args[:2])
    steps = q.shape[1]
    padded = [
        jnp.pad(x, [(0, 0), (0, -steps % size)] + [(0, 0)] * (x.ndim - 2))
        for x in (q, k, *args[2:])
    ]
    return form(*padded, size=size)[:, :steps], None


def _step_by_step(*args: jax.Array, scale: int, initial: jax.Array | None = None) -> Any:
    q, _, v = args[:3]

    def step(state: jax.Array, inputs: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, value, log_decay, *beta = (
            x.astype(state.dtype).reshape(*x.shape[:2], -1, 1) for x in inputs
        )
        q, k = (jnp.repeat(x, v.shape[2] // x.shape[1], 1) for x in (q, k))
        state, value = jnp.exp(log_decay) * state, value.mT
        if beta:
            value = beta[0] * (value - jnp.sum(k * state, -2, keepdims=True))
        state += k * value
        return state, jnp.sum(q * state, -2).astype(v.dtype)

    if initial is None:
        initial = jnp.zeros((len(v), v.shape[2], q.shape[3], v.shape[3]), accumulator(v.dtype))
    state, out = lax.scan(step, initial, [x.swapaxes(0, 1) for x in args])
    return out.swapaxes(0, 1), state


def _linear_attention(op: str, draw: Draw) -> Call:
    is_delta, dtype = op == "gated_delta_rule", draw.dtype()
    key_width = draw.width(16, 64, 128, 128, 128, 192, 256, 512)
    value_width = draw.width(32, 64, 128, 128, 256, 512)
    heads = draw.width(2, 4, 8, 16, 32, 64, most=draw.elements / 256 / key_width / value_width)
    key_heads = draw.one_of(heads, heads, 1, heads if heads % 2 else heads // 2)
    by_channel = key_heads == heads and draw.chance(0.3)
    # Plain JAX keeps a state for each chunk, and with a decay for each channel a cube.
    per_token = heads * key_width * max(value_width / 16, 32 if by_channel else 8)
    batch, steps = draw.batch_and_steps(draw.elements / per_token)
    state = partial(normal, (batch, heads, key_width, value_width), accumulator(dtype))
    optional = _carried(draw, batch, steps, state)

    plain: list[Function] = [_step_by_step] if steps == 1 else []
    if not optional and dtype != f64:
        if is_delta:
            size = 32 if by_channel else 64
            plain = [partial(_in_whole_chunks, linear_attention.chunked_delta_rule, size, heads)]
        elif key_heads == 1 and not by_channel:
            plain = [partial(_in_whole_chunks, linear_attention.chunked_mamba2, 128, 1)]

    shape = batch, steps, heads, key_width, value_width
    arrays = partial(linear_attention.arguments, shape, dtype, key_heads, by_channel)
    return Call(
        op=op,
        shape=shape,
        dtype=dtype,
        arrays=lambda: arrays()[: 5 if is_delta else 4],
        plain=plain,
        optional=optional,
        options={"scale": 1},
        remarks=[f"key_heads={key_heads}"] * (key_heads < heads) + ["by channel"] * by_channel,
        result=_first_unless_carried(optional),
        flops=4 * batch * steps * heads * key_width * value_width,
    )


DRAWS = [
    _linear_scan,
    _selective_scan,
    _causal_conv1d,
    partial(_linear_attention, "linear_attention"),
    partial(_linear_attention, "gated_delta_rule"),
]
