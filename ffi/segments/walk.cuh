// Two ways to walk a span of entries. Both call emit(id, total) once for each run of equal ids, on
// one team. The first is the run of the entry before `begin`, of which the span may hold nothing.
// Both return how often this team saw the ids fall.
#pragma once

#include "segments/terms.cuh"

namespace jaxkern {

// For single columns. A team adds up a few consecutive entries, and a segmented scan then joins
// runs across the warp's teams.
template <class Terms, class Combine, class Emit>
__device__ int walk_by_warp(const Terms& terms, Combine combine, const Tiling& tiling, int begin,
                            int end, Emit emit) {
  using Total = typename Terms::Total;
  const int lanes = tiling.lanes, lane = threadIdx.x % kWarp, team = tiling.team_of(lane);
  const Total nothing = {combine.identity()};
  Total total = nothing;
  int id = begin ? terms.id(begin - 1) : kDropped, falls = 0;

  for (int base = begin; base < end; base += tiling.team_of(kWarp) * Terms::kRows) {
    typename Terms::Entry entries[Terms::kRows];
    terms.fetch(base + team * Terms::kRows, 1, end, entries);
    const int last_of_previous = __shfl_up_sync(kAllLanes, entries[Terms::kRows - 1].id, lanes);
    if (team) id = last_of_previous, total = nothing;

    const int head_id = id;
    Total head = total;
    int cuts = 0;
#pragma unroll
    for (const auto& entry : entries) {
      const bool is_cut = entry.id != id;
      if (is_cut && cuts) emit(id, total);
      if (!cuts) head = total;
      falls += unsigned(entry.id) < unsigned(id), cuts += is_cut;
      id = entry.id;
      if (is_cut) total = nothing;
      terms.add(total, entry, combine);
    }

    const unsigned cut_teams = __ballot_sync(kAllLanes, cuts && lane == team * lanes);
    const int reach = __clz((cut_teams | 1) << (kWarp - 1 - lane));  // Back to the nearest cut.
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const auto earlier = __shfl_up_sync(kAllLanes, total[0], distance);
      if (distance >= lanes && distance <= reach) total[0] = combine(earlier, total[0]);
    }
    // The first team gets the last one's total, which it carries on.
    total[0] = __shfl_sync(kAllLanes, total[0], (lane + kWarp - lanes) % kWarp);
    if (team) head[0] = combine(total[0], head[0]);
    id = __shfl_sync(kAllLanes, id, kWarp - 1);
    if (cuts) emit(head_id, head);
  }
  if (team == 0) emit(id, total);
  return falls;
}

// For wider rows, where each team has a span of its own. Its lanes load the next few indices
// between them while the rows of the last few arrive.
template <class Terms, class Combine, class Emit>
__device__ int walk_by_team(const Terms& terms, Combine combine, const Tiling& tiling, int begin,
                            int end, Emit emit) {
  constexpr int kRows = Terms::kRows, kSharers = SpreadColumns::kFewestLanes;
  const int sharer = threadIdx.x % kSharers;
  const auto share = [](auto value, int row) {
    return __shfl_sync(kAllLanes, value, row % kSharers, kSharers);
  };
  typename Terms::Total total;
  for (auto& value : total.at) value = combine.identity();
  int id = begin ? terms.id(begin - 1) : kDropped, falls = 0;

  typename Terms::Index next[kRows / kSharers], own[kRows / kSharers];
  const auto request = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRows / kSharers; ++i)
      next[i] = terms.request(first + i * kSharers + sharer, end);
  };
  request(begin);
  for (int base = begin; __any_sync(kAllLanes, base < end); base += kRows) {
#pragma unroll
    for (int i = 0; i < kRows / kSharers; ++i)
      terms.check(own[i] = next[i], base + i * kSharers + sharer, end);
    typename Terms::Entry entries[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      entries[i].row = share(own[i / kSharers].row, i);
      if (Terms::kHasContest) entries[i].id = share(own[i / kSharers].id, i);
      terms.read(entries[i]);
    }
    request(base + kRows);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      auto& entry = entries[i];
      entry.id = share(own[i / kSharers].id, i);
      entry.weight = share(own[i / kSharers].weight, i);
      if (Terms::kHasContest) entry.entrant_weight = share(own[i / kSharers].entrant_weight, i);
      if (entry.id != id) {
        falls += unsigned(entry.id) < unsigned(id);
        emit(id, total);
        id = entry.id;
        for (auto& value : total.at) value = combine.identity();
      }
      terms.add(total, entry, combine);
    }
  }
  emit(id, total);
  return falls;
}

}  // namespace jaxkern
