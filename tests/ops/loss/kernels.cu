// This family's kernels behind plain arguments, for the emulator.
#include "emulation.h"
#include "ops/loss/cross_entropy/held.cuh"
#include "ops/loss/cross_entropy/kernels.cuh"

using namespace jaxkern;

__global__ void cross_entropy(const float* z, const int* labels, float* loss, int rows, int n) {
  cross_entropy_value_kernel<float, false>({.batch = {1, rows},
                                            .width = n,
                                            .logits = {z, 0, n},
                                            .labels = {labels, 0, 1},
                                            .loss = {loss, 0, 1}});
}

template <int HELD>
__global__ void cross_entropy_in_place(float* z, const int* labels, const float* d_loss,
                                       float* loss, float* residual, int rows, int n) {
  CrossEntropy<float> p = {.batch = {1, rows},
                           .width = n,
                           .logits = {z, 0, n},
                           .labels = {labels, 0, 1},
                           .loss = {loss, 0, 1},
                           .new_residual = {residual, 0, 2},
                           .residual = {residual, 0, 2},
                           .cotangent = {d_loss, 0, 1},
                           .gradient = {z, 0, n}};
  if (HELD) return cross_entropy_held_kernel<float, false>(p, p, 1, 2);
  cross_entropy_in_place_kernel<float, false>(p, p);
}
