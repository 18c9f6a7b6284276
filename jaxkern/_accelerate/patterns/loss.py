"""A linear layer's logits, and their cross-entropy, log-probabilities, entropy or argmax."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern import _jaxpr
from jaxkern._accelerate.axes import Axis, Layout, Move, leaves, size_of
from jaxkern._accelerate.findings import Context, Mismatch, Rewrite
from jaxkern._accelerate.graph import ANNOTATIONS, MOVES, Node, Value, depends_on
from jaxkern._accelerate.matrices import MatrixMove, as_stored, in_dtype
from jaxkern._accelerate.patterns.common import Scaling, dtype_and_precision
from jaxkern._accelerate.products import Product
from jaxkern._accelerate.softmax.states import Bias, Pick, Slice, State, Terms
from jaxkern._ops.loss.linear_cross_entropy import linear_cross_entropy
from jaxkern._ops.loss.post_training import linear_log_probs
from jaxkern._ops.quantized.quantized import Quantized
from jaxkern._primitive import accum_dtype

_MIN_LOGITS, _MIN_CLASSES = 2**23, 512  # Smaller logits cost XLA less than a few more launches.
_Range = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _Head:
    """A layer without its arrays, which are: hidden, weight, bias, labels and shares.

    Attributes:
      moves: for each of those, to the op's layout with an axis for each factor of the tokens.
      tokens, classes: the ranges that are used.
    """

    moves: tuple[Move | MatrixMove | None, ...]
    tokens: tuple[_Range, ...]
    classes: _Range
    transposed: bool
    dtype: np.dtype
    precision: str
    scaling: Scaling

    def arrays(
        self, given: Sequence[jax.Array]
    ) -> tuple[jax.Array, Any, jax.Array, dict[str, Any]]:
        """The hidden states, the weight, the labels and the options."""
        rest = iter(given)
        hidden, weight, bias, labels = (
            move(next(rest)) if move else None for move in self.moves[:4]
        )
        assert hidden is not None and weight is not None
        hidden = hidden[tuple(slice(*bounds) for bounds in self.tokens)].astype(self.dtype)
        if not isinstance(weight, Quantized):
            weight = lax.slice_in_dim(weight, *self.classes, axis=int(not self.transposed))
        if labels is None:
            labels = jnp.zeros_like(hidden[..., 0], np.int32)
        options: dict[str, Any] = {"transposed": self.transposed, "ignore_index": None}
        options |= {"bias": None if bias is None else bias[slice(*self.classes)]}
        options |= {"softcap": 1 / self.scaling.inner if self.scaling.is_capped else None}
        return hidden, in_dtype(weight, self.dtype), labels, options

    def matrices(self, inputs: Sequence[Value]) -> dict[Value, tuple[bool, ...] | None]:
        move, weight = self.moves[1], inputs[1]
        assert isinstance(move, MatrixMove)
        is_whole = self.classes == (0, move.move.shape[not self.transposed])
        return {weight: move.is_input if is_whole else None}

    @property
    def count(self) -> int:
        return sum(move is not None for move in self.moves)

    def weighted(self, picked: jax.Array, given: Sequence[jax.Array]) -> jax.Array:
        move = self.moves[4]
        return picked * move(given[self.count - 1]) if move else picked

    @property
    def temperature(self) -> float:
        """The two numbers of a cap may have been rounded, but must then be taken as they are."""
        scale = self.scaling.inner * self.scaling.outer
        return 1 if abs(scale - 1) < 1e-7 else 1 / scale


@dataclasses.dataclass(frozen=True)
class _Ending:
    """From a number for each token to a result, which may be their sum over `summed` factors."""

    move: Move
    summed: int

    @classmethod
    def between(cls, tokens: Layout, result: Layout) -> "_Ending":
        summed = [(x,) for x in leaves(*tokens) if x not in leaves(*result)]
        return cls(Move.between(tokens, (*summed, *result)), len(summed))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.move(x).sum(range(self.summed)) if self.summed else self.move(x)


def rewrite(product: Product, results: Mapping[Value, State], context: Context) -> Rewrite:
    states = list(results.values())
    picks = {state.pick for state in states if state.pick}
    if len(picks) > 1 or len({frozenset(leaves(state.classes)) for state in states}) > 1:
        raise Mismatch("it picks from its logits more than once, or reduces them in two ways")
    pick = next(iter(picks), None)
    head, inputs, tokens = _head(product, states[0], pick)
    logits = size_of(leaves(*tokens)) * (classes := head.classes[1] - head.classes[0])
    if not context.rewrites_all and (logits < _MIN_LOGITS or classes < _MIN_CLASSES):
        raise Mismatch("XLA is faster for so few logits")

    found = functools.partial(Rewrite, "loss", matrices=head.matrices(inputs))
    (value, state), *others = results.items()
    endings = [_Ending.between(tokens, state.layout) for state in states]
    sign = None if others or not pick or head.temperature != 1 else _sign_of_loss(state.terms, pick)
    if not pick or sign is None:
        terms = tuple(None if state.kind == "argmax" else state.terms for state in states)
        by_pick = (pick.outside, pick.logsumexp) if pick else ("clip", 0)
        run: Callable[..., Any] = functools.partial(
            _statistics, head, by_pick, terms, tuple(endings)
        )
        return found("linear_log_probs", product.node, inputs, list(results), run)

    chain = _linear_chain(value, product.node)
    if chain is None:
        run = functools.partial(_losses, head, pick.outside, sign, endings[0])
        return found("linear_cross_entropy", product.node, inputs, [value], run)
    factors = [x for node, own in chain for x in node.inputs if x is not own]
    run = functools.partial(
        _total, head, pick.outside, sign, endings[0], value.dtype, chain, context.may_repeat
    )
    total = chain[-1][0].output if chain else value
    return found("linear_cross_entropy", product.node, inputs + factors, [total], jax.jit(run))


def _head(product: Product, state: State, pick: Pick | None) -> tuple[_Head, list[Value], Layout]:
    """The layer, its inputs, and the layout of a result for each token."""
    slices = [step for step in state.steps if isinstance(step, Slice)]
    steps = [step for step in state.steps if not isinstance(step, Slice)]
    biases = list(itertools.takewhile(lambda step: isinstance(step, Bias), steps))
    scaling = Scaling.of(steps[len(biases) :])

    def sliced(axis: Axis) -> tuple[Axis, _Range]:
        start = 0
        for step in slices:
            if axis == (step.old,):
                axis, start = step.new, start + step.start
        return axis, (start, start + size_of(axis))

    def factors_of(layout: Layout) -> list[Axis]:
        """A factor that is sliced stays whole, even if a reshape has split it since."""
        whole = {step.old for step in slices}
        return [
            x
            for axis in layout
            for y in axis
            for x in ([(y,)] if y in whole else [(z,) for z in leaves([y])])
        ]

    everything = factors_of(product.layout)
    wanted = set(leaves(state.classes))
    of_classes = [axis for axis in everything if set(leaves(sliced(axis)[0])) & wanted]
    tokens = [axis for axis in everything if axis not in of_classes]
    if len(of_classes) != 1 or set(leaves(sliced(of_classes[0])[0])) != wanted:
        raise Mismatch("its classes are not one axis of the weight")
    if any((step.old,) not in [*everything, *(other.new for other in slices)] for step in slices):
        raise Mismatch("its logits are sliced along a part of an axis")
    classes, width = of_classes[0], product.inner
    hidden, weight = (x.source() for x in product.operands)
    if not set(leaves(classes)) <= set(weight.factors):
        hidden, weight = weight, hidden
    if set(weight.factors) != set(leaves(classes, width)):
        raise Mismatch("its weight is not one matrix")
    bias = biases[0].term.source() if biases and isinstance(biases[0], Bias) else None
    if bias and (len(biases) > 1 or bias.varying() != set(leaves(classes))):
        raise Mismatch("its bias is not one number for each class")

    by_token = (pick.labels, pick.shares) if pick else (None, None)
    dtype, precision = dtype_and_precision([product.node], [hidden, weight])
    weight = as_stored(weight)
    transposed = weight.factors[0] in leaves(classes)
    used, ranges = zip(*map(sliced, tokens), strict=True) if tokens else ((), ())
    moves = (
        Move.between(hidden.layout, (*tokens, width)),
        MatrixMove.of(weight, (), width, classes, transposed),
        Move.between(bias.layout, (classes,)) if bias else None,
        *(Move.between(x.layout, used) if x else None for x in by_token),
    )
    head = _Head(moves, ranges, sliced(classes)[1], transposed, dtype, precision, scaling)
    return head, [x.value for x in (hidden, weight, bias, *by_token) if x], used


def _sign_of_loss(terms: Terms, pick: Pick) -> float | None:
    """The multiple of the cross-entropy that these terms are, if they are one."""
    is_loss = terms.logsumexp + terms.picked * pick.logsumexp == -terms.picked
    # A one-hot vector of zeros leaves the other terms.
    if not is_loss or terms.entropy or (pick.outside == "zero" and terms.logsumexp):
        return None
    return -terms.picked


def _linear_chain(value: Value, product: Node) -> list[tuple[Node, Value]] | None:
    """The nodes from the tokens' losses to a weighted sum, each with the input that it follows."""
    chain = []
    while value.shape and (node := value.only_user) and node.inputs.count(value) == 1:
        others = [x for x in node.inputs if x is not value]
        is_linear = {
            **dict.fromkeys((*MOVES, *ANNOTATIONS, "neg", "slice", "reduce_sum", "mul"), True),
            "convert_element_type": node.output.is_float,
            "div": node.inputs[0] is value,
            "select_n": len(others) == 2 and others[0] is node.inputs[0] and others[1].number == 0,
        }
        if not is_linear.get(node.name) or depends_on(others, product):
            return None
        chain.append((node, value))
        value = node.output
    return None if value.shape else chain


