// The second step of partial_sums.h, on a GPU.
#pragma once

#include <algorithm>
#include <bit>

#include "support/batch.h"
#include "support/launch.cuh"
#include "support/partial_sums.h"

namespace jaxkern {

constexpr int kSumThreads = 1024;

// blockDim.y threads share each of blockDim.x columns.
template <class T>
__global__ void __launch_bounds__(kSumThreads)
    add_parts_kernel(PartialSums<T> first, PartialSums<T> second, int64_t first_blocks) {
  using A = Wide<T>;
  constexpr int kInFlight = 16;
  __shared__ A of_thread[kSumThreads];
  const bool is_first = blockIdx.x < first_blocks;
  const PartialSums<T> sums = is_first ? first : second;
  const int64_t index = (blockIdx.x - (is_first ? 0 : first_blocks)) * blockDim.x + threadIdx.x;
  const bool is_inside = index < sums.groups * sums.width;

  A sum = 0;
  if (is_inside) {
    const Position at = Batch{sums.groups, sums.width}.locate(index);
    const A* part = sums.part(at.group * sums.count + threadIdx.y) + at.item;
    const int64_t stride = sums.width * blockDim.y;
    for (int64_t left = sums.count - threadIdx.y; left > 0; left -= kInFlight * blockDim.y) {
      const int here = min(left, int64_t{kInFlight * kSumThreads});
      A values[kInFlight], run = 0;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, part += stride)
        values[i] = i * blockDim.y < here ? *part : A(0);
#pragma unroll
      for (const A value : values) run += value;
      sum += run;
    }
  }
  of_thread[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !is_inside) return;
  for (int row = 1; row < blockDim.y; ++row) sum += of_thread[row * blockDim.x + threadIdx.x];
  sums.total[index] = narrow<T>(sum);
}

// Finishes two sums of about as many parts in one launch. Either may be unwanted.
template <class T>
void add_parts(cudaStream_t stream, PartialSums<T> first, PartialSums<T> second = {}) {
  constexpr int64_t kThreadsWanted = 1 << 18, kLeastParts = 4, kDeepest = kSumThreads / 32;
  const auto columns = [](const PartialSums<T>& sums) {
    return sums ? sums.groups * sums.width : 0;
  };
  if (!first && !second) return;
  // Threads share a column only if there are too few columns to fill the card.
  const int64_t useful = std::min(kThreadsWanted / (columns(first) + columns(second)),
                                  (first ? first : second).count / kLeastParts);
  const unsigned depth = std::bit_floor<uint64_t>(std::clamp<int64_t>(useful, 1, kDeepest));
  const dim3 block(std::max(32u, 256 / depth), depth);
  const int64_t first_blocks = ceil_div(columns(first), block.x);
  launch(add_parts_kernel<T>, {first_blocks + ceil_div(columns(second), block.x), block}, stream,
         first, second, first_blocks);
}

}  // namespace jaxkern
