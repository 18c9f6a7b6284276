"""The three primitives that all ops share, and their transformation rules.

    value     inputs                       -> outputs, residuals
    tangent   inputs, residuals, d_inputs  -> d_outputs
    gradient  inputs, residuals, d_outputs -> d_inputs

The JVP of `value` binds `tangent`, and `tangent` and `gradient` are each other's transposes. So
`grad` compiles to one value call and one gradient call. Ops differ only in the parameter `call`,
so declaring one adds nothing to JAX's global tables.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _jaxpr
from jaxkern._primitive import compat, per_shard, rehearsal, selection, settings, sharding
from jaxkern._primitive.compat import ShapedArray, Zero
from jaxkern._primitive.op import PASS_NAMES, Call, Implementation, Problem, Result

Tangent = Any  # An array, or a symbolic `Zero`.


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return _PRIMITIVES[call.kind].bind(*operands, call=call, hint=compat.devices_hint())


def call_of(eqn: _jaxpr.JaxprEqn) -> Call | None:
    """The call that an equation makes, or None if it is not one of these primitives."""
    return eqn.params["call"] if eqn.primitive in _PRIMITIVES.values() else None


def calls_in(jaxpr: _jaxpr.Jaxpr) -> Iterator[tuple[Call, list[ShapedArray]]]:
    """Each call, with the types of its operands."""
    for eqn in _jaxpr.equations(jaxpr):
        if call := call_of(eqn):
            yield call, _jaxpr.equation_types(eqn)[0]


def _abstract_eval(*avals: ShapedArray, call: Call, hint: object) -> list[ShapedArray]:
    rehearsal.note(call, avals)
    shapes = call.result_shapes(avals)
    shardings = sharding.result_shardings(call, avals)
    return [
        compat.result_aval(avals[0], shape, result.dtype, result_sharding)
        for result, shape, result_sharding in zip(call.results, shapes, shardings, strict=True)
    ]


def _batching_rule(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, hint: object
) -> tuple[list[jax.Array], list[int]]:
    """Adds a batch axis. It has size 1 in operands that are not mapped, so nothing is copied."""
    batched = [
        lax.expand_dims(x, [0]) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return bind(call, *batched), [0] * len(call.results)


def _value_jvp_rule(
    inputs: Sequence[jax.Array], tangents: Sequence[Tangent], *, call: Call, hint: object
) -> tuple[list[jax.Array], list[Tangent]]:
    """Binds the value with its residuals, and then the tangent pass."""
    signature = call.op.signature
    outputs = call.results[: len(signature.outputs)]
    extra_residuals = tuple(
        Result(slot, slot.resolve_dtype(inputs[0].dtype))
        for slot in signature.residuals
        if slot not in signature.outputs
    )
    saving_call = dataclasses.replace(call, results=outputs + extra_residuals)
    results = [
        call.op.named(x) if result.slot in signature.residuals else x
        for result, x in zip(saving_call.results, bind(saving_call, *inputs), strict=True)
    ]
    by_slot = {result.slot: x for result, x in zip(saving_call.results, results, strict=True)}
    residuals = [by_slot[slot] for slot in signature.residuals]

    nonzero_tangents = {
        slot.derivative: tangent
        for slot, tangent in zip(call.inputs, tangents, strict=True)
        if not compat.is_zero(tangent)
    }
    inexact = [
        i
        for i, output in enumerate(outputs)
        if output.slot.is_differentiable and jnp.issubdtype(output.dtype, jnp.inexact)
    ]
    # Higher orders do not read the residuals, so their tangents stay zero.
    d_results: list[Tangent] = [compat.zero_tangent(x) for x in results]
    if nonzero_tangents and inexact:
        tangent_call = dataclasses.replace(
            call,
            kind="jvp",
            residuals=signature.residuals,
            tangents=tuple(nonzero_tangents),
            results=tuple(
                dataclasses.replace(outputs[i], slot=outputs[i].slot.derivative) for i in inexact
            ),
        )
        d_outputs = bind(tangent_call, *inputs, *residuals, *nonzero_tangents.values())
        for i, d_output in zip(inexact, d_outputs, strict=True):
            d_results[i] = d_output
    return results[: len(call.results)], d_results[: len(call.results)]


@settings.with_standard_promotion
def _derivative_jvp_rule(
    operands: Sequence[jax.Array], tangents: Sequence[Tangent], *, call: Call, hint: object
) -> tuple[list[jax.Array], list[Tangent]]:
    """d(J(x) v) = J(x) dv + dJ(x) v. The kernel gives the first term, the definition the second."""
    results = bind(call, *operands)
    num_fixed = len(call.inputs) + len(call.residuals)
    terms = []

    d_tangents = {
        slot: tangent
        for slot, tangent in zip(call.tangents, tangents[num_fixed:], strict=True)
        if not compat.is_zero(tangent)
    }
    if d_tangents:
        linear_call = dataclasses.replace(call, tangents=tuple(d_tangents))
        terms.append(bind(linear_call, *operands[:num_fixed], *d_tangents.values()))

    d_inputs = {i: t for i, t in enumerate(tangents[: len(call.inputs)]) if not compat.is_zero(t)}
    if d_inputs:
        problem = Problem(call, [jax.typeof(x) for x in operands], compat.platform_of())
        rule = selection.select_higher_order(problem)
        derivative = functools.partial(rule.run, problem) if rule else None

        def results_at(point: dict[int, jax.Array]) -> list[jax.Array]:
            replaced = [jnp.asarray(point.get(i, x)) for i, x in enumerate(operands)]
            return sharding.run_in_plain_jax(call, replaced, derivative)

        point = {i: operands[i] for i in d_inputs}
        terms.append(jax.jvp(results_at, (point,), (d_inputs,))[1])

    d_results: list[Tangent] = []
    for i, result in enumerate(results):
        parts = [sharding.conform(term[i], jax.typeof(result)) for term in terms]
        d_results.append(sum(parts[1:], parts[0]) if parts else compat.zero_tangent(result))
    return results, d_results


def _transpose_rule(
    cotangents: Sequence[jax.Array | Zero], *operands: Any, call: Call, hint: object
) -> list[jax.Array | None]:
    """Swaps tangents and results. What one pass broadcasts, its transpose sums."""
    nonzero_cotangents = {
        result.slot: cotangent
        for result, cotangent in zip(call.results, cotangents, strict=True)
        if not compat.is_zero(cotangent)
    }
    if not nonzero_cotangents:
        return [None] * len(operands)
    if any(map(compat.is_linear, operands[: len(call.inputs)])):
        return _transpose_in_inputs(cotangents, operands, call)
    num_fixed = len(call.inputs) + len(call.residuals)
    avals = [compat.aval_of(x) for x in operands]
    rehearsal.forget(call, avals)
    batch = call.batch_shape(avals)
    linear = [i for i in range(num_fixed, len(operands)) if compat.is_linear(operands[i])]

    def result_for(i: int) -> Result:
        own_batch = call.operands[i].batch_shape(avals[i])
        summed = tuple(axis for axis in range(-len(batch), 0) if own_batch[axis] != batch[axis])
        return Result(call.operands[i], avals[i].dtype, summed)

    transposed = dataclasses.replace(
        call,
        kind="vjp" if call.kind == "jvp" else "jvp",
        tangents=tuple(nonzero_cotangents),
        results=tuple(map(result_for, linear)),
    )
    # Some of the known operands may be literals.
    known = [jnp.asarray(x) for x in (*operands[:num_fixed], *nonzero_cotangents.values())]
    results = bind(transposed, *_broadcast_to_batch(transposed, batch, known))
    by_position = dict(zip(linear, results, strict=True))
    return [
        sharding.conform(by_position[i], aval) if i in by_position else None
        for i, aval in enumerate(avals)
    ]


@settings.with_standard_promotion
def _transpose_in_inputs(
    cotangents: Sequence[jax.Array | Zero], operands: Sequence[Any], call: Call
) -> list[jax.Array | None]:
    """For a call that is linear in some of the op's own inputs, as in a matrix-free solver.

    Its transpose is then its gradient at any point, such as zero.
    """
    linear = {i: x for i, x in enumerate(operands) if compat.is_linear(x)}
    zeros = {i: compat.zeros_of(compat.aval_of(x)) for i, x in linear.items()}
    names = {call.inputs[i].name for i in linear if i < len(call.inputs)}
    is_declared = any(names <= group for group in call.op.linear_inputs(dict(call.options)))
    nonzero = {i: x for i, x in enumerate(cotangents) if not compat.is_zero(x)}
    if not is_declared and call.op.definition is None:
        raise NotImplementedError(f"{call.op.name} needs a linear reference= to be transposed")

    def results_at(point: dict[int, jax.Array]) -> dict[int, jax.Array]:
        replaced = [jnp.asarray(point.get(i, x)) for i, x in enumerate(operands)]
        results = (
            bind(call, *replaced) if is_declared else sharding.run_in_plain_jax(call, replaced)
        )
        return {i: results[i] for i in nonzero}

    # JAX's own transpose refuses a definition that is not linear.
    pullback = (
        jax.vjp(results_at, zeros)[1] if is_declared else jax.linear_transpose(results_at, zeros)
    )
    (gradients,) = pullback(nonzero)
    return [gradients.get(i) for i in range(len(operands))]


def _broadcast_to_batch(
    call: Call, batch: tuple[int, ...], operands: list[jax.Array]
) -> list[jax.Array]:
    """The operands, with the last one broadcast along any batch axis that none of them has."""
    present = call.batch_shape(operands)
    missing = [size if size != own else 1 for size, own in zip(batch, present, strict=True)]
    *others, last = operands
    core_rank = len(call.operands[-1].core)
    shape = jnp.broadcast_shapes(last.shape, (*missing, *[1] * core_rank))
    return operands if shape == last.shape else [*others, jnp.broadcast_to(last, shape)]


def _lowering_rule(
    target: compat.Target,
    in_avals: Sequence[ShapedArray],
    out_avals: Sequence[ShapedArray],
    *,
    call: Call,
    hint: object,
) -> Callable[..., list[jax.Array]]:
    rehearsal.forget(call, in_avals)
    problem = Problem(call, in_avals, *target)
    if 0 in problem.batch_shape:  # Each result is empty, or a sum of nothing.
        return lambda *operands: [jnp.zeros(aval.shape, aval.dtype) for aval in out_avals]
    selected = selection.select(problem)
    selected.raise_if_error(call)
    chosen = selected.implementation

    @settings.with_standard_promotion
    def lowered(*operands: jax.Array) -> list[jax.Array]:
        if isinstance(chosen, Implementation):
            results = per_shard.run_partitioned(problem, chosen, operands)
        else:
            derivative = functools.partial(chosen.run, problem) if chosen else None
            results = sharding.run_in_plain_jax(call, operands, derivative)
        return [sharding.conform(x, aval) for x, aval in zip(results, out_avals, strict=True)]

    return lowered


def _eager_rule(*operands: jax.Array, call: Call, hint: object) -> list[jax.Array]:
    """`jax_debug_nans` reruns a program eagerly, and would name only the shared primitive."""
    with jax.debug_nans(False), jax.debug_infs(False):
        results = compat.compile_and_run(_PRIMITIVES[call.kind], *operands, call=call, hint=hint)
    for kind, is_invalid in ("nan", jnp.isnan), ("inf", jnp.isinf):
        if compat.config_value(f"jax_debug_{kind}s") and any(is_invalid(x).any() for x in results):
            where = f"jaxkern's {call.op.name} {PASS_NAMES[call.kind]}"
            raise FloatingPointError(f"invalid value ({kind}) encountered in {where}")
    return results


_PRIMITIVES = {
    kind: compat.define_primitive(
        f"jaxkern_{kind}",
        eager=_eager_rule,
        abstract_eval=_abstract_eval,
        batch=_batching_rule,
        jvp=_value_jvp_rule if kind == "fwd" else _derivative_jvp_rule,
        transpose=_transpose_rule,
        lower=_lowering_rule,
    )
    for kind in PASS_NAMES
}