def _in_range(labels: jax.Array, head: _Head) -> tuple[jax.Array, jax.Array]:
    last = min(head.classes[1] - head.classes[0] - 1, jnp.iinfo(labels.dtype).max)
    clipped = labels.clip(0, labels.dtype.type(last))
    return clipped, clipped == labels


def _outside(x: jax.Array, is_inside: jax.Array, outside: str) -> jax.Array:
    return x if outside == "clip" else jnp.where(is_inside, x, jnp.nan if outside == "nan" else 0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _statistics(
    head: _Head,
    pick: tuple[str, float],
    wanted: tuple[Terms | None, ...],
    endings: tuple[_Ending, ...],
    *given: jax.Array,
) -> list[jax.Array]:
    """None stands for the argmax."""
    hidden, weight, labels, options = head.arrays(given)
    labels, is_inside = _in_range(labels, head)
    with jax.default_matmul_precision(head.precision):
        found = linear_log_probs(hidden, weight, labels, temperature=head.temperature, **options)
    outside, logsumexp = pick
    picked = (
        found.log_probs + (1 + logsumexp) * found.logsumexp if logsumexp != -1 else found.log_probs
    )
    picked = head.weighted(_outside(picked, is_inside, outside), given)

    def total(terms: Terms) -> jax.Array:
        pairs = (
            (terms.logsumexp, found.logsumexp),
            (terms.entropy, found.entropy),
            (terms.picked, picked),
        )
        return sum((factor * x for factor, x in pairs if factor), jnp.zeros_like(picked))

    results = (total(terms) if terms else found.argmax for terms in wanted)
    return [ending(x) for ending, x in zip(endings, results, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _losses(
    head: _Head, outside: str, sign: float, ending: _Ending, *given: jax.Array
) -> list[jax.Array]:
    hidden, weight, labels, options = head.arrays(given)
    labels, is_inside = _in_range(labels, head)
    with jax.default_matmul_precision(head.precision):
        losses = linear_cross_entropy(hidden, weight, labels, **options)
    return [ending(sign * head.weighted(_outside(losses, is_inside, outside), given))]


def _total(
    head: _Head,
    outside: str,
    sign: float,
    ending: _Ending,
    dtype: np.dtype,
    chain: Sequence[tuple[Node, Value]],
    may_repeat: bool,
    *given: jax.Array,
) -> list[jax.Array]:
    """Known weights let the op find the gradients along with the value, which saves a matmul."""
    hidden, weight, labels, options = head.arrays(given)

    def weighted_sum(losses: jax.Array) -> jax.Array:
        x = ending(sign * head.weighted(losses, given)).astype(dtype)
        factors = iter(given[head.count :])
        for node, own in chain:
            operands = [x if value is own else next(factors) for value in node.inputs]
            (x,) = _jaxpr.bind_equation(node.eqn, operands)
        return x

    clipped, is_inside = _in_range(labels, head)
    zeros = jnp.zeros_like(hidden.sum(-1) + clipped, accum_dtype(head.dtype))
    total, pullback = jax.vjp(weighted_sum, zeros)
    (weights,) = pullback(jnp.ones_like(total))
    if outside == "zero":
        weights = jnp.where(is_inside, weights, 0)
    options |= {"token_weights": weights, "reduction": "sum", "recompute": may_repeat or None}
    with jax.default_matmul_precision(head.precision):
        return [
            linear_cross_entropy(hidden, weight, labels if outside == "nan" else clipped, **options)
        ]
