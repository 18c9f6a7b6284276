// Which columns each tile of rows must visit. It is the same for every head.
#pragma once

#include "cuda/launch.cuh"
#include "ops/attention/flash/problem.h"

namespace jaxkern {

// All four are multiples of the tile's columns. In the interior, every pair is visible.
struct TilePlan {
  int first_row, begin, end, interior_begin, interior_end;
  RowWindow window;
};

// Of 64 ids. Bit i of `residues` says that one of them is i modulo 32.
struct alignas(16) IdSummary {
  int low, high;
  unsigned residues;
};

// The ids of one side, for the whole batch.
struct PaddedIds {
  int32_t* ids;
  IdSummary* summaries;
};

struct AttentionPlan {
  Batch batch;
  Visibility visibility;
  int tile_rows, tile_columns;
  PaddedIds row_ids, column_ids;  // Null if there are no ids.
  TilePlan* tiles;                // [batch, row_tiles()], with the costly ones first.
  int* next_ticket;

  JAXKERN_INLINE int row_tiles() const {
    return (visibility.rows.count + tile_rows - 1) / tile_rows;
  }
};

void summarize_ids(Batch batch, const Positions& queries, PaddedIds query_ids,
                   const Positions& keys, PaddedIds key_ids, cudaStream_t stream);
void plan_tiles(const AttentionPlan& plan, cudaStream_t stream);

}  // namespace jaxkern
