"""RMS norms and layer norms over the last axis, found from their square root."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxkern._accelerate import axes
from jaxkern._accelerate.findings import Context, Miss, Rewrite
from jaxkern._accelerate.graph import Node, Value
from jaxkern._ops.norm.fused import add_rms_norm
from jaxkern._ops.norm.norm import layer_norm, rms_norm
from jaxkern._primitive import settings

_MIN_ELEMENTS = 2**21  # XLA fuses a smaller norm with its neighbours, which saves more.
_MAX_STEPS = 8  # From a norm's root to its result.


def _statistic(root: Node) -> tuple[Value, bool, float] | None:
    """The array that this square root measures, whether it is centred, and the norm's eps."""
    variance, eps = _plus_number(_bare(root.inputs[0]))
    found = _variance_of(variance) if 0 <= eps < math.inf else None
    is_known = found and all(isinstance(size, int) for size in found[0].shape)
    return (*found, eps) if found and is_known else None


def rms_norm_of(result: Value) -> tuple[Value, axes.Operand, float] | None:
    """The input, the weight and the eps, if this value is an RMS norm that has a weight."""
    nodes = [result.node]
    for _ in range(_MAX_STEPS):
        for node in filter(None, nodes):
            found = _statistic(node) if node.name in ("sqrt", "rsqrt") else None
            ending = _ending(node, *found[:2]) if found and not found[1] else None
            if found and ending and ending[0] is result and "weight" in ending[1]:
                return found[0], ending[1]["weight"].source(), found[2]
        nodes = [
            x.node
            for node in nodes
            if node and node.name != "add"
            for x in node.inputs
            if x.only_user
        ]
    return None


def match(node: Node, context: Context) -> Iterator[Rewrite | Miss]:
    if not (found := _statistic(node)):
        return
    x, is_centred, eps = found
    if not context.rewrites_all and math.prod(x.shape) < _MIN_ELEMENTS:
        return
    if not (ending := _ending(node, x, is_centred)):
        yield Miss("norm", node, "the root does not go on to scale only the array that it measures")
        return
    result, parameters = ending
    moves = [axes.Move.between(y.layout, y.layout[-1:]) for y in parameters.values()]
    spec = _Norm(
        is_centred,
        eps,
        jnp.promote_types(x.dtype, result.dtype),
        tuple(parameters),
        tuple(moves),
        context.platform,
    )
    others = [operand.value for operand in parameters.values()]
    run = functools.partial(_normalize, spec)
    if not is_centred and spec.dtype == x.dtype and (terms := _sandwiched_terms(x)):
        yield Rewrite("norm", "add_rms_norm", node, [*terms, *others], [result, x], run)
    else:
        yield Rewrite(
            "norm", "layer_norm" if is_centred else "rms_norm", node, [x, *others], [result], run
        )


def _sandwiched_terms(x: Value) -> list[Value] | None:
    """The terms of a sum between two norms, as in Gemma. XLA would give it a kernel of its own."""
    terms = node.inputs if (node := x.made_by("add")) else []
    are_alike = all(y.shape == x.shape for y in terms)
    return terms if are_alike and any(map(rms_norm_of, terms)) else None


@dataclasses.dataclass(frozen=True)
class _Norm:
    is_centred: bool
    eps: float
    dtype: jnp.dtype
    names: tuple[str, ...]
    moves: tuple[axes.Move, ...]
    platform: str


@functools.partial(jax.jit, static_argnums=0)
def _normalize(norm: _Norm, *arrays: jax.Array) -> list[jax.Array]:
    """The arrays are x or its two terms, and then the parameters."""
    terms, others = arrays[: len(arrays) - len(norm.names)], arrays[len(arrays) - len(norm.names) :]
    parameters = {
        name: move(y) for name, move, y in zip(norm.names, norm.moves, others, strict=True)
    }
    function = layer_norm if norm.is_centred else rms_norm
    # Alone, a norm that fits in L2 is faster in XLA. In a model the kernel is as fast, and saves
    # only its input for the gradient.
    prefers_kernel = norm.platform == "cuda" and settings.choice.value == "auto"
    with settings.implementation("kernel" if prefers_kernel else settings.choice.value):
        if len(terms) == 2:
            return list(add_rms_norm(terms[0], terms[1], eps=norm.eps, **parameters))
        return [function(terms[0].astype(norm.dtype), eps=norm.eps, **parameters)]


