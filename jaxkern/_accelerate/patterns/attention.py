"""Softmax attention, in any layout, with its scale, cap, biases, masks, sinks and dropout."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._accelerate.axes import Axis, Factor, Layout, Move, Operand, leaves, size_of
from jaxkern._accelerate.findings import Context, Mismatch, Rewrite
from jaxkern._accelerate.graph import Value
from jaxkern._accelerate.patterns.common import Scaling, dtype_and_precision
from jaxkern._accelerate.softmax_states import Bias, Mask, Sink, State, Step, TracedScale
from jaxkern._accelerate.softmax_uses import Product
from jaxkern._ops.attention.dot_product_attention import attention
from jaxkern._ops.attention.problem import MAX_HEAD_SIZE
from jaxkern._primitive import accum_dtype

# With fewer scores, XLA's few launches end sooner, unless the keys are many, as in decoding.
_MIN_GPU_SCORES, _MIN_GPU_KEY_ELEMENTS = 2**22, 2**23
_MIN_CPU_PAIRS = 2**20  # For each head. Fewer scores stay in the cache, and need not be recomputed.
_MAX_GROUP = 32  # A longer axis that only the queries have is taken for their positions.


@dataclasses.dataclass(frozen=True)
class _Roles:
    """Which factors are which of the op's axes. Every choice is right, but some copy less."""

    batch: Axis
    key_heads: Axis
    group: Axis
    queries: Axis
    keys: Axis

    def rows(self, positions: Axis, heads: Axis, width: Axis) -> Layout:
        return *((factor,) for factor in self.batch), positions, heads, width

    @property
    def heads(self) -> Axis:
        return self.key_heads + self.group

    @property
    def scores(self) -> Layout:
        return self.rows(self.heads, self.queries, self.keys)


@dataclasses.dataclass(frozen=True)
class _Attention:
    """A call, without its arrays.

    Attributes:
      moves: for the query, the key and the value, and then each bias and each mask.
      sinks: for those, if there are any.
      shows: for each mask, the value that shows a pair.
      fill: what a hidden score became. It decides what a query that sees no key gets.
      empty_is_zero: whether that is 0 whatever the fill, by a second mask or a sink.
      traced_scale: whether a scalar multiplies the scores (1), divides them (-1) or neither.
    """

    moves: tuple[Move, ...]
    sinks: Move | None
    result: Move
    dtype: np.dtype
    precision: str
    scaling: Scaling
    traced_scale: int
    shows: tuple[bool, ...]
    fill: float
    is_fill_added: bool
    empty_is_zero: bool
    dropout_rate: float
    broadcast_dropout: bool
    factor: float


def rewrite(product: Product, results: Mapping[Value, State], context: Context) -> Rewrite:
    (out, state), *others = results.items()
    if others or state.kind != "attended" or not state.values:
        raise Mismatch("its softmax has other uses than one product with values")
    query, key = product.operands
    if not set(leaves(state.classes)) <= set(key.factors):
        query, key = key, query
    query, key, value = query.source(), key.source(), state.values.source()
    last = state.steps[-1] if state.steps else None
    sinks = last.term.source() if isinstance(last, Sink) else None
    scaling, traced, biases, masks = _parse(state.steps[:-1] if sinks else state.steps)
    sides = [*(bias.term.source() for bias in biases), *(mask.condition for mask in masks)]
    varying = [side.varying() for side in sides]

    scores = leaves(*product.layout)
    width, value_width = (
        leaves(product.inner),
        tuple(x for x in leaves(*state.layout) if x not in scores),
    )
    roles = _roles(scores, leaves(state.classes), query, key, value, set(leaves(*varying)), sinks)
    matmuls = [product.node, *(x for x in state.values.value.users if x.name == "dot_general")]
    dtype, precision = dtype_and_precision(matmuls, [query, key, value])
    if not context.rewrites_all:
        _check_gain(roles, max(size_of(width), size_of(value_width)), dtype, precision, context)

    moves = [
        Move.between(query.layout, roles.rows(roles.queries, roles.heads, width)),
        Move.between(key.layout, roles.rows(roles.keys, roles.key_heads, width)),
        Move.between(value.layout, roles.rows(roles.keys, roles.key_heads, value_width)),
        *(Move.between(x.layout, roles.scores, y) for x, y in zip(sides, varying, strict=True)),
    ]
    inputs = [x.value for x in (query, key, value, *sides)] + [step.scalar for step in traced]
    inputs += [sinks.value] if sinks else []
    keep, is_shared = _dropout(state, roles)
    if state.kept and state.kept.value.node:
        inputs.append(state.kept.value.node.inputs[0])
    call = _Attention(
        tuple(moves),
        Move.between(sinks.layout, (roles.heads,)) if sinks else None,
        Move.between(roles.rows(roles.queries, roles.heads, value_width), state.layout),
        dtype,
        precision,
        scaling,
        sum(-1 if step.divides else 1 for step in traced),
        tuple(mask.shows for mask in masks),
        masks[0].fill if masks else 0,
        any(mask.is_added for mask in masks),
        bool(state.zeroed or sinks),
        1 - keep,
        is_shared,
        state.factor * keep,
    )
    if state.zeroed and state.zeroed != set(masks):
        raise Mismatch("only some of its masks are applied to the probabilities again")
    run = functools.partial(_attend, call)
    return Rewrite("attention", "dot_product_attention", product.node, inputs, [out], run)


