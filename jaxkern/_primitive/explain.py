"""Says what each jaxkern call in a function runs."""

import collections
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import subjaxprs
from jax.interpreters import partial_eval

from jaxkern import _native
from jaxkern._primitive import plain, rules, setting
from jaxkern._primitive.op import Call

_NOTE = "jaxkern: "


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
        lines = collections.Counter(describe(call_with, [traced], _native.platform_of(leaves)))
    text = "\n".join(line if n == 1 else f"{line} ({n} calls)" for line, n in lines.items())
    return text or "no jaxkern calls"


def describe(fn: Callable[..., Any], args: Sequence[Any], platform: str) -> Iterator[str]:
    """A line for each call that `fn(*args)` needs. Like lowering, it raises if one has no rule."""
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    yield from _notes_in(jaxpr)
    for call, avals in rules.calls_in(live):
        rule = call.rule(platform)
        outcome = f"by {rule.name}" if rule else _outcome(call, platform, avals)
        shape = ",".join(map(str, avals[0].shape))
        yield f"{call.op.name} {rules.PASSES[call.kind]} {avals[0].dtype}[{shape}]: {outcome}"
        if rule:
            types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
            inner = describe(partial(plain.evaluate, call, rule=rule), types, platform)
            yield from (f"  {line}" for line in inner)


def note(op: str, operand: Any, path: str, results: Any) -> Any:
    """`results`, marked for `explain` by an op that is plain JAX throughout."""
    if not setting.explaining.value:
        return results
    line = f"{op} value {operand.dtype}[{','.join(map(str, operand.shape))}]: {path}"
    return jax.tree.map(lambda x: checkpoint_name(x, _NOTE + line), results)


def _notes_in(jaxpr: Any) -> Iterator[str]:
    names = (eqn.params["name"] for eqn in jaxpr.eqns if eqn.primitive.name == "name")
    yield from dict.fromkeys(name.removeprefix(_NOTE) for name in names if name.startswith(_NOTE))
    for inner in subjaxprs(jaxpr):
        yield from _notes_in(inner)


def _outcome(call: Call, platform: str, avals: Sequence[Any]) -> str:
    if obstacle := call.obstacle(platform, avals):
        return f"{'raises' if call.needs_kernel else 'plain JAX'}, because {obstacle}"
    if not call.op.kernels.takes_empty_operands and any(aval.size == 0 for aval in avals):
        return "plain JAX, because an operand is empty"
    return call.op.kernels.path(call, platform, avals)
