"""A mixture-of-experts layer."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._ops.experts import fused_layer
from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.experts.grouped_gemm import GATED_ACTIVATIONS, PACK_SIZE, check_kernel, check_rows
from jaxkern._ops.experts.ragged_dot import grouped_matmul
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    ShardedAxis,
    Signature,
    Split,
    accum_dtype,
    apply,
    arguments,
    compat,
    finite_if,
    reference,
    settings,
    sharding,
    unsupported,
    with_standard_promotion,
)

_MAX_EXPERTS = _native.CONSTANTS["moe_max_experts"]
_MAX_SLOTS = _native.CONSTANTS["max_axis_length"]
_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swiglu": jax.nn.silu,
    "geglu": jax.nn.gelu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}
ACTIVATIONS = tuple(_FUNCTIONS)


def halves_of(activation: str) -> int:
    """How many times the experts' width `w_in` has columns."""
    return 2 if activation in GATED_ACTIVATIONS else 1


def activate(hidden: jax.Array, activation: str) -> jax.Array:
    """In float32 or wider."""
    first, *second = jnp.split(hidden.astype(accum_dtype(hidden.dtype)), halves_of(activation), -1)
    return math.prod(second, start=_FUNCTIONS[activation](first))


@with_standard_promotion
def moe(
    x: ArrayLike,
    w_in: ArrayLike,
    w_out: ArrayLike,
    expert_ids: ArrayLike,
    gates: ArrayLike,
    *,
    activation: str = "swiglu",
) -> jax.Array:
    """`y = sum_j gates[j] * act(x @ w_in[expert_ids[j]]) @ w_out[expert_ids[j]]`, for each token.

    No token is dropped. Ids may repeat, and one that is out of range adds nothing. The weights are
    rounded to the dtype of `x`, and float32 follows JAX's matmul precision.

    Args:
      x: `[..., d]` floats.
      w_in: `[experts, d, 2 * f]` for "swiglu" and "geglu", and otherwise `[experts, d, f]`.
      w_out: `[experts, f, d]`.
      expert_ids: `[..., top]` integers.
      gates: `[..., top]` floats.
      activation: "swiglu" is `silu(first half) * second half`, and "geglu" the same with GELU. The
        others are "gelu", "relu" and "relu2", its square. GELU is the tanh approximation.

    Returns:
      The shape and dtype of `x`.

    >>> w_in, w_out = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> ids, gates = jnp.array([[1, 0], [0, -1]]), jnp.full((2, 2), 0.5)
    >>> jk.moe(jnp.ones((2, 1)), w_in, w_out, ids, gates, activation="relu").ravel().tolist()
    [105.0, 5.0]
    """
    op = "moe"
    arguments.one_of(op, "activation", activation, *ACTIVATIONS)
    x = arguments.floats(op, "x", x, min_rank=1)
    w_in, w_out = arguments.floats(op, "w_in", w_in), arguments.floats(op, "w_out", w_out)
    if w_out.ndim != 3 or w_out.shape[2] != x.shape[-1]:
        raise ValueError(
            f"{op}: w_out must have shape (experts, f, {x.shape[-1]}), got {w_out.shape}"
        )
    experts, width, features = w_out.shape
    shape = experts, features, halves_of(activation) * width
    arguments.with_shape(op, f"w_in, for {activation},", w_in, shape)
    ids = arguments.indices(op, "expert_ids", expert_ids)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join([*map(str, x.shape[:-1]), "top"])
        raise ValueError(f"{op}: expert_ids must have shape ({expected}), got {ids.shape}")
    gates = arguments.with_shape(op, "gates", arguments.floats(op, "gates", gates), ids.shape)
    return _moe(x, w_in, w_out, ids, gates, activation, compat.matmul_precision())


