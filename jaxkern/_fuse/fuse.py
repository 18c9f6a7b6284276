"""`jk.fuse`."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkern._fuse import printing, program
from jaxkern._fuse.importer import Unfusable
from jaxkern._primitive import settings, static

# `jit` knows a function by its identity, so fusing one again must give it the same wrapper.
_FUSING = weakref.WeakKeyDictionary[Callable[..., Any], dict[bool, Callable[..., Any]]]()


def fuse(fn: Callable[..., Any], *, tune: bool = False) -> Callable[..., Any]:
    """Turns a plain JAX function of small arrays into one kernel.

    Under `vmap` each item runs on a thread, a warp or a block, with its state on the chip, and a
    `while_loop` ends for each item on its own. Each derivative, of any order, is one more such
    kernel. Where XLA would be faster, plain JAX runs; `explain` says which, and why. It also runs
    if a primitive cannot be fused, and a warning then names each, with its line.

    Args:
      fn: a function of pytrees. Leaves that are not arrays or numbers are static, as in Equinox's
        modules. It may close over arrays, and call libraries such as MJX, diffrax and lineax.
      tune: whether to time several layouts on a GPU, and remember the fastest.

    Raises:
      ValueError: in place of that warning, if the implementation is `"kernel"`.

    >>> def halvings(x):
    ...     return jax.lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))[1]
    >>> jax.vmap(jk.fuse(halvings))(jnp.array([1.0, 8.0, 1000.0])).tolist()
    [0, 3, 10]
    """
    if not callable(fn):
        raise TypeError(f"fuse: fn must be a function, got {type(fn).__name__}")
    if not isinstance(tune, bool):
        raise TypeError(f"fuse: tune must be True or False, got {tune!r}")
    if inspect.isfunction(fn):
        fusing = _FUSING.setdefault(fn, {}).setdefault(tune, _fusing(weakref.ref(fn), tune))
    else:
        fusing = _fusing(lambda: fn, tune)
    jitted = jax.jit(fusing, inline=True)

    @functools.wraps(fn)  # This keeps `fn` alive.
    def fused(*args: Any, **kwargs: Any) -> Any:
        return static.unwrapped(jitted(static.wrapped((args, kwargs), _is_data)))

    return fused


def _is_data(leaf: Any) -> bool:
    """A Python bool is a switch, such as a module's `inference`."""
    is_array = isinstance(leaf, np.number | np.bool_) or hasattr(leaf, "shape")
    return is_array or (isinstance(leaf, int | float | complex) and not isinstance(leaf, bool))


def _fusing(get_function: Callable[[], Any], tune: bool) -> Callable[..., Any]:
    named = getattr(get_function(), "func", get_function())
    name = getattr(named, "__name__", "function")

    def plain(arguments: Any) -> Any:
        args, kwargs = static.unwrapped(arguments)
        results = get_function()(*args, **kwargs)
        return static.wrapped(results, lambda x: _is_data(x) or isinstance(x, bool))

    def fused(arguments: Any) -> Any:
        if settings.choice.value == "reference" and not settings.explaining.value:
            return plain(arguments)
        try:
            return _run(name, plain, arguments, tune)
        except Unfusable as refusal:
            if settings.choice.value == "kernel":
                raise
            program.warn_of(refusal)
            return plain(arguments)

    fused.__name__ = name
    return fused


def _run(name: str, plain: Callable[[Any], Any], arguments: Any, tune: bool) -> Any:
    try:
        return program.Traced.of(name, plain, arguments, tune=tune)(arguments)
    except Unfusable:
        with program.in_plain_jax():
            closed, types = jax.make_jaxpr(plain, return_shape=True)(arguments)
        if not printing.has_prints(closed):
            raise
    leaves = jax.tree.leaves(arguments)
    silent = functools.partial(printing.with_records, closed)
    results, records = program.Traced.of(name, silent, *leaves, tune=tune)(*leaves)
    printing.replay(closed, records)
    return jax.tree.unflatten(jax.tree.structure(types), results)
