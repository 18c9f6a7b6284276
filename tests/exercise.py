"""Launches one op's kernels on its ragged sizes, and little else, for a sanitizer."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
from helpers import kernel_calls
from rankings import hard_rows
from table import OPS

import jaxkern as jk


def passes(entry, *args):
    floats = [x for x in args if x.dtype != jnp.int32]

    def f(*floats):
        return entry.op(*floats, *args[len(floats) :])

    value, pull = jax.vjp(f, *floats)
    return value, jax.jvp(f, floats, floats)[1], pull(value)


def selections(name):
    """Ties and masks, which send the selection down its other paths."""
    select = {
        "top_k": jk.top_k,
        "sample": lambda x, k: jk.sample(jax.random.key(0), x, top_k=k, top_p=0.5, min_p=0.1),
    }.get(name)
    sizes = [(7, 3), (1025, 50), (20_001, 50), (20_001, 1500), (9001, 5000)] if select else []
    return [
        (partial(select, k=k), [hard_rows(n, ("bfloat16", "float32")[i % 2])])
        for i, (n, k) in enumerate(sizes)
    ]


def main(name):
    problems = selections(name) + [
        (partial(passes, entry), entry.arguments((3,), core, ("bfloat16", "float32")[(i + j) % 2]))
        for i, entry in enumerate(entry for entry in OPS if entry.name == name)
        for j, core in enumerate(entry.ragged)
    ]
    # One program, since under a sanitizer compiling takes longer than running.
    program = jax.jit(lambda every: [run(*a) for (run, _), a in zip(problems, every, strict=True)])
    arguments = [args for _, args in problems]
    with jk.implementation("kernel"):
        compiled = program.lower(arguments).compile()
    jax.device_get(compiled(arguments))
    print(kernel_calls(compiled.as_text()).total(), "calls on", jax.default_backend())


if __name__ == "__main__":
    main(sys.argv[1])
