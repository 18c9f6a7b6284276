// Built-in kernels behind plain arguments, for the emulator. In float32, their only inline PTX is
// hints to the compiler and the caches.
#define volatile(...) ("")
#define __builtin_assume(condition)

#include "cross_entropy/kernels.cuh"
#include "linear_scan/kernels.cuh"
#include "norm/kernels.cuh"
#include "sample/kernels.cuh"
#include "softmax/kernels.cuh"
#include "top_k/kernels.cuh"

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

__global__ void cross_entropy_in_place(float* z, const int* labels, const float* d_loss,
                                       float* loss, float* saved, int rows, int n) {
  CrossEntropy<float> p = {.batch = {1, rows},
                           .width = n,
                           .logits = {z, 0, n},
                           .labels = {labels, 0, 1},
                           .loss = {loss, 0, 1},
                           .save = {saved, 0, 2},
                           .saved = {saved, 0, 2},
                           .cotangent = {d_loss, 0, 1},
                           .gradient = {z, 0, n}};
  cross_entropy_in_place_kernel<float, false>(p, p);
}

// Without clusters, a sliced row takes two launches.
template <int SPREAD>
__global__ void softmax_derivative(const float* x, const float* v, float* masses, float* out,
                                   int rows, int n, int slices, int width, int phase) {
  softmax_kernel<float, true, Share<4, 4, SPREAD>>(
      {{1, rows}, n, {x, 0, n}, {v, 0, n}, {out, 0, n}},
      {unsigned(slices), width, Phase(phase), reinterpret_cast<Mass<float>*>(masses)});
}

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
  const float sharpness = 1;
  sample_kernel<float>(
      {{1, rows}, n, {z, 0, n}, {seed, 0, 2}, {top_k}, {&sharpness}, {top_p}, {}, {token, 0, 1}});
}
