"""The three primitives that every op shares, and their transformation rules.

    value     inputs                   -> outputs, saved
    tangent   inputs, saved, d_inputs  -> d_outputs
    gradient  inputs, saved, d_outputs -> d_inputs

The JVP of `value` binds `tangent`, and `tangent` and `gradient` are each other's transposes. So
`grad` compiles to one value and one gradient call. What differs between ops is in the parameter
`call`, so declaring an op adds nothing to JAX's global tables.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, subjaxprs
from jax.interpreters import ad, batching, mlir, xla

from jaxkern._native import platform_of
from jaxkern._primitive import plain, sharding
from jaxkern._primitive.closure import invariant_type
from jaxkern._primitive.op import Call, Result, Split

PASSES = {"fwd": "value", "jvp": "tangent", "vjp": "gradient"}
PRIMITIVES = {kind: Primitive(f"jaxkern_{kind}") for kind in PASSES}


def bind(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return PRIMITIVES[call.kind].bind(*operands, call=call, hint=sharding.devices_hint())


def calls_in(jaxpr: Any) -> Iterator[tuple[Call, list[Any]]]:
    """Each call, with its operands' types."""
    for eqn in jaxpr.eqns:
        if eqn.primitive in PRIMITIVES.values():
            yield eqn.params["call"], [operand.aval for operand in eqn.invars]
    for inner in subjaxprs(jaxpr):
        yield from calls_in(inner)


def _abstract_eval(*avals: Any, call: Call, hint: Any) -> list[Any]:
    # Updating an operand's type keeps the mesh, and the manual axes that it varies over.
    first = avals[0]
    shardings = sharding.result_shardings(call, avals)
    return [
        first.update(shape=shape, dtype=result.dtype, weak_type=False, sharding=placed)
        for result, shape, placed in zip(
            call.results, call.result_shapes(avals), shardings, strict=True
        )
    ]


