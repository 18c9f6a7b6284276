// Narrow points stay in registers, while chunks of centroids pass through shared memory.
//
// Tracking an index costs as much as a distance. So it is tracked for runs of centroids, and the
// best run is measured again.
#pragma once

#include <limits>

#include "nearest_centroid/problem.h"
#include "support/pack.cuh"

namespace jaxkern {

constexpr int kNarrowThreads = 128;
constexpr int kNarrowRuns = 64;  // In a chunk.
template <int kWidth>
constexpr int kNarrowPoints = 32 / kWidth;  // A thread's, which share each load of a centroid.

// Distances have no sign, so their bits are in the same order, with NaN last. Hopper has one
// instruction for the least of three integers.
__device__ inline float least_of(float a, float b, float c) {
  return bit_cast<float>(
      min(min(bit_cast<uint32_t>(a), bit_cast<uint32_t>(b)), bit_cast<uint32_t>(c)));
}
__device__ inline double least_of(double a, double b, double c) { return fmin(fmin(a, b), c); }

// kUsed is how many of the kWidth columns need to be compared.
template <class T, int kWidth, int kUsed>
__global__ void __launch_bounds__(kNarrowThreads)
    nearest_narrow_kernel(const NearestNarrow<T, kWidth> p, unsigned blocks) {
  using A = Wide<T>;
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
      A least[kPoints];
#pragma unroll
      for (int j = 0; j < kCentroidRun; j += 2) {
        const Centroid even = runs[run][j], odd = runs[run][j + 1];
#pragma unroll
        for (int i = 0; i < kPoints; ++i) {
          least[i] = least_of(j ? least[i] : best[i], distance(i, even), distance(i, odd));
        }
      }
#pragma unroll
      for (int i = 0; i < kPoints; ++i) {
        if (least[i] < best[i]) best_runs[i] = run;
        best[i] = least[i];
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

}  // namespace jaxkern
