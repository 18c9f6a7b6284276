"""Settings that apply to the calls traced in a context."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CHOICES = ("auto", "kernel", "reference")


def _checked(choice: str, source: str) -> str:
    if choice not in _CHOICES:
        raise ValueError(f"{source} must be 'auto', 'kernel' or 'reference', got {choice!r}")
    return choice


# User contexts are local to a thread, and part of jit's cache key.
choice = jax.make_user_context(
    _checked(os.environ.get("JAXKERN_IMPLEMENTATION") or "auto", "JAXKERN_IMPLEMENTATION")
)
explaining = jax.make_user_context(False)
# If "forward" or "reversed", the emulator guards its buffers and runs threads in that order.
emulator_check = jax.make_user_context("")


def implementation(choice: str) -> contextlib.AbstractContextManager[None]:
    """Chooses what runs the jaxkern calls that are traced in this context, on this thread.

    Args:
      choice: `"auto"` takes the fastest path on the platform. `"kernel"` takes the op's own
        path, or raises with the reason. `"reference"` is plain JAX with no custom call.
        The default is `JAXKERN_IMPLEMENTATION` as it was at import, or else `"auto"`.

    >>> with jk.implementation("reference"):
    ...     "jaxkern_" in jax.jit(jk.rms_norm).lower(jnp.ones(4)).as_text()
    False
    """
    return _using(_checked(choice, "implementation"))


def with_standard_promotion(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Exempts jaxkern's own code from JAX's strict promotion checks, which are for the user's."""

    @functools.wraps(function)
    def exempt(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return exempt


@contextlib.contextmanager
def _using(value: str) -> Iterator[None]:
    with choice(value):
        yield
