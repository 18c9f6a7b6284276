#include <algorithm>

#include "cuda/mma/tensor_map.h"
#include "ops/experts/grouped_gemm/schedule.h"
#include "xla/handler.h"

namespace jaxkern::experts {
namespace {

// Enough for every form. Each group has at most one tile that is not full.
int64_t entry_capacity(int64_t items, int64_t groups, int64_t rows) {
  return items * (groups + rows / kTileSize);
}

int64_t schedule_words(int64_t capacity) {
  return (sizeof(ScheduleHeader) + capacity * sizeof(ScheduleEntry)) / sizeof(int32_t);
}

int64_t workspace_size(const Sizes& sizes) {
  return schedule_words(
      entry_capacity(sizes.at("groups") * sizes.at("items"), sizes.at("g"), sizes.at("m")));
}

// Gives `p` its schedule, and launches both kernels.
template <class T>
void launch(const Call& call, const Instances& instances, Form form, GroupedGemm<T> p,
            GroupBounds bounds, bool is_gated) {
  const Instance kernel = instances["grouped_gemm"];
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
                .column_step = is_gated ? kHalfColumns : kBlockColumns,
                .band = (has_low_band ? kLowBandTiles : kBandTiles) / cluster,
                .step_size = kTileColumns<T>,
                .steps = int(ceil_div(p.a.columns, kTileColumns<T>)),
                .row_tiles = int(row_tiles)};

