"""Runs an equation again in its own context, perhaps with other programs nested in it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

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
        closed = body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())
        return lambda *arguments: tuple(evaluate(closed, *arguments))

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