@functools.partial(jax.jit, static_argnums=(5, 6), inline=True)
def _moe(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    activation: str,
    precision: str,
) -> jax.Array:
    if x.ndim == 1:
        return _moe(x[None], w_in, w_out, ids[None], gates[None], activation, precision)[0]
    # The columns of w_in are only regrouped, so that they can be sharded along with w_out's rows.
    if w_out.shape[1] % sharding.num_shards(w_in, 2):
        w_in = sharding.gather_along(w_in, 2)
    inputs = {
        "x": x,
        "w_in": sharding.split_last_axis(w_in.astype(x.dtype), halves_of(activation)),
        "w_out": w_out.astype(x.dtype),
        "ids": ids,
        "gates": gates.astype(accum_dtype(x.dtype)),
    }
    return apply(_OP, inputs, activation=activation, precision=precision)[0]


def _layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    *,
    activation: str,
    precision: str,
    width_axis: ShardedAxis,
) -> jax.Array:
    """The layer from two grouped matmuls. Rows are permuted, so no gradient needs atomics."""
    (tokens, top), experts, dtype = ids.shape, w_in.shape[0], x.dtype
    is_kept = (ids >= 0) & (ids < experts)
    buckets, gates = jnp.where(is_kept, ids, experts).ravel(), jnp.where(is_kept, gates, 0)
    slots = lax.iota(jnp.int32, buckets.size)
    in_order, order = lax.sort_key_val(buckets, slots)
    is_last = in_order != jnp.pad(in_order, (0, 1), constant_values=experts)[1:]
    limits = jnp.zeros(experts + 1, jnp.int32)
    limits = limits.at[jnp.where(is_last, in_order, experts) + 1].set(slots + 1, mode="drop")
    limits = lax.cummax(limits)
    bounds = jnp.stack([limits[:-1], limits[1:]], -1)

    def permuted(by_slot: jax.Array, permutation: jax.Array) -> jax.Array:
        return by_slot.at[permutation].get(mode="promise_in_bounds", unique_indices=True)

    # A choice with gate 0 adds nothing to any pass, even if its expert overflows or holds NaN.
    weights = permuted(gates.ravel(), order)[:, None]
    confined = functools.partial(finite_if, weights == 0)
    copies = jnp.broadcast_to(x.astype(gates.dtype)[:, None], (tokens, top, x.shape[1]))
    rows = confined(permuted(lax.collapse(copies.astype(dtype), 0, 2), order))
    hidden = grouped_matmul(rows, lax.collapse(w_in, 2).astype(dtype), bounds, precision)
    if width_axis.is_split and halves_of(activation) == 2:
        hidden = _pair_halves(hidden, width_axis)
    # With the gates applied here, their gradient does not need the second matmul's result.
    weighted = confined(activate(confined(hidden), activation)) * confined(weights)
    terms = confined(grouped_matmul(weighted.astype(dtype), w_out.astype(dtype), bounds, precision))
    by_slot = permuted(terms, jnp.argsort(order)).reshape(tokens, top, x.shape[1])
    return by_slot.sum(1, gates.dtype).astype(dtype)


def _gathered_layer(
    x: jax.Array,
    w_in: jax.Array,
    w_out: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    *,
    activation: str,
    precision: str,
) -> jax.Array:
    """The value for few tokens, with no sort. A GPU reads each choice's weights where they are."""
    einsum = functools.partial(jnp.einsum, precision=precision)
    is_used = ((ids >= 0) & (ids < len(w_in)) & (gates != 0))[..., None]
    first, second = (w.at[ids].get(mode="clip") for w in (lax.collapse(w_in, 2), w_out))
    weighted = activate(einsum("td,tjdf->tjf", x, first), activation) * gates[..., None]
    return jnp.where(is_used, einsum("tjf,tjfd->tjd", weighted, second), 0).sum(1)


