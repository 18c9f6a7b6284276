// Reduces unsorted entries into many segments, with atomics. Atomics on one address are serialised,
// so three things make them rarer: runs of equal ids are added first, a warp keeps its most common
// segment in registers, and a block caches a sample of its segments in shared memory.
//
// A block takes a span of entries, and each warp a contiguous part of it. Shared memory: a
// direct-mapped cache of totals, [slots, lanes, a lane's columns], and then each slot's segment id.
#pragma once

#include "common/ordered_bits.h"
#include "cuda/mma/ptx.cuh"
#include "ops/sparse/scatter/tables.cuh"
#include "ops/sparse/scatter/walk.cuh"

namespace jaxkern::sparse {

constexpr int kAtomicThreads = 512;
constexpr int kRareRuns = 32;  // Runs are joined if at least one entry in this many continues one.

// A cell is how a total is stored for atomics. For each kind, zero bytes are the identity.

template <class A>
struct SumCells {
  using Cell = A;
  Cell* cells;

  __device__ Cell encode(A value, int64_t) const { return value; }
  __device__ A decode(Cell cell) const { return cell; }
  __device__ static void add(Cell* to, Cell cell) { atomicAdd(to, cell); }
};

// Values as integers in the same order, with NaN above all.
template <class A>
struct ExtremumCells {
  using Cell = uint32_t;
  Cell* cells;
  Extremum<A> extremum_op;
  bool of_magnitudes;
  bool reads_first;  // In a long segment, few entries are a new extremum.

  __device__ Cell encode(A value, int64_t) const {
    if (value != value) return ~0u;
    const Cell order = ordered_bits(of_magnitudes && value <= 0 ? 0 - value : value);
    return extremum_op.is_min ? ~order : order;
  }
  __device__ A decode(Cell cell) const {
    if (cell == 0) return extremum_op.identity();
    const Cell order = extremum_op.is_min ? ~cell : cell;
    if constexpr (std::is_integral_v<A>) return order ^ 1u << 31;
    return from_ordered_bits(order);
  }
  __device__ static void add(Cell* to, Cell cell) { atomicMax(to, cell); }
};

// Sums that do not depend on their order. Each addend is first rounded to a grid so coarse that no
// sum of them in a double is ever rounded. An earlier pass has found the largest addends.
struct ExactCells {
  using Cell = double;
  Cell* cells;
  const uint32_t* magnitudes;
  int headroom;  // log2 of the number of addends, or more.

  __device__ Cell encode(float value, int64_t element) const {
    const int exponent = __ldg(magnitudes + element) >> 23 & 0xff;
    if (exponent == 0xff) return value;  // The sum is not finite, in any order.
    const double rounder =
        bit_cast<double>(uint64_t(exponent - 126 + headroom + 1023) << 52 | 1ull << 51);
    return (value + rounder) - rounder;
  }
  __device__ float decode(Cell cell) const { return cell; }
  __device__ static void add(Cell* to, Cell cell) { atomicAdd(to, cell); }
};

// From sm_90 on, one atomic in global memory adds four floats for the price of one.
template <class Cells, int N>
__device__ void add_in_global_memory(const Cells& kind, typename Cells::Cell* to,
                                     const Values<typename Cells::Cell, N>& cells) {
  if constexpr (requires { kind.reads_first; }) {
    // A cell only grows, so a stale copy of it costs at most a needless atomic.
    static_assert(N == 1);
    if (kind.reads_first && __ldca(to) >= cells[0]) return;
  }
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4 && std::is_same_v<Cells, SumCells<float>>) {
    atomicAdd(reinterpret_cast<float4*>(to), bit_cast<float4>(cells));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) Cells::add(to + i, cells[i]);
  }
}

