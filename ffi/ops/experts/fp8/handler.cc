#include "xla/handler.h"
#include "ops/experts/fp8/problem.h"
#include "ops/experts/grouped_gemm/launch.h"

namespace jaxkern::experts {
namespace {

template <class T>
void round_tiles(const Call& call, const Instance& kernel) {
  const int x_rows = call.size("x", -2), columns = call.size("x", -1),
            tiles = call.size("tiles", -2);
  const auto gathers = Presence(kernel.setting("gathers_rows"));
  const int rows = call.has("sources") ? call.size("sources", -1) : x_rows;
  const int column_tiles = ceil_div(columns, kFp8Step), parts = kernel.setting("parts");
  const auto keeps_rows = Presence(kernel.setting("keeps_rows"));
  const auto transposes = Presence(kernel.setting("transposes"));
  const RoundToFp8<T> p = {
      {call.input<int32_t>("tiles", {tiles, 2}), call.batch(), tiles, rows},
      call.input<T>("x", {x_rows, columns}),
      call.input<T>("u", {rows, columns / parts}, Presence(kernel.setting("has_cotangent"))),
      call.input<int32_t>("sources", {rows}, gathers),
      x_rows,
      columns,
      column_tiles,
      call.output<E4m3>("codes", {rows, int64_t{column_tiles} * kFp8Step}, keeps_rows),
      call.output<float>("scales", {column_tiles, rows}, keeps_rows),
      call.output<E4m3>("transposed_codes", {columns, int64_t{tiles} * kFp8Step}, transposes),
      call.output<float>("transposed_scales", {tiles, columns}, transposes)};
  if (columns % (parts > 1 ? parts * kFp8Step : 8) ||
      !are_pack_aligned(p.x.data, p.u.data, p.codes.data, p.transposed_codes.data)) {
    throw std::invalid_argument("a width is not whole, or an array is not aligned");
  }
  kernel.launch({p.tiles.batch.size() * tiles * (column_tiles / parts)}, p);
}

void round_to_fp8(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  dispatch<Float16, BFloat16, float>(
      call.dtype("x"), [&]<class T>() { round_tiles<T>(call, instances["round_to_fp8"]); });
}

Items<const float> read_scales(const Call& call, const char* name, Call::Core core,
                               int64_t item_stride) {
  const Parameter<float> scales = call.parameter<float>(name, core, kRequired);
  return {scales.of_group<float>(0), scales.group_stride, item_stride};
}

// It has the grouped GEMM's operands and results, and the scales. The last form has no `sources`.
template <class T>
void multiply(const Call& call, const Instances& instances, Form form) {
  const Instance kernel = instances["fp8_gemm"];
  const Batch batch = call.batch();
  const Tiler tiler(instances, batch);
  const int rows = call.size("a", -2), inner = call.size("a", -1);
  const int groups = call.size("bounds", -2), steps = inner / kFp8Step;
  const Items<const E4m3> a = call.input<E4m3>("a", {rows, inner});
  const int sorted_rows = call.has("sources") ? call.size("sources", -1) : rows;
  Fp8Gemm<T> p = {.gemm = {.sources = call.input<int32_t>("sources", {sorted_rows}, kOptional)},
                  .a_scales = read_scales(call, "a_scales", {steps, batch.items * rows}, rows),
                  .a_scale_stride = int(batch.items * rows)};
  GemmShape shape = {form,
                     {call.input<int32_t>("bounds", {groups, 2}), batch, groups,
                      form == Form::kRhs ? inner : sorted_rows}};
  const int& columns = p.gemm.out.columns;
  if (form == Form::kRhs) {
    p.gemm.out = read_gradient<T>(call, kernel, rows, call.size("b", -2));
    p.gemm.a = tiler.heads_first(a, 1, rows, inner);
    p.gemm.b = tiler.heads_first(call.input<E4m3>("b", {columns, inner}), 1, columns, inner);
    p.b_scales = read_scales(call, "b_scales", {steps, columns}, 0);
  } else {
    p.gemm.a = tiler.row_windows(a, rows, inner);
    read_weights_and_results(call, instances, p.gemm, shape);
    p.b_scales = read_scales(call, "b_scales", {groups, steps, columns}, int64_t{steps} * columns);
  }
  if (inner % (shape.inner_parts * kFp8Step) || (shape.pairs_halves && columns % (2 * kFp8Step)) ||
      batch.items * rows > INT32_MAX || (form == Form::kRhs && batch.items > 1)) {
    throw std::invalid_argument("the operands are not laid out for FP8, or have too many rows");
  }
  if (!are_pack_aligned(p.b_scales.data)) throw std::invalid_argument("the scales are not aligned");
  check_output(p.gemm.out);
  kernel.launch(schedule(call, instances, kernel, p.gemm, shape), p);
}

template <Form kForm>
void fp8_gemm(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const DType dtype = call.dtype(call.buffer("result") ? "result" : "activated");
  dispatch<float, Float16, BFloat16>(dtype,
                                     [&]<class T>() { multiply<T>(call, instances, kForm); });
}

const Registration<round_to_fp8> kRound("jaxkern_round_to_fp8");
const Registration<fp8_gemm<Form::kLhs>> kLhs("jaxkern_fp8_gemm_lhs", gemm_workspace_size);
const Registration<fp8_gemm<Form::kRhs>> kRhs("jaxkern_fp8_gemm_rhs", gemm_workspace_size);

}  // namespace
}  // namespace jaxkern::experts
