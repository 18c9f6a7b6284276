"""`jk.fuse`. A derivative of a fused function is JAX's derivative of its jaxpr, fused in turn."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jaxkern._fuse.code import is_key
from jaxkern._fuse.thread import Thread
from jaxkern._jit import cache, launch
from jaxkern._jit.compiler import Unsupported
from jaxkern._primitive import (
    Arrays,
    Implementation,
    Op,
    Problem,
    Rejection,
    Rule,
    Split,
    apply,
    compat,
    reference,
    settings,
    slower,
    unsupported,
)
from jaxkern._primitive.closure import TracedFunction
from jaxkern._primitive.signature import signature_for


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
        if settings.choice.value == "reference" and not settings.explaining.value:
            return fn(*args, **kwargs)
        return _call(name, lambda args, kwargs: fn(*args, **kwargs), args, kwargs)

    return jax.jit(fused, inline=True)


def _call(name: str, fn: Callable[..., Any], *args: Any, is_derivative: bool = False) -> Any:
    with settings.choice("reference"), settings.explaining(False):  # Ops inside become plain JAX.
        closed, consts = TracedFunction.of(fn, *_unplaced(args) if is_derivative else args)
    closed = closed.for_lowering()
    leaves, tree = jax.tree.flatten(([jnp.asarray(x) for x in consts], args))
    dtypes = [jax.typeof(x).dtype for x in leaves]
    out_dtypes = [var.aval.dtype for var in closed.jaxpr.outvars]  # type: ignore[attr-defined]
    if not out_dtypes:
        return jax.tree.unflatten(closed.out_tree, [])

    def on_words(*words: Any) -> list[Any]:
        consts, args = jax.tree.unflatten(tree, map(_from_words, words, dtypes))
        return [_to_words(x) for x in jax.tree.leaves(closed(consts, *args))]

    operands = [_to_words(jnp.asarray(x)) for x in leaves] or [jnp.zeros((), bool)]
    jaxpr = jax.make_jaxpr(on_words)(*_unplaced(operands))
    thread = Thread.of(name, jaxpr)
    signature, sizes = signature_for(jaxpr.in_avals, jaxpr.out_avals)
    kernel = _kernel(thread, _has(jaxpr.jaxpr, "while") or name.endswith("_vjp"))
    derivative = _fused_derivative(thread.name)
    op = Op(
        name=name,
        signature=signature,
        definition=lambda **inputs: _recomputing(jaxpr)(*inputs.values()),
        implementations={"fwd": [kernel], "jvp": [derivative], "vjp": [derivative]},
        higher_order=[derivative],
        derived_sizes=lambda _: sizes,
        target_name="fuse",
        digest=cache.digest(thread.text, thread.tables),
    )
    found = apply(op, {f"x{i}": x for i, x in enumerate(operands)})
    results = map(_from_words, found, out_dtypes)
    are_weak = [var.aval.weak_type for var in closed.jaxpr.outvars]  # type: ignore[attr-defined]
    return jax.tree.unflatten(closed.out_tree, map(compat.with_weak_type, results, are_weak))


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


def _kernel(thread: Thread, wins_on_a_cpu: bool) -> Implementation:
    """XLA's batched while_loop, and its gradient of a scan, are what it beats on a CPU."""
    emulator_check = settings.emulator_check.value

    def check(problem: Problem) -> Rejection | None:
        try:
            launch.compiler_for(problem.platform)
        except Unsupported as reason:
            return unsupported(str(reason))
        is_many = math.prod(problem.batch_shape) >= _VECTORISED_ITEMS
        if problem.platform == "cpu" and is_many and not wins_on_a_cpu:
            return slower("on a CPU, XLA runs many items at once in vectors")
        return None

    def run(problem: Problem, split: Split, *operands: jax.Array) -> list[jax.Array]:
        return thread.run(problem.platform, emulator_check, *operands)

    return Implementation(run, check, accepts_empty=True)


def _fused_derivative(name: str) -> Rule:
    def run(problem: Problem, inputs: Arrays, tangents: Arrays) -> Arrays:
        derivative = functools.partial(reference.differentiate_definition, problem.call)
        return _call(
            f"{name}_{problem.call.kind}", derivative, inputs, tangents, is_derivative=True
        )

    return Rule(run, name="fusing JAX's derivative")
