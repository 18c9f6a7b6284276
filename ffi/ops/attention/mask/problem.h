// A mask, classified in tiles of 64 x 64 pairs. All passes share the result, as do the heads and
// the items along which the mask broadcasts.
//
// A tile is empty, full or mixed. A mixed one is stored as bits, once with queries as the rows and
// once transposed. Each thread of a warpgroup has one word, for its elements of an accumulator.
#pragma once

#include "cuda/sizes.h"
#include "ops/attention/visibility.h"

namespace jaxkern::attention {

enum TileState : int32_t { kEmpty, kMixed, kFull };

struct TileBits {
  uint32_t by_query[kWarpgroupSize], by_key[kWarpgroupSize];
};

// The bit of Accumulator::at(half, i) in its thread's word.
JAXKERN_INLINE constexpr int bit_of_element(int half, int i) {
  return i / 2 % 4 * 8 + half * 4 + i / 8 * 2 + i % 2;
}

// The results are [slices, heads, query tiles, key tiles]. An axis along which the mask does not
// vary has size 1. Any other is padded, by repeating its last position.
struct ClassifyTiles {
  Mask mask;
  int slices, heads, queries, keys, query_tiles, key_tiles;
  int32_t* states;
  TileBits* bits;  // Optional. Only the mixed tiles are written.
};

// Those results as a pass reads them, with strides for its own rows and columns.
struct MaskTiles {
  Slices states, bits;
  int64_t head_stride, row_stride, column_stride;

  MaskTiles transposed() const { return {states, bits, head_stride, column_stride, row_stride}; }

  JAXKERN_INLINE int64_t tile_of(int head, int row, int column) const {
    return head * head_stride + row / kTileSize * row_stride + column / kTileSize * column_stride;
  }
};

}  // namespace jaxkern::attention
