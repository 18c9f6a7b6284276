#include "ops/quantized/matmul/problem.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::quantized {
namespace {

// The arrays' element types vary, so each is checked by the bytes that the kernel will read.
PackedWeights read_weights(const Call& call, const Instance& kernel) {
  const int group_size = kernel.setting("group_size");
  PackedWeights weights = {.matrices = call.size("codes", -4),
                           .input_tiles = call.size("codes", -3),
                           .output_tiles = call.size("codes", -2),
                           .sets = call.buffer("codes")->shape[0]};
  if (weights.sets != 1 && weights.sets != call.batch().groups) {
    throw std::invalid_argument("the codes do not match the batch");
  }
  if (weights.output_tiles > UINT32_MAX / kernel.setting("tile_bytes")) {
    throw std::invalid_argument("the weight has too many outputs; split it");
  }
  weights.groups =
      group_size ? ceil_div(int64_t{weights.input_tiles} * kTileInputs, group_size) : 1;
  const auto array = [&](const char* name, int rows, int tile_bytes, int alignment) {
    const Buffer* const found = call.buffer(name);
    const size_t tiles = weights.sets * weights.matrices * rows * weights.output_tiles;
    if (!found || found->bytes != tiles * tile_bytes || uintptr_t(found->data) % alignment) {
      throw std::invalid_argument(std::string(name) + " has the wrong size, or is not aligned");
    }
    return found->data;
  };
  weights.codes = array("codes", weights.input_tiles, kernel.setting("tile_bytes"), kPackBytes);
  weights.scales = array("scales", weights.groups, kernel.setting("scale_bytes"), 4);
  if (kernel.setting("has_zero_points")) {
    weights.zero_points = array("zero_points", weights.groups, kTileOutputs, 4);
  }
  return weights;
}

void gemm(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const Instance kernel = instances["quantized_gemm"];
  const PackedWeights weights = read_weights(call, kernel);
  int inner = weights.input_tiles * kTileInputs, features = weights.output_tiles * kTileOutputs;
  if (kernel.setting("transposed")) std::swap(inner, features);
  const int rows = call.size("x", -2), splits = call.size("y", -3);
  const bool is_grouped = kernel.setting("is_grouped");
  const int row_tiles =
      ceil_div(rows, kernel.setting("rows")) + (is_grouped ? weights.matrices + 2 : 0);
  const int feature_blocks = ceil_div(features, kernel.setting("feature_tiles") * kTileSize);
  dispatch<Float16, BFloat16>(call.dtype("x"), [&]<class T>() {
    const QuantizedGemm<T> p = {
        .batch = call.batch(),
        .weights = weights,
        .x = call.input<T>("x", {rows, inner}),
        .bounds = call.input<int32_t>("bounds", {weights.matrices, 2}, Presence{is_grouped}),
        .y = dispatch<float, T>(call.dtype("y"),
                                [&]<class Result>() -> void* {
                                  return call.output<Result>("y", {splits, rows, features}).data;
                                }),
        .rows = rows,
        .inner = inner,
        .features = features,
        .row_tiles = row_tiles,
        .feature_blocks = feature_blocks,
        .splits = splits};
    if (!are_pack_aligned(p.x.data, p.y)) throw std::invalid_argument("x or y is not aligned");
    kernel.launch({p.batch.size() * splits * feature_blocks * row_tiles}, p);
  });
}

// The operand "after" is not read. It keeps XLA from widening a weight long before its use.
void widen_weights(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const Instance kernel = instances["widen_weights"];
  const PackedWeights weights = read_weights(call, kernel);
  const int64_t matrices = weights.sets * weights.matrices;
  dispatch<Float16, BFloat16>(call.dtype("out"), [&]<class T>() {
    T* const out = call.whole<T>(
        "out", {matrices, weights.output_tiles * kTileOutputs, weights.input_tiles * kTileInputs});
    if (!are_pack_aligned(out)) throw std::invalid_argument("the result is not aligned");
    const int64_t blocks = matrices * ceil_div(weights.output_tiles, kSquareTiles) *
                           ceil_div(weights.input_tiles, kWidenedSquares);
    kernel.launch({blocks}, Widen<T>{weights, out});
  });
}

const Registration<gemm> kGemm("jaxkern_quantized_gemm");
const Registration<widen_weights> kWiden("jaxkern_quantized_widen");

}  // namespace
}  // namespace jaxkern::quantized
