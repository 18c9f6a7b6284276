"""Says what each jaxkern call in a function runs."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import subjaxprs
from jax.interpreters import partial_eval

from jaxkern import _native
from jaxkern._primitive import rules, setting

_PASSES = {"fwd": "value", "jvp": "tangent", "vjp": "gradient"}


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Lists each jaxkern call in `fn(*args, **kwargs)`: the kernel that runs, or why none does.

    `fn` is traced and not run, so arguments may be `jax.ShapeDtypeStruct`s. The platform is that
    of the first array among them, or else JAX's default.

    >>> with jk.implementation("reference"):
    ...     print(jk.explain(jk.rms_norm, jnp.ones((8, 64))))
    rms_norm value float32[8,64]: plain JAX, because the implementation is 'reference'
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = {i: x for i, x in enumerate(leaves) if hasattr(x, "shape")}

    def call_with(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    with setting.explaining(True):
        jaxpr = jax.make_jaxpr(call_with)(traced).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    lines = collections.Counter(_describe(live, _native.platform_of(leaves)))
    text = "\n".join(line if n == 1 else f"{line} ({n} calls)" for line, n in lines.items())
    return text or "no jaxkern calls"


def _describe(jaxpr: Any, platform: str) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if eqn.primitive not in rules.PRIMITIVES.values():
            continue
        call, avals = eqn.params["call"], [operand.aval for operand in eqn.invars]
        obstacle = call.obstacle(platform)
        if obstacle and call.needs_kernel:
            outcome = f"raises, because {obstacle}"
        elif obstacle:
            outcome = f"plain JAX, because {obstacle}"
        elif any(aval.size == 0 for aval in avals):
            outcome = "plain JAX, because an operand is empty"
        else:
            outcome = f"{call.target} on {platform}"
        shape = ",".join(map(str, avals[0].shape))
        yield f"{call.op.name} {_PASSES[call.kind]} {avals[0].dtype}[{shape}]: {outcome}"
    for inner in subjaxprs(jaxpr):
        yield from _describe(inner, platform)
