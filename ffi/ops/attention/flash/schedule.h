// Attention with FlashAttention's tiling. Every pass keeps a tile of *rows* on chip and streams
// *columns* past it. Rows are queries, except for the gradients of keys and values, which are
// computed transposed. So each result is summed in one block, in a fixed order. Only
// query_sums.cuh sums across blocks, and it too keeps a fixed order.
//
// A schedule says which columns each tile of rows must visit. All heads share it, unless a mask
// varies from head to head.
#pragma once

#include "cuda/mma/tile_array.h"
#include "ops/attention/mask/problem.h"
#include "ops/attention/problem.h"

namespace jaxkern::attention {

// One step under a mask: its first column, and the TileState of up to 2 x 2 of the mask's tiles.
struct Visit {
  uint32_t word;

  JAXKERN_INLINE int column() const { return (word >> 8) * kTileSize; }
  JAXKERN_INLINE int state(int row_tile, int column_tile) const {
    return word >> (4 * row_tile + 2 * column_tile) & 3;
  }
  JAXKERN_INLINE bool is_empty() const { return word % 256 == 0; }
};

// Each bound is a multiple of a step's columns. In the interior, only a mask can hide a pair. Under
// a mask, `begin` is 0, and `end` counts only the columns of the steps in `visits`.
struct TileRange {
  int first_row, begin, end, interior_begin, interior_end;
  RowWindow window;
  const Visit* visits;
};

// The smallest and largest of 64 consecutive segment ids. Bit i of `residues` says that one of
// the ids is i modulo 32.
struct alignas(16) IdSummary {
  int low, high;
  unsigned residues;
};

// The ids of one side, for the whole batch.
struct PaddedIds {
  int32_t* ids;
  IdSummary* summaries;
};

struct IdSide {
  Positions positions;
  PaddedIds padded;
};

struct SummarizeIds {
  Batch batch;
  IdSide queries, keys;
};

// One block finds the ranges of this many tiles, and sorts them.
constexpr int kSectionTiles = 128;
constexpr int kTileLanes = 8;  // They share a tile's searches, whose latency is all that they cost.

struct Schedule {
  Batch batch;
  Visibility visibility;
  int heads;  // 1, unless the mask varies from head to head.
  int tile_rows, tile_columns;
  bool is_sorted;  // Whether the costly tiles come first. Otherwise they are in order.
  PaddedIds row_ids, column_ids;  // Null if there are no ids.
  MaskTiles mask;                 // Null if there is no mask.
  TileRange* tiles;               // [batch, heads, row_tiles()]
  Visit* visits;                  // [batch, heads, row_tiles(), column_tiles()]
  int* next_ticket;

  JAXKERN_INLINE int row_tiles() const {
    return (visibility.rows.count + tile_rows - 1) / tile_rows;
  }
  JAXKERN_INLINE int column_tiles() const {
    return (visibility.columns.count + tile_columns - 1) / tile_columns;
  }
};

// What the gradient needs of 64 queries of one head.
struct alignas(16) QueryStats {
  float shift[kTileSize];  // As shift_for gives it.
  float delta[kTileSize];
};

// 64 queries of one head. `index` counts through [batch, heads, padded queries / 64].
struct QueryTile {
  int item, head, tile;
  int64_t index;

  // Neighbouring blocks have neighbouring heads.
  JAXKERN_INLINE static QueryTile of_block(const auto& p, unsigned block) {
    const unsigned tiles = padded_length(p.queries()) / kTileSize, heads = p.heads;
    const int head = block % heads, tile = block / heads % tiles, item = block / heads / tiles;
    return {item, head, tile, (int64_t{item} * heads + head) * tiles + tile};
  }
};

// The bias's gradient is [parts, slices, heads, rows, columns]. A ticket is one of its tiles, and
// sums one part of the tiles of dZ that the bias broadcasts to. Where the bias has no axis of
// queries or keys, kMaxTileRows of them are left for XLA to sum.
struct BiasGradient {
  struct Axes {
    unsigned items, heads, rows, columns;  // The last two count tiles.

    JAXKERN_INLINE int64_t size() const { return int64_t{items} * heads * rows * columns; }
  };

  Axes kept, summed;  // A summed row or column is kMaxTileRows positions.
  int parts;
  const int32_t* items;  // [kept.items, summed.items]
  void* result;
  int rows, columns;
};

// 64 x 8 sums of the queries' gradient, with the layout that a warpgroup's threads have them in.
struct alignas(16) SumGroup {
  float of_thread[kWarpgroupSize][4];
};

constexpr int kMaxAdders = 2;  // Warps of a block that add to the sums.

// The memory of query_sums.cuh.
struct QuerySums {
  SumGroup* groups;    // [batch, heads, padded queries / 64, the keys' width / 8]
  unsigned* progress;  // [batch, the pass's heads, kMaxAdders, 1 + row_tiles()]
  // What must start as zeros: `progress`, and under a mask the sums too.
  void* cleared;
  int64_t cleared_packs;
};

// What the kernel of one pass takes. block.cuh lists each pass's resident and streamed operands.
template <class T, class R>
struct PassOperands {
  TileArray<T> residents[2], streams[4];  // One that has no rows is read as zeros.
  TileArray<T> bias;  // If it is staged. Its items are the bias's slices, and only T's size counts.
  Attention<T, R> problem;
  Schedule schedule;
  int heads;           // How many the pass's results have.
  int heads_per_wave;  // These run together, so their columns should fit in L2.
  int first_slice;
  QueryStats* stats;  // [batch, heads, padded queries / 64]
  float* low_shifts;  // [batch, heads, padded queries], under a score function.
  QuerySums query_sums;
  BiasGradient d_bias;
};

template <class Config>
using PassOperandsOf = PassOperands<typename Config::T, typename Config::Result>;

}  // namespace jaxkern::attention
