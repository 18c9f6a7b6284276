"""Traces a function, and runs it with jaxkern's ops in place of the code that they match."""

import functools
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

import jax

from jaxkern import _jaxpr
from jaxkern._accelerate import nnx_graphs
from jaxkern._accelerate.findings import Context
from jaxkern._accelerate.rewriting import Rewriter
from jaxkern._accelerate.tracing import Arrays, trace
from jaxkern._ops.experts.fp8_rounding import FP8
from jaxkern._primitive import arguments, compat, settings
from jaxkern._primitive.explain import remark

_P = ParamSpec("_P")
_T = TypeVar("_T")

_KINDS = "attention", "loss", "norm", "linear", "activation", "experts", "scan", "sampling"


def accelerate(
    fn: Callable[_P, _T], *, precision: str | None = None, skip: Collection[str] = ()
) -> Callable[_P, _T]:
    """`fn`, with jaxkern's ops in place of the attention, losses, norms and experts in its code.

    The result gives what `fn` gives, up to rounding, under every transform. Dropout may draw
    another mask. Wrap the function that is differentiated, and not its gradient. `explain` lists
    what was rewritten, and what was left alone.

    Args:
      fn: any function that `jax.jit` could trace. The leaves of its arguments that are not arrays
        are static. Flax's NNX modules are updated as by `nnx.jit`. It sees a `Quantized` as an
        array, and its matmuls read that as it is stored.
      precision: with "fp8", large layers run as `linear(..., precision="fp8")`, which changes their
        results by a few percent. Routers, attention's scores and the output head are left alone.
      skip: the rewrites to leave out, of "attention", "loss", "norm", "linear", "activation",
        "experts", "scan" and "sampling".

    >>> def attend(q, k, v):
    ...     return jax.nn.softmax(q @ k.mT) @ v
    >>> x = jnp.ones((4, 2048, 64), jnp.bfloat16)
    >>> "becomes dot_product_attention" in jk.explain(jk.accelerate(attend), x, x, x)
    True
    """
    if not callable(fn):
        raise TypeError(f"accelerate: fn must be a function, got {type(fn).__name__}")
    if isinstance(skip, str):
        raise TypeError(f"accelerate: skip must be a collection of names, such as [{skip!r}]")
    for name in skip:
        arguments.one_of("accelerate", "a name in skip", name, *_KINDS)
    if precision is not None:
        arguments.one_of("accelerate", "precision", precision, FP8)
    skipped = frozenset(skip)

    def rewritten(inputs: Arrays) -> tuple[Arrays, Arrays]:
        closed, types = trace(fn, inputs, skipped)
        rewriter = Rewriter(skipped)
        context = Context(
            compat.platform_of(), settings.choice.value == "kernel", is_fp8=bool(precision)
        )
        results = rewriter.run(context, closed, *inputs.arrays)
        if settings.explaining.value and results:
            for line in _report(rewriter, closed):
                results[0] = remark(f"accelerate: {line}", results[0])
        return jax.tree.unflatten(jax.tree.structure(types), results)

    rewritten.__name__ = getattr(fn, "__name__", "accelerated")
    compiled = jax.jit(rewritten)

    @functools.wraps(fn, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        nodes, inputs = nnx_graphs.split((args, kwargs))
        result, changes = compiled(Arrays.of(inputs))
        nnx_graphs.update(nodes, changes.whole())
        return result.whole()

    return accelerated


def _report(rewriter: Rewriter, closed: _jaxpr.ClosedJaxpr) -> list[str]:
    lines = [line + f" ({n} times)" * (n > 1) for line, n in rewriter.report.items()]
    if any(map(_jaxpr.is_transposed, _jaxpr.equations(_jaxpr.open_jaxpr(closed)))):
        lines.append(
            "this function takes a derivative, which hides its patterns. Wrap the loss instead, as"
            " in jax.grad(jk.accelerate(loss))"
        )
    return lines or ["no pattern was found"]
