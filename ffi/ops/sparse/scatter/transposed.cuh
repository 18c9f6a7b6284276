// The transposes of a scatter, which carry gradients from segments back to entries:
//
//   Gather   out[j] = cotangents[ids[j]]
//   Dots     out[j] = cotangents[ids[j]] . values[rows[j]]
//
// A subwarp takes an entry, as terms.cuh lays it out. No shared memory is used.
#pragma once

#include "ops/sparse/scatter/terms.cuh"

namespace jaxkern::sparse {

template <class Lane>
constexpr int kGatherRows = Lane::kCount == 1 ? 8 : 4;

// A span is what the subwarps of one warp have in flight.
template <class T, class Lane, bool kMasked>
__global__ void segment_gather_kernel(const __grid_constant__ Gather<T> p, const Tiling tiling) {
  const Tiling::Tile tile = tiling.tile(warp_index(), p.count);
  if (tile.item >= p.batch.size()) return;
  const Position at = p.batch.locate(tile.item);
  const Lane columns(p.width, tiling.lanes, tile.strip);
  const int first = tile.begin + tiling.subwarp_of(threadIdx.x % kWarpSize),
            step = tiling.subwarp_of(kWarpSize);

  int ids[kGatherRows<Lane>];
  typename Lane::template Loaded<T> cotangents[kGatherRows<Lane>], inputs[kGatherRows<Lane>],
      extrema[kGatherRows<Lane>];
#pragma unroll
  for (int i = 0; i < kGatherRows<Lane>; ++i) {
    const int j = min(first + i * step, tile.end - 1);
    ids[i] = __ldg(p.ids[at] + j);
    if constexpr (kMasked) inputs[i] = columns.read(columns.in(p.mask.inputs[at]), j);
  }
#pragma unroll
  for (int i = 0; i < kGatherRows<Lane>; ++i) {
    ids[i] = p.checked(ids[i]);
    cotangents[i] = columns.read(columns.in(p.cotangents[at]), max(ids[i], 0));
    if constexpr (kMasked) {
      extrema[i] = columns.read(columns.in(p.mask.extrema[at]), max(ids[i], 0));
    }
  }
#pragma unroll
  for (int i = 0; i < kGatherRows<Lane>; ++i) {
    auto values = Lane::template widened<T>(cotangents[i]);
#pragma unroll
    for (int c = 0; c < Lane::kCount; ++c) {
      bool counts = ids[i] != kDropped;
      if constexpr (kMasked) {
        counts &=
            Lane::template widened<T>(inputs[i])[c] == Lane::template widened<T>(extrema[i])[c];
      }
      if (!counts) values[c] = 0;
    }
    const int j = first + i * step;
    if (j < tile.end) columns.write(p.out[at] + int64_t{j} * p.width, values);
  }
}

// A subwarp for each entry. It loops over the strips of the row.
template <class T, class Lane>
__global__ void segment_dots_kernel(const __grid_constant__ Dots<T> p, const Tiling tiling) {
  const int64_t item = warp_index() / tiling.spans;
  if (item >= p.batch.size()) return;
  const Position at = p.batch.locate(item);
  const int j = (warp_index() - item * tiling.spans) * tiling.span +
                tiling.subwarp_of(threadIdx.x % kWarpSize);
  const int id = j < p.count ? p.checked(p.ids[at][j]) : kDropped;
  const int row = j < p.count && p.rows ? p.rows[at][j] : j;
  const bool counts = id != kDropped && unsigned(row) < unsigned(p.row_count);
  const Accum<T> weight = counts && p.mask.weights ? p.mask.weights[at][j] : 1;

  Accum<T> dot = 0;
  for (int strip = 0; counts && strip < tiling.strips; ++strip) {
    const Lane columns(p.width, tiling.lanes, strip);
    const auto value = Lane::template widened<T>(columns.read(columns.in(p.values[at]), row));
    const auto cotangent =
        Lane::template widened<T>(columns.read(columns.in(p.cotangents[at]), id));
    auto extremum = value;
    if (p.mask) {
      extremum = Lane::template widened<T>(columns.read(columns.in(p.mask.extrema[at]), id));
    }
#pragma unroll
    for (int c = 0; c < Lane::kCount; ++c) {
      const bool has = columns.first + (Lane::kPacked ? 0 : c * kWarpSize) < p.width;
      if (has && (!p.mask || ArgmaxMask<T>::is_selected(weight, value[c], extremum[c]))) {
        dot += value[c] * cotangent[c];
      }
    }
  }
  for (int distance = 1; distance < tiling.lanes; distance *= 2) {
    dot += __shfl_xor_sync(kFullMask, dot, distance);
  }
  if (j < p.count && (threadIdx.x & (tiling.lanes - 1)) == 0) p.out[at][j] = dot;
}

}  // namespace jaxkern::sparse
