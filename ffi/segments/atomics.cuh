// Reduces unsorted entries into many segments, with atomics. Those on one address take turns, so
// three things thin them out: runs are added up first, a warp keeps its commonest segment in
// registers, and a block keeps a sample of its segments in shared memory.
#pragma once

#include "segments/tables.cuh"
#include "segments/walk.cuh"
#include "top_k/key.h"

namespace jaxkern {

constexpr int kAtomicThreads = 512;
constexpr int kSamples = 4;  // For each thread.

// Each kind of cell starts as zero bytes, which `add` leaves out.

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
struct ExtremeCells {
  using Cell = uint32_t;
  Cell* cells;
  Extreme<A> extreme;
  bool of_magnitudes;

  __device__ Cell encode(A value, int64_t) const {
    if (value != value) return ~0u;
    const Cell order = order_of(of_magnitudes && value <= 0 ? 0 - value : value);
    return extreme.is_min ? ~order : order;
  }
  __device__ A decode(Cell cell) const {
    if (cell == 0) return extreme.identity();
    const Cell order = extreme.is_min ? ~cell : cell;
    if constexpr (std::is_integral_v<A>) return order ^ 1u << 31;
    return float_of(Key{order} << 32);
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

// The segment `id` may be cached in slot id % slots, a power of two.
template <class T, bool kContested, class Combine, class Cells>
__global__ void __launch_bounds__(kAtomicThreads, 2)
    segment_atomics_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                           const Tiling tiling, const Cells cells, int slots) {
  using Cell = typename Cells::Cell;
  extern __shared__ double cache_memory[];
  Cell* const cached = reinterpret_cast<Cell*>(cache_memory);  // [slots, lanes]
  int* const tags = reinterpret_cast<int*>(cached + slots * tiling.lanes);

  const Tiling::Tile tile = tiling.tile(blockIdx.x, p.count);
  const OneColumn column(p.width, tiling.lanes, tile.strip);
  const Terms<T, OneColumn, kContested, false> terms(p, p.batch.locate(tile.item), column);
  const int lane = threadIdx.x % kWarp, own_column = lane & (tiling.lanes - 1);
  const int count = tile.end - tile.begin;

  int sampled[kSamples];
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const uint32_t scattered = (threadIdx.x * kSamples + i) * 0x9e3779b9u;
    sampled[i] = terms.id(tile.begin + __umulhi(scattered, count));
  }
  for (int i = threadIdx.x; i < slots * tiling.lanes; i += blockDim.x) cached[i] = 0;
  for (int i = threadIdx.x; i < slots; i += blockDim.x) tags[i] = i;
  __syncthreads();
  for (const int id : sampled) {
    if (id != kDropped) atomicExch(tags + (id & (slots - 1)), id);
  }
  __syncthreads();
  const int votes = __popc(__match_any_sync(kAllLanes, sampled[0])) * (sampled[0] != kDropped);
  const int voter = reduce_teams(votes * kWarp + lane, 1, [](int a, int b) { return max(a, b); });
  const int commonest = __shfl_sync(kAllLanes, sampled[0], voter % kWarp);

  const int64_t first = tile.item * p.segments * p.width + column.first;
  Cell* const own_cells = pinned(cells.cells + first);
  const unsigned width = p.width;
  const auto add = [&](unsigned id, Wide<T> total) {
    if (int(id) == kDropped || column.first >= p.width) return;
    const int slot = id & (slots - 1);
    const Cell cell = cells.encode(total, first + uint64_t{id} * width);
    if (tags[slot] == id) return Cells::add(cached + slot * tiling.lanes + own_column, cell);
    Cells::add(own_cells + uint64_t{id} * width, cell);
  };

  const int step = tiling.team_of(kWarp) * OneColumn::kRows, warps = blockDim.x / kWarp;
  const int share = ceil_div(count, warps * step) * step, skipped = threadIdx.x / kWarp * share;
  if (skipped < count) {
    Wide<T> of_commonest = combine.identity();
    const int begin = tile.begin + skipped;
    walk_by_warp(terms, combine, tiling, begin, begin + min(share, count - skipped),
                 [&](int id, const auto& total) {
                   id == commonest ? void(of_commonest = combine(of_commonest, total[0]))
                                   : add(id, total[0]);
                 });
    of_commonest = reduce_teams(of_commonest, tiling.lanes, combine);
    if (lane < tiling.lanes) add(commonest, of_commonest);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < slots * tiling.lanes; i += blockDim.x) {
    if (cached[i] != 0) Cells::add(own_cells + int64_t{tags[tiling.team_of(i)]} * width, cached[i]);
  }
}

template <class A, class Cells>
__global__ void segment_cells_kernel(const Totals<A> totals, const Cells cells, Batch batch,
                                     int segments, int width) {
  const int64_t element = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (element >= batch.size() * segments * width) return;
  finish_total(totals, batch, segments, width, element, A(cells.decode(cells.cells[element])));
}

}  // namespace jaxkern
