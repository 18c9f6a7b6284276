"""Runs an equation again in its own context, perhaps with other programs nested in it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxkern._jaxpr.evaluating import bind_equation

# Runs a nested program on its operands.
Evaluate = Callable[..., Sequence[jax.Array]]

_BODIES = {"scan": "jaxpr", "jit": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_CHECKPOINTS = "checkpoint", "remat2"


def is_loop(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("scan", "while")


def is_checkpoint(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CHECKPOINTS


def has_body(eqn: JaxprEqn) -> bool:
    """Whether `with_bodies` can enter it. A custom derivative is left as it is."""
    if is_checkpoint(eqn):
        return not eqn.params["differentiated"]
    return eqn.primitive.name in (*_BODIES, "shard_map")


def with_bodies(eqn: JaxprEqn, operands: Sequence[Any], evaluate: Evaluate) -> Sequence[jax.Array]:
    """Binds an equation, with `evaluate(body, *arguments)` in place of each of its bodies."""
    params = eqn.params

    def function(body: Any) -> Callable[..., Sequence[jax.Array]]:
        return lambda *arguments: tuple(evaluate(_closed(body), *arguments))

    if is_checkpoint(eqn):
        options = {name: params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(function(params["jaxpr"]), **options)(*operands)
    if eqn.primitive.name == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        axes: Any = params.get("newly_manual_axes", params.get("manual_axes"))
        return jax.shard_map(function(params["jaxpr"]), axis_names=axes, **options)(*operands)

    def traced(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(traced, body))
        return jax.make_jaxpr(function(body))(*body.in_avals)

    name = _BODIES[eqn.primitive.name]
    return bind_equation(eqn.replace(params={**params, name: traced(params[name])}), operands)


def _closed(body: Any) -> ClosedJaxpr:
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and carries. Where JAX keeps them varies, so ranks decide."""
    step = eqn.params["jaxpr"]
    pairs = zip([*eqn.invars, *eqn.outvars], step.in_avals + step.out_avals, strict=True)
    is_whole = [getattr(x.aval, "ndim", 0) == getattr(aval, "ndim", 0) for x, aval in pairs]
    carries = sum(is_whole[len(eqn.invars) :])
    return sum(is_whole[: len(eqn.invars)]) - carries, carries


def bodies_reading(eqn: JaxprEqn, operand: int) -> list[tuple[ClosedJaxpr, int]]:
    """Each body that gets an operand, and its position there, if `with_pytrees` can pass it."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        constants, carries = scan_counts(eqn)
        return [] if constants <= operand < constants + carries else [(params["jaxpr"], operand)]
    if name == "while":
        position = operand - params["cond_nconsts"]
        return [(params["body_jaxpr"], position)] * (0 <= position < params["body_nconsts"])
    if name == "cond":
        return [(branch, operand - 1) for branch in params["branches"] if operand]
    return [(_closed(params["jaxpr"]), operand)] if is_checkpoint(eqn) and has_body(eqn) else []


def with_pytrees(eqn: JaxprEqn, operands: Sequence[Any], evaluate: Evaluate) -> Sequence[jax.Array]:
    """`with_bodies`, where the operands that `bodies_reading` lists may be pytrees."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        first, carries = scan_counts(eqn)

        def step(carry: Any, series: Any) -> Any:
            results = evaluate(params["jaxpr"], *operands[:first], *carry, *series)
            return list(results[:carries]), list(results[carries:])

        initial, series = list(operands[first : first + carries]), operands[first + carries :]
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        return jax.tree.leaves(lax.scan(step, initial, series, **options))
    if name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: jaxpr_as_fun(params["cond_jaxpr"])(*operands[:first], *carry)[0],
            lambda carry: list(evaluate(params["body_jaxpr"], *operands[first:second], *carry)),
            list(operands[second:]),
        )
    if name == "cond":
        branches = [functools.partial(evaluate, branch) for branch in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    whole = eqn.replace(params={**params, "prevent_cse": bool(np.any(params["prevent_cse"]))})
    return with_bodies(whole, operands, evaluate)


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether it is a `jax.jit` that says nothing about shardings, layouts or the compiler."""
    if eqn.primitive.name != "jit" or eqn.params.get("compiler_options_kvs"):
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    layouts = *eqn.params["in_layouts"], *eqn.params["out_layouts"]
    return not (any(isinstance(x, jax.sharding.Sharding) for x in shardings) or any(layouts))


def in_place_of(*nesting: JaxprEqn) -> AbstractContextManager[None]:
    """What is traced inside gets the last equation's line, and all of their named scopes."""
    stacks = (eqn.source_info.name_stack for eqn in nesting)
    names = functools.reduce(lambda a, b: a + b, stacks, source_info_util.current_name_stack())
    return source_info_util.user_context(nesting[-1].source_info.traceback, name_stack=names)


def line_of(eqn: JaxprEqn) -> str:
    """Such as `model.py:12:4 (attend)`, or nothing if no frame is outside JAX."""
    return source_info_util.summarize(eqn.source_info)


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether it is part of a gradient that JAX derived."""
    return "transpose(" in str(eqn.source_info.name_stack)
