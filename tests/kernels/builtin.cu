// Built-in kernels behind plain arguments, for the emulator. In float32, their only inline PTX is
// hints to the compiler and the caches.
#define volatile(...) ("")
#define __builtin_assume(condition)

#include "cross_entropy/kernels.cuh"
#include "linear_scan/kernels.cuh"
#include "norm/kernels.cuh"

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

template <int HELD, int SPREAD>
__global__ void layer_norm(const float* x, const float* weight, float* y, int rows, int n) {
  norm_value_kernel<float, true, Share<4, HELD, SPREAD>>(norm_of(x, weight, y, rows, n));
}

template <int HELD, int SPREAD>
__global__ void layer_norm_gradient(const float* x, const float* weight, const float* d_y,
                                    float* d_x, float* parts, int rows, int n) {
  Norm<float> p = norm_of(x, weight, d_x, rows, n);
  p.direction = {d_y, 0, n};
  p.weight_sums = {parts, parts, 1, gridDim.x, n};
  norm_gradient_kernel<float, true, Share<4, HELD, SPREAD>>(p, gridDim.x);
}

__global__ void cross_entropy(const float* z, const int* labels, float* loss, int rows, int n) {
  cross_entropy_value_kernel<float, false>({.batch = {1, rows},
                                            .width = n,
                                            .logits = {z, 0, n},
                                            .labels = {labels, 0, 1},
                                            .loss = {loss, 0, 1}});
}

// One tile along time: the look-back between tiles counts on the order that a GPU starts blocks in.
__global__ void linear_scan(const float* a, const float* b, float* h, int steps, int channels) {
  const LinearScan<float> p = {
      .batch = {1, 1}, .steps = steps, .channels = channels, .a = {a}, .source = {b}, .out = {h}};
  linear_scan_kernel<float, Pass::kValue, 0>(p, {channels, 1, gridDim.x});
}
