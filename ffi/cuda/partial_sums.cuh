// The second step of common/partial_sums.h on a GPU: total[i] = sum over p of parts[p][i].
//
// A block takes blockDim.x columns. blockDim.y threads divide each column's parts among them, and
// are then added in order through shared memory.
#pragma once

#include <algorithm>
#include <bit>

#include "common/batch.h"
#include "common/partial_sums.h"
#include "cuda/launch.cuh"

namespace jaxkern {

constexpr int kSumThreads = 1024;

// The first `first_blocks` blocks work on `first`, and the others on `second`.
template <class T>
__global__ void __launch_bounds__(kSumThreads)
    reduce_partials_kernel(PartialSums<T> first, PartialSums<T> second, int64_t first_blocks) {
  using A = Accum<T>;
  constexpr int kInFlight = 16;
  __shared__ A thread_sums[kSumThreads];
  const bool is_first = blockIdx.x < first_blocks;
  const PartialSums<T> sums = is_first ? first : second;
  const int64_t index = (blockIdx.x - (is_first ? 0 : first_blocks)) * blockDim.x + threadIdx.x;
  const bool is_inside = index < sums.groups * sums.width;

  const Position at = Batch{sums.groups, sums.width}.locate(index);
  A sum = 0;
  if (is_inside) {
    const A* part = sums.part(at.group * sums.count + threadIdx.y) + at.item;
    const int64_t stride = sums.width * blockDim.y;
    for (int64_t remaining = sums.count - threadIdx.y; remaining > 0;
         remaining -= kInFlight * blockDim.y) {
      const int count = min(remaining, int64_t{kInFlight * kSumThreads});
      A values[kInFlight], run = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, part += stride) {
        values[i] = i * blockDim.y < count ? *part : A(0);
      }
#pragma unroll
      for (const A value : values) run += value;
      sum += run;
    }
  }
  thread_sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !is_inside) return;
  for (int row = 1; row < blockDim.y; ++row) sum += thread_sums[row * blockDim.x + threadIdx.x];
  sums.total_of(at.group)[at.item] = narrow<T>(sum);
}

// Finishes two sums of about as many parts in one launch. Either may be unwanted.
template <class T>
void reduce_partials(cudaStream_t stream, PartialSums<T> first, PartialSums<T> second = {}) {
  constexpr int64_t kTargetThreads = 1 << 18, kMinPartsPerThread = 4, kMaxDepth = kSumThreads / 32;
  const auto columns = [](const PartialSums<T>& sums) {
    return sums ? sums.groups * sums.width : 0;
  };
  if (!first && !second) return;
  // Several threads take one column only if there are too few columns to fill the card.
  const int64_t useful = std::min(kTargetThreads / (columns(first) + columns(second)),
                                  (first ? first : second).count / kMinPartsPerThread);
  const unsigned depth = std::bit_floor<uint64_t>(std::clamp<int64_t>(useful, 1, kMaxDepth));
  const dim3 block(std::max(32u, 256 / depth), depth);
  const int64_t first_blocks = ceil_div(columns(first), block.x);
  launch(reduce_partials_kernel<T>, {first_blocks + ceil_div(columns(second), block.x), block},
         stream, first, second, first_blocks);
}

}  // namespace jaxkern
