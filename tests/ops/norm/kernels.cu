// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/norm/norm/kernels.cuh"
#include "ops/norm/softmax/kernels.cuh"

using namespace jaxkern;

Norm<float> norm_of(const float* x, const float* weight, float* out, int rows, int n) {
  return {.batch = {1, rows},
          .width = n,
          .eps = 1e-5f,
          .inverse_width = 1.f / n,
          .x = {x, 0, n},
          .weight = {weight, 0, true},
          .out = {out, 0, n}};
}

template <int HELD, int STRIDE>
__global__ void layer_norm(const float* x, const float* weight, float* y, int rows, int n) {
  norm_value_kernel<float, true, RowLayout<4, HELD, STRIDE>>(norm_of(x, weight, y, rows, n));
}

template <int HELD, int STRIDE>
__global__ void layer_norm_gradient(const float* x, const float* weight, const float* d_y,
                                    float* d_x, float* parts, int rows, int n) {
  Norm<float> p = norm_of(x, weight, d_x, rows, n);
  p.tangent = {d_y, 0, n};
  p.weight_sums = {parts, parts, 1, gridDim.x, n};
  norm_gradient_kernel<float, true, RowLayout<4, HELD, STRIDE>>(p, gridDim.x);
}

// Without clusters, a sliced row takes two launches.
template <int STRIDE, int RAGGED>
__global__ void softmax_derivative(const float* x, const float* v, float* stats, float* out,
                                   int rows, int n, int slices, int width, int phase) {
  softmax_kernel<float, true, RowLayout<4, 4, STRIDE>, RAGGED>(
      {{1, rows}, n, {x, 0, n}, {v, 0, n}, {out, 0, n}},
      {unsigned(slices), width, Phase(phase), reinterpret_cast<SoftmaxStats<float>*>(stats)});
}
