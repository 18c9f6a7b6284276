"""One of the processes of test_two_processes.py. It prints the collectives of each case."""

import argparse

import jax

parser = argparse.ArgumentParser()
parser.add_argument("ops", nargs="+")
parser.add_argument("--coordinator")
parser.add_argument("--processes", type=int)
parser.add_argument("--process-id", type=int)
options = parser.parse_args()
jax.distributed.initialize(options.coordinator, options.processes, options.process_id)

# These use JAX's devices when they are imported.
# ruff: noqa: E402
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern as jk
from jaxkern.testing._compare import assert_close, tolerance_for
from support.helpers import ON_GPU, all_kernel_calls, collectives, derivatives, oracle_result
from support.table import MAIN_OPS

CORES = {  # Whole packs on each device, so that the tensor-core kernels run.
    "moe": (12, 32, 32, 4, 2),
    "ragged_dot": (12, 32, 32, 4),
    **dict.fromkeys(["linear_cross_entropy", "linear_log_probs", "linear_kl_divergence"], (32, 44)),
}


def shardings(entry, args):
    """The batch, then the parameters too, and then the first axis of an item or a vocabulary."""
    batched = [i in entry.batched for i in range(len(args))]
    yield "batch", [P("a") if is_batched else P() for is_batched in batched]
    yield "parameters", [P("a")] * len(args)
    if entry.promotes:
        yield (
            "classes",
            [
                P() if b else P(*[None] * (x.ndim - 1), "a")
                for x, b in zip(args, batched, strict=True)
            ],
        )
    else:
        yield "items", [P(None, "a") if x.shape[:2] == args[0].shape[:2] else P() for x in args]


def with_derivatives(op):
    """The cotangent ignores the value, whose rounding to 16 bits it would magnify."""
    return derivatives(op, lambda x: np.sin(np.arange(x.size)).reshape(x.shape).astype(x.dtype))


def check(entry, mesh):
    dtype = "float16" if ON_GPU else "float32"
    args = list(map(np.asarray, entry.arguments((8,), CORES.get(entry.name, entry.even), dtype)))
    expected = oracle_result(entry, with_derivatives, *args)
    run = jax.jit(with_derivatives(entry.op), out_shardings=NamedSharding(mesh, P()))
    for name, specs in shardings(entry, args):
        placed = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip(args, specs, strict=True)
        ]
        compiled = run.lower(*placed).compile()
        found = jax.tree.map(lambda x: x.addressable_data(0), compiled(*placed))
        assert_close(found, expected, 4 * tolerance_for(args), f"{entry.name}, {name}")
        text = compiled.as_text()
        print(f"{entry.name} {name}: {all_kernel_calls(text).total()} kernels,", *collectives(text))


with jk.implementation("kernel"):
    for entry in (entry for entry in MAIN_OPS if entry.name in options.ops):
        check(entry, jax.make_mesh((jax.device_count(),), ("a",), (AxisType.Auto,)))
