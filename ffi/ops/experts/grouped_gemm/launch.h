// Schedules a grouped GEMM, for each handler whose kernel is built on kernels.cuh.
#pragma once

#include <algorithm>

#include "cuda/mma/tensor_map.h"
#include "ops/experts/grouped_gemm/schedule.h"

namespace jaxkern::experts {

// Enough for every form. Each group has at most one tile that is not full.
inline int64_t entry_capacity(int64_t items, int64_t groups, int64_t rows) {
  return items * (groups + rows / kTileSize);
}

inline int64_t schedule_words(int64_t capacity) {
  return (sizeof(ScheduleHeader) + capacity * sizeof(ScheduleEntry)) / sizeof(int32_t);
}

inline int64_t gemm_workspace_size(const Sizes& sizes) {
  return schedule_words(
      entry_capacity(sizes.at("groups") * sizes.at("items"), sizes.at("g"), sizes.at("m")));
}

// The operand `name`, which is [sets or 1, groups, rows, columns].
template <class T>
TileArray<T> weight_tiles(const Call& call, const Instances& instances, const char* name,
                          int groups, int rows, int columns) {
  const Parameter<T> weights = call.parameter<T>(name, {groups, rows, columns}, kRequired);
  if (call.dtype(name) != kDType<T>) throw std::invalid_argument("a and b must have one dtype");
  const Items<const T> matrices = {weights.template of_group<T>(0), weights.group_stride,
                                   int64_t{groups} * rows * columns};
  return Tiler(instances, {call.batch().groups, 1}).heads_first(matrices, groups, rows, columns);
}

struct GemmShape {
  Form form;
  GroupBounds bounds;
  bool pairs_halves = false;  // Whether a task has columns from both halves of the result.
  int inner_parts = 1;        // Each takes whole steps.
  Gaps gaps = {};
};

// Gives `p` its schedule, and launches the kernel that fills it in. Returns the grid for `kernel`.
template <class T, class Out>
Grid schedule(const Call& call, const Instances& instances, const Instance& kernel,
              GroupedGemm<T, Out>& p, const GemmShape& shape) {
  const auto& [form, bounds, pairs_halves, inner_parts, gaps] = shape;
  // A pair of blocks shares its weights by TMA's multicast.
  const int pairs = instances.uses_tma ? kernel.resident_clusters(2) : 0;
  const int cluster = pairs ? 2 : 1, block_rows = kernel.setting("consumers") * kTileSize;

  const int64_t capacity = entry_capacity(bounds.batch.size(), bounds.groups, bounds.rows);
  const int64_t column_tiles = ceil_div(p.out.columns, kBlockColumns);
  const int64_t row_tiles = ceil_div(p.out.rows, block_rows * cluster);
  const int64_t tickets =
      column_tiles * (form == Form::kRhs ? bounds.weight_sets() * bounds.groups * row_tiles
                                         : ceil_div(capacity, cluster));
  if (std::max(tickets, capacity) > INT32_MAX - 2 * kMaxClusters) {
    throw std::invalid_argument("the batch is too large; split it");
  }
  const bool has_low_band = form != Form::kRhs && column_tiles <= kMaxLowBandColumnTiles;
  int32_t* const workspace = call.workspace<int32_t>(schedule_words(capacity)).data();
  p.schedule = {.groups = bounds,
                .header = reinterpret_cast<ScheduleHeader*>(workspace),
                .capacity = int(capacity),
                .block_rows = block_rows,
                .cluster = cluster,
                .column_tiles = int(column_tiles),
                .column_step = pairs_halves ? kHalfColumns : kBlockColumns,
                .band = (has_low_band ? kLowBandTiles : kBandTiles) / cluster,
                .step_size = kTileColumns<T>,
                .steps = inner_parts * int(ceil_div(p.a.columns / inner_parts, kTileColumns<T>)),
                .row_tiles = int(row_tiles)};

  const int64_t gap_blocks = gaps.out ? bounds.batch.size() * ceil_div(bounds.rows, kGapRows) : 0;
  instances["schedule_gemm"].launch({1 + gap_blocks}, ScheduleGemm{p.schedule, form, gaps});
  const int64_t clusters =
      std::min<int64_t>({tickets, pairs ? pairs : instances.device.multiprocessors, kMaxClusters});
  return {.blocks = clusters * cluster, .cluster = cluster};
}

}  // namespace jaxkern::experts
