"""Measures workloads, having checked that both sides agree, and prints each row as it is done."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench import rows
from jaxkern._bench.workload import Workload, normal
from jaxkern._checks.compare import tolerance_for


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    plain_seconds: float
    floor_seconds: float
    scratch_bytes: int
    plain_scratch_bytes: int

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.seconds

    @property
    def share_of_limit(self) -> float:
        return self.floor_seconds / self.seconds


@dataclasses.dataclass(frozen=True)
class Figures:
    device: str
    jax_version: str
    copy_bytes_per_second: float
    rows: list[Row]
    failures: list[str]


def _on_gpu() -> bool:
    return jax.default_backend() != "cpu"


def select(names: Sequence[str]) -> list[Workload]:
    """The workloads whose names start with one of `names`, or all of them."""
    every = list(rows.workloads(_on_gpu()))
    for name in names:
        if not any(workload.name.startswith(name) for workload in every):
            ops = ", ".join(dict.fromkeys(workload.op for workload in every))
            raise ValueError(f"no workload starts with {name!r}; the ops are {ops}")
    return [workload for workload in every if workload.name.startswith(tuple(names) or "")]


def copy_rate() -> float:
    """Bytes a second of a float32 add. XLA's 16-bit elementwise kernels fall short of it."""
    shape = (2**29 if _on_gpu() else 2**21,)
    x, y = normal(shape, jnp.float32), normal(shape, jnp.float32)
    return jk.benchmark(jnp.add, x, y).bytes_per_second


@jax.jit
def _relative_error(ours: Any, plain: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.sum((a - b) ** 2) / jnp.sum(b**2))

    return jnp.stack(list(map(error, jax.tree.leaves(ours), jax.tree.leaves(plain)))).max()


def measure(workload: Workload, bytes_per_second: float) -> Row:
    args = workload.arguments()
    ours, *plains = (jax.jit(f) for f in (workload.ours, *workload.plain))
    for plain in plains:
        error = float(_relative_error(ours(*args), plain(*args)))
        if not error <= tolerance_for([jnp.zeros((), workload.dtype)]):
            raise AssertionError(f"differs from plain JAX by {error:.1e} in relative norm")
    timed = jk.benchmark(ours, *args)
    best = min((jk.benchmark(plain, *args) for plain in plains), key=lambda m: m.seconds)
    floor = (timed.bytes_per_second * timed.seconds + workload.extra_bytes) / bytes_per_second
    return Row(
        workload.name, timed.seconds, best.seconds, floor, timed.scratch_bytes, best.scratch_bytes
    )


def run(workloads: Sequence[Workload]) -> Figures:
    figures = Figures(jax.devices()[0].device_kind, jax.__version__, copy_rate(), [], [])
    width = max(len(workload.name) for workload in workloads)
    rate = figures.copy_bytes_per_second / 1e9
    print(f"{figures.device}, jax {figures.jax_version}, copy rate {rate:.0f} GB/s\n")
    print(f"{'':{width}}  jaxkern ms  plain ms  speed-up  of limit  scratch MiB  plain MiB")
    for workload in workloads:
        try:
            row = measure(workload, figures.copy_bytes_per_second)
        except (AssertionError, jax.errors.JaxRuntimeError) as error:
            figures.failures.append(f"{workload.name}: {str(error).splitlines()[0]}")
            print(f"FAILED {figures.failures[-1]}", flush=True)
            continue
        figures.rows.append(row)
        print(
            f"{row.name:{width}}{row.seconds * 1e3:12.4f}{row.plain_seconds * 1e3:10.4f}"
            f"{row.speedup:9.2f}x{row.share_of_limit:10.0%}{row.scratch_bytes / 2**20:13.0f}"
            f"{row.plain_scratch_bytes / 2**20:11.0f}",
            flush=True,
        )
    return figures
