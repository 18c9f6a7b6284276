// Reduces sorted entries. Every worker takes an equal span of them, so skew costs nothing.
//
// A span's first and last runs may go on in its neighbours. Their partial totals are the entries of
// a smaller problem of the same kind, so no atomics are needed and results repeat.
#pragma once

#include "segments/walk.cuh"

namespace jaxkern {

constexpr int kRunThreads = 128;

template <class A>
struct Ledger {
  A* carried;            // [batch, spans, 2, width], or null if there is one span.
  int32_t* carried_ids;  // [batch, spans, 2]
  uint8_t* is_written;   // [batch, segments]
  int32_t* ascents;  // [batch]: ascending stretches of ids in range. Null after the first level.
};

template <class T, class Lane, bool kContested, class Combine>
__global__ void __launch_bounds__(kRunThreads, kContested || sizeof(T) == 8 ? 3
                                               : Lane::kPacked              ? 4
                                                                            : 6)
    segment_runs_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                        const Tiling tiling, const Ledger<Wide<T>> ledger) {
  // A worker is a warp for single columns, and otherwise a team. One with no tile stays, since
  // its warp's shuffles need it.
  constexpr bool kByWarp = Lane::kCount == 1;
  const int team = tiling.team_of(threadIdx.x % kWarp);
  const int64_t worker = kByWarp ? warp_index() : warp_index() * tiling.team_of(kWarp) + team;
  const bool has_tile = worker < tiling.workers(p.batch);
  const Tiling::Tile tile = tiling.tile(has_tile ? worker : 0, p.count);
  const Position at = p.batch.locate(tile.item);
  const Lane columns(p.width, tiling.lanes, tile.strip);
  const Terms<T, Lane, kContested, true> terms(p, at, columns);
  using Total = Values<Wide<T>, Lane::kCount>;

  constexpr int kNone = -2;
  const int64_t slot = 2 * (tile.item * tiling.spans + tile.span);
  int first_id = kNone, last_id = kNone;
  if (ledger.carried && has_tile) {
    first_id = tile.begin ? terms.id(tile.begin - 1) : kDropped;
    last_id = terms.id(tile.end - 1);
    if (!kByWarp || team == 0) {
      if (columns.first == 0) {
        ledger.carried_ids[slot] = first_id, ledger.carried_ids[slot + 1] = last_id;
      }
      Total nothing;
      for (auto& value : nothing.at) value = combine.identity();
      if (first_id == last_id) columns.write(ledger.carried + (slot + 1) * p.width, nothing);
    }
  }

  const int64_t segments_before = tile.item * p.segments;
  const auto emit = [&](int id, Total total) {
    if (id == first_id || id == last_id) {
      return columns.write(ledger.carried + (slot + (id != first_id)) * p.width, total);
    }
    if (id == kDropped) return;
    if (!std::is_integral_v<T> && p.totals.divisors) {
      const Wide<T> divisor = p.totals.divisor(at, id);
#pragma unroll
      for (auto& value : total.at) value = quotient(value, divisor);
    }
    p.totals.template at<T>((segments_before + id) * p.width,
                            [&](auto* row) { columns.write(row, total); });
    if (columns.first == 0) ledger.is_written[segments_before + id] = 1;
  };
  int falls = 0;
  if constexpr (kByWarp) {
    if (has_tile) falls = walk_by_warp(terms, combine, tiling, tile.begin, tile.end, emit);
  } else {
    falls = walk_by_team(terms, combine, tiling, tile.begin, has_tile ? tile.end : 0, emit);
  }
  if (falls && ledger.ascents && columns.first == 0) atomicAdd(ledger.ascents + tile.item, falls);
}

constexpr int kFilledColumns = 256;  // By one warp.

// Fills the segments that had no entry, a warp's worth at a time. Ids that were not sorted after
// all turn every segment into NaN.
template <class A>
__global__ void segment_gaps_kernel(const Totals<A> totals, const Ledger<A> ledger, int64_t items,
                                    int segments, int width) {
  const int strips = ceil_div(width, kFilledColumns), lane = threadIdx.x % kWarp;
  const int64_t first = warp_index() / strips * kWarp, own = first + lane;
  const int column = warp_index() % strips * kFilledColumns;
  const int columns = min(kFilledColumns, width - column);
  const bool exists = own < items * segments;
  const bool is_spoilt = exists && ledger.ascents[items == 1 ? 0 : own / segments] > 1;
  const unsigned spoilt = __ballot_sync(kAllLanes, is_spoilt);
  const unsigned wanted = spoilt | __ballot_sync(kAllLanes, exists && !ledger.is_written[own]);
  if (!wanted) return;
  for (int i = lane; i < kWarp * columns; i += kWarp) {
    const int row = i / columns;
    if (wanted >> row & 1) {
      totals.put((first + row) * width + column + i % columns,
                 spoilt >> row & 1 ? std::numeric_limits<A>::quiet_NaN() : totals.empty);
    }
  }
}

}  // namespace jaxkern
