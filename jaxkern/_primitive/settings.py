"""Settings that apply to the calls traced in a context."""

import contextlib
import os
from collections.abc import Iterator

import jax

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


@contextlib.contextmanager
def _using(value: str) -> Iterator[None]:
    with choice(value):
        yield
