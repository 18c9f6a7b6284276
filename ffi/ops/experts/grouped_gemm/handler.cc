#include "xla/handler.h"
#include "ops/experts/grouped_gemm/launch.h"

namespace jaxkern::experts {
namespace {

template <class T>
void launch(const Call& call, const Instances& instances, GroupedGemm<T> p,
            const GemmShape& shape) {
  const GemmOutput<T>& out = p.out;
  if (!(out.result || out.activated) ||
      !are_pack_aligned(out.result, out.second_part, out.activated, out.bias.data)) {
    throw std::invalid_argument("the result is missing, or an array is not aligned to 16 bytes");
  }
  const Instance kernel = instances["grouped_gemm"];
  kernel.launch(schedule(call, instances, kernel, p, shape), p);
}

GroupBounds read_bounds(const Call& call, int rows) {
  const int groups = call.size("bounds", -2);
  return {call.input<int32_t>("bounds", {groups, 2}), call.batch(), groups, rows};
}

// The last form's result, which may be transposed, and in two parts.
template <class T>
GemmOutput<T> read_gradient(const Call& call, const Instances& instances, int rows, int columns) {
  GemmOutput<T> out = {.rows = rows, .columns = columns};
  if (instances["grouped_gemm"].setting("transposes_result")) std::swap(rows, columns);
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

// The last form, from lhs^T and out^T.
void sum_columns(const Call& call, const Instances& instances) {
  const Tiler tiler(instances, call.batch());
  const int rows = call.size("a", -1), k = call.size("a", -2), n = call.size("b", -2);
  const GroupedGemm<float> p = {
      .a = tiler.heads_first(call.input<float>("a", {k, rows}), 1, k, rows),
      .b = tiler.heads_first(call.input<float>("b", {n, rows}), 1, n, rows),
      .out = read_gradient<float>(call, instances, k, n)};
  launch(call, instances, p, {Form::kRhs, read_bounds(call, rows)});
}

// The operands are a, b and bounds, and optionally second_b, bias, sources and destinations. The
// results are `result`, with perhaps its `second_part`, or `activated`, or both.
template <class T>
void run(const Call& call, const Instances& instances, Form form) {
  const Tiler tiler(instances, call.batch());
  const int a_rows = call.size("a", -2), a_columns = call.size("a", -1);
  const int b_rows = call.size("b", -2), b_columns = call.size("b", -1);
  const int rows = call.has("sources") ? call.size("sources", -1) : a_rows;
  GroupedGemm<T> p = {
      .a = tiler.row_windows(call.input<T>("a", {a_rows, a_columns}), a_rows, a_columns),
      .sources = call.input<int32_t>("sources", {rows}, kOptional)};
  GemmShape shape = {form, read_bounds(call, rows)};
  if (form == Form::kRhs) {
    p.b = tiler.row_windows(call.input<T>("b", {rows, b_columns}), rows, b_columns);
    p.out = read_gradient<T>(call, instances, a_columns, b_columns);
    return launch(call, instances, p, shape);
  }

  const int groups = shape.bounds.groups, inner = form == Form::kOut ? b_rows : b_columns;
  int columns = form == Form::kOut ? b_columns : b_rows;
  shape.pairs_halves = call.option<bool>("pairs_halves");
  p.b = weight_tiles<T>(call, instances, "b", groups, b_rows, b_columns);
  if (call.has("second_b")) {
    p.second_b = weight_tiles<T>(call, instances, "second_b", groups, b_rows, b_columns);
    (shape.pairs_halves ? columns : shape.inner_parts) *= 2;
  }
  const int arguments = call.option<bool>("is_gated") ? 2 : 1;
  if (a_columns != shape.inner_parts * inner || columns % (arguments * kPackSize<T>)) {
    throw std::invalid_argument(
        "a and b differ in their inner size, or a width is no multiple of 8");
  }
  const Parameter<T> bias = call.parameter<T>("bias", {groups, columns});
  if (bias && call.dtype("bias") != kDType<T>) throw std::invalid_argument("the bias is widened");
  p.out = {.activated = call.output<T>("activated", {rows, columns / arguments}, kOptional).data,
           .bias = {bias.template of_group<T>(0), bias.group_stride, columns},
           .destinations = call.input<int32_t>("destinations", {rows}, kOptional),
           .rows = rows,
           .columns = columns};
  if (call.buffer("result")) {
    dispatch<float, T>(call.dtype("result"), [&]<class Result>() {
      p.out.result = call.output<Result>("result", {rows, columns}).data;
      if (!call.option<bool>("fill_gaps")) return;
      shape.gaps = {p.out.result, p.out.destinations, columns / kPackSize<Result>};
    });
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