def _pair_halves(hidden: jax.Array, axis: ShardedAxis) -> jax.Array:
    """Shard i of n has the column blocks 2i and 2i + 1, and needs the blocks i and n + i."""
    n, blocks = axis.num_shards, jnp.split(hidden, 2, -1)

    def received(half: int, own: int) -> jax.Array:
        pairs = [(i, (2 * i + own) % n) for i in range(n) if (2 * i + own) // n == half]
        return axis.permute(blocks[own], pairs)

    return jnp.concatenate([received(half, 0) + received(half, 1) for half in (0, 1)], -1)


def _definition(*, activation: str, precision: str, **inputs: jax.Array) -> jax.Array:
    def layer(arrays: Arrays) -> jax.Array:
        return _layer(
            **arrays, activation=activation, precision=precision, width_axis=ShardedAxis()
        )

    return sharding.auto_sharded(layer, ())(inputs)


def _run(is_fused: bool, problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
    """Merges the tokens of all items that share weights, and runs the pass on those."""
    call = problem.call
    sizes, shapes = call.sizes(operands), call.result_shapes(operands)
    slots = [*call.operands, *(result.slot for result in call.results)]
    all_shapes = zip(slots, [*(x.shape for x in operands), *shapes], strict=True)
    batching = Batching.of(
        call.batch_shape(operands), [shape for slot, shape in all_shapes if slot.is_parameter]
    )
    arrays = {
        slot.name: batching.flatten_weights(x)
        if slot.is_parameter
        else lax.collapse(batching.flatten_rows(x), 1, 3)
        for slot, x in zip(call.operands, operands, strict=True)
    }
    if split["e"].is_split:  # Other devices' experts are out of range.
        arrays["ids"] -= split["e"].index * sizes["e"]

    # A device whose columns of w_in are all in one half must exchange them before the activation.
    if is_fused and not (sizes["f"] % PACK_SIZE or (split["f"].is_split and sizes["h"] == 2)):
        # Devices would have to add up their parts of the residual, so they compute it again.
        results = fused_layer.run(problem, arrays, has_residual=not split["e"].is_split)
    else:
        layer: Callable[..., jax.Array] = functools.partial(_layer, width_axis=split["f"])
        has_few_tokens = (
            math.prod(arrays["ids"].shape[1:]) <= sizes["e"] and problem.dtype.itemsize > 2
        )
        is_gpu_value = problem.platform == "cuda" and call.kind == "fwd"
        if is_gpu_value and has_few_tokens and not split["f"].is_split:
            layer = _gathered_layer
        unfused = dataclasses.replace(call, op=dataclasses.replace(_OP, definition=layer))
        with settings.choice(call.choice):
            results = reference.per_item(unfused, *arrays.values())
    return [
        (batching.restore_weights if result.slot.is_parameter else batching.restore_rows)(
            x, result.slot.core_shape(sizes)
        )
        for result, x in zip(call.results, results, strict=True)
    ]


def _check_fused(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    if rejection := check_kernel(problem):
        return rejection
    if sizes["d"] % PACK_SIZE or sizes["f"] % PACK_SIZE:
        return unsupported(f"a width is not a multiple of {PACK_SIZE}")
    if sizes["e"] > _MAX_EXPERTS:
        return unsupported(f"there are over {_MAX_EXPERTS} experts")
    if math.prod(problem.avals[3].shape) > _MAX_SLOTS:
        return unsupported(f"there are over {_MAX_SLOTS} ids")
    # A vmap may enlarge a derivative's batch, so only one item's sizes can decide for all passes.
    return check_rows(problem, sizes["t"] * sizes["j"], sizes["e"])


_FUSED = Implementation(functools.partial(_run, True), _check_fused, "the expert kernels")
_UNFUSED = Implementation(functools.partial(_run, False), name="ragged_dot and JAX")

_OP = Op(
    name="moe",
    signature=Signature(
        "x(t, d), w_in(e, d, f, h), w_out(e, f, d), ids(t, j):int32, gates(t, j):accum -> y(t, d)",
        residuals="hidden(t, j, f, h)",
        parameters=["w_in", "w_out"],
        splittable=["t", "e", "f"],
        stationary=["e"],
    ),
    definition=_definition,
    implementations={"fwd": [_FUSED, _UNFUSED], "jvp": [_UNFUSED], "vjp": [_FUSED, _UNFUSED]},
    linear_inputs=lambda options: [{"w_out"}, {"gates"}],
    has_templates=True,
)
