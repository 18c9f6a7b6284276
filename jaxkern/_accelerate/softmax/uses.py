"""Follows a matmul's result forward, through a softmax, to the values that an op could give.

Every use of every value on the way must have a rule here. So if the search succeeds, nothing else
needs the scores, and replacing its results removes them.
"""

import heapq
import math
from dataclasses import replace

from jax import lax

from jaxkern._accelerate import axes
from jaxkern._accelerate.axes import Operand, leaves
from jaxkern._accelerate.graph import ANNOTATIONS, MOVES, Node, Value
from jaxkern._accelerate.products import Product
from jaxkern._accelerate.softmax import algebra
from jaxkern._accelerate.softmax.states import (
    Bias,
    Mask,
    Pick,
    Sink,
    Slice,
    State,
    Tanh,
    Terms,
    Unknown,
)

_MAX_STEPS = 8
_COPIES = "convert_element_type", "pvary", *ANNOTATIONS
_OUTSIDE = {
    lax.GatherScatterMode.FILL_OR_DROP: "nan",
    lax.GatherScatterMode.CLIP: "clip",
    lax.GatherScatterMode.PROMISE_IN_BOUNDS: "clip",
}


class Uses:
    """What becomes of one product.

    Attributes:
      results: the values that other code reads.
      obstacle: the first reason that the scores are needed for something else, if there is one.
      softmax: the exponentials that were summed, if any were.
      has_values: whether they met a second matmul.
    """

    def __init__(self, product: Product) -> None:
        self.results: dict[Value, State] = {}
        self.obstacle: str | None = None
        self.softmax: State | None = None
        self.has_values = False
        self._states: dict[Value, State] = {}
        self._slices: dict[tuple[object, ...], Slice] = {}
        self._pending: list[tuple[int, Node]] = []
        self._seen: set[Node] = set()
        self._record(product.node.output, State("scores", product.layout))
        while self._pending:
            self._visit(heapq.heappop(self._pending)[1])

    def _record(self, value: Value, state: State) -> None:
        self._states[value] = state
        if value.is_result or state.is_final:
            self._leave(value, "the function returns")
        if not state.is_final:
            for node in set(value.users) - self._seen:
                self._seen.add(node)
                heapq.heappush(self._pending, (node.position, node))

    def _leave(self, value: Value, user: str) -> None:
        if (state := self._states[value]).is_result:
            self.results[value] = state
        else:
            needed = "probabilities" if state.kind == "probabilities" else "scores or their sums"
            self.obstacle = self.obstacle or f"{user} the {needed}"

    def _visit(self, node: Node) -> None:
        states = [self._states.get(value) for value in node.inputs]
        known = [state for state in states if state]
        rule = getattr(self, f"_after_{node.name}", None)
        # Under `stop_gradient`, the scores may only give their maximum.
        is_blocked = any(x.is_constant and x.kind != "row" for x in known) and node.name not in (
            *("reduce_max", "argmax", "stop_gradient", *MOVES, *_COPIES),
        )
        found = None
        if node.name in MOVES:
            found = algebra.moved(node, known[0])
        elif node.name in _COPIES:
            found = known[0] if node.output.is_float and node.inputs[0].is_float else None
        elif rule and not is_blocked:
            found = rule(node, *states)
        if found and len(found.steps) <= _MAX_STEPS:
            self._record(node.output, found)
            return
        for value in filter(self._states.__contains__, node.inputs):
            self._leave(value, f"{node.name} at {node.line} needs")
        first = known[0]
        is_elementwise = (
            node.outputs and node.output.shape == node.inputs[states.index(first)].shape
        )
        is_followed = is_elementwise and len(known) == 1 and node.name != "dot_general"
        found = algebra.then(first, Unknown(node.name)) if is_followed else None
        if found and len(found.steps) <= _MAX_STEPS:
            self._record(node.output, found)

    # Each rule gives the state of a node's result from those of its inputs, or None.

    def _after_stop_gradient(self, node: Node, x: State) -> State | None:
        if x.kind == "row":
            constant = Terms(constant_maximum=x.terms.maximum + x.terms.constant_maximum)
            return replace(x, terms=constant) if x.terms == x.terms.maxima else None
        return replace(x, is_constant=True) if x.kind in ("scores", "probabilities") else None

    def _after_tanh(self, node: Node, x: State) -> State | None:
        return algebra.then(x, Tanh())

    def _after_neg(self, node: Node, x: State) -> State | None:
        return replace(x, terms=Terms().plus(x.terms, -1)) if x.kind == "row" else None

    def _after_abs(self, node: Node, x: State) -> State | None:
        return x if x.kind == "sum" else None

    def _after_exp(self, node: Node, x: State) -> State | None:
        if x.kind != "scores":
            return None
        is_normalized = x.terms == Terms(logsumexp=-1)
        return replace(x, kind="probabilities" if is_normalized else "exponentials")

    def _after_log(self, node: Node, x: State) -> State | None:
        if x.kind == "sum":
            return replace(x, kind="row", terms=x.terms.plus(Terms(logsumexp=1)))
        return replace(x, kind="scores", terms=Terms(logsumexp=-1)) if algebra.is_plain(x) else None

    def _after_is_finite(self, node: Node, x: State) -> State | None:
        return replace(x, kind="is_finite") if algebra.is_maximum(x) else None

    def _after_max(self, node: Node, a: State | None, b: State | None) -> State | None:
        x, other = algebra.one_of(node, a, b)
        return x if x and algebra.is_maximum(x) and other.number == -math.inf else None

    def _after_reduce_max(self, node: Node, x: State) -> State | None:
        if x.kind != "scores" or x.terms != x.terms.maxima or not (row := algebra.reduced(node, x)):
            return None
        row = replace(row, kind="row", terms=x.terms.plus(Terms(maximum=1)), is_constant=False)
        return self._after_stop_gradient(node, row) if x.is_constant else row

    def _after_argmax(self, node: Node, x: State) -> State | None:
        row = algebra.reduced(node, x) if x.kind == "scores" or algebra.is_plain(x) else None
        return row and replace(row, kind="argmax")

    def _after_reduce_sum(self, node: Node, x: State) -> State | None:
        if x.kind == "one_hot":
            return algebra.picked(node, x)
        if x.kind not in ("exponentials", "weighted") or not (row := algebra.reduced(node, x)):
            return None
        if x.kind == "exponentials":
            self.softmax = replace(x, classes=row.classes)
            is_whole = not (x.kept or x.factor != 1 or algebra.has_lost_sink(x))
            return replace(row, kind="sum") if is_whole else None
        return replace(row, kind="row", terms=x.terms.plus(Terms(logsumexp=1, entropy=-1)))

    def _after_concatenate(self, node: Node, x: State | None, *rest: State | None) -> State | None:
        at, extra = node.params["dimension"], node.inputs[-1]
        if not x or rest != (None,) or extra.shape[at] != 1:
            return None
        (new,) = axes.fresh([node.output.shape[at]])
        sink = Sink(Operand(extra, axes.of_operand(extra, x.layout)), x.layout[at], new)
        return algebra.then(replace(x, layout=(*x.layout[:at], new, *x.layout[at + 1 :])), sink)

    def _after_slice(self, node: Node, x: State) -> State | None:
        if any(stride != 1 for stride in node.params["strides"] or ()):
            return None
        if not algebra.is_raw(x):
            return algebra.without_sink(node, x)
        layout = list(x.layout)
        ranges = zip(node.params["start_indices"], node.params["limit_indices"], strict=True)
        for i, (start, stop) in enumerate(ranges):
            if stop - start == axes.size_of(factors := leaves(layout[i])):
                continue
            if len(factors) != 1 or start == stop:
                return None
            new = Slice(factors[0], axes.fresh([stop - start])[0], start, stop)
            step = self._slices.setdefault((factors[0], start, stop), new)
            layout[i], x = step.new, replace(x, steps=(*x.steps, step))
        return replace(x, layout=tuple(layout))

    def _after_add(
        self, node: Node, a: State | None, b: State | None, sign: float = 1
    ) -> State | None:
        if a and b:
            full, row = (a, b) if b.kind == "row" or sign < 0 else (b, a)
            if (
                full.kind not in ("scores", "row")
                or row.kind != "row"
                or not algebra.fits(full, row)
            ):
                return None
            if (full.pick and row.pick and full.pick != row.pick) or (
                full.kind == "scores" and (row.pick or row.terms.entropy)
            ):
                return None
            terms = full.terms.plus(row.terms, sign)
            return replace(full, terms=terms, classes=row.classes, pick=full.pick or row.pick)
        x, other = algebra.one_of(node, a, b)
        if not x or sign < 0:
            return None
        term = Operand(other, axes.of_operand(other, x.layout))
        choice = axes.as_choice(term)
        if choice and max(choice.numbers) == 0 and algebra.hides(min(choice.numbers), node):
            shows = choice.numbers[1] == 0
            return algebra.then(
                x, Mask(choice.condition, shows, min(choice.numbers), is_added=True)
            )
        return algebra.then(x, Bias(term))

    def _after_sub(self, node: Node, a: State | None, b: State | None) -> State | None:
        return self._after_add(node, a, b, -1)

    def _after_mul(self, node: Node, a: State | None, b: State | None) -> State | None:
        if a and b:
            return algebra.product(a, b) or algebra.product(b, a)
        x, other = algebra.one_of(node, a, b)
        if x and x.kind == "scores" and (pick := algebra.one_hot(x, other)):
            return pick
        if x and x.kind == "one_hot":
            return algebra.with_shares(x, Operand(other, axes.of_operand(other, x.layout)))
        return algebra.scaled(x, other, divides=False)

    def _after_div(self, node: Node, a: State | None, b: State | None) -> State | None:
        if not b:
            return algebra.scaled(*algebra.one_of(node, a, b), divides=True)
        inverse = replace(b, kind="inverse_sum") if b.kind == "sum" else None
        if not a:
            return (
                inverse
                if node.inputs[0].number == 1 and node.output.shape == node.inputs[1].shape
                else None
            )
        return inverse and algebra.product(a, inverse)

    def _after_select_n(
        self, node: Node, which: State | None, *cases: State | None
    ) -> State | None:
        if len(cases) != 2 or node.inputs[0].dtype != bool:
            return None
        x, fill = cases[0] or cases[1], node.inputs[1 if cases[1] else 2].number
        if not x or fill is None or all(cases):
            return None
        if which:  # `logsumexp` replaces a maximum that is not finite.
            is_maximum = cases[1] and which.kind == "is_finite" and algebra.is_maximum(x)
            return x if is_maximum and math.isfinite(fill) else None
        condition = Operand(node.inputs[0], axes.of_operand(node.inputs[0], x.layout)).source()
        mask = Mask(condition, bool(cases[1]), fill)
        if x.kind == "scores":
            return algebra.then(x, mask) if algebra.hides(fill, node) else None
        if fill != 0 or x.kind not in ("exponentials", "probabilities"):
            return None
        same = [step for step in x.steps if isinstance(step, Mask) and algebra.is_same(step, mask)]
        if same and (x.kind == "probabilities" or same[0].fill == -math.inf):
            return replace(x, zeroed=x.zeroed | {same[0]}) if x.kind == "probabilities" else x
        return algebra.dropped(x, condition, 1) if mask.shows else None

    def _after_gather(self, node: Node, x: State | None, indices: State | None) -> State | None:
        if not x or indices:
            return None
        operand, labels = node.inputs
        numbers, sizes = node.params["dimension_numbers"], tuple(node.params["slice_sizes"])
        if x.kind == "row":  # It may only drop an axis of size 1.
            is_whole = (
                sizes == operand.shape and labels.number == 0 and not numbers.operand_batching_dims
            )
            is_same_size = math.prod(node.output.shape) == math.prod(sizes)
            layout = (
                axes.reshaped(x.layout, node.output.shape) if is_whole and is_same_size else None
            )
            return None if layout is None else replace(x, layout=layout)
        outside, fill = _OUTSIDE.get(node.params["mode"]), node.params["fill_value"]
        if x.kind != "scores" or not outside or (outside == "nan" and not math.isnan(fill)):
            return None
        if set(sizes) != {1} or len(numbers.start_index_map) != 1:
            return None
        # Each row must be picked from once, so every other axis is a batch axis or has size 1.
        batch = dict(
            zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
        )
        by_label = tuple(x.layout[batch[i]] if i in batch else () for i in range(len(labels.shape)))
        classes = leaves(x.layout[numbers.start_index_map[0]])
        counts = (
            axes.size_of(leaves(*by_label)),
            math.prod(labels.shape),
            math.prod(operand.shape) // axes.size_of(classes),
        )
        if len(set(counts)) > 1 or not algebra.agree(x.classes, classes):
            return None
        layout = axes.reshaped(by_label, node.output.shape)
        pick = Pick(Operand(labels, by_label), outside, x.terms.logsumexp)
        terms = replace(x.terms.maxima, picked=1)
        return (
            None
            if layout is None
            else replace(x, kind="row", layout=layout, terms=terms, classes=classes, pick=pick)
        )

    def _after_dot_general(self, node: Node, a: State | None, b: State | None) -> State | None:
        x = a or b
        if not x or (a and b) or x.kind not in ("probabilities", "exponentials"):
            return None
        self.has_values = True
        product = Product.of(node, x.layout, side=0 if a else 1)
        if not algebra.agree(x.classes, product.inner):
            return None
        values = product.operands[1 if a else 0]
        result = replace(x, layout=product.layout, classes=product.inner, values=values)
        return replace(result, kind="attended" if x.kind == "probabilities" else "unnormalized")
