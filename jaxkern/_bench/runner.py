"""Selects workloads, measures the hardware and then each of them, and prints each row at once."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench import (
    attention,
    attention_variants,
    cluster,
    derived,
    experts,
    fp8,
    fuse,
    fused_models,
    generation,
    hybrid,
    linear,
    linear_attention,
    loss,
    mamba,
    norm,
    quantized,
    report,
    sampling,
    scan,
    solve,
    sparse,
)
from jaxkern._bench.figures import Figures
from jaxkern._bench.programs import Programs, first_line, on_gpu
from jaxkern._bench.workload import Workload, normal


def fixed_workloads() -> list[Workload]:
    families = [
        hybrid,
        mamba,
        scan,
        linear_attention,
        linear,
        experts,
        quantized,
        fp8,
        norm,
        loss,
        sampling,
        sparse,
        cluster,
        attention,
        attention_variants,
        generation,
        fuse,
        fused_models,
        derived,
        solve,
    ]
    return [workload for family in families for workload in family.workloads(on_gpu())]


def select(all_rows: Sequence[Workload], names: Sequence[str]) -> list[Workload]:
    """The workloads whose names start with one of `names`, or all of them."""
    for name in names:
        if not any(workload.name.startswith(name) for workload in all_rows):
            ops = ", ".join(dict.fromkeys(workload.op for workload in all_rows))
            raise ValueError(f"no workload starts with {name!r}; the ops are {ops}")
    return [workload for workload in all_rows if workload.name.startswith(tuple(names) or "")]


def copy_rate() -> float:
    """Bytes a second of a float32 add. XLA's 16-bit elementwise kernels fall short of it."""
    shape = (2**29 if on_gpu() else 2**21,)
    x, y = normal(shape, jnp.float32), normal(shape, jnp.float32)
    return jk.benchmark(jnp.add, x, y).bytes_per_second


def exponential_rate() -> float:
    """Exponentials a second, taking enough for each element to hide the memory traffic."""
    depth, x = 32, normal((2**26 if on_gpu() else 2**18,), jnp.float32)

    def several(x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (jnp.exp(x * (1 + k / depth)) for k in range(depth)))

    return depth * x.size / jk.benchmark(several, x).seconds


def matmul_rate() -> float:
    """Flops a second of a large matmul, in bfloat16 on a GPU."""
    n, dtype = (8192, jnp.bfloat16) if on_gpu() else (1024, jnp.float32)
    return 2 * n**3 / jk.benchmark(jnp.matmul, normal((n, n), dtype), normal((n, n), dtype)).seconds


def _show_progress(text: str) -> None:
    """On a terminal, until the next line replaces it."""
    if sys.stderr.isatty():
        print(f"\033[K{text}", end="\r", file=sys.stderr, flush=True)


def _compile(all_rows: Sequence[Programs]) -> None:
    """All compiling ends before any timing starts. What fails is reported when it is measured."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = []
        for index, programs in enumerate(all_rows, 1):
            _show_progress(f"tracing workload {index} of {len(all_rows)}")
            with programs.workload.precision():
                jobs += [pool.submit(lowered.compile) for lowered in programs.lower()]
        for index, job in enumerate(jobs, 1):
            _show_progress(f"compiling program {index} of {len(jobs)}")
            job.exception()
    _show_progress("")


def run(
    workloads: Sequence[Workload],
    with_peers: bool = False,
    after_each: Callable[[Figures], None] = lambda figures: None,
) -> Figures:
    device = jax.devices()[0].device_kind
    figures = Figures(
        device, jax.__version__, copy_rate(), exponential_rate(), matmul_rate(), [], []
    )
    print(
        f"{device}, jax {jax.__version__}: copies {figures.copy_bytes_per_second / 1e9:.0f} GB/s, "
        f"{figures.exponentials_per_second / 1e9:.0f} G exponentials and "
        f"{figures.flops_per_second / 1e12:.2f} T flops a second. Compiling...\n",
        flush=True,
    )
    all_rows = [Programs(workload, with_peers) for workload in workloads]
    _compile(all_rows)

    width = max(len(workload.name) for workload in workloads)
    print(report.format_header(width))
    for index, programs in enumerate(all_rows, 1):
        _show_progress(f"measuring workload {index} of {len(all_rows)}")
        try:
            with programs.workload.precision():
                figures.rows.append(programs.measure(figures))
            text = report.format_row(figures.rows[-1], width)
        except (AssertionError, jax.errors.JaxRuntimeError) as error:
            figures.failures.append(f"{programs.workload.name}: {first_line(error)}")
            text = f"FAILED {figures.failures[-1]}"
        _show_progress("")
        print(text, flush=True)
        after_each(figures)
    return figures
