#include "ops/experts/grouped_gemm/launch.cuh"
#include "ops/experts/read.h"
#include "xla/handler.h"

namespace jaxkern {
namespace {

int64_t workspace_size(const Sizes& sizes) {
  return plan_words(
      plan_capacity(sizes.at("groups") * sizes.at("items"), sizes.at("g"), sizes.at("m")));
}

// The operands are a, b and bounds, and optionally sources and destinations. The results are
// `result`, `activated` or both.
template <class T, GemmForm kForm>
void run(const Call& call, cudaStream_t stream) {
  constexpr bool kSumsRows = kForm == GemmForm::kRhs;
  const Batch batch = call.batch();
  const int groups = call.size("bounds", -2), a_rows = call.size("a", -2),
            a_columns = call.size("a", -1);
  const int rows = call.has("sources") ? call.size("sources", -1) : a_rows;
  const int b_rows = call.size("b", -2), b_columns = call.size("b", -1);
  GroupedGemm<T> p = {
      .a = row_windows(call.input<T>("a", {a_rows, a_columns}), batch, a_rows, a_columns),
      .sources = call.input<int32_t>("sources", {rows}, kOptional),
      .out = {.rows = kSumsRows ? a_columns : rows,
              .columns = kForm == GemmForm::kLhs ? b_rows : b_columns}};
  GemmOutput<T>& out = p.out;

  if constexpr (kSumsRows) {
    p.b = row_windows(call.input<T>("b", {rows, b_columns}), batch, rows, b_columns);
    out.is_transposed = call.option<bool>("transpose_result");
    out.narrow = out.is_transposed
                     ? call.parameter_gradient<T>("result", {groups, b_columns, a_columns})
                     : call.parameter_gradient<T>("result", {groups, a_columns, b_columns});
  } else {
    const Parameter<T> weights = call.parameter<T>("b", {groups, b_rows, b_columns}, kRequired);
    if (weights.is_accum_type || a_columns != (kForm == GemmForm::kOut ? b_rows : b_columns)) {
      throw std::invalid_argument("a and b must have the same dtype and inner size");
    }
    const Items<const T> matrices = {weights.template of_group<T>(0), weights.group_stride,
                                     int64_t{groups} * b_rows * b_columns};
    p.b = heads_first(matrices, {batch.groups, 1}, groups, b_rows, b_columns);
    out.destinations = call.input<int32_t>("destinations", {rows}, kOptional);
    out.activation = kForm == GemmForm::kOut ? read_activation(call) : Activation::kNone;
    const bool activates = out.activation != Activation::kNone;
    if (kForm == GemmForm::kOut && !activates && !out.destinations &&
        call.dtype("result") == DType::kFloat32) {
      out.wide = call.output<float>("result", {rows, out.columns}).data;
    } else {
      out.narrow = call.output<T>("result", {rows, out.columns}, Presence(!activates)).data;
    }
    const int halves = is_gated(out.activation) ? 2 : 1;
    if (activates) out.activated = call.output<T>("activated", {rows, out.columns / halves}).data;
    if (out.columns % (halves * kPackSize<T>))
      throw std::invalid_argument("a width is no multiple of 8");
  }
  if (!(out.narrow || out.wide || out.activated) ||
      !are_pack_aligned(out.narrow, out.wide, out.activated)) {
    throw std::invalid_argument("the result is missing, or is not aligned to 16 bytes");
  }

  const GroupBounds bounds = {call.input<int32_t>("bounds", {groups, 2}), batch, groups, rows};
  const int64_t words = plan_words(plan_capacity(batch.size(), groups, rows));
  launch_grouped_gemm<kForm>(p, bounds, call.workspace<int32_t>(words).data(),
                             !kSumsRows && call.option<bool>("fill_gaps"), stream);
}

void grouped_gemm(const Call& call, cudaStream_t stream) {
  const auto form = call.option<std::string_view>("form");
  dispatch<Float16, BFloat16>(call.dtype("a"), [&]<class T>() {
    if (form == "out") return run<T, GemmForm::kOut>(call, stream);
    if (form == "lhs") return run<T, GemmForm::kLhs>(call, stream);
    if (form == "rhs") return run<T, GemmForm::kRhs>(call, stream);
    throw std::invalid_argument("form must be out, lhs or rhs");
  });
}

// The names tell a profile's reader which pass a GEMM belongs to.
const Registration<grouped_gemm, 0> kRaggedDot("jaxkern_ragged_dot_fwd", workspace_size);
const Registration<grouped_gemm, 1> kRaggedDotTangent("jaxkern_ragged_dot_jvp", workspace_size);
const Registration<grouped_gemm, 2> kRaggedDotGradient("jaxkern_ragged_dot_vjp", workspace_size);
const Registration<grouped_gemm, 3> kMoe("jaxkern_moe_fwd", workspace_size);
const Registration<grouped_gemm, 4> kMoeGradient("jaxkern_moe_vjp", workspace_size);

}  // namespace
}  // namespace jaxkern
