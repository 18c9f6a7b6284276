// Reductions along a row, for every kernel that works on rows.
//
// blockDim.x threads work on one row. That is either a power of two up to a warp, and then the
// block has blockDim.y rows, or it is the whole block. Every thread of a block must reach each
// reduction, so threads that have no row left process one of width 0.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/pack.cuh"

namespace jaxkern {

// A butterfly reduction over groups of `lanes` lanes, rounded up to a power of two.
template <class A, int N, class Combine>
__device__ void warp_reduce(Values<A, N>& values, int lanes, Combine combine) {
  const auto exchange = [&](int distance) {
#pragma unroll
    for (A& value : values.at) value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  };
  if (lanes >= kWarpSize) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) exchange(distance);
  } else {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) exchange(distance);
  }
}

// Gives every thread of the row the same N results, combined in a fixed order.
template <class A, int N, class Combine>
__device__ Values<A, N> row_reduce(Values<A, N> values, A identity, Combine combine) {
  warp_reduce(values, blockDim.x, combine);
  if (blockDim.x <= kWarpSize) return values;

  __shared__ Values<A, N> warp_results[kWarpSize];
  const int warps = blockDim.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  __syncthreads();  // The previous reduction may still be reading.
  if (lane == 0) warp_results[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  const int source = lane & (kFullMask >> __clz(warps - 1));  // lane % bit_ceil(warps)
  for (A& value : values.at) value = identity;
  if (source < warps) values = warp_results[source];
  warp_reduce(values, warps, combine);
  return values;
}

template <class A, int N>
__device__ Values<A, N> row_reduce_sum(Values<A, N> values) {
  return row_reduce(values, A{0}, [](A a, A b) { return a + b; });
}

template <class A>
__device__ A row_reduce_sum(A value) {
  return row_reduce_sum(Values<A, 1>{value})[0];
}

template <class A>
__device__ A row_reduce_max(A value) {
  return row_reduce(Values<A, 1>{value}, value, [](A a, A b) { return fmax(a, b); })[0];
}

// The block for about `threads_per_row`. Rows of up to a warp fill a block of `small_block`.
inline dim3 row_block(int64_t threads_per_row, int max_threads, int small_block = 128) {
  if (threads_per_row > kWarpSize) {
    return dim3(std::min<int64_t>(ceil_div(threads_per_row, kWarpSize) * kWarpSize, max_threads));
  }
  const unsigned threads = std::bit_ceil(static_cast<unsigned>(threads_per_row));
  return dim3(threads, small_block / threads);
}

__device__ inline int64_t row_index() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }

}  // namespace jaxkern
