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

// The last form's result, which may be transposed, and in two parts.
template <class T>
GemmOutput<T> read_gradient(const Call& call, const Instance& kernel, int rows, int columns) {
  GemmOutput<T> out = {.rows = rows, .columns = columns};
  if (kernel.setting("transposes_result")) std::swap(rows, columns);
  if (call.buffer("second_part")) {
    int& parted = call.size("result", -2) == rows ? columns : rows;
    if (parted % 2) throw std::invalid_argument("an axis of odd length cannot be halved");
    parted /= 2;
  }
  if (columns % kPackSize<T>) throw std::invalid_argument("a width is no multiple of 8");
  const int groups = call.size("bounds", -2);
  dispatch<float, T>(call.dtype("result"), [&]<class Result>() {
    out.result = call.parameter_gradient<Result>("result", {groups, rows, columns});
    out.second_part = call.parameter_gradient<Result>("second_part", {groups, rows, columns});
  });
  return out;
}

// For the first two forms: all of `p` but `a` and its sources, and the rest of `shape`.
template <class T, class Out>
void read_weights_and_results(const Call& call, const Instances& instances, GroupedGemm<T, Out>& p,
                              GemmShape& shape) {
  const int b_rows = call.size("b", -2), b_columns = call.size("b", -1);
  const int groups = shape.bounds.groups, rows = shape.bounds.rows;
  const int inner = shape.form == Form::kOut ? b_rows : b_columns;
  int columns = shape.form == Form::kOut ? b_columns : b_rows;
  shape.pairs_halves = call.option<bool>("pairs_halves");
  p.b = weight_tiles<T>(call, instances, "b", groups, b_rows, b_columns);
  if (call.has("second_b")) {
    p.second_b = weight_tiles<T>(call, instances, "second_b", groups, b_rows, b_columns);
    (shape.pairs_halves ? columns : shape.inner_parts) *= 2;
  }
  const int arguments = call.option<bool>("is_gated") ? 2 : 1;
  if (p.a.columns != shape.inner_parts * inner || columns % (arguments * kPackSize<Out>)) {
    throw std::invalid_argument(
        "a and b differ in their inner size, or a width is no multiple of 8");
  }
  const Parameter<Out> bias = call.parameter<Out>("bias", {groups, columns});
  if (bias && call.dtype("bias") != kDType<Out>) throw std::invalid_argument("the bias is widened");
  p.out = {.activated = call.output<Out>("activated", {rows, columns / arguments}, kOptional).data,
           .bias = {bias.template of_group<Out>(0), bias.group_stride, columns},
           .destinations = call.input<int32_t>("destinations", {rows}, kOptional),
           .rows = rows,
           .columns = columns};
  if (!call.buffer("result")) return;
  dispatch<float, Out>(call.dtype("result"), [&]<class Result>() {
    p.out.result = call.output<Result>("result", {rows, columns}).data;
    if (!call.option<bool>("fill_gaps")) return;
    shape.gaps = {p.out.result, p.out.destinations, columns / kPackSize<Result>};
  });
}

template <class T>
void check_output(const GemmOutput<T>& out) {
  if (!(out.result || out.activated) ||
      !are_pack_aligned(out.result, out.second_part, out.activated, out.bias.data)) {
    throw std::invalid_argument("the result is missing, or an array is not aligned to 16 bytes");
  }
}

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
