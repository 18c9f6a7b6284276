// Ways to walk a span of entries. Those that join runs of equal ids call emit(id, total) once for
// each, on one subwarp. The first is the run of the entry before `begin`, which may be empty in
// this span. They return how many times this subwarp saw the ids descend.
#pragma once

#include "ops/sparse/scatter/terms.cuh"

namespace jaxkern::sparse {

// Where runs are too rare to look for. It emits every entry.
template <class Terms, class Emit>
__device__ void walk_entries(const Terms& terms, const Tiling& tiling, int begin, int end,
                             Emit emit) {
  const int subwarps = tiling.subwarp_of(kWarpSize);
  for (int first = begin + tiling.subwarp_of(threadIdx.x % kWarpSize); first < end;
       first += subwarps * Terms::kRows) {
    typename Terms::Entry entries[Terms::kRows];
    terms.fetch(first, subwarps, end, entries);
#pragma unroll
    for (const auto& entry : entries) emit(entry.id, terms(entry));
  }
}

// For a few columns in each lane. A subwarp adds up a few consecutive entries, and a segmented scan
// then joins runs across the warp.
template <class Terms, class Combine, class Emit>
__device__ int walk_by_warp(const Terms& terms, Combine combine, const Tiling& tiling, int begin,
                            int end, Emit emit) {
  using Total = typename Terms::Total;
  const int lanes = tiling.lanes, lane = threadIdx.x % kWarpSize, subwarp = tiling.subwarp_of(lane);
  Total identity;
  for (auto& value : identity.at) value = combine.identity();
  Total total = identity;
  int id = begin ? terms.id(begin - 1) : kDropped, descents = 0;

  for (int base = begin; base < end; base += tiling.subwarp_of(kWarpSize) * Terms::kRows) {
    typename Terms::Entry entries[Terms::kRows];
    terms.fetch(base + subwarp * Terms::kRows, 1, end, entries);
    const int last_of_previous = __shfl_up_sync(kFullMask, entries[Terms::kRows - 1].id, lanes);
    if (subwarp) {
      id = last_of_previous;
      total = identity;
    }

    const int head_id = id;
    Total head = total;
    int boundaries = 0;
#pragma unroll
    for (const auto& entry : entries) {
      const bool is_boundary = entry.id != id;
      if (is_boundary && boundaries) emit(id, total);
      if (!boundaries) head = total;
      descents += unsigned(entry.id) < unsigned(id);
      boundaries += is_boundary;
      id = entry.id;
      if (is_boundary) total = identity;
      terms.add(total, entry, combine);
    }

    const unsigned boundary_subwarps =
        __ballot_sync(kFullMask, boundaries && lane == subwarp * lanes);
    const int scan_distance =
        __clz((boundary_subwarps | 1) << (kWarpSize - 1 - lane));  // To the last boundary.
#pragma unroll
    for (int i = 0; i < Terms::kColumns; ++i) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const auto earlier = __shfl_up_sync(kFullMask, total[i], distance);
        if (distance >= lanes && distance <= scan_distance) total[i] = combine(earlier, total[i]);
      }
      // The first subwarp gets the last one's total, and carries it into the next iteration.
      total[i] = __shfl_sync(kFullMask, total[i], (lane + kWarpSize - lanes) % kWarpSize);
      if (subwarp) head[i] = combine(total[i], head[i]);
    }
    id = __shfl_sync(kFullMask, id, kWarpSize - 1);
    if (boundaries) emit(head_id, head);
  }
  if (subwarp == 0) emit(id, total);
  return descents;
}

// For wider rows, where each subwarp has a span of its own. Its lanes load the next few indices
// between them while the rows of the last few arrive.
template <class Terms, class Combine, class Emit>
__device__ int walk_by_subwarp(const Terms& terms, Combine combine, const Tiling& tiling, int begin,
                               int end, Emit emit) {
  constexpr int kRows = Terms::kRows, kLoaderLanes = StridedColumns::kMinLanes;
  const int loader = threadIdx.x % kLoaderLanes;
  const auto broadcast = [](auto value, int row) {
    return __shfl_sync(kFullMask, value, row % kLoaderLanes, kLoaderLanes);
  };
  typename Terms::Total total;
  for (auto& value : total.at) value = combine.identity();
  int id = begin ? terms.id(begin - 1) : kDropped, descents = 0;

  typename Terms::Index next[kRows / kLoaderLanes], local[kRows / kLoaderLanes];
  const auto load_index = [&](int first) {
#pragma unroll
    for (int i = 0; i < kRows / kLoaderLanes; ++i) {
      next[i] = terms.load_index(first + i * kLoaderLanes + loader, end);
    }
  };
  load_index(begin);
  for (int base = begin; __any_sync(kFullMask, base < end); base += kRows) {
#pragma unroll
    for (int i = 0; i < kRows / kLoaderLanes; ++i) {
      local[i] = next[i];
      terms.check(local[i], base + i * kLoaderLanes + loader, end);
    }
    typename Terms::Entry entries[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      entries[i].row = broadcast(local[i / kLoaderLanes].row, i);
      if (Terms::kHasMask) entries[i].id = broadcast(local[i / kLoaderLanes].id, i);
      terms.read(entries[i]);
    }
    load_index(base + kRows);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      auto& entry = entries[i];
      entry.id = broadcast(local[i / kLoaderLanes].id, i);
      entry.weight = broadcast(local[i / kLoaderLanes].weight, i);
      if (Terms::kHasMask) entry.mask_weight = broadcast(local[i / kLoaderLanes].mask_weight, i);
      if (entry.id != id) {
        descents += unsigned(entry.id) < unsigned(id);
        emit(id, total);
        id = entry.id;
        for (auto& value : total.at) value = combine.identity();
      }
      terms.add(total, entry, combine);
    }
  }
  emit(id, total);
  return descents;
}

}  // namespace jaxkern::sparse