def _keeps_rows(node: Node) -> bool:
    """Whether it only converts a float, or adds, removes or broadcasts the last axis."""
    if node.name in ("convert_element_type", "pvary"):
        return node.inputs[0].is_float and node.output.is_float
    if node.name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return False
    old, new = node.inputs[0].shape, node.output.shape
    if node.name == "broadcast_in_dim":
        is_in_order = tuple(node.params["broadcast_dimensions"]) == tuple(range(len(old)))
        return is_in_order and (new[:-1] == old or (*new[:-1], 1) == old)
    is_plain = node.name == "squeeze" or node.params["dimensions"] is None
    return is_plain and (new == (*old, 1) or old == (*new, 1))


def _bare(value: Value) -> Value:
    """Before the nodes that keep rows, and the selections whose condition is known."""
    while node := value.node:
        if node.name == "select_n" and (which := node.inputs[0].number) is not None:
            value = node.inputs[1 + int(which)]
        elif _keeps_rows(node):
            value = node.inputs[0]
        else:
            break
    return value


def _widened_from(value: Value) -> Value:
    """Before the steps that change no element. Flax's RMS norm subtracts a mean of 0."""
    while node := value.node:
        subtracts_0 = node.name == "sub" and node.inputs[1].number == 0
        if not (axes.widens(node) or (subtracts_0 and node.inputs[0].shape == value.shape)):
            break
        value = node.inputs[0]
    return value


def _plus_number(value: Value) -> tuple[Value, float]:
    if node := value.made_by("add"):
        for term, other in node.inputs, node.inputs[::-1]:
            if other.number is not None:
                return _bare(term), other.number
    return value, 0


def _mean_of(value: Value) -> Value | None:
    if not (node := _bare(value).made_by("div", "mul")):
        return None
    total, factor = node.inputs if node.inputs[0].number is None else node.inputs[::-1]
    if factor.number is None or (node.name == "div" and factor is node.inputs[0]):
        return None
    if not (reduction := _bare(total).made_by("reduce_sum")):
        return None
    shape = reduction.inputs[0].shape
    expected = shape[-1] if node.name == "div" else 1 / shape[-1]
    is_mean = factor.number == float(jnp.dtype(factor.dtype).type(expected))
    is_last = tuple(reduction.params["axes"]) == (len(shape) - 1,)
    # A mean that has lost its last axis must not be broadcast along another.
    is_aligned = value.shape in (shape[:-1], (*shape[:-1], 1), shape)
    return _widened_from(reduction.inputs[0]) if is_mean and is_last and is_aligned else None


def _square_of(value: Value | None) -> Value | None:
    if not value or not (node := value.made_by("square", "integer_pow", "pow", "mul")):
        return None
    first, last = (_widened_from(node.inputs[i]) for i in (0, -1))
    is_square = {
        "square": True,
        "integer_pow": node.params.get("y") == 2,
        "pow": last.number == 2,
        "mul": first is last,
    }
    return first if is_square[node.name] else None


def _centred_from(value: Value) -> Value | None:
    """x, if the value is x less its mean."""
    if not (node := value.made_by("sub")):
        return None
    x = _widened_from(node.inputs[0])
    return x if _mean_of(node.inputs[1]) is x else None