// The segment `id` may be cached in slot id % slots, a power of two.
template <class T, bool kMasked, class Lane, class Combine, class Cells>
__global__ void __launch_bounds__(kAtomicThreads, 2)
    segment_atomics_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                           const Tiling tiling, const Cells cells, int slots) {
  using Cell = typename Cells::Cell;
  double* const cache_memory = dynamic_shared_memory<double>();
  using Total = Values<Accum<T>, Lane::kCount>;
  using LaneCells = Values<Cell, Lane::kCount>;
  LaneCells* const cached = reinterpret_cast<LaneCells*>(cache_memory);  // [slots, lanes]
  int* const tags = reinterpret_cast<int*>(cached + slots * tiling.lanes);

  const Tiling::Tile tile = tiling.tile(blockIdx.x, p.count);
  const Lane column(p.width, tiling.lanes, tile.strip);
  const Terms<T, Lane, kMasked, false> terms(p, p.batch.locate(tile.item), column);
  const int lane = threadIdx.x % kWarpSize, lane_column = lane & (tiling.lanes - 1);
  const int count = tile.end - tile.begin;

  const int sample = tile.begin + __umulhi(threadIdx.x * 0x9e3779b9u, count);
  const int sampled = terms.id(sample), previous = sample ? terms.id(sample - 1) : kDropped;
  for (int i = threadIdx.x; i < slots * tiling.lanes; i += blockDim.x) cached[i] = {};
  for (int i = threadIdx.x; i < slots; i += blockDim.x) tags[i] = i;
  __syncthreads();
  if (sampled != kDropped) atomicExch(tags + (sampled & (slots - 1)), sampled);
  const bool has_runs = __syncthreads_count(sampled == previous) * kRareRuns >= blockDim.x;
  const int votes = __popc(__match_any_sync(kFullMask, sampled)) * (sampled != kDropped);
  const int voter =
      reduce_subwarps(votes * kWarpSize + lane, 1, [](int a, int b) { return max(a, b); });
  const int most_common = __shfl_sync(kFullMask, sampled, voter % kWarpSize);

  const int64_t first = tile.item * p.segments * p.width + column.first;
  Cell* const local_cells = keep_in_register(cells.cells + first);
  const unsigned width = p.width;
  const auto add = [&](unsigned id, const Total& total) {
    if (int(id) == kDropped || column.first >= p.width) return;
    const int slot = id & (slots - 1);
    LaneCells terms;
#pragma unroll
    for (int i = 0; i < Lane::kCount; ++i) {
      terms[i] = cells.encode(total[i], first + uint64_t{id} * width + i);
    }
    if (tags[slot] != id) {
      return add_in_global_memory(cells, local_cells + uint64_t{id} * width, terms);
    }
#pragma unroll
    for (int i = 0; i < Lane::kCount; ++i) {
      Cells::add(&cached[slot * tiling.lanes + lane_column][i], terms[i]);
    }
  };

  const int step = tiling.subwarp_of(kWarpSize) * Lane::kRows, warps = blockDim.x / kWarpSize;
  const int warp_entries = ceil_div(count, warps * step) * step,
            skipped = threadIdx.x / kWarpSize * warp_entries;
  if (skipped < count) {
    Total most_common_total;
    for (auto& value : most_common_total.at) value = combine.identity();
    const auto emit = [&](int id, const Total& total) {
      if (id != most_common) return add(id, total);
#pragma unroll
      for (int i = 0; i < Lane::kCount; ++i) {
        most_common_total[i] = combine(most_common_total[i], total[i]);
      }
    };
    const int begin = tile.begin + skipped, end = begin + min(warp_entries, count - skipped);
    if (has_runs) {
      walk_by_warp(terms, combine, tiling, begin, end, emit);
    } else {
      walk_entries(terms, tiling, begin, end, emit);
    }
#pragma unroll
    for (auto& value : most_common_total.at) value = reduce_subwarps(value, tiling.lanes, combine);
    if (lane < tiling.lanes) add(most_common, most_common_total);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < slots * tiling.lanes; i += blockDim.x) {
    const LaneCells totals = cached[i];
    bool is_used = false;
    for (const Cell total : totals.at) is_used |= total != 0;
    if (is_used) {
      add_in_global_memory(cells, local_cells + int64_t{tags[tiling.subwarp_of(i)]} * width,
                           totals);
    }
  }
}

template <class A, class Cells>
__global__ void segment_cells_kernel(const Totals<A> totals, const Cells cells, Batch batch,
                                     int segments, int width) {
  const int64_t element = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (element >= batch.size() * segments * width) return;
  finish_total(totals, batch, segments, width, element, A(cells.decode(cells.cells[element])));
}

}  // namespace jaxkern::sparse
