// Which columns one tile of rows can see.
#pragma once

#include "ops/attention/flash/schedule.h"

namespace jaxkern::attention {

__device__ inline TileRange range_in_window(const Schedule& p, RowWindow window, int first_row) {
  const int step = p.tile_columns, last_row = min(first_row + p.tile_rows, window.rows) - 1;
  const int begin = window.begin(first_row), end = window.end(last_row);
  if (last_row < first_row || begin >= end) return {.first_row = first_row, .window = window};
  const bool is_full = first_row + p.tile_rows <= window.rows;
  return {.first_row = first_row,
          .begin = begin & -step,
          .end = (end + step - 1) & -step,
          .interior_begin = (window.begin(last_row) + step - 1) & -step,
          .interior_end = is_full ? window.end(first_row) & -step : 0,
          .window = window};
}

__device__ inline Visit visit_of(const Schedule& p, int item, int head, int first_row, int column) {
  Visit visit = {uint32_t(column / kTileSize) << 8};
  if (!p.mask.states) return {visit.word | kFull};
  const int32_t* const states = p.mask.states.of<int32_t>(item);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int down = i / 2 * kTileSize, across = i % 2 * kTileSize;
    if (down < p.tile_rows && across < p.tile_columns) {
      visit.word |= states[p.mask.tile_of(head, first_row + down, column + across)] << 2 * i;
    }
  }
  return visit;
}

}  // namespace jaxkern::attention
