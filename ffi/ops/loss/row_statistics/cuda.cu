#include "cuda/launch.cuh"
#include "ops/loss/row_statistics/kernels.cuh"
#include "xla/handler.h"

namespace jaxkern::loss {
namespace {

void row_statistics(const Call& call, cudaStream_t stream) {
  const int width = call.size("logits", -1);
  const LogitRows p = {
      .batch = call.batch(),
      .width = width,
      .inverse_temperature = float(call.option<double>("inverse_temperature")),
      .softcap = float(call.option<double>("softcap")),
      .logits = call.input<float>("logits", {width}),
      .other = call.input<float>("other", {width}, kOptional),
      .bias = call.parameter<float>("bias", {width}),
      .statistics = call.output<float>("statistics", {sizeof(RowStatistics) / sizeof(float)}),
      .argmax = call.output<int32_t>("argmax", {})};
  if (p.other && (!are_pack_aligned(p.logits.data, p.other.data) ||
                  p.other.group_stride != p.logits.group_stride)) {
    throw std::invalid_argument("logits and other must be aligned alike");
  }
  const dim3 block =
      row_block(ceil_div(width, kPackSize<float> * kPacksInFlight), kStatisticsThreads);
  launch(p.other ? row_statistics_kernel<true> : row_statistics_kernel<false>,
         {ceil_div(p.batch.size(), block.y), block}, stream, p);
}

const Registration<row_statistics, 0> kLogProbs("jaxkern_linear_log_probs_fwd");
const Registration<row_statistics, 1> kDivergence("jaxkern_linear_kl_divergence_fwd");

}  // namespace
}  // namespace jaxkern::loss
