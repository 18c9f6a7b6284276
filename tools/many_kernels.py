"""Runs 1,000 different user kernels, and fails if memory still grows once the caches are full."""

import gc
import statistics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxkern as jk

COUNT, SETTLED, WINDOW = 1000, 700, 100
MAX_BYTES_PER_KERNEL = 20_000  # Less than the smallest kernel would hold.


def resident_bytes() -> int:
    jax.clear_caches()  # JAX's own caches keep thousands of programs.
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def main() -> None:
    x, resident = jnp.ones(8), {}
    for i in range(1, COUNT + 1):
        add = jk.elementwise(f"__device__ float f(float x) {{ return x + {i}; }}", "f")
        if add(x)[0] != 1 + i:
            sys.exit(f"kernel {i} gave {add(x)[0]}")
        if i % WINDOW == 0:
            resident[i] = resident_bytes()
            print(f"{i:5} kernels: {resident[i] / 2**20:.0f} MiB", flush=True)
    # A leak shows in every window, and an allocator that takes a new arena in only one.
    growths = (resident[i + WINDOW] - resident[i] for i in range(SETTLED, COUNT, WINDOW))
    if statistics.median(growths) > MAX_BYTES_PER_KERNEL * WINDOW:
        sys.exit("memory still grows")


if __name__ == "__main__":
    main()
