// Reduces sorted entries. Every warp takes an equal span of them, so skew costs nothing.
//
// A span's first and last runs may go on in its neighbours. Their partial totals are the entries of
// a smaller problem of the same kind, so no atomics are needed and results repeat.
#pragma once

#include "segments/terms.cuh"

namespace jaxkern {

constexpr int kRunThreads = 128;

// Calls emit(id, total) once for each run of equal ids, on one team. The first is the run of the
// entry before `begin`, of which this span may hold nothing. Returns how often ids fell.
//
// A team adds up a few consecutive entries. A segmented scan then joins runs across the teams.
template <class Terms, class Combine, class Emit>
__device__ int walk_runs(const Terms& terms, Combine combine, const Tiling& tiling, int begin,
                         int end, Emit emit) {
  using Total = typename Terms::Total;
  constexpr int kCount = sizeof(Total) / sizeof(typename Terms::A);
  const int lanes = tiling.lanes, lane = threadIdx.x % kWarp, team = tiling.team_of(lane);
  const auto clear = [&](Total& total) {
    for (auto& value : total.at) value = combine.identity();
  };
  Total total;
  clear(total);
  int id = begin ? terms.id(begin - 1) : kDropped, falls = 0;

  for (int base = begin; base < end; base += tiling.team_of(kWarp) * Terms::kRows) {
    typename Terms::Entry entries[Terms::kRows];
    terms.fetch(base + team * Terms::kRows, 1, end, entries);
    const int last_of_previous = __shfl_up_sync(kAllLanes, entries[Terms::kRows - 1].id, lanes);
    if (team) id = last_of_previous, clear(total);

    const int head_id = id;
    Total head = total;
    bool is_cut = false;
#pragma unroll
    for (const auto& entry : entries) {
      if (entry.id != id) {
        falls += unsigned(entry.id) < unsigned(id);
        is_cut ? emit(id, total) : void(head = total);
        is_cut = true, id = entry.id, clear(total);
      }
      const Total term = terms(entry);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (entry.has_row) total[i] = combine(total[i], term[i]);
      }
    }

    if (lanes < kWarp) {
      const unsigned cuts = __ballot_sync(kAllLanes, is_cut && lane == team * lanes);
      const int reach = __clz((cuts | 1) << (kWarp - 1 - lane));  // Back to the nearest cut.
#pragma unroll 1
      for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
        for (auto& value : total.at) {
          const auto earlier = __shfl_up_sync(kAllLanes, value, distance);
          if (distance <= reach) value = combine(earlier, value);
        }
      }
      // The first team gets the last one's total, which it carries on.
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        total[i] = __shfl_sync(kAllLanes, total[i], (lane + kWarp - lanes) % kWarp);
        if (team) head[i] = combine(total[i], head[i]);
      }
      id = __shfl_sync(kAllLanes, id, kWarp - 1);
    }
    if (is_cut) emit(head_id, head);
  }
  if (team == 0) emit(id, total);
  return falls;
}

template <class A>
struct Ledger {
  A* carried;            // [batch, spans, 2, width], or null if there is one span.
  int32_t* carried_ids;  // [batch, spans, 2]
  uint8_t* is_written;   // [batch, segments]
  int32_t* ascents;  // [batch]: ascending stretches of ids in range. Null after the first level.
};

template <class T, class Lane, bool kContested, class Combine>
__global__ void __launch_bounds__(kRunThreads)
    segment_runs_kernel(const __grid_constant__ Reduce<T> p, const Combine combine,
                        const Tiling tiling, const Ledger<Wide<T>> ledger) {
  const Tiling::Tile tile = tiling.tile(warp_index(), p.count);
  if (tile.item >= p.batch.size()) return;
  const Position at = p.batch.locate(tile.item);
  const Lane columns(p.width, tiling.lanes, tile.strip);
  const Terms<T, Lane, kContested, true> terms(p, at, columns);
  using Total = Values<Wide<T>, Lane::kCount>;

  constexpr int kNone = -2;
  const int64_t slot = 2 * (tile.item * tiling.spans + tile.span);
  int first_id = kNone, last_id = kNone;
  if (ledger.carried) {
    first_id = tile.begin ? terms.id(tile.begin - 1) : kDropped;
    last_id = terms.id(tile.end - 1);
    if (threadIdx.x % kWarp < tiling.lanes) {
      if (columns.first == 0) {
        ledger.carried_ids[slot] = first_id, ledger.carried_ids[slot + 1] = last_id;
      }
      Total nothing;
      for (auto& value : nothing.at) value = combine.identity();
      if (first_id == last_id) columns.write(ledger.carried + (slot + 1) * p.width, nothing);
    }
  }

  const int falls =
      walk_runs(terms, combine, tiling, tile.begin, tile.end, [&](int id, Total total) {
        if (id == first_id || id == last_id) {
          return columns.write(ledger.carried + (slot + (id != first_id)) * p.width, total);
        }
        if (id == kDropped) return;
        if (!std::is_integral_v<T> && p.totals.divisors) {
          const Wide<T> divisor = p.totals.divisor(at, id);
#pragma unroll
          for (auto& value : total.at) value = quotient(value, divisor);
        }
        const int64_t segment = tile.item * p.segments + id;
        p.totals.at(segment * p.width, [&](auto* row) { columns.write(row, total); });
        if (columns.first == 0) ledger.is_written[segment] = 1;
      });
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