def _variance_of(value: Value) -> tuple[Value, bool] | None:
    """The array whose mean square this is, and whether its mean was subtracted first."""
    if (floor := value.made_by("max")) and 0 in (numbers := [x.number for x in floor.inputs]):
        value = _bare(floor.inputs[1 - numbers.index(0)])
    if x := _square_of(_mean_of(value)):
        source = _centred_from(x)
        return (source, True) if source else (x, False) if x.is_float else None
    if (node := value.made_by("sub")) and (x := _square_of(_mean_of(node.inputs[0]))):
        mean = _square_of(_bare(node.inputs[1]))
        return (x, True) if mean and _mean_of(mean) is x else None
    return None


def _ending(root: Node, x: Value, is_centred: bool) -> tuple[Value, dict[str, axes.Operand]] | None:
    """Follows the root through its products. Gives the norm's result, and its weight and bias."""
    value, is_inverse, has_x = root.output, root.name == "rsqrt", False
    parameters: dict[str, axes.Operand] = {}
    ending = None
    while node := value.only_user:
        other = node.other_input(value) if len(node.inputs) == 2 else None
        divides = node.name == "div" and node.inputs[1] is value and not is_inverse
        scales = divides or (node.name == "mul" and is_inverse)
        is_full = len(node.output.shape) == len(x.shape)
        if _keeps_rows(node) and (not has_x or node.output.shape == x.shape):
            pass
        elif other is None or other is value:
            break
        elif divides and other.number == 1:
            is_inverse = True
        elif scales and not has_x and _is_normalized(other, x, is_centred):
            has_x = is_inverse = True
        elif scales and not (has_x or parameters) and (weight := _weight_on(other, x, is_centred)):
            parameters["weight"] = weight
            has_x = is_inverse = True
        elif is_full and (name := _parameter_name(node, scales, has_x, is_centred, parameters)):
            if not (operand := _by_column(other, x)):
                break
            parameters[name], is_inverse = operand, True
        else:
            break
        value = node.output
        if has_x and value.shape == x.shape:
            ending = value, dict(parameters)
    if is_centred and is_inverse and not has_x:
        return _expanded_ending(value, x, parameters)
    return ending


def _expanded_ending(
    scale: Value, x: Value, parameters: dict[str, axes.Operand]
) -> tuple[Value, dict[str, axes.Operand]] | None:
    """For `x * scale + (-mean * scale + bias)`, as Keras writes it."""
    products = {
        _widened_from(node.other_input(scale)): node.output
        for node in scale.users
        if node.name == "mul"
    }
    if len(products) != 2 or not (scaled := products.pop(x, None)):
        return None
    ((factor, shift),) = products.items()
    if not (negation := factor.made_by("neg")) or _mean_of(negation.inputs[0]) is not x:
        return None
    while len(factor.shape) == len(x.shape) and (node := shift.only_user) and node.name == "add":
        other = node.other_input(shift)
        if other is scaled:
            return node.output, parameters
        if "bias" in parameters or not (bias := _by_column(other, x)):
            return None
        parameters, shift = parameters | {"bias": bias}, node.output
    return None


def _by_column(value: Value, x: Value) -> axes.Operand | None:
    """If it has one float for each column of `x`."""
    layout = axes.fresh(x.shape)
    operand = axes.Operand(value, axes.of_operand(value, layout))
    is_aligned = value.is_float and len(value.shape) == len(x.shape)
    return operand if is_aligned and operand.varying() == set(layout[-1]) else None


def _weight_on(value: Value, x: Value, is_centred: bool) -> axes.Operand | None:
    """The weight, if it has been applied before the root is."""
    if node := value.made_by("mul"):
        for own, weight in node.inputs, node.inputs[::-1]:
            if _is_normalized(own, x, is_centred):
                return _by_column(weight, x)
    return None


def _is_normalized(value: Value, x: Value, is_centred: bool) -> bool:
    value = _widened_from(value)
    return (_centred_from(value) if is_centred else value) is x


def _parameter_name(
    node: Node, scales: bool, has_x: bool, is_centred: bool, found: dict[str, axes.Operand]
) -> str | None:
    if scales and not found:
        return "weight"
    return "bias" if node.name == "add" and has_x and is_centred and "bias" not in found else None
