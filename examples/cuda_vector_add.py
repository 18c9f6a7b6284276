"""The first kernel of every CUDA book, and the same with 16-byte loads."""

import jax.numpy as jnp
from timing import ON_GPU, compare, normal

import jaxkern as jk

module = jk.Module("""
    __global__ void add(const float* a, const float* b, float* c, int n) {
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i < n) c[i] = a[i] + b[i];
    }

    __global__ void add4(const float* a, const float* b, float* c, int n) {
      int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
      if (i + 4 <= n) {
        float4 p = *(const float4*)(a + i), q = *(const float4*)(b + i);
        *(float4*)(c + i) = make_float4(p.x + q.x, p.y + q.y, p.z + q.z, p.w + q.w);
      } else {
        for (; i < n; ++i) c[i] = a[i] + b[i];
      }
    }
""")
add = module.kernel("add", "a(n), b(n) -> c(n)", grid=lambda d: jk.cdiv(d.n, 256), block=256)
add4 = module.kernel("add4", "a(n), b(n) -> c(n)", grid=lambda d: jk.cdiv(d.n, 1024), block=256)


def main() -> None:
    n = 2**28 if ON_GPU else 2**18
    a, b = normal(n), normal(n, seed=1)
    compare(f"add {n}", add, [jnp.add], a, b)
    compare(f"add4 {n}", add4, [jnp.add], a, b)


if __name__ == "__main__":
    main()
