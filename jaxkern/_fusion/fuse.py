"""`jk.fuse`. A derivative of a fused function is JAX's derivative of its jaxpr, fused in turn."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jaxkern._authoring import cache, launch
from jaxkern._authoring.compiler import Unsupported
from jaxkern._fusion.code import is_key
from jaxkern._fusion.thread import Thread
from jaxkern._primitive import Op, apply, plain, setting
from jaxkern._primitive.closure import Closed
from jaxkern._primitive.op import Call, Kernels, OnDevice, Rule
from jaxkern._primitive.signature import for_arrays


def fuse(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turns a plain JAX function of small arrays into one kernel.

    Under `vmap` each item is a thread with its state in registers, and a `while_loop` ends for each
    item on its own. Each derivative, of any order, is one more such kernel.

    Args:
      fn: a function of pytrees of arrays, as for `jax.jit`. It may close over arrays. A loop may
        carry 256 numbers. Larger arrays may be tables to index, or series over a scan's steps.

    Raises:
      ValueError: when it is traced, naming the primitive and the line that a thread cannot run.

    >>> def halvings(x):
    ...     return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]
    >>> jax.vmap(jk.fuse(halvings))(jnp.array([1.0, 8.0, 1000.0])).tolist()
    [0, 3, 10]
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, got {type(fn).__name__}")
    name = getattr(getattr(fn, "func", fn), "__name__", "function")

    @functools.wraps(fn)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if setting.chosen.value == "reference" and not setting.explaining.value:
            return fn(*args, **kwargs)
        return _call(name, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)

    return jax.jit(fused, inline=True)


def _call(name: str, fn: Callable[..., Any], *args: Any, is_derivative: bool = False) -> Any:
    with setting.chosen("reference"), setting.explaining(False):  # Ops inside become plain JAX.
        closed, consts = Closed.of(fn, *_unplaced(args) if is_derivative else args)
    closed = closed.invariant()
    leaves, tree = jax.tree.flatten(([jnp.asarray(x) for x in consts], args))
    dtypes = [jax.typeof(x).dtype for x in leaves]
    out_dtypes = [var.aval.dtype for var in closed.jaxpr.outvars]
    if not out_dtypes:
        return jax.tree.unflatten(closed.out_tree, [])

    def on_words(*words: Any) -> list[Any]:
        consts, args = jax.tree.unflatten(tree, map(_from_words, words, dtypes))
        return [_to_words(x) for x in jax.tree.leaves(closed(consts, *args))]

    operands = [_to_words(jnp.asarray(x)) for x in leaves] or [jnp.zeros((), bool)]
    jaxpr = jax.make_jaxpr(on_words)(*_unplaced(operands))
    thread = Thread.of(name, jaxpr)
    signature, sizes = for_arrays(jaxpr.in_avals, jaxpr.out_avals)
    op = Op(
        name,
        signature,
        lambda **inputs: _recomputing(jaxpr)(*inputs.values()),
        _Fused(thread, _has(jaxpr.jaxpr, "while") or name.endswith("_vjp"), setting.checking.value),
        derived_sizes=lambda _: sizes,
        family="fuse",
        source_digest=cache.digest(thread.text, thread.tables),
    )
    found = apply(op, {f"x{i}": x for i, x in enumerate(operands)})
    return jax.tree.unflatten(closed.out_tree, map(_from_words, found, out_dtypes))


def _unplaced(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _to_words(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x


def _from_words(x: Any, dtype: Any) -> Any:
    if not is_key(dtype):
        return x
    if str(dtype) != "key<fry>":
        raise ValueError(f"fuse: only Threefry keys are translated, not {dtype}")
    return jax.random.wrap_key_data(x, impl="threefry2x32")


def _recomputing(closed: Any) -> Callable[..., Any]:
    """The jaxpr as a function whose gradient saves only each scan's carries."""

    def retraced(inner: Any, wrap: Any = lambda f: f) -> Any:
        return jax.make_jaxpr(wrap(_recomputing(inner)))(*inner.in_avals)

    def rewritten(eqn: Any) -> Any:
        changed = {}
        if eqn.primitive.name == "scan":
            changed["jaxpr"] = retraced(
                eqn.params["jaxpr"], functools.partial(jax.checkpoint, prevent_cse=False)
            )
        elif eqn.primitive.name == "jit" and _has(eqn.params["jaxpr"].jaxpr, "scan"):
            changed["jaxpr"] = retraced(eqn.params["jaxpr"])
        elif eqn.primitive.name == "cond":
            changed["branches"] = tuple(map(retraced, eqn.params["branches"]))
        return eqn.replace(params=eqn.params | changed)

    jaxpr = closed.jaxpr.replace(eqns=list(map(rewritten, closed.jaxpr.eqns)))
    return lambda *args: jax.core.eval_jaxpr(jaxpr, closed.consts, *args)


def _has(jaxpr: Any, primitive: str) -> bool:
    own = any(eqn.primitive.name == primitive for eqn in jaxpr.eqns)
    return own or any(_has(inner, primitive) for inner in subjaxprs(jaxpr))


_VECTORISED_ITEMS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class _Fused(Kernels):
    thread: Thread
    wins_on_a_cpu: bool  # XLA's batched while_loop and its gradient of a scan are slow there.
    check: str

    takes_empty_operands = True

    def obstacle(self, call: Call, platform: str, avals: Sequence[Any]) -> str | None:
        try:
            launch.compiler_for(platform)
        except Unsupported as reason:
            return str(reason)
        is_many = math.prod(call.batch_shape(avals)) >= _VECTORISED_ITEMS
        if platform == "cpu" and is_many and not (self.wins_on_a_cpu or call.needs_kernel):
            return "on a CPU, XLA runs many items at once in vectors"
        return None

    def runner(self, call: Call, platform: str, avals: Sequence[Any]) -> OnDevice:
        return lambda split, *operands: self.thread.run(platform, self.check, *operands)

    def rule(self, call: Call, platform: str) -> Rule:
        name, derivative = f"{self.thread.name}_{call.kind}", plain.from_definition(call).apply
        return Rule(
            "fusing JAX's derivative",
            functools.partial(_call, name, derivative, is_derivative=True),
        )

    def higher_rule(self, call: Call, platform: str, avals: Sequence[Any]) -> Rule:
        return self.rule(call, platform)
