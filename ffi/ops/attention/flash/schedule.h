// Which columns each tile of rows must visit. It is the same for every head.
#pragma once

#include "ops/attention/flash/problem.h"

namespace jaxkern::attention {

// All four are multiples of the tile's columns. In the interior, every pair is visible.
struct TileRange {
  int first_row, begin, end, interior_begin, interior_end;
  RowWindow window;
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

constexpr int kSectionTiles =
    128;                       // One block finds the ranges of this many tiles, and sorts them.
constexpr int kTileLanes = 8;  // They share a tile's searches, whose latency is all that they cost.

struct Schedule {
  Batch batch;
  Visibility visibility;
  int tile_rows, tile_columns;
  PaddedIds row_ids, column_ids;  // Null if there are no ids.
  TileRange* tiles;               // [batch, row_tiles()], with the costly ones first.
  int* next_ticket;

  JAXKERN_INLINE int row_tiles() const {
    return (visibility.rows.count + tile_rows - 1) / tile_rows;
  }
};

// What the kernel of one pass takes. block.cuh lists each pass's resident and streamed operands.
template <class T>
struct PassOperands {
  TileArray<T> residents[2], streams[4];  // One that has no rows is read as zeros.
  Attention<T> problem;
  Schedule schedule;
  int heads;  // How many the pass's results have.
};

template <class T>
struct RepairRows {
  Attention<T> problem;
  Visibility visibility;  // With the pass's own rows.
  Pass pass;
  int heads;
};

}  // namespace jaxkern::attention
