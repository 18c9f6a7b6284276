"""The implementation of `jaxkern.testing.check`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._jaxpr import open_jaxpr
from jaxkern._jit.compiler import CompileError
from jaxkern._measure import jitted
from jaxkern._primitive import Problem, rules, selection, settings
from jaxkern._primitive.compat import platform_of
from jaxkern.testing._compare import assert_close, in_float64, tolerance_for
from jaxkern.testing._transforms import TRANSFORMS, is_inexact

_IN_BOTH_ORDERS = ("eager", "jit", "jvp", "grad")  # Between them they run every kernel.
_USERS_TARGETS = ("kernel", "function", "elementwise")


def check(
    op: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any],
    tolerance: float | None = None,
    transforms: Iterable[str] | None = None,
    deterministic: bool = True,
) -> None:
    """Checks that `op(*args)` behaves as `reference(*args)` does in float64, however transformed.

    It also checks that results repeat bit for bit, and that the arguments are left intact.
    On a CPU, users' kernels run between guards and with their threads in both orders, which shows
    most writes out of bounds, outputs left unwritten and missing barriers.

    Args:
      op: a function of arrays.
      *args: small arrays of typical values. Derivatives are taken in those that are floats.
      reference: the same function in plain JAX.
      tolerance: the relative error allowed, in norm and for each element. The default suits the
        least precise dtype among the arguments.
      transforms: the names of those to check; by default all of "eager", "jit", "vmap",
        "nested_vmap", "jvp", "grad", "linearize", "vmap_of_grad", "grad_of_vmap", "vmap_of_jvp",
        "hessian", "grad_of_jvp", "grad_of_grad", "checkpoint", "scan", "cond", "shard_map" and
        "sharded". The last two use every local device.
      deterministic: whether results must repeat. Atomic sums of floats on a GPU do not.

    Raises:
      AssertionError: naming the transform, the result and the element that disagree, or a kernel of
        yours that cannot run here.
      CompileError: if such a kernel does not compile.

    >>> x = jnp.linspace(-1, 2, 12).reshape(3, 4)
    >>> rms = lambda x: x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
    >>> jk.testing.check(jk.rms_norm, x, reference=rms, transforms=["jit", "grad"])
    """
    names = [transforms] if isinstance(transforms, str) else list(transforms or TRANSFORMS)
    if unknown := [name for name in names if name not in TRANSFORMS]:
        raise ValueError(f"check: unknown transforms {unknown}; choose from {list(TRANSFORMS)}")
    if not args:
        raise ValueError("check: pass the op's arguments after it")
    arrays = [jnp.asarray(x) for x in args]
    before = [np.array(x) for x in arrays]
    if tolerance is None:
        tolerance = tolerance_for([*arrays, *jax.tree.leaves(jax.eval_shape(op, *arrays))])

    _check_kernels_run(op, arrays)
    for name in names:
        transform = TRANSFORMS[name]
        if transform.order and not any(map(is_inexact, arrays)):
            continue
        run = transform.apply(op) if name == "eager" else jax.jit(transform.apply(op))
        actual, again = (_run(name, "forward", run, arrays) for _ in range(2))
        expected = in_float64((transform.equivalent or transform.apply)(reference), *before)
        # Each order passes through one more rounded intermediate.
        allowed = tolerance * 3 ** max(transform.order - 1, 0)
        if name in _IN_BOTH_ORDERS and _is_emulated(run, arrays):
            _compare_orders(name, actual, _run(name, "reversed", run, arrays), allowed)
        assert_close(actual, expected, allowed, name)
        if deterministic and not _same_bits(actual, again):
            raise AssertionError(
                f"{name}: two runs on the same arguments gave different bits; if atomics explain "
                "that, pass deterministic=False"
            )
        if not _same_bits(arrays, before):
            raise AssertionError(f"{name}: an argument was overwritten")


def _check_kernels_run(op: Callable[..., Any], arrays: list[jax.Array]) -> None:
    """If a user's kernel fell back to its `reference=`, the check would say nothing of it."""
    for call, avals in rules.calls_in(open_jaxpr(jax.make_jaxpr(op)(*arrays))):
        if call.op.target_name in _USERS_TARGETS and call.choice == "auto" and call.op.definition:
            selected = selection.select(Problem(call, avals, platform_of(arrays)))
            if not selected.implementation:
                raise AssertionError(
                    f"{call.op.name} cannot be checked here: its reference would run in its "
                    f"place, because {selected.reason}"
                )


def _run(name: str, order: str, run: Callable[..., Any], arrays: list[jax.Array]) -> Any:
    try:
        with settings.emulator_check(order):
            return jax.device_get(run(*arrays))
    except CompileError:
        raise
    except Exception as error:
        raise AssertionError(f"{name}: {type(error).__name__}: {error}") from error


def _is_emulated(run: Callable[..., Any], arrays: list[jax.Array]) -> bool:
    with settings.emulator_check("forward"):
        lowered = jitted(run).lower(*arrays)
    return platform_of(arrays) == "cpu" and "@jaxkern_kernel_fwd" in lowered.as_text()


def _compare_orders(name: str, forward: Any, backward: Any, tolerance: float) -> None:
    context = f"{name}: the order of threads matters, so a barrier may be missing. Reversed"
    assert_close(backward, forward, 2 * tolerance, context)


def _same_bits(a: Any, b: Any) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in pairs)
