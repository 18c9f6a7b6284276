// Reduces unsorted entries into few segments. Each thread has a total of its own for every segment,
// in its own bank of shared memory: no atomics, no conflicts, and results that repeat.
//
// A block takes a span of entries. Its warps then reduce the table across threads, and a second
// kernel adds the spans. Shared memory: the table, [1 + segments, threads].
#pragma once

#include "cuda/mma/ptx.cuh"
#include "ops/sparse/scatter/terms.cuh"

namespace jaxkern::sparse {

constexpr int kTableThreads = 128;
constexpr int kTableRows = 16;  // In flight for each thread, since the tables leave room for few.

// `element` counts over [batch, segments, width].
template <class A>
__device__ void finish_total(const Totals<A>& totals, Batch batch, int segments, int width,
                             int64_t element, A value) {
  if (!std::is_integral_v<A> && totals.divisors) {
    const int64_t segment = element / width;
    value =
        fast_divide(value, totals.divisor(batch.locate(segment / segments), segment % segments));
  }
  totals.put(element, value);
}

// `parts` is [batch, segments, width, spans], or null if there is one span.
template <class T, bool kMasked, class Combine>
__global__ void __launch_bounds__(kTableThreads, 4)
    segment_tables_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                          const Tiling tiling, Accum<T>* parts) {
  using A = Accum<T>;
  double* const table_memory = dynamic_shared_memory<double>();  // The first row is for kDropped.
  A* const table = reinterpret_cast<A*>(table_memory) + kTableThreads;
  A* const local = table + threadIdx.x;
  for (int id = kDropped; id < p.segments; ++id) local[id * kTableThreads] = combine.identity();

  const Tiling::Tile tile = tiling.tile(blockIdx.x, p.count);
  const OneColumn column(p.width, tiling.lanes, tile.strip);
  const Terms<T, OneColumn, kMasked, false> terms(p, p.batch.locate(tile.item), column);
  const int subwarps = tiling.subwarp_of(kTableThreads);
  for (int j = tile.begin + tiling.subwarp_of(threadIdx.x); j < tile.end;
       j += kTableRows * subwarps) {
    typename decltype(terms)::Entry entries[kTableRows];
    terms.fetch(j, subwarps, tile.end, entries);
#pragma unroll
    for (const auto& entry : entries) {
      A& total = local[entry.id * kTableThreads];
      total = combine(total, terms(entry)[0]);
    }
  }
  __syncthreads();

  const int lane = threadIdx.x % kWarpSize;
  for (int id = threadIdx.x / kWarpSize; id < p.segments; id += kTableThreads / kWarpSize) {
    A total = combine.identity();
    for (int i = lane; i < kTableThreads; i += kWarpSize) {
      total = combine(total, table[id * kTableThreads + i]);
    }
    total = reduce_subwarps(total, tiling.lanes, combine);
    if (lane >= tiling.lanes || column.first >= p.width) continue;
    const int64_t element = (tile.item * p.segments + id) * p.width + column.first;
    if (parts) {
      parts[element * tiling.spans + tile.span] = total;
    } else {
      finish_total(p.totals, p.batch, p.segments, p.width, element, total);
    }
  }
}

// A warp for each element of the totals.
template <class A, class Combine>
__global__ void segment_parts_kernel(const Totals<A> totals, const Combine combine, Batch batch,
                                     int segments, int width, const A* parts, int spans) {
  const int64_t element = warp_index();
  if (element >= batch.size() * segments * width) return;
  A total = combine.identity();
#pragma unroll 8
  for (int i = threadIdx.x % kWarpSize; i < spans; i += kWarpSize) {
    total = combine(total, parts[element * spans + i]);
  }
  total = reduce_subwarps(total, 1, combine);
  if (threadIdx.x % kWarpSize == 0) finish_total(totals, batch, segments, width, element, total);
}

}  // namespace jaxkern::sparse