def _batching_rule(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, hint: Any
) -> tuple[list[jax.Array], list[int | None]]:
    """One more batch axis, of size 1 in the operands that are not mapped: nothing is copied."""
    if all(dim is None for dim in dims):
        return bind(call, *operands), [None] * len(call.results)
    operands = [
        lax.expand_dims(x, [0]) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return bind(call, *operands), [0] * len(call.results)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def _zero_like(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _value_jvp_rule(
    inputs: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, hint: Any
) -> tuple[list[jax.Array], list[Any]]:
    signature = call.op.signature
    outputs = call.results[: len(signature.outputs)]
    extra = [slot for slot in signature.saved if slot not in signature.outputs]
    saving = outputs + tuple(Result(slot, slot.resolve_dtype(inputs[0].dtype)) for slot in extra)
    results = bind(dataclasses.replace(call, results=saving), *inputs)
    by_slot = {result.slot: x for result, x in zip(saving, results, strict=True)}
    saved = [by_slot[slot] for slot in signature.saved]

    moving = {
        s.derivative: t for s, t in zip(call.inputs, tangents, strict=True) if not _is_zero(t)
    }
    inexact = [i for i, r in enumerate(outputs) if jnp.issubdtype(r.dtype, jnp.inexact)]
    # Higher orders ignore what was saved, so its tangent is zero.
    d_results: list[Any] = [_zero_like(x) for x in results]
    if moving and inexact:
        tangent_call = dataclasses.replace(
            call,
            kind="jvp",
            saved=signature.saved,
            directions=tuple(moving),
            results=tuple(Result(outputs[i].slot.derivative, outputs[i].dtype) for i in inexact),
        )
        d_outputs = bind(tangent_call, *inputs, *saved, *moving.values())
        for i, d_output in zip(inexact, d_outputs, strict=True):
            d_results[i] = d_output
    return results[: len(call.results)], d_results[: len(call.results)]


def _linear_jvp_rule(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, hint: Any
) -> tuple[list[jax.Array], list[Any]]:
    """d(J(x) v) = J(x) dv + dJ(x) v. The kernel gives the first term, the definition the second."""
    results = bind(call, *operands)
    fixed = len(call.inputs) + len(call.saved)
    terms = []

    moving = {
        slot: tangent
        for slot, tangent in zip(call.directions, tangents[fixed:], strict=True)
        if not _is_zero(tangent)
    }
    if moving:
        linear = dataclasses.replace(call, directions=tuple(moving))
        terms.append(bind(linear, *operands[:fixed], *moving.values()))

    d_inputs = {i: t for i, t in enumerate(tangents[: len(call.inputs)]) if not _is_zero(t)}
    if d_inputs:
        avals = [jax.typeof(x) for x in operands]
        rule = None if call.declined else call.op.kernels.higher_rule(call, platform_of(), avals)

        def at(point: dict[int, jax.Array]) -> list[jax.Array]:
            moved = [jnp.asarray(point.get(i, x)) for i, x in enumerate(operands)]
            return sharding.in_plain_jax(call, moved, rule)

        terms.append(jax.jvp(at, ({i: operands[i] for i in d_inputs},), (d_inputs,))[1])

    d_results: list[Any] = []
    for i, result in enumerate(results):
        parts = [sharding.conform(term[i], jax.typeof(result)) for term in terms]
        d_results.append(sum(parts[1:], parts[0]) if parts else _zero_like(result))
    return results, d_results


def _transpose_rule(
    cotangents: Sequence[Any], *operands: Any, call: Call, hint: Any
) -> list[jax.Array | None]:
    """Swaps directions and results. What was broadcast one way is summed the other."""
    fixed = len(call.inputs) + len(call.saved)
    seeds = {r.slot: c for r, c in zip(call.results, cotangents, strict=True) if not _is_zero(c)}
    if not seeds:
        return [None] * len(operands)
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in operands]
    batch = call.batch_shape(avals)
    unknown = [i for i in range(fixed, len(operands)) if ad.is_undefined_primal(operands[i])]

    def result_for(i: int) -> Result:
        own = call.operands[i].batch_shape(avals[i])
        summed = tuple(axis for axis in range(-len(batch), 0) if own[axis] != batch[axis])
        return Result(call.operands[i], avals[i].dtype, summed)

    transposed = dataclasses.replace(
        call,
        kind="vjp" if call.kind == "jvp" else "jvp",
        directions=tuple(seeds),
        results=tuple(map(result_for, unknown)),
    )
    known = list(map(jnp.asarray, [*operands[:fixed], *seeds.values()]))  # Some may be literals.
    known = _spanning(transposed, batch, known)
    found = dict(zip(unknown, bind(transposed, *known), strict=True))
    return [sharding.conform(found[i], a) if i in found else None for i, a in enumerate(avals)]


def _spanning(call: Call, batch: tuple[int, ...], operands: list[jax.Array]) -> list[jax.Array]:
    """The operands, with the last repeated along any batch axis that none of them has."""
    lacking = [
        size if size != has else 1
        for size, has in zip(batch, call.batch_shape(operands), strict=True)
    ]
    last, core = operands[-1], len(call.operands[-1].core)
    shape = jnp.broadcast_shapes(last.shape, (*lacking, *[1] * core))
    return operands if shape == last.shape else [*operands[:-1], jnp.broadcast_to(last, shape)]


def _lowering_rule(ctx: Any, *values: Any, call: Call, hint: Any, platform: str) -> Any:
    rule = call.rule(platform)
    obstacle = None if rule else call.obstacle(platform, ctx.avals_in)
    if obstacle and call.needs_kernel:
        raise call.refusal(obstacle)
    kernels = call.op.kernels
    run = None if rule or obstacle else kernels.runner(call, platform, ctx.avals_in)

    def on_device(split: Split, *operands: jax.Array) -> Sequence[jax.Array]:
        if run and (kernels.takes_empty_operands or all(x.size for x in operands)):
            return run(split, *operands)
        return plain.run(call, *operands)

    def lowered(*operands: jax.Array) -> list[jax.Array]:
        if run:
            results = sharding.partitioned(call, on_device, operands)
        else:
            results = sharding.in_plain_jax(call, operands, rule)
        return list(map(sharding.conform, results, ctx.avals_out))

    # What varies over manual axes matters only to derivatives, and not all that runs tracks it.
    ctx = ctx.replace(avals_in=list(map(invariant_type, ctx.avals_in)))
    return mlir.lower_fun(lowered, multiple_results=True)(ctx, *values)


def _eager_rule(*operands: jax.Array, call: Call, hint: Any) -> list[jax.Array]:
    """`jax_debug_nans` runs a program again this way, and would name only the shared primitive."""
    with jax.debug_nans(False), jax.debug_infs(False):
        results = xla.apply_primitive(PRIMITIVES[call.kind], *operands, call=call, hint=hint)
    for flaw, has_it in ("nan", jnp.isnan), ("inf", jnp.isinf):
        if getattr(jax.config, f"jax_debug_{flaw}s") and any(has_it(x).any() for x in results):
            where = f"jaxkern's {call.op.name} {PASSES[call.kind]}"
            raise FloatingPointError(f"invalid value ({flaw}) encountered in {where}")
    return results


for _kind, _primitive in PRIMITIVES.items():
    _primitive.multiple_results = True
    _primitive.def_impl(_eager_rule)
    _primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[_primitive] = _batching_rule
    ad.primitive_jvps[_primitive] = _value_jvp_rule if _kind == "fwd" else _linear_jvp_rule
    if _kind != "fwd":
        ad.primitive_transposes[_primitive] = _transpose_rule
    mlir.register_lowering(_primitive, partial(_lowering_rule, platform="other"))
    for _platform in ("cpu", "cuda"):
        mlir.register_lowering(_primitive, partial(_lowering_rule, platform=_platform), _platform)
