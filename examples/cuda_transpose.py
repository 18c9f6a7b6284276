"""A tuned transpose through shared memory. Its gradient is itself."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
from timing import ON_GPU, compare, normal

import jaxkern as jk

transpose = jk.Module.from_file(Path(__file__).parent / "kernels/transpose.cu").kernel(
    "transpose<T, TILE, ROWS>",
    "x(m,n) -> y(n,m)",
    grid=lambda d: (jk.cdiv(d.n, d.TILE), jk.cdiv(d.m, d.TILE)),
    block=lambda d: (d.TILE, d.ROWS),
    tune=[{"TILE": tile, "ROWS": rows} for tile in (32, 64) for rows in (4, 8)],
)


@transpose.def_vjp
def _(primals: Any, cotangent: Any) -> Any:
    return transpose(cotangent)


def main() -> None:
    n = 16384 if ON_GPU else 256
    x = normal(n, n)
    compare(f"transpose {n}x{n}", transpose, [jnp.transpose], x)
    if ON_GPU:
        print(transpose.inspect(x))


if __name__ == "__main__":
    main()
