// label = argmin over centroids of |point - centroid|^2, for points of up to 8 coordinates.
//
// Each thread keeps several points in registers, while chunks of centroids pass through shared
// memory as [runs, 8 + 1] packs. Tracking an index costs as much as a distance, so only the best
// run of 8 centroids is tracked, and its distances are then computed again.
#pragma once

#include <limits>

#include "cuda/pack.cuh"
#include "ops/cluster/nearest_centroid/problem.h"

namespace jaxkern::cluster {

constexpr int kNarrowThreads = 128;
constexpr int kNarrowRuns = 64;  // In a chunk.
template <int kWidth>
constexpr int kNarrowPoints = 32 / kWidth;  // Per thread. One load of a centroid serves them all.

// Distances have no sign, so their bits are in the same order, with NaN last. Hopper has one
// instruction for the minimum of three integers.
__device__ inline float min3(float a, float b, float c) {
  return bit_cast<float>(
      min(min(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)), bit_cast<uint32_t>(c)));
}
__device__ inline double min3(double a, double b, double c) { return fmin(fmin(a, b), c); }

// kUsed is how many of the kWidth columns need to be compared.
template <class T, int kWidth, int kUsed>
__global__ void __launch_bounds__(kNarrowThreads)
    nearest_narrow_kernel(const NearestNarrow<T, kWidth> p, unsigned blocks) {
  using A = Accum<T>;
  using Centroid = Pack<A, kWidth>;
  constexpr int kPoints = kNarrowPoints<kWidth>, kChunk = kNarrowRuns * kCentroidRun;
  __shared__ Centroid runs[kNarrowRuns][kCentroidRun + 1];  // Padded, so that runs differ in bank.
  const Position at = p.batch.locate(blockIdx.x / blocks);
  const int first = blockIdx.x % blocks * kNarrowThreads * kPoints + threadIdx.x;

  A x[kPoints][kUsed], best[kPoints];
  int labels[kPoints] = {};
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    const T* const point =
        p.x[at] + int64_t{min(first + i * kNarrowThreads, p.points - 1)} * p.width;
#pragma unroll
    for (int c = 0; c < kUsed; ++c) x[i][c] = c < p.width ? widen(point[c]) : 0;
    best[i] = std::numeric_limits<A>::infinity();
  }
  const auto distance = [&](int i, const Centroid& centroid) {
    A sum = 0;
#pragma unroll
    for (int c = 0; c < kUsed; ++c) {
      const A difference = x[i][c] - centroid.words[c];
      sum = c ? fma(difference, difference, sum) : difference * difference;
    }
    return sum;
  };

  for (int base = 0; base < p.count; base += kChunk) {
    const int count = min(kChunk, p.count - base);
    __syncthreads();
    for (int i = threadIdx.x; i < count * kWidth; i += kNarrowThreads) {
      const int j = i / kWidth;
      runs[j / kCentroidRun][j % kCentroidRun].words[i % kWidth] =
          p.centroids[at][int64_t{base} * kWidth + i];
    }
    __syncthreads();
    int best_runs[kPoints];
    for (int& run : best_runs) run = -1;
#pragma unroll 1
    for (int run = 0; run < count / kCentroidRun; ++run) {
      A minimum[kPoints];
#pragma unroll
      for (int j = 0; j < kCentroidRun; j += 2) {
        const Centroid even = runs[run][j], odd = runs[run][j + 1];
#pragma unroll
        for (int i = 0; i < kPoints; ++i) {
          minimum[i] = min3(j ? minimum[i] : best[i], distance(i, even), distance(i, odd));
        }
      }
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        if (minimum[i] < best[i]) best_runs[i] = run;
        best[i] = minimum[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kPoints; ++i) {
      if (best_runs[i] < 0) continue;
      int found = kCentroidRun - 1;
#pragma unroll
      for (int j = kCentroidRun - 2; j >= 0; --j) {
        if (distance(i, runs[best_runs[i]][j]) <= best[i]) found = j;
      }
      labels[i] = base + best_runs[i] * kCentroidRun + found;
    }
  }
#pragma unroll
  for (int i = 0; i < kPoints; ++i) {
    if (first + i * kNarrowThreads < p.points) p.labels[at][first + i * kNarrowThreads] = labels[i];
  }
}

}  // namespace jaxkern::cluster
