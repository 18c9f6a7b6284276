"""Tests and combines the states of values. None means that the result has no state."""

import math
from dataclasses import replace
from typing import cast

import jax.numpy as jnp

from jaxkern._accelerate import axes
from jaxkern._accelerate.axes import Axis, Operand, leaves
from jaxkern._accelerate.graph import Node, Value
from jaxkern._accelerate.softmax.states import (
    Mask,
    Pick,
    Scale,
    Sink,
    State,
    Step,
    Terms,
    TracedScale,
)


def hides(fill: float, node: Node) -> bool:
    """Whether it is below every score that a softmax could tell from its neighbours."""
    limits = jnp.finfo(jnp.promote_types(node.output.dtype, "float32"))
    return fill <= max(-2 / float(limits.eps), float(jnp.finfo(node.output.dtype).min))


def is_raw(x: State) -> bool:
    return x.kind == "scores" and x.terms == Terms()


def is_maximum(x: State) -> bool:
    return x.kind == "row" and x.terms == x.terms.maxima


def is_plain(x: State) -> bool:
    return x.kind == "probabilities" and x.factor == 1 and not (x.kept or x.zeroed)


def agree(a: Axis, b: Axis) -> bool:
    """Whether these are the same classes, or the first are not known yet."""
    return bool(b) and (not a or set(leaves(a)) == set(leaves(b)))


def is_same(a: Mask, b: Mask) -> bool:
    layouts = (list(map(leaves, mask.condition.layout)) for mask in (a, b))
    return (
        a.condition.value is b.condition.value
        and a.shows == b.shows
        and next(layouts) == next(layouts)
    )


def then(x: State, step: Step) -> State | None:
    return replace(x, steps=(*x.steps, step)) if is_raw(x) else None


def one_of(node: Node, a: State | None, b: State | None) -> tuple[State | None, Value]:
    """The one input that has a state, if the node does not broadcast it, and the other input."""
    own, other = node.inputs if a else node.inputs[::-1]
    return (a or b) if own.shape == node.output.shape and not (a and b) else None, other


def moved(node: Node, x: State) -> State | None:
    layout = axes.after(node, x.layout)
    if layout is None:
        return None
    is_by_row = x.kind in ("row", "is_finite", "sum", "inverse_sum")
    has_fillers = any(factor.is_filler for factor in leaves(*layout))
    return replace(x, layout=layout) if is_by_row or not has_fillers else None


def without_sink(node: Node, x: State) -> State | None:
    sink = x.steps[-1] if x.steps else None
    is_weights = is_plain(x) or x.kind == "exponentials"
    if not (is_weights and isinstance(sink, Sink) and agree(x.classes, sink.new)):
        return None
    layout = tuple(sink.old if axis == sink.new else axis for axis in x.layout)
    is_rest = node.output.shape == tuple(map(axes.size_of, layout)) and layout != x.layout
    is_from_start = not any(node.params["start_indices"])
    return replace(x, layout=layout, classes=sink.old) if is_rest and is_from_start else None


def has_lost_sink(x: State) -> bool:
    sink = x.steps[-1] if x.steps else None
    return isinstance(sink, Sink) and bool(x.classes) and agree(x.classes, sink.old)


def reduced(node: Node, x: State) -> State | None:
    positions = node.params["axes"]
    classes = leaves(*(x.layout[i] for i in positions))
    layout = tuple(axis for i, axis in enumerate(x.layout) if i not in positions)
    return replace(x, layout=layout, classes=classes) if agree(x.classes, classes) else None


def fits(full: State, row: State) -> bool:
    """Whether `row` has a number for each of the rows of `full`, in the same place."""
    if full.steps != row.steps or not agree(full.classes, row.classes):
        return False
    for own, other in zip(full.layout, row.layout, strict=False):
        factors = leaves(other)
        if not all(x.is_filler for x in factors) and factors != leaves(own):
            return False
    return True


def product(full: State, other: State) -> State | None:
    if other.kind == "inverse_sum" and has_lost_sink(full):  # The sum still counts the sink.
        sink = cast(Sink, full.steps[-1])
        other = replace(other, classes=sink.old) if agree(other.classes, sink.new) else other
    if not fits(full, other if other.classes else replace(other, classes=full.classes)):
        return None
    if other.kind == "inverse_sum" and full.terms == other.terms:
        if full.kind == "exponentials":
            return replace(full, kind="probabilities", classes=other.classes)
        return replace(full, kind="attended") if full.kind == "unnormalized" else None
    if is_plain(full) and other.kind == "scores" and not other.terms.has_maxima:
        return replace(full, kind="weighted", terms=other.terms)
    return None


def scaled(x: State | None, other: Value, divides: bool) -> State | None:
    if not x:
        return None
    if other.number is not None and math.isfinite(other.number) and other.number:
        number = 1 / other.number if divides else other.number
        if x.kind == "probabilities":
            return replace(x, factor=x.factor * number)
        return then(x, Scale(number))
    operand = Operand(other, axes.of_operand(other, x.layout))
    if not (source := operand.source()).factors:
        return then(x, TracedScale(source.value, divides))
    choice = axes.as_choice(operand)
    if not divides and choice and choice.numbers[0] == 0:
        return dropped(x, choice.condition, choice.numbers[1])
    return None


def dropped(x: State, kept: Operand, factor: float) -> State | None:
    draw = kept.value.made_by("_bernoulli")
    if not draw or x.kind != "probabilities" or x.kept or not _has_one_use(kept.value):
        return None
    return replace(x, kept=kept, factor=x.factor * factor)


def _has_one_use(value: Value) -> bool:
    """Until it meets an array that it did not come from."""
    while node := value.only_user:
        if sum(x.number is None for x in node.inputs) > 1:
            return True
        value = node.output
    return False


def one_hot(x: State, other: Value) -> State | None:
    """The scores times a one-hot vector, which may have been multiplied by its row's share."""
    vector = Operand(other, axes.of_operand(other, x.layout))
    pairs: list[tuple[Operand, Operand | None]] = [(vector, None)]
    if scaling := (own := vector.origin()).value.made_by("mul"):
        a, b = map(own.input, scaling.inputs)
        pairs += [(a, b), (b, a)]
    for vector, shares in pairs:
        found = axes.as_one_hot(vector)
        if found and not x.terms.has_maxima and agree(x.classes, found[1]):
            pick = Pick(found[0], "zero", x.terms.logsumexp)
            result = replace(x, kind="one_hot", classes=found[1], pick=pick)
            return with_shares(result, shares) if shares else result
    return None


def with_shares(x: State, shares: Operand) -> State | None:
    if not x.pick or x.pick.shares or shares.varying() & set(leaves(x.classes)):
        return None
    return replace(x, pick=replace(x.pick, shares=shares.source()))


def picked(node: Node, x: State) -> State | None:
    """A one-hot product's sum over its classes, and perhaps over rows too."""
    positions, classes = node.params["axes"], set(leaves(x.classes))
    summed = set(leaves(*(x.layout[i] for i in positions)))
    if not x.pick or not classes <= summed:
        return None
    layout = tuple(axis for i, axis in enumerate(x.layout) if i not in positions)
    is_row = summed == classes and not x.pick.shares
    return replace(x, kind="row" if is_row else "total", layout=layout, terms=Terms(picked=1))
