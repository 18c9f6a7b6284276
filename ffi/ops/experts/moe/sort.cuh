// A stable counting sort of the slots by expert. Each block has a run of slots.
//
// One kernel counts each block's ids, unless there is only one block. The other sums those counts
// into the block's first row for each expert, and places its slots a warp at a time. Shared memory
// is a counter for each expert, one for the ids out of range, and a sum for each warp.
#pragma once

#include "cuda/mma/ptx.cuh"
#include "cuda/template.cuh"
#include "ops/experts/moe/problem.h"

namespace jaxkern::experts {

__device__ inline Position sorted_item(const SortSlots& p) {
  return p.batch.locate(blockIdx.x / p.blocks);
}

__device__ inline int bucket_of(const SortSlots& p, int slot) {
  return min(unsigned(p.ids[sorted_item(p)][slot]), unsigned(p.experts));
}

__device__ inline void count_block(const SortSlots& p, int* counters) {
  for (int i = threadIdx.x; i < p.buckets(); i += kSortThreads) counters[i] = 0;
  __syncthreads();
  const int block = blockIdx.x % p.blocks, end = p.first_slot(block + 1);
#pragma unroll 4
  for (int slot = p.first_slot(block) + threadIdx.x; slot < end; slot += kSortThreads) {
    atomicAdd(counters + bucket_of(p, slot), 1);
  }
  __syncthreads();
}

template <class Config>
constexpr Block kCountSlotsBlock = {.threads = kSortThreads};

template <class Config>
JAXKERN_KERNEL count_slots(const SortSlots& p) {
  int* const counters = dynamic_shared_memory<int>();
  count_block(p, counters);
  for (int i = threadIdx.x; i < p.buckets(); i += kSortThreads) {
    p.counts[int64_t{blockIdx.x} * p.buckets() + i] = counters[i];
  }
}

// Returns the sum over earlier threads, plus `carry`, and adds the block's sum to `carry`.
__device__ inline int exclusive_block_sum(int value, int& carry, int* warp_sums) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kFullMask, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = sum;
  __syncthreads();
  int before = 0;
  for (int i = 0; i < kSortWarps; ++i) {
    if (i == warp) before = carry;
    carry += warp_sums[i];
  }
  __syncthreads();
  return before + sum - value;
}

template <class Config>
constexpr Block kPlaceSlotsBlock = {.threads = kSortThreads};

template <class Config>
JAXKERN_KERNEL place_slots(const SortSlots& p) {
  int* const next_row = dynamic_shared_memory<int>();
  const int block = blockIdx.x % p.blocks, lane = threadIdx.x % kWarpSize;
  const Position at = sorted_item(p);
  if (p.blocks == 1) count_block(p, next_row);

  const int32_t* const counts = p.counts + int64_t{blockIdx.x - block} * p.buckets();
  for (int first = 0, rows = 0; first < p.buckets(); first += kSortThreads) {
    const int bucket = first + threadIdx.x;
    int total = 0, in_earlier_blocks = 0;
    if (bucket < p.buckets() && p.blocks == 1) total = next_row[bucket];
    if (bucket < p.buckets() && p.blocks > 1) {
#pragma unroll 16
      for (int other = 0; other < p.blocks; ++other) {
        if (other == block) in_earlier_blocks = total;
        total += counts[other * p.buckets() + bucket];
      }
    }
    const int start = exclusive_block_sum(total, rows, next_row + p.buckets());
    if (bucket < p.buckets()) next_row[bucket] = start + in_earlier_blocks;
    if (block == 0 && bucket < p.experts) {
      p.bounds[at][2 * bucket] = start;
      p.bounds[at][2 * bucket + 1] = start + total;
    }
  }

  const int end = p.first_slot(block + 1);
  for (int first = p.first_slot(block); first < end; first += kSortThreads) {
    const int slot = first + threadIdx.x, bucket = slot < end ? bucket_of(p, slot) : -1;
    const unsigned peers = __match_any_sync(kFullMask, bucket);
    const int leader = __ffs(peers) - 1;
    int row = 0;
    for (int warp = 0; warp < kSortWarps; ++warp) {
      __syncthreads();
      if (warp != threadIdx.x / kWarpSize || lane != leader || bucket < 0) continue;
      row = next_row[bucket];
      next_row[bucket] = row + __popc(peers);
    }
    row = __shfl_sync(kFullMask, row, leader) + __popc(peers & ((1u << lane) - 1));
    if (bucket < 0) continue;
    p.order[at][row] = slot;
    p.tokens[at][row] = slot / p.top;
  }
}

}  // namespace jaxkern::experts
