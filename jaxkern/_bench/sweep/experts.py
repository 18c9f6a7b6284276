"""Random calls of `ragged_dot` and `moe`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._bench.experts import ACTIVATIONS, moe_arguments, padded_layer
from jaxkern._bench.sweep.call import Call
from jaxkern._bench.sweep.draw import Draw
from jaxkern._bench.workload import Function, integers, normal

_WIDTHS = 256, 512, 768, 1024, 1408, 2048, 2880, 4096
_GROUPS = 4, 8, 32, 64, 128, 256


def _ragged_dot(draw: Draw) -> Call:
    inner, dtype = draw.width(*_WIDTHS, most=draw.elements / 4 / _WIDTHS[0]), draw.dtype()
    columns = draw.width(*_WIDTHS, most=draw.elements / 4 / inner)
    groups = draw.width(*_GROUPS, most=draw.elements / inner / columns)
    rows = draw.count(
        min(draw.multiplications / inner / columns, draw.elements / max(inner, columns))
    )

    def arrays() -> tuple[jax.Array, ...]:
        sizes = jnp.bincount(integers((rows,), groups), length=groups).astype(jnp.int32)
        return normal((rows, inner), dtype), normal((groups, inner, columns), dtype), sizes

    # XLA multiplies every row by every group.
    fits = groups * rows * max(inner, columns) <= draw.elements
    return Call(
        op="ragged_dot",
        shape=(rows, inner, columns, groups),
        dtype=dtype,
        arrays=arrays,
        plain=[lax.ragged_dot] if fits else [],
        flops=2 * rows * inner * columns,
    )


def _gathered_layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    gates: jax.Array,
    ids: jax.Array,
    activation: str,
) -> jax.Array:
    """For few tokens: each reads its own experts' weights."""
    hidden = ACTIVATIONS[activation](jnp.einsum("td,tjdf->tjf", x, w_in[ids]))
    return jnp.einsum("tjf,tjfd->td", hidden * gates[..., None], w_out[ids])


def _dense_layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    gates: jax.Array,
    ids: jax.Array,
    activation: str,
) -> jax.Array:
    """For few experts: every token goes through all of them."""
    weights = jnp.sum(jax.nn.one_hot(ids, len(w_in), dtype=x.dtype) * gates[..., None], 1)
    hidden = ACTIVATIONS[activation](jnp.einsum("td,edf->etf", x, w_in))
    return jnp.einsum("etf,efd->td", hidden * weights.T[..., None], w_out)


def _moe(draw: Draw) -> Call:
    features, dtype = draw.width(*_WIDTHS, most=draw.elements / 8 / _WIDTHS[0]), draw.dtype()
    width = draw.width(*_WIDTHS, most=draw.elements / 8 / features)
    experts = draw.width(*_GROUPS, most=draw.elements / 2 / features / width)
    top, expert_size = draw.width(1, 2, 4, 8, most=experts / 2), 3 * features * width
    slots = min(draw.multiplications / expert_size, draw.elements / max(features, 2 * width))
    tokens = draw.count(slots / top)
    activation = draw.one_of("swiglu", "swiglu", "swiglu", "geglu", "gelu", "relu2")

    rows_each = tokens * top // experts
    layers: list[Function] = [partial(padded_layer, size=max(16, 1 << rows_each.bit_length() >> 1))]
    if tokens * top <= experts:
        layers.append(_gathered_layer)
    if tokens * experts <= slots and (tokens <= 256 or experts <= 4 * top):
        layers.append(_dense_layer)

    def arrays() -> tuple[jax.Array, ...]:
        *floats, gates, ids = moe_arguments(shape, dtype, is_gated="glu" in activation)
        return *floats, ids, gates

    def with_ids_first(layer: Function) -> Function:
        return lambda *x, activation: layer(*x[:3], x[4], x[3], activation=activation)

    shape = tokens, features, experts, width, top
    call = Call(
        op="moe",
        shape=shape,
        dtype=dtype,
        arrays=arrays,
        plain=[with_ids_first(layer) for layer in layers],
        options={"activation": activation},
        flops=2 * tokens * top * expert_size,
    )
    return call.transposed(1, 2) if draw.chance(0.3) else call


DRAWS = [_ragged_dot, _moe]
