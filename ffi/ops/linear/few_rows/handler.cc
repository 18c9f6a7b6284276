#include "xla/handler.h"
#include "ops/linear/few_rows/problem.h"
#include "ops/quantized/matmul/read.h"

namespace jaxkern::linear {
namespace {

// The arrays of part i have i at the end of their names. Returns the weight's sets and matrices.
template <class T>
std::pair<int64_t, int> read_weights(const Call& call, const Instance& kernel,
                                     const std::string& index, int inner, Part<T>& part) {
  const bool is_transposed = kernel.setting("transposed");
  if (!kernel.setting("is_dense")) {
    part.packed = quantized::read_weights(call, kernel, index);
    int inputs = part.packed.input_tiles * quantized::kTileInputs;
    part.outputs = part.packed.output_tiles * quantized::kTileOutputs;
    if (is_transposed) std::swap(inputs, part.outputs);
    if (inputs < inner || part.first % kTileSize) {
      throw std::invalid_argument("the codes do not match x");
    }
    return {part.packed.sets, part.packed.matrices};
  }
  const std::string name = "weight" + index;
  const int matrices = call.size(name, -3);
  part.outputs = call.size(name, is_transposed ? -2 : -1);
  const int rows = is_transposed ? part.outputs : inner,
            columns = is_transposed ? inner : part.outputs;
  if (columns % kPackSize<T> || (!is_transposed && part.first % kPackSize<T>)) {
    throw std::invalid_argument("a weight's rows are not whole packs");
  }
  part.dense = call.whole<T>(name, {matrices, rows, columns});
  return {call.buffer(name)->shape[0], matrices};
}

// An array of T or float, as the kernel was compiled to expect.
template <class T>
void* result_like(const Call& call, const Instance& kernel, const std::string& name,
                  Call::Core core) {
  const auto read = [&]<class Result>() -> const void* {
    if (call.has(name)) return call.contiguous_input<Result>(name, core);
    return call.output<Result>(name, core).data;
  };
  const DType dtype = kernel.setting("result_bytes") == 4 ? DType::kFloat32 : kDType<T>;
  const void* const data = dispatch<float, T>(dtype, read);
  if (!are_pack_aligned(data)) throw std::invalid_argument(name + " is not aligned");
  return const_cast<void*>(data);
}

template <class T>
void read_parts(const Call& call, const Instance& kernel, FewRows<T>& p) {
  const auto firsts = call.option<RawCall::Integers>("firsts");
  const bool has_halves = kernel.setting("has_halves");
  const int shrinks = kernel.setting("is_interleaved") ? 2 : 1;
  const int block_features = kernel.setting("block_features");
  const int partials = kernel.setting("splits") / kernel.setting("cluster");
  const int count = kernel.setting("results") + has_halves;
  if (std::ssize(firsts) != count || count > kMaxParts) {
    throw std::invalid_argument("the weight has the wrong number of parts");
  }
  for (int i = 0; i < count; ++i) {
    Part<T>& part = p.parts[i];
    const std::string index = std::to_string(i), y = has_halves ? "y0" : "y" + index;
    const int width = call.size(y, -1);
    part.first = firsts[i];
    part.features = width * shrinks;
    const auto [sets, matrices] = read_weights(call, kernel, index, kernel.setting("inner"), part);
    if (i == 0) p.has_sets = sets > 1, p.matrices = matrices;
    if (p.has_sets != (sets > 1) || p.matrices != matrices || part.features % 4 || part.first < 0 ||
        part.features > part.outputs - part.first) {
      throw std::invalid_argument("a part of the weight does not match the others, or its result");
    }
    if (kernel.setting("has_bias")) {
      if (!part.dense) part.outputs = call.size("bias" + index, -1);  // The codes may be padded.
      part.bias = call.whole<T>("bias" + index, {matrices, part.outputs});
      if (p.has_sets || part.features > part.outputs - part.first) {
        throw std::invalid_argument("a bias does not match its weight");
      }
    }
    part.y = result_like<T>(call, kernel, y, {partials, p.rows, width});
    if (kernel.setting("has_residual")) {
      p.residual = result_like<T>(call, kernel, "residual", {partials, p.rows, width});
    }
    if (has_halves && i == 1) break;
    part.first_block = p.feature_blocks;
    p.feature_blocks += ceil_div(part.features, block_features);
  }
}

void few_rows(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const Instance kernel = instances["aligned"];
  dispatch<Float16, BFloat16>(call.dtype("x"), [&]<class T>() {
    const int sources = call.size("x", -2), inner = kernel.setting("inner");
    FewRows<T> p = {.batch = call.batch(),
                    .x = call.input<T>("x", {sources, inner}),
                    .eps = float(call.option<double>("eps")),
                    .rows = call.size("y0", -2)};
    read_parts(call, kernel, p);
    p.repeats = p.rows / sources;
    p.row_tiles = ceil_div(p.rows, kernel.setting("rows"));
    if (kernel.setting("has_ids")) {
      p.routes = call.input<int32_t>("ids", {sources, p.repeats});
      p.row_tiles = p.rows;
    } else if (kernel.setting("has_bounds")) {
      p.routes = call.input<int32_t>("bounds", {p.matrices, 2});
      p.row_tiles += p.matrices + 2;
    }
    if (p.rows != sources * (kernel.setting("has_ids") ? p.repeats : 1)) {
      throw std::invalid_argument("x and y have different numbers of rows");
    }
    if (const int bytes = kernel.setting("norm_bytes")) {
      p.norm = bytes == 4 ? static_cast<void*>(call.whole<float>("norm", {inner}))
                          : call.whole<T>("norm", {inner});
    }
    if (inner % kPackSize<T> || !are_pack_aligned(p.x.data, p.norm)) {
      throw std::invalid_argument("x or the norm's weight is not aligned");
    }
    if (kernel.setting("is_one_tile") && p.batch.size() * p.row_tiles > 1) {
      throw std::invalid_argument("the kernel is for fewer rows");
    }
    const bool is_aligned = are_pack_aligned(p.parts[0].dense, p.parts[1].dense, p.parts[2].dense);
    instances[is_aligned ? "aligned" : "unaligned"].launch(
        {.blocks = p.batch.size() * p.feature_blocks * p.row_tiles * kernel.setting("splits"),
         .cluster = kernel.setting("cluster")},
        p);
  });
}

const Registration<few_rows> kFewRows("jaxkern_few_rows");

}  // namespace
}  // namespace jaxkern::linear
