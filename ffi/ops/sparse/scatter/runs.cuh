// Reduces sorted entries. Every worker takes an equal span of them, so skew costs nothing.
//
// A span's first and last runs may go on in its neighbours. Their partial totals are the entries of
// a smaller problem of the same kind, so no atomics are needed and results repeat.
//
// A worker is a warp for single columns, and otherwise a subwarp. Totals stay in registers, and no
// shared memory is used.
#pragma once

#include "ops/sparse/scatter/walk.cuh"

namespace jaxkern::sparse {

constexpr int kRunThreads = 128;

template <class A>
struct RunState {
  A* carried;            // [batch, spans, 2, width], or null if there is one span.
  int32_t* carried_ids;  // [batch, spans, 2]
  uint8_t* is_written;   // [batch, segments]
  int32_t*
      ascending_runs;  // [batch]: ascending stretches of ids in range. Null after the first level.
};

template <class T, class Lane, bool kMasked, class Combine>
__global__ void __launch_bounds__(kRunThreads, kMasked || sizeof(T) == 8 ? 3
                                               : Lane::kPacked           ? 4
                                                                         : 6)
    segment_runs_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                        const Tiling tiling, const RunState<Accum<T>> state) {
  // A worker with no tile does not return early, since its warp's shuffles need it.
  constexpr bool kByWarp = Lane::kCount == 1;
  const int subwarp = tiling.subwarp_of(threadIdx.x % kWarpSize);
  const int64_t worker =
      kByWarp ? warp_index() : warp_index() * tiling.subwarp_of(kWarpSize) + subwarp;
  const bool has_tile = worker < tiling.workers(p.batch);
  const Tiling::Tile tile = tiling.tile(has_tile ? worker : 0, p.count);
  const Position at = p.batch.locate(tile.item);
  const Lane columns(p.width, tiling.lanes, tile.strip);
  const Terms<T, Lane, kMasked, true> terms(p, at, columns);
  using Total = Values<Accum<T>, Lane::kCount>;

  constexpr int kNone = -2;
  const int64_t slot = 2 * (tile.item * tiling.spans + tile.span);
  int first_id = kNone, last_id = kNone;
  if (state.carried && has_tile) {
    first_id = tile.begin ? terms.id(tile.begin - 1) : kDropped;
    last_id = terms.id(tile.end - 1);
    if (!kByWarp || subwarp == 0) {
      if (columns.first == 0) {
        state.carried_ids[slot] = first_id;
        state.carried_ids[slot + 1] = last_id;
      }
      Total identity;
      for (auto& value : identity.at) value = combine.identity();
      if (first_id == last_id) columns.write(state.carried + (slot + 1) * p.width, identity);
    }
  }

  const int64_t segments_before = tile.item * p.segments;
  const auto emit = [&](int id, Total total) {
    if (id == first_id || id == last_id) {
      return columns.write(state.carried + (slot + (id != first_id)) * p.width, total);
    }
    if (id == kDropped) return;
    if (!std::is_integral_v<T> && p.totals.divisors) {
      const Accum<T> divisor = p.totals.divisor(at, id);
#pragma unroll
      for (auto& value : total.at) value = fast_divide(value, divisor);
    }
    p.totals.template at<T>((segments_before + id) * p.width,
                            [&](auto* row) { columns.write(row, total); });
    if (columns.first == 0) state.is_written[segments_before + id] = 1;
  };
  int descents = 0;
  if constexpr (kByWarp) {
    if (has_tile) descents = walk_by_warp(terms, combine, tiling, tile.begin, tile.end, emit);
  } else {
    descents = walk_by_subwarp(terms, combine, tiling, tile.begin, has_tile ? tile.end : 0, emit);
  }
  if (descents && state.ascending_runs && columns.first == 0) {
    atomicAdd(state.ascending_runs + tile.item, descents);
  }
}

constexpr int kFilledColumns = 256;  // By one warp.

// Fills the segments that had no entry, a warp's worth at a time. Ids that were not sorted after
// all turn every segment into NaN.
template <class A>
__global__ void segment_gaps_kernel(const Totals<A> totals, const RunState<A> state, int64_t items,
                                    int segments, int width) {
  const int strips = ceil_div(width, kFilledColumns), lane = threadIdx.x % kWarpSize;
  const int64_t first = warp_index() / strips * kWarpSize, local = first + lane;
  const int column = warp_index() % strips * kFilledColumns;
  const int columns = min(kFilledColumns, width - column);
  const bool exists = local < items * segments;
  const bool is_unsorted = exists && state.ascending_runs[items == 1 ? 0 : local / segments] > 1;
  const unsigned unsorted = __ballot_sync(kFullMask, is_unsorted);
  const unsigned wanted = unsorted | __ballot_sync(kFullMask, exists && !state.is_written[local]);
  if (!wanted) return;
  const auto fill = [&](int row, int i) {
    totals.put((first + row) * width + column + i,
               unsorted >> row & 1 ? std::numeric_limits<A>::quiet_NaN() : totals.empty);
  };
  if (columns < kWarpSize) {
    for (int i = lane; i < kWarpSize * columns; i += kWarpSize) {
      if (wanted >> i / columns & 1) fill(i / columns, i % columns);
    }
    return;
  }
  for (unsigned rows = wanted; rows; rows &= rows - 1) {
    for (int i = lane; i < columns; i += kWarpSize) fill(__ffs(rows) - 1, i);
  }
}

}  // namespace jaxkern::sparse
