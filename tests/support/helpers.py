import collections
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern.testing._compare import assert_close, in_float64, tolerance_for, widened
from jaxkern.testing._transforms import pullback, pushforward

ROOT = Path(__file__).parents[2]
ON_GPU = jax.default_backend() == "gpu"
PASSES = ("fwd", "jvp", "vjp")
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")


def compiled_text(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text()


def all_kernel_calls(hlo):
    """How often each jaxkern target is called, in compiled or in lowered text."""
    return collections.Counter(
        re.findall(r'(?:custom_call_target="|custom_call @)jaxkern_(\w+)', hlo)
    )


def kernel_calls(hlo):
    """Those of the targets that do the main work of a pass."""
    calls = all_kernel_calls(hlo)
    endings = *PASSES, "gemm_out", "gemm_lhs", "gemm_rhs", "logit_gemm"
    return collections.Counter({name: n for name, n in calls.items() if name.endswith(endings)})


def collectives(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", hlo))


def three_passes(fn):
    return lambda *args: (fn(*args), pushforward(fn)(*args), pullback(fn)(*args))


def derivatives(op, cotangent=jnp.sin):
    """The value and its derivatives, for tangents that are sharded as the arguments are."""

    def of(*args):
        floats = [x for x in args if x.dtype != jnp.int32]

        def f(*floats):
            return op(*floats, *args[len(floats) :])

        value, pull = jax.vjp(f, *floats)
        return (
            value,
            jax.jvp(f, floats, list(map(jnp.cos, floats)))[1],
            pull(jax.tree.map(cotangent, value)),
        )

    return of


def compile_kernels(entry, *args, op=None):
    """Compiles the value, tangents and gradients, and sees that each comes from its kernel."""
    compiled = jax.jit(three_passes(op or entry.op)).lower(*args).compile()
    dtype = jnp.result_type(*args[: 1 + entry.promotes])
    assert set(kernel_calls(compiled.as_text())) == entry.in_dtype(dtype).targets(*PASSES)
    return compiled


def run_kernels(entry, *args, op=None):
    return jax.device_get(compile_kernels(entry, *args, op=op)(*args))


def _is_large(args):
    return sum(np.size(x) for x in jax.tree.leaves(args)) > 2**14


def _jit_for_oracles(fn, is_large):
    """Large problems undo conftest.py's flags, which make long scans quadratic."""
    options = {"xla_backend_extra_options": "", "xla_backend_optimization_level": 1}
    return jax.jit(fn, compiler_options=options if is_large else None)


def exactly(fn, *args):
    """`fn` in float64."""
    return in_float64(_jit_for_oracles(fn, _is_large(args)), *args)


@functools.cache
def _oracle(oracle, transform, is_large):
    return _jit_for_oracles(transform(functools.partial(oracle, jnp)), is_large)


def oracle_result(entry, transform, *args):
    """A transform of the oracle in float64. It is compiled once for all dtypes and all tests."""
    return in_float64(_oracle(entry.oracle, transform, _is_large(args)), *args)


def _derivatives(fn):
    return lambda *args: (pushforward(fn)(*args), pullback(fn)(*args))


def expected_passes(entry, *args):
    """The value from NumPy, and derivatives of the same formula."""
    with np.errstate(all="ignore"):
        value = entry.oracle(np, *map(widened, args))
    return value, *oracle_result(entry, _derivatives, *args)


def assert_matches_oracle(entry, *args):
    actual = run_kernels(entry, *args)
    assert_close(actual, expected_passes(entry, *args), tolerance_for(args), entry.name)
    return actual


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
