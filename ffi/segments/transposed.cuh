// The gradients that go from segments back to entries.
#pragma once

#include "segments/terms.cuh"

namespace jaxkern {

template <class Lane>
constexpr int kSpreadRows = Lane::kCount == 1 ? 8 : 4;

// A span is what the teams of one warp have in flight.
template <class T, class Lane, bool kContested>
__global__ void segment_spread_kernel(const __grid_constant__ Spread<T> p, const Tiling tiling) {
  const Tiling::Tile tile = tiling.tile(warp_index(), p.count);
  if (tile.item >= p.batch.size()) return;
  const Position at = p.batch.locate(tile.item);
  const Lane columns(p.width, tiling.lanes, tile.strip);
  const int first = tile.begin + tiling.team_of(threadIdx.x % kWarp), step = tiling.team_of(kWarp);

  int ids[kSpreadRows<Lane>];
  typename Lane::template Loaded<T> cotangents[kSpreadRows<Lane>], entrants[kSpreadRows<Lane>],
      peaks[kSpreadRows<Lane>];
#pragma unroll
  for (int i = 0; i < kSpreadRows<Lane>; ++i) {
    const int j = min(first + i * step, tile.end - 1);
    ids[i] = __ldg(p.ids[at] + j);
    if constexpr (kContested) entrants[i] = columns.read(columns.in(p.contest.entrants[at]), j);
  }
#pragma unroll
  for (int i = 0; i < kSpreadRows<Lane>; ++i) {
    ids[i] = p.checked(ids[i]);
    cotangents[i] = columns.read(columns.in(p.cotangents[at]), max(ids[i], 0));
    if constexpr (kContested)
      peaks[i] = columns.read(columns.in(p.contest.peaks[at]), max(ids[i], 0));
  }
#pragma unroll
  for (int i = 0; i < kSpreadRows<Lane>; ++i) {
    auto values = Lane::template widened<T>(cotangents[i]);
#pragma unroll
    for (int c = 0; c < Lane::kCount; ++c) {
      bool counts = ids[i] != kDropped;
      if constexpr (kContested) {
        counts &=
            Lane::template widened<T>(entrants[i])[c] == Lane::template widened<T>(peaks[i])[c];
      }
      if (!counts) values[c] = 0;
    }
    const int j = first + i * step;
    if (j < tile.end) columns.write(p.out[at] + int64_t{j} * p.width, values);
  }
}

// A team for each entry. `tiling` has the strips of a row, which the team walks.
template <class T, class Lane>
__global__ void segment_dots_kernel(const __grid_constant__ Dots<T> p, const Tiling tiling) {
  const int64_t item = warp_index() / tiling.spans;
  if (item >= p.batch.size()) return;
  const Position at = p.batch.locate(item);
  const int j =
      (warp_index() - item * tiling.spans) * tiling.span + tiling.team_of(threadIdx.x % kWarp);
  const int id = j < p.count ? p.checked(p.ids[at][j]) : kDropped;
  const int row = j < p.count && p.rows ? p.rows[at][j] : j;
  const bool counts = id != kDropped && unsigned(row) < unsigned(p.row_count);
  const Wide<T> weight = counts && p.contest.weights ? p.contest.weights[at][j] : 1;

  Wide<T> dot = 0;
  for (int strip = 0; counts && strip < tiling.strips; ++strip) {
    const Lane columns(p.width, tiling.lanes, strip);
    const auto value = Lane::template widened<T>(columns.read(columns.in(p.values[at]), row));
    const auto cotangent =
        Lane::template widened<T>(columns.read(columns.in(p.cotangents[at]), id));
    auto peak = value;
    if (p.contest)
      peak = Lane::template widened<T>(columns.read(columns.in(p.contest.peaks[at]), id));
#pragma unroll
    for (int c = 0; c < Lane::kCount; ++c) {
      const bool has = columns.first + (Lane::kPacked ? 0 : c * kWarp) < p.width;
      if (has && (!p.contest || Contest<T>::is_won(weight, value[c], peak[c]))) {
        dot += value[c] * cotangent[c];
      }
    }
  }
  for (int distance = 1; distance < tiling.lanes; distance *= 2) {
    dot += __shfl_xor_sync(kAllLanes, dot, distance);
  }
  if (j < p.count && (threadIdx.x & (tiling.lanes - 1)) == 0) p.out[at][j] = dot;
}

}  // namespace jaxkern
