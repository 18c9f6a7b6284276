// What the chunked kernels have in common. A chunk's steps are the rows of a square tile.
#pragma once

#include "cuda/mma/pipeline.cuh"
#include "ops/scan/linear_attention/chunked.h"

namespace jaxkern::scan {

static_assert(kChunkSteps == kTileSize);
constexpr int kNarrowKeyTiles = kNarrowKeyWidth / kTileSize;

using ChunkAccumulator = Accumulator<kTileSize>;
template <class T>
using ChunkFragment = FragmentA<T, kTileSize>;
using RowPair = Values<float, 2>;  // For this thread's two rows of an accumulator.

__device__ inline int row_of(int half) { return ChunkAccumulator::row_in_warpgroup(half); }
__device__ inline int column_of(int i) {
  return ChunkAccumulator::first_column() + ChunkAccumulator::offset(i);
}

// Whether an element is on or below the diagonal. In this form it is one comparison to a constant.
__device__ inline bool is_lower(int half, int i) {
  return ChunkAccumulator::offset(i) - 8 * half <= row_of(0) - ChunkAccumulator::first_column();
}

__device__ inline RowPair load_by_row(const float* vector, float scale = 1) {
  return {scale * vector[row_of(0)], scale * vector[row_of(1)]};
}

template <class T>
__device__ ChunkFragment<T> rounded(ChunkAccumulator& x, float scale = 1) {
  return ChunkFragment<T>::of([&](int half, int i) { return scale * x.at(half, i); });
}

__device__ inline float clamped_log2_decay(float log_decay) {
  return (log_decay < kMinLogDecay ? kMinLogDecay : log_decay) * kLog2E;
}

// Called by one warp, with the terms of two neighbouring steps in each lane.
__device__ inline Values<float, 2> cumulative_sums(Values<float, 2> terms) {
  const int lane = threadIdx.x % kWarpSize;
  float sum = terms[0] + terms[1];
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullMask, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  return {sum - terms[1], sum};
}

// Stores d_V = diag(beta) Y.
template <class T>
__device__ void store_d_value(const SquareTile<T>& d_updates, const float* beta,
                              const TileArray<T>& d_value, TileIndex index) {
  for_copied_packs(d_value, d_updates, index, [&](const auto& pack, T* to, bool is_inside) {
    const float factor = beta[(&pack - d_updates.packs[0]) / kPacksPerTileRow];
    auto values = bit_cast<Pack<T, kPackSize<T>>>(reinterpret_cast<const uint4&>(pack)).values();
    for (float& value : values.at) value *= factor;
    if (is_inside) store(to, values);
  });
}

}  // namespace jaxkern::scan
