"""A mixture-of-experts layer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern import _native
from jaxkern._fuse.scalar import Untranslatable
from jaxkern._ops.experts import few_tokens, fp8_kernels, fp8_rounding, fused_layer, plain_layer
from jaxkern._ops.experts.activation import Activation, code_of
from jaxkern._ops.experts.batching import Batching
from jaxkern._ops.experts.grouped_gemm import PACK_SIZE, check_kernel, check_rows
from jaxkern._ops.experts.plain_layer import CONST_PREFIX
from jaxkern._ops.quantized import units, widen
from jaxkern._ops.quantized.quantized import (
    Quantized,
    Weight,
    checked_weight,
    has_quantized,
)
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
    named,
    reference,
    settings,
    sharding,
    unsupported,
    with_standard_promotion,
)

Parts = ArrayLike | tuple[ArrayLike, ...]
WeightParts = ArrayLike | Quantized | tuple[ArrayLike | Quantized, ...]

_MAX_EXPERTS = _native.CONSTANTS["moe_max_experts"]
_MAX_SLOTS = _native.CONSTANTS["max_axis_length"]


@with_standard_promotion
def moe(
    x: ArrayLike,
    w_in: WeightParts,
    w_out: ArrayLike | Quantized,
    expert_ids: ArrayLike,
    gates: ArrayLike,
    *,
    activation: str | Callable[..., ArrayLike] = "swiglu",
    bias_in: Parts | None = None,
    bias_out: ArrayLike | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`y = sum_j gates[j] * expert(x, expert_ids[j])` for each token, where an expert `e` gives
    `activation(x @ w_in[e] + bias_in[e]) @ w_out[e] + bias_out[e]`.

    No token is dropped. Ids may repeat, and one that is out of range adds nothing. The weights and
    biases are rounded to the dtype of `x`. Any weight may be a `Quantized`.

    Args:
      x: `[..., d]` floats.
      w_in: `[experts, d, 2 * f]` for a gated activation, and otherwise `[experts, d, f]`. A tuple
        is read as if it were joined along the last axis, and `(gate, up)` is not copied.
      w_out: `[experts, f, d]`.
      expert_ids: `[..., top]` integers.
      gates: `[..., top]` floats.
      activation: a name, or a plain JAX function of scalars. A function with two required
        parameters is gated, and gets the first half of the columns and the second. "swiglu" is
        `silu(first) * second`, and "geglu" the same with GELU. The other names are "silu", "gelu",
        "relu" and "relu2", its square. GELU is the tanh approximation.
      bias_in: `[experts, 2 * f]` or `[experts, f]`, or a tuple of its parts.
      bias_out: `[experts, d]`.
      transposed: whether the last two axes of both weights are swapped, as PyTorch stores them.
      interleaved: whether a gated activation gets the even columns and the odd ones.
      precision: of float32 matmuls, as for `lax.dot`. Or "fp8", which rounds both operands of each
        matmul to E4M3 in every pass.

    Returns:
      The shape and dtype of `x`.

    >>> w_in, w_out = jnp.array([[[1.0]], [[2.0]]]), jnp.array([[[10.0]], [[100.0]]])
    >>> ids, gates = jnp.array([[1, 0], [0, -1]]), jnp.full((2, 2), 0.5)
    >>> jk.moe(jnp.ones((2, 1)), w_in, w_out, ids, gates, activation="relu").ravel().tolist()
    [105.0, 5.0]
    """
    op = "moe"
    transposed = arguments.flag(op, "transposed", transposed)
    x, w_out = arguments.floats(op, "x", x, min_rank=1), checked_weight(op, "w_out", w_out)
    features, axis = x.shape[-1], 1 if transposed else 2  # The axis of each weight's outputs.
    if w_out.ndim != 3 or w_out.shape[axis] != features:
        sizes = f"{features}, f" if transposed else f"f, {features}"
        raise ValueError(f"{op}: w_out must have shape (experts, {sizes}), got {w_out.shape}")
    parts = arguments.float_parts(op, "w_in", w_in, 3, axis, checked_weight)
    biases = [] if bias_in is None else arguments.float_parts(op, "bias_in", bias_in, 2, 1)
    bias_out = arguments.optional_floats(op, "bias_out", bias_out, (w_out.shape[0], features))
    ids = arguments.indices(op, "expert_ids", expert_ids)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
        expected = ", ".join([*map(str, x.shape[:-1]), "top"])
        raise ValueError(f"{op}: expert_ids must have shape ({expected}), got {ids.shape}")
    gates = arguments.with_shape(op, "gates", arguments.floats(op, "gates", gates), ids.shape)
    others = jax.tree.leaves([parts, w_out, ids, gates, biases, bias_out])
    interleaved = arguments.flag(op, "interleaved", interleaved)
    function, consts = Activation.of(op, activation, interleaved, x, *others)

    experts, columns = w_out.shape[0], function.arguments * w_out.shape[3 - axis]
    shape = (experts, columns, features) if transposed else (experts, features, columns)
    if (found := arguments.joined_shape(parts, axis)) != shape:
        kind = "a gated activation" if function.arguments == 2 else "an activation with no gate"
        raise ValueError(f"{op}: w_in, for {kind}, must have shape {shape}, got {found}")
    if biases and (found := arguments.joined_shape(biases, 1)) != (experts, columns):
        raise ValueError(f"{op}: bias_in must have shape {(experts, columns)}, got {found}")
    if not isinstance(precision := fp8_rounding.or_precision(op, precision), str):
        raise ValueError(f"{op}: precision cannot be a DotAlgorithm of your own, got {precision}")
    inputs = {"x": x, "w_out": w_out, "ids": ids, "gates": gates, "bias_out": bias_out}
    layer: Callable[..., jax.Array] = _moe
    if precision == fp8_rounding.FP8:
        *parts, inputs["w_out"] = map(fp8_rounding.as_operand, (*parts, w_out))
        layer = _on_quantized if has_quantized(*parts, inputs["w_out"]) else _moe
        return layer(inputs, parts, biases, consts, function, transposed, precision)
    if has_quantized(*parts, w_out):
        layer = _on_widened if widen.pays(x, ids.size // max(experts, 1)) else _on_quantized
    return few_tokens.layer(layer, inputs, parts, biases, consts, function, transposed, precision)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _on_widened(
    given: dict[str, Any],
    parts: list[Weight],
    biases: list[jax.Array],
    consts: list[jax.Array],
    activation: Activation,
    transposed: bool,
    precision: str,
) -> jax.Array:
    """The gradient widens the weights again, and keeps only what the op itself saves."""

    def layer(x: jax.Array, weights: list[Weight]) -> jax.Array:
        x, weights = units.not_before(x, weights)
        *parts, w_out = (widen.transposed_weight("moe", w, transposed, x.dtype) for w in weights)
        inputs = given | {"x": x, "w_out": w_out}
        return _moe(inputs, parts, biases, consts, activation, True, precision)

    policy = jax.checkpoint_policies.save_only_these_names("jaxkern.moe")
    return jax.checkpoint(layer, policy=policy)(given["x"], [*parts, given["w_out"]])


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _on_quantized(
    given: dict[str, Any],
    parts: list[Weight],
    biases: list[jax.Array],
    consts: list[jax.Array],
    *options: Any,
) -> jax.Array:
    def layer(given: dict[str, Any], parts: list[Weight], biases: Any, consts: Any) -> jax.Array:
        x, ids, gates = (lax.collapse(given[name][None], 0, -1) for name in ("x", "ids", "gates"))
        bias_in = jnp.concatenate(biases, 1) if biases else None
        experts = plain_layer.Experts(
            parts, given["w_out"], bias_in, given["bias_out"], consts, *options
        )
        gates = gates.astype(accum_dtype(x.dtype))
        y = plain_layer.by_grouped_matmuls(x, ids, gates, experts, ShardedAxis())
        return named("moe", y.reshape(given["x"].shape))

    spec = jax.typeof(given["x"]).sharding.spec
    return sharding.auto_sharded(layer, spec)(given, parts, biases, consts)


@functools.partial(jax.jit, static_argnums=(4, 5, 6), inline=True)
def _moe(
    given: dict[str, Any],
    parts: list[jax.Array],
    biases: list[jax.Array],
    consts: list[jax.Array],
    activation: Activation,
    transposed: bool,
    precision: str,
) -> jax.Array:
    x, w_out = given["x"], given["w_out"]
    axis, width = (1, w_out.shape[2]) if transposed else (2, w_out.shape[1])
    is_pair = activation.gating == "halves" and [w.shape[axis] for w in parts] == [width] * 2
    inputs = dict(given)
    parts = [w.astype(x.dtype) for w in parts]
    parts = parts if is_pair else [jnp.concatenate(parts, axis)]
    for name, w in zip(("w_in", "w_second"), parts, strict=False):
        # The columns are only regrouped, so that they can be sharded along with w_out's rows.
        w = sharding.gather_along(w, axis) if width % sharding.num_shards(w, axis) else w
        inputs[name] = sharding.split_axis(w, axis, activation.arguments // len(parts))
    if biases:
        bias = jnp.concatenate([sharding.gather_along(b, 1).astype(x.dtype) for b in biases], 1)
        by_pairs = sharding.split_axis(bias, 1, activation.arguments).mT
        inputs["bias_in"] = by_pairs if activation.is_interleaved else bias.reshape(by_pairs.shape)
    if given["bias_out"] is not None:
        inputs["bias_out"] = given["bias_out"].astype(x.dtype)
    inputs |= {"w_out": w_out.astype(x.dtype), "gates": given["gates"].astype(accum_dtype(x.dtype))}
    inputs |= {name: inputs[name][None] for name in ("x", "ids", "gates") if x.ndim == 1}
    inputs |= {f"{CONST_PREFIX}{i}": const for i, const in enumerate(consts)}
    op = _op(activation.gating, transposed, tuple(const.ndim for const in consts))
    options: dict[str, Any] = {"activation": activation, "transposed": transposed}
    y = apply(op, inputs, precision=precision, **options)[0]
    return y[0] if x.ndim == 1 else y


def _definition(**inputs: Any) -> jax.Array:
    options = {name: inputs.pop(name) for name in ("activation", "transposed", "precision")}

    def layer(arrays: Arrays) -> jax.Array:
        return plain_layer.sorted_layer(**arrays, **options, width_axis=ShardedAxis())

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

    def counted_once(name: str, x: jax.Array) -> jax.Array:
        """Devices that divide the width add up their results, and only one may add `bias_out`."""
        is_shared = split["f"].is_split and name.endswith("bias_out")
        return jnp.where(split["f"].index == 0, x, 0) if is_shared else x

    arrays = {name: counted_once(name, x) for name, x in arrays.items()}
    # A device whose columns of w_in are all in one half must exchange them before the activation.
    has_both_halves = sizes["h"] == 2 and not problem.options["activation"].is_interleaved
    if is_fused and not (
        sizes["f"] % _width_unit(problem) or (split["f"].is_split and has_both_halves)
    ):
        # Devices would have to add up their parts of the residual, so they compute it again.
        results = fused_layer.run(problem, arrays, has_residual=not split["e"].is_split)
    else:
        layer: Callable[..., jax.Array] = functools.partial(
            plain_layer.sorted_layer, width_axis=split["f"]
        )
        has_few_tokens = (
            math.prod(arrays["ids"].shape[1:]) <= sizes["e"] and problem.dtype.itemsize > 2
        )
        is_gpu_value = problem.platform == "cuda" and call.kind == "fwd"
        is_fp8 = problem.options["precision"] == fp8_rounding.FP8
        if is_gpu_value and not is_fp8 and has_few_tokens and not split["f"].is_split:
            layer = plain_layer.gathered_layer
        with settings.choice(call.choice):
            results = reference.per_item(call, *arrays.values(), definition=layer)
    return [
        (batching.restore_weights if result.slot.is_parameter else batching.restore_rows)(
            counted_once(result.slot.name, x), result.slot.core_shape(sizes)
        )
        for result, x in zip(call.results, results, strict=True)
    ]


def _width_unit(problem: Problem) -> int:
    """In FP8, the second half of a gated layer must start a block."""
    is_fp8 = problem.options["precision"] == fp8_rounding.FP8
    has_halves = problem.options["activation"].gating == "halves"
    return fp8_rounding.BLOCK if is_fp8 and has_halves else PACK_SIZE


def _check_fused(problem: Problem) -> Rejection | None:
    sizes = problem.sizes
    is_fp8 = problem.options["precision"] == fp8_rounding.FP8
    if rejection := fp8_kernels.check(problem) if is_fp8 else check_kernel(problem):
        return rejection
    if sizes["d"] % PACK_SIZE or sizes["f"] % _width_unit(problem):
        return unsupported(f"a width is not a multiple of {_width_unit(problem)}")
    if sizes["e"] > _MAX_EXPERTS:
        return unsupported(f"there are over {_MAX_EXPERTS} experts")
    if math.prod(problem.avals[len(problem.call.inputs) - 1].shape) > _MAX_SLOTS:
        return unsupported(f"there are over {_MAX_SLOTS} ids")
    if problem.has(f"{CONST_PREFIX}0"):
        return unsupported("the activation reads an array, or a number that is traced")
    try:
        code_of(problem.options["activation"])
    except Untranslatable as reason:
        return unsupported(f"the activation cannot be compiled: {reason}")
    # A vmap may enlarge a derivative's batch, so only one item's sizes can decide for all passes.
    return check_rows(problem, sizes["t"] * sizes["j"], sizes["e"])


_FUSED = Implementation(functools.partial(_run, True), _check_fused, "the expert kernels")
_UNFUSED = Implementation(functools.partial(_run, False), name="ragged_dot and JAX")


@functools.cache
def _op(gating: str, transposed: bool, const_ranks: tuple[int, ...]) -> Op:
    """`h` is 2 if `w_in` has the columns of both arguments of the activation, and otherwise 1."""
    w_in, w_out = ("e f h d", "e d f") if transposed else ("e d f h", "e f d")
    count = 1 if gating == "none" else 2
    parameters = {"w_in": w_in, "w_second": w_in, "w_out": w_out}
    parameters |= {"bias_in": f"e {count} f", "bias_out": "e d"}
    for i, rank in enumerate(const_ranks):
        parameters[f"{CONST_PREFIX}{i}"] = " ".join(f"c{i}_{axis}" for axis in range(rank))
    slots = ", ".join(f"{name}({axes})" for name, axes in parameters.items())
    return Op(
        name="moe",
        signature=Signature(
            f"x(t d), {slots}, ids(t j):int32, gates(t j):accum -> y(t d)",
            residuals="hidden(t j f 2)" if gating == "interleaved" else f"hidden(t j {count} f)",
            parameters=parameters,
            splittable=["t", "e", "f"],
            stationary=["e"],
        ),
        definition=_definition,
        implementations={"fwd": [_FUSED, _UNFUSED], "jvp": [_UNFUSED], "vjp": [_FUSED, _UNFUSED]},
        linear_inputs=lambda options: [{"w_out", "bias_out"}, {"gates"}],
        has_templates=True,
    )
