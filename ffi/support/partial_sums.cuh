// The second step of partial_sums.h, on a GPU.
#pragma once

#include "support/launch.cuh"
#include "support/partial_sums.h"

namespace jaxkern {

constexpr int kSumColumns = 32;  // One coalesced read a warp.
constexpr int kSumDepth = 32;    // The most warps that share a column's parts.

template <class A>
__global__ void __launch_bounds__(kSumColumns* kSumDepth)
    add_parts_kernel(PartialSums<A> first, PartialSums<A> second, int64_t first_blocks) {
  __shared__ A of_warp[kSumDepth][kSumColumns];
  const bool is_first = blockIdx.x < first_blocks;
  const PartialSums<A> sums = is_first ? first : second;
  const int64_t index = (blockIdx.x - (is_first ? 0 : first_blocks)) * kSumColumns + threadIdx.x;
  const bool is_inside = index < sums.groups * sums.width;

  A sum = 0;
  if (is_inside) {
    const A* column = sums.part(index / sums.width * sums.count) + index % sums.width;
#pragma unroll 8
    for (int64_t part = threadIdx.y; part < sums.count; part += blockDim.y) {
      sum += column[part * sums.width];
    }
  }
  of_warp[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !is_inside) return;
  for (int warp = 1; warp < blockDim.y; ++warp) sum += of_warp[warp][threadIdx.x];
  sums.total[index] = sum;
}

// Finishes two sums of about as many parts in one launch. Either may be unwanted.
template <class A>
void add_parts(cudaStream_t stream, PartialSums<A> first, PartialSums<A> second = {}) {
  if (!first && !second) return;
  const auto blocks = [](const PartialSums<A>& sums) {
    return sums ? ceil_div(sums.groups * sums.width, kSumColumns) : 0;
  };
  const int64_t parts = first ? first.count : second.count;
  const dim3 block(kSumColumns, std::min<int64_t>(ceil_div(parts, 8), kSumDepth));
  launch(add_parts_kernel<A>, {blocks(first) + blocks(second), block}, stream, first, second,
         blocks(first));
}

}  // namespace jaxkern
