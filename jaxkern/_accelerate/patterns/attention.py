"""Softmax attention, in any layout, with its scale, cap, biases, masks, sinks and dropout."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkern._accelerate.axes import Axis, Factor, Layout, Move, Operand, leaves, size_of
from jaxkern._accelerate.findings import Context, Mismatch, Rewrite
from jaxkern._accelerate.graph import Value
from jaxkern._accelerate.patterns.attention_call import Attention, attend
from jaxkern._accelerate.patterns.common import Scaling, dtype_and_precision
from jaxkern._accelerate.products import Product
from jaxkern._accelerate.softmax.states import Bias, Mask, Sink, State, Step, TracedScale
from jaxkern._ops.attention.problem import MAX_HEAD_SIZE

# With fewer scores, XLA's few launches end sooner, unless the keys are many, as in decoding.
_MIN_GPU_SCORES, _MIN_GPU_KEY_ELEMENTS = 2**22, 2**23
_MIN_CPU_PAIRS = 2**20  # For each head. Fewer scores stay in the cache, and need not be recomputed.
_MAX_GROUP = 32  # A longer axis that only the queries have is taken for their positions.


@dataclasses.dataclass(frozen=True)
class Band:
    """A causal rule that is given as a flag. A query sees its own key and `window` before it."""

    queries: Axis
    keys: Axis
    window: int | None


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


def rewrite(
    product: Product, results: Mapping[Value, State], context: Context, band: Band | None = None
) -> Rewrite:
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
    positions = set(leaves(*varying, band.queries if band else ()))
    roles = _roles(scores, leaves(state.classes), query, key, value, positions, sinks)
    if band and (roles.queries, roles.keys) != (band.queries, band.keys):
        raise Mismatch("it is causal, and has fewer queries than heads in a group")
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
    call = Attention(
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
        bool(band),
        band.window if band else None,
    )
    if state.zeroed and state.zeroed != set(masks):
        raise Mismatch("only some of its masks are applied to the probabilities again")
    run = functools.partial(attend, call)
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
