import collections
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxkern._checks.compare import assert_close, in_float64, tolerance_for, widened
from jaxkern._checks.transforms import pullback, pushforward

ON_GPU = jax.default_backend() == "gpu"
PASSES = ("fwd", "jvp", "vjp")
needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")


def compiled_text(fn, *args):
    return jax.jit(fn).lower(*args).compile().as_text()


def kernel_calls(hlo):
    """How often each jaxkern target is called, in compiled or in lowered text."""
    return collections.Counter(
        re.findall(r'(?:custom_call_target="|custom_call @)jaxkern_(\w+)', hlo)
    )


def collectives(hlo):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", hlo))


def three_passes(fn):
    return lambda *args: (fn(*args), pushforward(fn)(*args), pullback(fn)(*args))


def compile_kernels(entry, *args, op=None):
    """Compiles the value, tangents and gradients, and sees that each comes from its kernel."""
    compiled = jax.jit(three_passes(op or entry.op)).lower(*args).compile()
    assert set(kernel_calls(compiled.as_text())) == entry.targets(*PASSES)
    return compiled


def run_kernels(entry, *args, op=None):
    return jax.device_get(compile_kernels(entry, *args, op=op)(*args))


def exactly(fn, *args):
    """`fn` in float64. Large problems undo conftest.py's flags, which make long scans quadratic."""
    if sum(np.size(x) for x in jax.tree.leaves(args)) > 2**14:
        options = {"xla_backend_extra_options": "", "xla_backend_optimization_level": 1}
        fn = jax.jit(fn, compiler_options=options)
    return in_float64(fn, *args)


def expected_passes(entry, *args):
    """The value from NumPy, and derivatives of the same formula."""
    with np.errstate(all="ignore"):
        value = entry.oracle(np, *map(widened, args))
    return value, *exactly(three_passes(entry.reference), *args)[1:]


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
