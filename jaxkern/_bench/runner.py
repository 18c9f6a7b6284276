"""Measures workloads, having checked that both sides agree, and prints each row as it is done."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._bench import (
    attention,
    cluster,
    derived,
    experts,
    fuse,
    fused_models,
    hybrid,
    linear_attention,
    loss,
    mamba,
    norm,
    sampling,
    scan,
    solve,
    sparse,
)
from jaxkern._bench.workload import Function, Workload, normal
from jaxkern._measure import jitted
from jaxkern.testing._compare import tolerance_for

_TURNS = 5


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    seconds: float
    plain_seconds: float
    floor_seconds: float | None
    scratch_bytes: int
    plain_scratch_bytes: int
    each_plain_seconds: list[float]

    @property
    def speedup(self) -> float:
        return self.plain_seconds / self.seconds

    @property
    def share_of_limit(self) -> float | None:
        return self.floor_seconds and self.floor_seconds / self.seconds


@dataclasses.dataclass(frozen=True)
class Figures:
    device: str
    jax_version: str
    copy_bytes_per_second: float
    exponentials_per_second: float
    flops_per_second: float
    rows: list[Row]
    failures: list[str]


def _on_gpu() -> bool:
    return jax.default_backend() != "cpu"


def select(names: Sequence[str]) -> list[Workload]:
    """The workloads whose names start with one of `names`, or all of them."""
    families = [
        hybrid,
        mamba,
        scan,
        linear_attention,
        experts,
        norm,
        loss,
        sampling,
        sparse,
        cluster,
        attention,
        fuse,
        fused_models,
        derived,
        solve,
    ]
    all_rows = [w for family in families for w in family.workloads(_on_gpu())]
    for name in names:
        if not any(workload.name.startswith(name) for workload in all_rows):
            ops = ", ".join(dict.fromkeys(workload.op for workload in all_rows))
            raise ValueError(f"no workload starts with {name!r}; the ops are {ops}")
    return [workload for workload in all_rows if workload.name.startswith(tuple(names) or "")]


def copy_rate() -> float:
    """Bytes a second of a float32 add. XLA's 16-bit elementwise kernels fall short of it."""
    shape = (2**29 if _on_gpu() else 2**21,)
    x, y = normal(shape, jnp.float32), normal(shape, jnp.float32)
    return jk.benchmark(jnp.add, x, y).bytes_per_second


def exponential_rate() -> float:
    """Exponentials a second, taking enough for each element to hide the memory traffic."""
    depth, x = 32, normal((2**26 if _on_gpu() else 2**18,), jnp.float32)

    def several(x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, (jnp.exp(x * (1 + k / depth)) for k in range(depth)))

    return depth * x.size / jk.benchmark(several, x).seconds


def matmul_rate() -> float:
    """Flops a second of a large matmul, in bfloat16 on a GPU."""
    n, dtype = (8192, jnp.bfloat16) if _on_gpu() else (1024, jnp.float32)
    return 2 * n**3 / jk.benchmark(jnp.matmul, normal((n, n), dtype), normal((n, n), dtype)).seconds


def _relative_error(view: Function, ours: Any, plain: Any, args: tuple[Any, ...]) -> jax.Array:
    ours, plain = view(ours, *args), view(plain, *args)

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (a, b))
        return jnp.sqrt(jnp.sum((a - b) ** 2) / (jnp.sum(b**2) + 1e-30))

    return jnp.stack(list(map(error, jax.tree.leaves(ours), jax.tree.leaves(plain)))).max()


class _Programs:
    """A workload's functions, jitted once so that compiling can be done ahead."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.arguments = jax.jit(workload.arguments)
        self.error = jax.jit(functools.partial(_relative_error, workload.view))
        self.ours, *self.plain = (jitted(f) for f in (workload.ours, *workload.plain))

    def lower(self) -> list[jax.stages.Lowered]:
        arguments = self.arguments.lower()
        calls = [f.lower(*arguments.out_info) for f in (self.ours, *self.plain)]
        return [
            arguments,
            *calls,
            self.error.lower(calls[0].out_info, calls[0].out_info, arguments.out_info),
        ]

    def _take_turns(self, args: tuple[Any, ...]) -> list[jk.Measurement]:
        """Tensor cores reach a card's power limit, and its clock then drifts over seconds."""
        turns = _TURNS if self.workload.flops and _on_gpu() else 1
        rounds = [[jk.benchmark(f, *args) for f in (self.ours, *self.plain)] for _ in range(turns)]
        return [
            sorted(side, key=lambda m: m.seconds)[turns // 2] for side in zip(*rounds, strict=True)
        ]

    def measure(self, figures: Figures) -> Row:
        workload, args = self.workload, self.arguments()
        tolerance = tolerance_for([jnp.zeros((), workload.dtype)]) * (4 if workload.is_model else 1)
        tolerance = workload.tolerance or tolerance
        for plain in self.plain:
            error = float(self.error(self.ours(*args), plain(*args), args))
            if not error <= tolerance:
                raise AssertionError(f"differs from plain JAX by {error:.1e} in relative norm")
        ours, *plains = self._take_turns(args)
        best = min(plains, key=lambda m: m.seconds)
        traffic = ours.bytes_per_second * ours.seconds + workload.extra_bytes
        floor = max(
            traffic / figures.copy_bytes_per_second,
            workload.exponentials / figures.exponentials_per_second,
            workload.flops / figures.flops_per_second,
        )
        return Row(
            workload.name,
            ours.seconds,
            best.seconds,
            None if workload.is_model or not workload.has_floor else floor,
            ours.scratch_bytes,
            best.scratch_bytes,
            [measured.seconds for measured in plains],
        )


def run(workloads: Sequence[Workload]) -> Figures:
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
    all_rows = [_Programs(workload) for workload in workloads]
    # All compiling ends before any timing starts. What fails here is reported when it is measured.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for programs in all_rows:
            with programs.workload.precision():
                for lowered in programs.lower():
                    pool.submit(lowered.compile)

    width = max(len(workload.name) for workload in workloads)
    print(f"{'':{width}}  jaxkern ms  plain ms  speed-up  of limit  scratch MiB  plain MiB")
    for programs in all_rows:
        try:
            with programs.workload.precision():
                row = programs.measure(figures)
        except (AssertionError, jax.errors.JaxRuntimeError) as error:
            figures.failures.append(f"{programs.workload.name}: {str(error).splitlines()[0]}")
            print(f"FAILED {figures.failures[-1]}", flush=True)
            continue
        figures.rows.append(row)
        share = f"{row.share_of_limit:.0%}" if row.share_of_limit else "-"
        print(
            f"{row.name:{width}}{row.seconds * 1e3:12.4f}{row.plain_seconds * 1e3:10.4f}"
            f"{row.speedup:9.2f}x{share:>10}{row.scratch_bytes / 2**20:13.0f}"
            f"{row.plain_scratch_bytes / 2**20:11.0f}",
            flush=True,
        )
    return figures
