#include "xla/handler.h"
#include "ops/experts/grouped_gemm/launch.h"

namespace jaxkern::experts {
namespace {

template <class T>
void launch(const Call& call, const Instances& instances, GroupedGemm<T> p,
            const GemmShape& shape) {
  check_output(p.out);
  const Instance kernel = instances["grouped_gemm"];
  kernel.launch(schedule(call, instances, kernel, p, shape), p);
}

GroupBounds read_bounds(const Call& call, int rows) {
  const int groups = call.size("bounds", -2);
  return {call.input<int32_t>("bounds", {groups, 2}), call.batch(), groups, rows};
}

// The last form, from lhs^T and out^T.
void sum_columns(const Call& call, const Instances& instances) {
  const Tiler tiler(instances, call.batch());
  const int rows = call.size("a", -1), k = call.size("a", -2), n = call.size("b", -2);
  const GroupedGemm<float> p = {
      .a = tiler.heads_first(call.input<float>("a", {k, rows}), 1, k, rows),
      .b = tiler.heads_first(call.input<float>("b", {n, rows}), 1, n, rows),
      .out = read_gradient<float>(call, instances["grouped_gemm"], k, n)};
  launch(call, instances, p, {Form::kRhs, read_bounds(call, rows)});
}

// The operands are a, b and bounds, and optionally second_b, bias, sources and destinations. The
// results are `result`, with perhaps its `second_part`, or `activated`, or both.
template <class T>
void run(const Call& call, const Instances& instances, Form form) {
  const Tiler tiler(instances, call.batch());
  const int a_rows = call.size("a", -2), a_columns = call.size("a", -1);
  const int rows = call.has("sources") ? call.size("sources", -1) : a_rows;
  GroupedGemm<T> p = {
      .a = tiler.row_windows(call.input<T>("a", {a_rows, a_columns}), a_rows, a_columns),
      .sources = call.input<int32_t>("sources", {rows}, kOptional)};
  GemmShape shape = {form, read_bounds(call, rows)};
  if (form == Form::kRhs) {
    const int b_columns = call.size("b", -1);
    p.b = tiler.row_windows(call.input<T>("b", {rows, b_columns}), rows, b_columns);
    p.out = read_gradient<T>(call, instances["grouped_gemm"], a_columns, b_columns);
  } else {
    read_weights_and_results(call, instances, p, shape);
  }
  launch(call, instances, p, shape);
}

template <Form kForm>
void grouped_gemm(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  if (kForm != Form::kOut && call.dtype("a") == DType::kFloat32) {
    return kForm == Form::kRhs ? sum_columns(call, instances) : run<float>(call, instances, kForm);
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
const Registration<grouped_gemm<Form::kOut>> kOut("jaxkern_grouped_gemm_out", gemm_workspace_size);
const Registration<grouped_gemm<Form::kLhs>> kLhs("jaxkern_grouped_gemm_lhs", gemm_workspace_size);
const Registration<grouped_gemm<Form::kRhs>> kRhs("jaxkern_grouped_gemm_rhs", gemm_workspace_size);

}  // namespace
}  // namespace jaxkern::experts