def _parse(steps: Sequence[Step]) -> tuple[Scaling, list[TracedScale], list[Bias], list[Mask]]:
    """The op applies a scale and a cap, then biases, and then masks."""
    traced = [
        step
        for step in itertools.takewhile(_precedes_terms, steps)
        if isinstance(step, TracedScale)
    ]
    rest = [step for step in steps if step not in traced]
    scaling = Scaling.of(itertools.takewhile(_precedes_terms, rest))
    terms = list(itertools.dropwhile(_precedes_terms, rest))
    biases = [step for step in terms if isinstance(step, Bias)]
    masks = [step for step in terms if isinstance(step, Mask)]
    Scaling.of(() if len(biases + masks) == len(terms) else terms)  # It names the mistake.
    if len(traced) > 1 or (traced and scaling.is_capped):
        raise Mismatch("it has a traced scale together with a cap, or two of them")
    fills = {(mask.fill, mask.is_added) for mask in masks}
    is_one_fill = len(fills) <= 1 and sum(mask.is_added for mask in masks) <= 1
    if not is_one_fill and any(mask.fill > -math.inf for mask in masks):
        raise Mismatch("its masks differ in what a query that sees no key would get")
    if masks and not masks[0].is_added and masks[0].fill > -math.inf and terms != [*biases, *masks]:
        raise Mismatch("a bias is added after its mask")
    return scaling, traced, biases, masks


def _precedes_terms(step: Step) -> bool:
    return not isinstance(step, Bias | Mask)


def _roles(
    scores: Axis,
    keys: Axis,
    query: Operand,
    key: Operand,
    value: Operand,
    varying: set[Factor],
    sinks: Operand | None,
) -> _Roles:
    """A mask or a bias differs along the `varying` factors."""
    heads = sinks.varying() if sinks else set()
    if not set(keys) <= set(key.factors) or set(keys) & set(query.factors):
        raise Mismatch("its softmax does not run over the keys")
    keys = tuple(x for x in key.factors if x in keys)
    others = [
        x
        for x in dict.fromkeys(key.factors + value.factors + query.factors + scores)
        if x in scores and x not in keys
    ]
    shared = [x for x in others if x in key.factors + value.factors]
    own = [x for x in others if x not in shared]
    # The axes that come before the keys' positions are the batch, so that no key is moved.
    batch = tuple(
        x for x in key.factors[: key.factors.index(keys[0])] if x in shared and x not in heads
    )
    longest = max(
        (x for x in own if x not in heads),
        key=lambda x: (x.size > _MAX_GROUP, x in varying, x.size),
        default=None,
    )
    queries = (longest,) if longest and (longest.size > _MAX_GROUP or longest in varying) else ()
    group = tuple(x for x in own if x not in queries)
    return _Roles(batch, tuple(x for x in shared if x not in batch), group, queries, keys)


