"""Random CUDA kernels, each with a twin in plain JAX.

A kernel has 64 threads in each of 2 blocks. Thread i holds a value `v`, which steps transform in
turn. The twin holds all of them, as an array `[blocks, threads]`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

import jaxkern as jk

BLOCKS, THREADS, WEIGHTS = 2, 64, 8
TIDS = np.arange(THREADS)
LANES = TIDS % 32


def _warps(v):
    return v.reshape(BLOCKS, -1, 32)


def _shuffled_down(v, by):
    return v[:, np.where(LANES + by < 32, TIDS + by, TIDS)]


def _until_small(v, w):
    u = 2 + 3 * v * v
    for _ in range(12):
        u = jnp.where(u > 1, u * 0.6 + 0.1 * jnp.sin(u * w[0]), u)
    return u


def _skip_and_break(v, w):
    is_running = True
    for k in range(WEIGHTS):
        counts = is_running & (w[k] * v >= -0.2)
        v = jnp.where(counts, v * 0.8 + 0.3 * w[k], v)
        is_running &= ~(counts & (v > 0.4))
    return v


def _local_array(v, w):
    a = v[..., None] * w[:5]
    for k in range(4):
        at = np.arange(5) == (TIDS[:, None] + 3 * k) % 5
        a = jnp.where(at, jnp.sin(a * a[..., k, None]) + v[..., None], a)
    return a[:, TIDS, TIDS % 5] * a[..., 0]


def _tiles(v, w):
    total = 0
    for k in range(3):
        total += jnp.sin(v[..., None] * (w[k] * v + k)[:, None, :16]).sum(-1)
    return total / 16


def _stencil(v, w):
    for k in range(3):
        v = jnp.roll(v, -1, 1) * jnp.roll(v, -5, 1) + w[k]
    return v


def _votes(v, w):
    is_running = jnp.ones((BLOCKS, 1), bool)
    for k in range(4):
        is_running &= (v > 0.1 * k).sum(1, keepdims=True) >= 20
        v = jnp.where(is_running, v * (1 + w[k] / 4), v)
    return v


def _ragged_tiles(v, w):
    tile, total = v, 0
    for k in range(3):
        tile = jnp.where(k != TIDS % 3, v * w[k] + k, tile)
        total += (v[..., None] * tile[:, None, :7] ** 2).sum(-1)
    return total / 20


def _descending(v, w):
    return sum((k + 1) * jnp.sin(v * w[7 - k]) for k in range(WEIGHTS)) / 9


# Steps that a thread takes alone, so they may also be under a branch or in a loop.
PRIVATE = [
    (
        "v = exp(v) * w[1] - log1p(v * v) / (2 + cos(v));",
        lambda v, w: jnp.exp(v) * w[1] - jnp.log1p(v * v) / (2 + jnp.cos(v)),
    ),
    (
        "v = pow(2 + v, w[2]) + atan2(v, T(2)) * erf(v) + lgamma(2 + v) - tanh(v * w[3]);",
        lambda v, w: (
            (2 + v) ** w[2]
            + jnp.arctan2(v, 2.0) * special.erf(v)
            + special.gammaln(2 + v)
            - jnp.tanh(v * w[3])
        ),
    ),
    (
        """v = v > 0 ? sqrt(v + v * v * w[0] * w[0]) :
          fmax(v, T(-0.5)) * copysign(w[1], v) + fabs(v);""",
        lambda v, w: jnp.where(
            v > 0, jnp.sqrt(jnp.abs(v + (v * w[0]) ** 2)), jnp.maximum(v, -0.5) * -jnp.abs(w[1]) - v
        ),
    ),
    (
        "{ T u = 2 + 3 * v * v; while (u > 1) u = u * T(0.6) + T(0.1) * sin(u * w[0]); v = u; }",
        _until_small,
    ),
    (
        """for (int k = 0; k < m; ++k) {
          if (w[k] * v < T(-0.2)) continue;
          v = v * T(0.8) + T(0.3) * w[k];
          if (v > T(0.4)) break;
        }""",
        _skip_and_break,
    ),
    (
        """{ T a[5];
          for (int k = 0; k < 5; ++k) a[k] = v * w[k];
          for (int k = 0; k < m / 2; ++k) a[(t + 3 * k) % 5] = sin(a[(t + 3 * k) % 5] * a[k]) + v;
          v = a[t % 5] * a[0]; }""",
        _local_array,
    ),
    (
        "{ const Four<T> q = ((const Four<T>*)w)[t % 2]; v = q.x * v + q.y * q.z - q.w * v * v; }",
        lambda v, w: (q := w.reshape(2, 4)[TIDS % 2].T)[0] * v + q[1] * q[2] - q[3] * v * v,
    ),
    (
        """switch (t % 4) { case 0: v *= w[4]; break; case 1: v = 1 / (2 + v);
          case 2: v += w[t % 8]; }""",
        lambda v, w: jnp.choose(
            TIDS % 4, [v * w[4], 1 / (2 + v) + w[TIDS % 8], v + w[TIDS % 8], v], mode="clip"
        ),
    ),
    (
        """{ T s = 0; for (int j = 0; j < m; ++j) { T d = 1; for (int k = 0; k < j; ++k)
          d *= v + w[k] / 4; s += d * d; } v = s / 8; }""",
        lambda v, w: sum(jnp.prod(v[..., None] + w[:j] / 4, -1) ** 2 for j in range(WEIGHTS)) / 8,
    ),
    (
        """{ T a[16];
          for (int k = 0; k < m; ++k) a[-2 * k + 14] = sin(v * w[k]);
          v = 0;
          for (int k = 0; k < 8; ++k) v += (k + 1) * a[2 * k] / 9; }""",
        _descending,
    ),
]
COLLECTIVE = [
    (
        """{ T s = v * v; for (int b = 16; b; b /= 2) s += __shfl_xor_sync(~0u, s, b);
          v *= rsqrt(s); }""",
        lambda v, w: (_warps(v) * lax.rsqrt((_warps(v) ** 2).sum(-1, keepdims=True))).reshape(
            v.shape
        ),
    ),
    (
        "for (int b = m / 2; b; b /= 2) v += w[b] * __shfl_down_sync(~0u, v, b);",
        lambda v, w: (
            (u := (u := v + w[4] * _shuffled_down(v, 4)) + w[2] * _shuffled_down(u, 2))
            + w[1] * _shuffled_down(u, 1)
        ),
    ),
    (
        """v = __shfl_sync(~0u, v, t * t % 7) * __shfl_sync(~0u, v, 3, 8)
          + __shfl_up_sync(~0u, v, 2, 16);""",
        lambda v, w: (
            v[:, TIDS - LANES + TIDS**2 % 7] * v[:, TIDS // 8 * 8 + 3]
            + v[:, np.where(TIDS % 16 < 2, TIDS, TIDS - 2)]
        ),
    ),
    (
        """{ __shared__ T s[64]; s[t] = v;
          for (int half = blockDim.x / 2; half; half /= 2) {
            __syncthreads();
            if (t < half) s[t] += s[t + half];
          }
          __syncthreads(); v *= s[0] / 8; __syncthreads(); }""",
        lambda v, w: v * v.sum(1, keepdims=True) / 8,
    ),
    (
        """{ __shared__ T tile[64]; T total = 0;
          for (int k = 0; k < m - 5; ++k) {
            tile[t] = w[k] * v + k; __syncthreads();
            for (int j = 0; j < 2 * m; ++j) total += sin(v * tile[j]);
            __syncthreads();
          }
          v = total / 16; }""",
        _tiles,
    ),
    (
        """{ __shared__ T a[64], b[64]; T *from = a, *to = b; a[t] = v;
          for (int k = 0; k < m - 5; ++k) {
            __syncthreads();
            to[t] = from[(t + 1) % 64] * from[(t + 5) % 64] + w[k];
            T* other = from; from = to; to = other;
          }
          v = from[t]; __syncthreads(); }""",
        _stencil,
    ),
    (
        """{ T* bins = (T*)dynamic; if (t < 4) bins[t] = w[t];
          __syncthreads(); atomicAdd(bins + t % 4, v * v / 16); __syncthreads();
          v *= bins[t / 16]; __syncthreads(); }""",
        lambda v, w: v * (w[:4] + (v * v / 16).reshape(BLOCKS, -1, 4).sum(1))[:, TIDS // 16],
    ),
    (
        """for (int k = 0; k < m / 2 && __syncthreads_count(v > T(0.1) * k) >= 20; ++k)
          v *= 1 + w[k] / 4;""",
        _votes,
    ),
    (
        """{ __shared__ struct { T value; int next; } nodes[64]; nodes[t] = {v, t * 7 % 64};
          __syncthreads(); v *= nodes[nodes[(nodes[t].next + 1) % 64].next].value;
            __syncthreads(); }""",
        lambda v, w: v * v[:, (TIDS * 7 + 1) * 7 % 64],
    ),
    (
        """{ __shared__ T tile[64]; T total = 0; tile[t] = v;
          for (int k = 0; k < m - 5; ++k) {
            if (t % 3 != k) tile[t] = v * w[k] + k;
            __syncthreads();
            for (int j = 0; j < m - 1; ++j) total += v * tile[j] * tile[j];
            __syncthreads();
          }
          v = total / 20; }""",
        _ragged_tiles,
    ),
]
STEPS = PRIVATE + COLLECTIVE
SEEDS_PER_ROUND = 7  # Of three steps each.


def _bounded(step):
    return f"{step[0]}\n v = sin(v);", lambda v, w: jnp.sin(step[1](v, w))


def _repeated(step):
    return f"for (int r = 0; r < m / 4; ++r) {{ {step[0]} }}", lambda v, w: step[1](
        step[1](v, w), w
    )


def _branched(step, other):
    code = f"if (v < w[7]) {{ {step[0]} }} else {{ {other[0]} }}"
    return code, lambda v, w: jnp.where(v < w[7], step[1](v, w), other[1](v, w))


def problem(seed, dtype):
    """The kernel, its twin, and arguments. Each round of seeds uses every step."""
    rng = np.random.default_rng(seed)
    number, position = divmod(seed, SEEDS_PER_ROUND)
    order = np.random.default_rng(number).permutation(3 * SEEDS_PER_ROUND) % len(STEPS)
    steps = []
    for index in order[3 * position : 3 * position + 3]:
        step, form = _bounded(STEPS[index]), rng.integers(3)
        if form == 1 and index < len(PRIVATE):
            step = _branched(step, _bounded(PRIVATE[rng.integers(len(PRIVATE))]))
        steps.append(_repeated(step) if form == 2 else step)
    body = "\n".join(code for code, _ in steps)
    source = f"""
        template <class T> struct alignas(16) Four {{ T x, y, z, w; }};
        template <class T>
        __global__ void k(const T* x, const T* w, T gain, T* y, T* sums, int m) {{
          extern __shared__ double dynamic[];
          const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
          T v = x[i];
          {body}
          if (t >= 60) return;
          y[i] += gain * v;
          y[i] *= v;
          atomicAdd(sums + t % 3, v);
        }}"""
    kernel = jk.Module(source).kernel(
        f"k<{'double' if dtype == 'float64' else 'float'}>",
        "x(2,64), w(m), gain() -> y(2,64), sums(3)",
        grid=BLOCKS,
        block=THREADS,
        shared_bytes=32,
        in_place={"y": "x"} if seed % 2 else None,
        zeroed=["sums", "y"][: 2 - seed % 2],
        arguments="x, w, gain, y, sums, m",
    )

    def twin(x, w, gain):
        v = x
        for _, step in steps:
            v = step(v, w)
        start = x * (seed % 2)
        y = jnp.where(TIDS < 60, (start + gain * v) * v, start)
        return y, v[:, :60].reshape(-1, 3).sum(0)

    args = rng.uniform(-0.9, 0.9, (BLOCKS, THREADS)), rng.uniform(-0.9, 0.9, WEIGHTS), 1.5
    return kernel, jax.jit(twin), [np.asarray(x, dtype) for x in args]


# Expressions in `a` and `b`, whose derivatives the compiler's rewrites would change. Each is smooth
# at the points of `exact_problem`, or has one kink there, so central differences give JAX's slope.
EXACT = [
    "a == 1.f ? 0.5f * (a + 1) : (a - 1) / logf(a)",
    "1 != a ? (a * a * a - 1) / (a - 1) : a * a + a + 1",
    "a >= 0.5f && a <= 0.5f ? a * b : b * a",
    "SAME(b, 2) ? sinf(b) : -sinf(-b)",
    "a == b ? a * a * b : b * a * a",
    "fmaxf(a - 1, 0.f) + expm1f(fminf(a - 1, 0.f))",
    "std::max(a, b) + 3 * std::min(a, b)",
    "max(a, 1.f) * b",
    "__saturatef(a - 0.5f) * b",
    "fminf(fmaxf(2 * a - 1, 0.f), 1.f) + b",
    "(a > 1 ? a : 1.f) + (a > 1 ? 1.f : a)",
    "(a >= b ? a : b) * 2 + (a < b ? a : b) * 2",
    "fabsf(a - 1) * (a - 1)",
    "float(__hmax(__half(a), __half(b)))",
    "float(hsin(__half(a))) + float(hexp(__half(-b)))",
    "float(hcos(__nv_bfloat16(a))) * float(hlog(__half(b)))",
    "__high2float(h2sin(__floats2half2_rn(a, b)))",
    "float(__hfma_relu(__half(a), __half(2), __half(-2)))",
    "float(__hadd_sat(__half(a), __half(-1)))",
    "float(__float2half_rz(a * 1.3f)) + __double2float_ru(b / 3.0)",
    "float(__float2half_rd(2049 + a / 4)) == 2048 ? a : 5 * a",
    "__float2int_ru(a / 9 + 0.3f) * b + __float2uint_rd(-a) * a",
    "__float2int_rz(1e20f * b) == INT_MAX ? a * b : 0",
    "__int2float_ru(16777217 + n - 9) == 16777218 ? a : -a",
]
EXACT_POINTS = np.float32(np.meshgrid([0.5, 1, 2], [0.5, 1, 2])).reshape(2, -1)
TERMS_PER_SEED = 6


def exact_problem(seed):
    """A kernel with a row for each of its terms. Each round of seeds uses every term."""
    number, position = divmod(seed, len(EXACT) // TERMS_PER_SEED)
    order = np.random.default_rng(number).permutation(EXACT)
    terms = order[TERMS_PER_SEED * position :][:TERMS_PER_SEED].tolist()
    rows = "\n".join(f"y[{j} * n + i] = {term};" for j, term in enumerate(terms))
    source = f"""#include <cuda_bf16.h>
        #include <cuda_fp16.h>
        #define SAME(x, y) x == y
        __global__ void k(const float* as, const float* bs, float* y, int n) {{
          const int i = threadIdx.x;
          const float a = as[i], b = bs[i];
          {rows}
        }}"""
    signature = f"a(n), b(n) -> y({len(terms)}, n)"
    return jk.Module(source).kernel("k", signature, grid=1, block=lambda d: d.n), terms
