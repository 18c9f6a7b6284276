"""A tiled, tuned matmul with its gradient, and one on tensor cores.

They show how, and are no rivals to cuBLAS, which `jnp.matmul` calls.
"""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from timing import ON_GPU, compare, normal

import jaxkern as jk

module = jk.Module.from_file(Path(__file__).parent / "kernels/matmul.cu")
plain = partial(jnp.matmul, precision="highest")
plain_in_float32 = partial(jnp.matmul, preferred_element_type=jnp.float32)

# Forward mode needs no rule, since the kernel is a template on T.
matmul = module.kernel(
    "matmul<T, TILE>",
    "a(m,k), b(k,n) -> c(m,n)",
    grid=lambda d: (jk.cdiv(d.n, d.TILE), jk.cdiv(d.m, d.TILE)),
    block=lambda d: (d.TILE, d.TILE),
    tune=[{"TILE": 8}, {"TILE": 16}, {"TILE": 32}],
)


@matmul.def_vjp
def _(primals: Any, d_c: Any) -> Any:
    a, b = primals
    return matmul(d_c, b.T), matmul(a.T, d_c)


# The emulator has no tensor cores, so a CPU runs the reference.
_whole_tiles = module.kernel(
    "tensor_matmul",
    "a(m,k):float16, b(k,n):float16 -> c(m,n):float32",
    grid=lambda d: (d.n // 64, d.m // 64),
    block=32,
    arguments="a, b, c, k, n",
    reference=plain_in_float32,
)


def tensor_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    padded = (jnp.pad(x, [(0, -size % 64) for size in x.shape]) for x in (a, b))
    return _whole_tiles(*padded)[: a.shape[0], : b.shape[1]]


def main() -> None:
    n = 2048 if ON_GPU else 48
    a, b = normal(n, n), normal(n, n, seed=1)
    compare(f"matmul {n}", matmul, [plain], a, b)

    def gradient(product: Any) -> Any:
        return jax.grad(lambda a, b: jnp.sum(product(a, b) ** 2), (0, 1))

    compare(f"its gradient {n}", gradient(matmul), [gradient(plain)], a, b)
    a, b = a.astype(jnp.float16), b.astype(jnp.float16)
    print(jk.explain(tensor_matmul, a, b))
    compare(f"tensor_matmul {n}", tensor_matmul, [plain_in_float32], a, b, tolerance=1e-4)


if __name__ == "__main__":
    main()