def _check_gain(
    roles: _Roles, width: int, dtype: np.dtype, precision: str, context: Context
) -> None:
    if context.platform == "cpu":
        if size_of(roles.queries + roles.keys) < _MIN_CPU_PAIRS:
            raise Mismatch("XLA is faster on a CPU for sequences this short")
        return
    if context.platform != "cuda" or dtype.itemsize > 4 or width > MAX_HEAD_SIZE:
        raise Mismatch(f"there is no kernel for heads of {width} in {dtype} on this platform")
    if dtype.itemsize == 4 and precision != "default":
        raise Mismatch("tensor cores are less exact than its precision")
    key_elements = size_of(roles.batch + roles.key_heads + roles.keys) * width
    has_long_keys = key_elements >= _MIN_GPU_KEY_ELEMENTS and dtype.itemsize == 2
    if size_of(leaves(*roles.scores)) < _MIN_GPU_SCORES and not has_long_keys:
        raise Mismatch("XLA is faster for so few scores")


def _dropout(state: State, roles: _Roles) -> tuple[float, bool]:
    """The probability of keeping a weight, and whether all items and heads have one mask."""
    if not state.kept or not state.kept.value.node:
        return 1, False
    keep, drawn = state.kept.value.node.inputs[1].number, set(state.kept.factors)
    if keep is None or not 0 < keep <= 1:
        raise Mismatch("its rate of dropout is traced")
    is_shared = drawn != set(leaves(*roles.scores))
    if is_shared and drawn != set(roles.queries + roles.keys):
        raise Mismatch("its dropout shares a mask along only some axes")
    return keep, is_shared


@functools.partial(jax.jit, static_argnums=0)
def _attend(call: _Attention, *arrays: jax.Array) -> list[jax.Array]:
    moved = [move(x) for move, x in zip(call.moves, arrays, strict=False)]
    query, key, value = (x.astype(call.dtype) for x in moved[:3])
    biases, masks = moved[3 : len(moved) - len(call.shows)], moved[len(moved) - len(call.shows) :]
    scaling, rest = call.scaling, list(arrays[len(moved) :])
    options: dict[str, Any] = {"scale": scaling.inner * scaling.outer, "precision": call.precision}
    if scaling.is_capped:
        options["softcap"] = scaling.outer
    if call.traced_scale:
        options["scale"] *= (
            rest.pop(0).reshape(()).astype(accum_dtype(call.dtype)) ** call.traced_scale
        )
    if call.sinks:
        options["sinks"] = call.sinks(rest.pop(0))
    if call.dropout_rate:
        options |= {"dropout_rate": call.dropout_rate, "dropout_key": rest.pop()}
        options["broadcast_dropout"] = call.broadcast_dropout
    if biases:
        options["bias"] = functools.reduce(jnp.add, biases)
    factor: Any = call.factor
    if masks:
        shown = (mask if shows else ~mask for mask, shows in zip(masks, call.shows, strict=True))
        options["mask"] = mask = functools.reduce(jnp.logical_and, shown)
        is_empty = ~mask.any(-1, keepdims=True)
        if call.empty_is_zero:
            pass
        elif call.fill == -math.inf:
            factor = jnp.where(is_empty.swapaxes(-2, -3), jnp.nan, factor)
        else:
            options["mask"] = mask | is_empty
            query = _for_empty_rows(call, is_empty, query, options)
    out = attention(query, key, value, **options)
    # A rate of dropout and its factor cancel, up to their rounding.
    is_one = isinstance(factor, float | int) and abs(factor - 1) <= jnp.finfo(call.dtype).eps
    return [call.result(out if is_one else out * factor)]


def _for_empty_rows(
    call: _Attention, is_empty: jax.Array, query: jax.Array, options: dict[str, Any]
) -> jax.Array:
    """A query that sees no key sees them all, with the scores that a finite fill gave them.

    It returns the queries, and may add to the options.
    """
    fill = jnp.asarray(max(call.fill, float(jnp.finfo(np.float32).min)), accum_dtype(call.dtype))
    if "bias" in options:  # Joining it with the rows' term would broadcast both.
        *batch, queries, heads, _ = query.shape
        table = lax.collapse(
            jnp.broadcast_to(is_empty[..., 0], (1, *batch, heads, queries)), 0, len(batch) + 1
        )

        def score_mod(score: jax.Array, item: Any, head: Any, row: Any, _: Any) -> jax.Array:
            return jnp.where(
                table[item, head, row], score + fill if call.is_fill_added else 0, score
            )

        options["score_mod"] = score_mod
    elif call.is_fill_added:
        options["bias"] = jnp.where(is_empty, fill, 0)
    else:
        return jnp.where(is_empty.swapaxes(-2, -3), 0, query)
    return query
