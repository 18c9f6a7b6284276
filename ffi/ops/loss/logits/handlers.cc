#include "ops/experts/grouped_gemm/launch.h"
#include "ops/loss/logits/problem.h"
#include "xla/handler.h"

namespace jaxkern::loss {
namespace {

using experts::Form;
using experts::kBlockColumns;

constexpr int kWidthMultiple = kPackSize<BFloat16>;

// The instance's configuration says which of the optional arrays it uses.
template <class T>
void run(const Call& call, const Instances& instances) {
  if (call.batch().items != 1) throw std::invalid_argument("all tokens must be one item");
  const Instance kernel = instances["logit_gemm"];
  const auto needed = [&](const char* setting) { return Presence(kernel.setting(setting)); };
  const bool is_transposed = call.option<bool>("is_transposed");
  const int tokens = call.size("hidden", -2), width = call.size("hidden", -1);
  const int columns = call.size("weight", is_transposed ? -2 : -1);
  const int64_t classes = call.option<int64_t>("classes"), tiles = ceil_div(columns, kBlockColumns);
  const int padded = ceil_div(classes, kWidthMultiple) * kWidthMultiple;
  if (classes < 1 || classes > columns || columns > padded) {
    throw std::invalid_argument("the weight must have the classes, up to a whole pack");
  }

  const bool is_teacher = call.buffer("teacher") && !call.has("teacher");
  const bool is_gradient = call.has("coefficients"), has_teacher = needed("has_teacher");
  const bool reduces = !is_gradient && !is_teacher;
  const auto statistic = [&](const char* name, bool is_needed) {
    return call.output<float>(name, {tiles, tokens}, Presence(is_needed && reduces));
  };
  T* const result = call.output<T>("result", {tokens, padded}, Presence(is_gradient)).data;
  const Call::Core teacher_shape = {tiles_for(tokens), tiles, kTeacherTileSize};
  const Items<const float> read =
      call.input<float>("teacher", teacher_shape, Presence(has_teacher));
  const float cap = call.option<double>("softcap");
  Logits<T> p = {
      .gemm = {.a = Tiler(instances, call.batch())
                        .row_windows(call.input<T>("hidden", {tokens, width}), tokens, width),
               .b = experts::weight_tiles<T>(call, instances, "weight", 1,
                                             is_transposed ? columns : width,
                                             is_transposed ? width : columns),
               .out = {.result = result, .rows = tokens, .columns = padded}},
      .classes = int(classes),
      .cap = cap,
      .inverse_cap = 1 / cap,
      .inverse_temperature =
          call.input<float>("inverse_temperature", {}, needed("has_temperature")),
      .bias = call.input<float>("bias", {tiles * kBlockColumns}, needed("adds_bias")),
      .teacher = is_teacher ? call.output<float>("teacher", teacher_shape)
                            : Items<float>{const_cast<float*>(read.data), read.group_stride},
      .labels = call.input<int32_t>("labels", {tokens}, Presence(!has_teacher && !is_teacher)),
      .coefficients = call.input<float>("coefficients",
                                        {tokens, sizeof(Coefficients) / sizeof(float)}, kOptional),
      .statistics = {.row_max = statistic("row_max", true),
                     .row_sum = statistic("row_sum", true),
                     .moment = statistic("moment", needed("has_moment")),
                     .argmax =
                         call.output<int32_t>("argmax", {tiles, tokens}, needed("has_argmax")),
                     .other_max = statistic("other_max", has_teacher),
                     .other_sum = statistic("other_sum", has_teacher),
                     .total = statistic("total", needed("has_total")),
                     .base = statistic("base", result)},
      .target = call.output<float>("target", {tokens}, Presence(!has_teacher && reduces))};
  if (!are_pack_aligned(result, p.bias.data, p.teacher.data)) {
    throw std::invalid_argument("an array is not aligned to 16 bytes");
  }
  const experts::GemmShape shape = {
      is_transposed ? Form::kLhs : Form::kOut,
      {call.input<int32_t>("bounds", {1, 2}), call.batch(), 1, tokens}};
  const Grid grid = experts::schedule(call, instances, kernel, p.gemm, shape);
  kernel.launch(grid, p);
}

void logit_gemm(const Call& call, Stream stream) {
  dispatch<Float16, BFloat16, float>(call.dtype("hidden"),
                                     [&]<class T>() { run<T>(call, Instances(call, stream)); });
}

// The result must be the operand's buffer.
void rescale(const Call& call, Stream stream) {
  const int tokens = call.size("exponentials", -2), columns = call.size("exponentials", -1);
  const int tiles = ceil_div(columns, kBlockColumns);
  dispatch<Float16, BFloat16, float>(call.dtype("exponentials"), [&]<class T>() {
    const Rescale<T> p = {.rows = call.batch().size() * tokens,
                          .columns = columns,
                          .tiles = tiles,
                          .factors = call.contiguous_input<float>("factors", {tokens, tiles}),
                          .offsets = call.contiguous_input<float>("offsets", {tokens}),
                          .on_label = call.contiguous_input<float>("on_label", {tokens}),
                          .labels = call.contiguous_input<int32_t>("labels", {tokens}),
                          .exponentials = call.output<T>("result", {tokens, columns}).data};
    if (p.exponentials != call.buffer("exponentials")->data || columns % kWidthMultiple ||
        !are_pack_aligned(p.exponentials)) {
      throw std::invalid_argument("the exponentials must be whole packs, and the result's buffer");
    }
    const Instances instances(call, stream);
    const Instance kernel = instances["rescale_exponentials"];
    const int64_t threads = p.rows * ceil_div(tiles, p.kTilesPerWarp) * kWarpSize;
    kernel.launch({ceil_div(threads, kernel.setting("threads"))}, p);
  });
}

const Registration<logit_gemm> kGemm("jaxkern_logit_gemm", experts::gemm_workspace_size);
const Registration<rescale> kRescale("jaxkern_logit_rescale");

}  // namespace
}  // namespace jaxkern::loss
