#include "xla/handler.h"
#include "ops/quantized/matmul/read.h"

namespace jaxkern::quantized {
namespace {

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

const Registration<widen_weights> kWiden("jaxkern_quantized_widen");

}  // namespace
}  // namespace jaxkern::quantized