  const Gaps gaps = {p.out.wide ? static_cast<void*>(p.out.wide) : p.out.narrow, p.out.destinations,
                     p.out.columns / (p.out.wide ? kPackSize<float> : kPackSize<T>)};
  const bool fills_gaps = form != Form::kRhs && gaps.out && call.option<bool>("fill_gaps");
  const int64_t gap_blocks = fills_gaps ? bounds.batch.size() * ceil_div(bounds.rows, kGapRows) : 0;
  instances["schedule_gemm"].launch({1 + gap_blocks}, ScheduleGemm{p.schedule, form, gaps});
  const int64_t clusters =
      std::min<int64_t>({tickets, pairs ? pairs : instances.device.multiprocessors, kMaxClusters});
  kernel.launch({.blocks = clusters * cluster, .cluster = cluster}, p);
}

// The last form, from lhs^T and out^T.
void run_transposed(const Call& call, const Instances& instances) {
  const Tiler tiler(instances, call.batch());
  const int groups = call.size("bounds", -2), rows = call.size("a", -1);
  const int k = call.size("a", -2), n = call.size("b", -2);
  const GroupedGemm<float> p = {
      .a = tiler.heads_first(call.input<float>("a", {k, rows}), 1, k, rows),
      .b = tiler.heads_first(call.input<float>("b", {n, rows}), 1, n, rows),
      .out = {.wide = call.parameter_gradient<float>("result", {groups, k, n}),
              .rows = k,
              .columns = n}};
  if (!p.out.wide || !are_pack_aligned(p.out.wide) || n % kPackSize<float>) {
    throw std::invalid_argument("the result is missing, or is not aligned to 16 bytes");
  }
  const GroupBounds bounds = {call.input<int32_t>("bounds", {groups, 2}), call.batch(), groups,
                              rows};
  launch(call, instances, Form::kRhs, p, bounds, false);
}

// The operands are a, b and bounds, and optionally sources and destinations. The results are
// `result`, `activated` or both.
template <class T>
void run(const Call& call, const Instances& instances, Form form) {
  const Batch batch = call.batch();
  const Tiler tiler(instances, batch);
  const int groups = call.size("bounds", -2);
  const int a_rows = call.size("a", -2), a_columns = call.size("a", -1);
  const int b_rows = call.size("b", -2), b_columns = call.size("b", -1);
  const int rows = call.has("sources") ? call.size("sources", -1) : a_rows;
  GroupedGemm<T> p = {
      .a = tiler.row_windows(call.input<T>("a", {a_rows, a_columns}), a_rows, a_columns),
      .sources = call.input<int32_t>("sources", {rows}, kOptional),
      .out = {.rows = form == Form::kRhs ? a_columns : rows,
              .columns = form == Form::kLhs ? b_rows : b_columns}};
  GemmOutput<T>& out = p.out;
  const int halves = call.option<bool>("is_gated") ? 2 : 1;

  if (form == Form::kRhs) {
    p.b = tiler.row_windows(call.input<T>("b", {rows, b_columns}), rows, b_columns);
    if (call.dtype("result") == DType::kFloat32) {
      out.wide = call.parameter_gradient<float>("result", {groups, a_columns, b_columns});
    } else if (instances["grouped_gemm"].setting("transposes_result")) {
      out.narrow = call.parameter_gradient<T>("result", {groups, b_columns, a_columns});
    } else {
      out.narrow = call.parameter_gradient<T>("result", {groups, a_columns, b_columns});
    }
  } else {
    const Parameter<T> weights = call.parameter<T>("b", {groups, b_rows, b_columns}, kRequired);
    if (call.dtype("b") != kDType<T> || a_columns != (form == Form::kOut ? b_rows : b_columns)) {
      throw std::invalid_argument("a and b must have the same dtype and inner size");
    }
    const Items<const T> matrices = {weights.template of_group<T>(0), weights.group_stride,
                                     int64_t{groups} * b_rows * b_columns};
    p.b = Tiler(instances, {batch.groups, 1}).heads_first(matrices, groups, b_rows, b_columns);
    out.destinations = call.input<int32_t>("destinations", {rows}, kOptional);
    out.activated = call.output<T>("activated", {rows, out.columns / halves}, kOptional).data;
    if (call.buffer("result") && call.dtype("result") == DType::kFloat32) {
      out.wide = call.output<float>("result", {rows, out.columns}).data;
    } else {
      out.narrow = call.output<T>("result", {rows, out.columns}, kOptional).data;
    }
    if (out.columns % (halves * kPackSize<T>)) {
      throw std::invalid_argument("a width is no multiple of 8");
    }
  }
  if (!(out.narrow || out.wide || out.activated) ||
      !are_pack_aligned(out.narrow, out.wide, out.activated)) {
    throw std::invalid_argument("the result is missing, or is not aligned to 16 bytes");
  }
  const GroupBounds bounds = {call.input<int32_t>("bounds", {groups, 2}), batch, groups, rows};
  launch(call, instances, form, p, bounds, halves == 2);
}

template <Form kForm>
void grouped_gemm(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  if (kForm != Form::kOut && call.dtype("a") == DType::kFloat32) {
    return kForm == Form::kRhs ? run_transposed(call, instances)
                               : run<float>(call, instances, kForm);
  }
  dispatch<Float16, BFloat16>(call.dtype("a"), [&]<class T>() { run<T>(call, instances, kForm); });
}

void transpose_rows(const Call& call, Stream stream) {
  const int rows = call.size("rows", -2), columns = call.size("rows", -1);
  const int places = call.size("sources", -1);
  if (places % TransposeRows::kPlaces) throw std::invalid_argument("sources must be whole tiles");
  const TransposeRows p = {call.batch(),
                           call.input<float>("rows", {rows, columns}),
                           call.input<int32_t>("sources", {places}),
                           call.output<float>("result", {columns, places}),
                           rows,
                           columns,
                           places};
  const int64_t tiles = places / p.kPlaces * ceil_div(columns, p.kColumns);
  Instances(call, stream)["transpose_rows"].launch({p.batch.size() * tiles}, p);
}

const Registration<transpose_rows> kTranspose("jaxkern_grouped_gemm_transpose");
const Registration<grouped_gemm<Form::kOut>> kOut("jaxkern_grouped_gemm_out", workspace_size);
const Registration<grouped_gemm<Form::kLhs>> kLhs("jaxkern_grouped_gemm_lhs", workspace_size);
const Registration<grouped_gemm<Form::kRhs>> kRhs("jaxkern_grouped_gemm_rhs", workspace_size);

}  // namespace
}  // namespace jaxkern::experts
