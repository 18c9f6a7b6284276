// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/sampling/sample/kernels.cuh"
#include "ops/sampling/top_k/kernels.cuh"

using namespace jaxkern;

TopK<float> top_k_of(const float* x, float* values, int* indices, int rows, int n, int k) {
  return {{1, rows}, n, k, {x, 0, n}, {values, 0, k}, {indices, 0, k}};
}

__global__ void top_k_short(const float* x, float* values, int* indices, int rows, int n, int k) {
  top_k_short_kernel(top_k_of(x, values, indices, rows, n, k));
}

__global__ void top_k_first(const float* x, unsigned* winners, int rows, int n, int pieces, int k) {
  top_k_round_kernel(top_k_of(x, nullptr, nullptr, rows, n, k),
                     Round<float>{{x, 0, n}, n, unsigned(pieces), reinterpret_cast<Key*>(winners)});
}

__global__ void top_k_last(const float* x, const unsigned* keys, float* values, int* indices,
                           int rows, int n, int pieces, int k) {
  top_k_round_kernel(
      top_k_of(x, values, indices, rows, n, k),
      Round<Key>{{reinterpret_cast<const Key*>(keys), 0, pieces * k}, pieces * k, 1, nullptr});
}

__global__ void top_k_merge(const float* x, const unsigned* from, int run, unsigned* to,
                            float* values, int* indices, int rows, int n, int k) {
  top_k_merge_kernel(top_k_of(x, values, indices, rows, n, k), reinterpret_cast<const Key*>(from),
                     reinterpret_cast<Key*>(to), run);
}

__global__ void sample(const float* z, const int* seed, const int* top_k, const float* top_p,
                       int* token, int rows, int n) {
  const float inverse_temperature = 1;
  sample_kernel<float>({{1, rows},
                        n,
                        {z, 0, n},
                        {seed, 0, 2},
                        {top_k},
                        {&inverse_temperature},
                        {top_p},
                        {},
                        {token, 0, 1}});
}
