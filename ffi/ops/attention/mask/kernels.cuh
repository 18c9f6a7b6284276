// Classifies a mask's tiles, as problem.h describes.
//
// A warp takes a tile. Its lanes evaluate 32 keys of one query at a time, so they read an array of
// bools in order. Each lane collects the bits of its own keys. For a mixed tile, ballots transpose
// those, and both orientations pass through shared memory into the accumulator's layout.
#pragma once

#include "ops/attention/mask/problem.h"
#include "ops/attention/pairs.cuh"

namespace jaxkern::attention {

constexpr int kClassifyWarps = 4;

// From 64 rows of 64 bits, one thread's word.
__device__ inline uint32_t word_of_thread(const uint64_t* rows, int thread) {
  const auto own_columns = [&](int row) {
    const uint64_t pairs = rows[row] >> thread % 4 * 2 & 0x0303030303030303;
    return uint32_t(pairs) | uint32_t(pairs >> 32) << 2;
  };
  const int row = thread / kWarpSize * 16 + thread % kWarpSize / 4;
  return own_columns(row) | own_columns(row + 8) << 4;
}

template <class Config>
constexpr Block kClassifyTilesBlock = {.threads = kClassifyWarps * kWarpSize};

template <class Config>
JAXKERN_KERNEL classify_tiles(const ClassifyTiles& p) {
  __shared__ uint64_t by_query[kClassifyWarps][kTileSize], by_key[kClassifyWarps][kTileSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t tile = int64_t{blockIdx.x} * kClassifyWarps + warp;
  const int64_t tile_row = tile / p.key_tiles, matrix = tile_row / p.query_tiles;
  if (matrix >= int64_t{p.slices} * p.heads) return;
  const int slice = matrix / p.heads, head = matrix % p.heads;
  const int first_query = tile_row % p.query_tiles * kTileSize;
  const int first_key = tile % p.key_tiles * kTileSize + lane;
  const ItemMask<Config> mask(p.mask, slice);

  // Each is for two keys, and for the first and the last 32 queries.
  uint32_t of_keys[2][2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll(kHasMaskFunction<Config> ? 8 : kWarpSize)
    for (int i = 0; i < kWarpSize; ++i) {
      const int query = min(first_query + half * kWarpSize + i, p.queries - 1);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int key = min(first_key + k * kWarpSize, p.keys - 1);
        const Pair pair = {slice, head, query, key};
        const bool is_shown = kHasMaskFunction<Config> ? mask.shows(pair) : mask.array_shows(pair);
        of_keys[k][half] |= uint32_t{is_shown} << i;
      }
    }
  }
  const uint32_t all = of_keys[0][0] & of_keys[0][1] & of_keys[1][0] & of_keys[1][1];
  const uint32_t any = of_keys[0][0] | of_keys[0][1] | of_keys[1][0] | of_keys[1][1];
  const TileState state = __all_sync(kFullMask, all == ~0u) ? kFull
                          : __any_sync(kFullMask, any != 0) ? kMixed
                                                            : kEmpty;
  if (lane == 0) p.states[tile] = state;
  if (state != kMixed || !p.bits) return;

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    by_key[warp][half * kWarpSize + lane] = of_keys[half][0] | uint64_t{of_keys[half][1]} << 32;
#pragma unroll 8
    for (int i = 0; i < kWarpSize; ++i) {
      const uint64_t low = __ballot_sync(kFullMask, of_keys[0][half] >> i & 1);
      const uint64_t high = __ballot_sync(kFullMask, of_keys[1][half] >> i & 1);
      if (lane == 0) by_query[warp][half * kWarpSize + i] = low | high << 32;
    }
  }
  __syncwarp();
  for (int thread = lane; thread < kWarpgroupSize; thread += kWarpSize) {
    p.bits[tile].by_query[thread] = word_of_thread(by_query[warp], thread);
    p.bits[tile].by_key[thread] = word_of_thread(by_key[warp], thread);
  }
}

}  // namespace jaxkern::attention
