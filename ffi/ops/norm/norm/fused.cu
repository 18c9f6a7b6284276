#include "cuda/launch.cuh"
#include "cuda/partial_sums.cuh"
#include "ops/norm/norm/fused.cuh"
#include "ops/norm/norm/read.h"
#include "xla/handler.h"

namespace jaxkern::norm {
namespace {

// Calls body.operator()<kFusion>(problem, threads per row). The arrays have the names of
// rms_norm's, with "other" and "second" besides.
template <Pass kPass, class Body>
void dispatch_fused(const Call& call, Body body) {
  const auto fusion = call.option<std::string_view>("fusion");
  dispatch<Float16, BFloat16, float>(call.dtype("x"), [&]<class T>() {
    const Norm<T> norm = read_norm<T>(call, kPass);
    const bool is_add = fusion == "add", is_value = kPass == Pass::kValue;
    const FusedNorm<T> p = {norm,
                            call.input<T>("other", {norm.width}, Presence(is_value || !is_add)),
                            call.output<T>("second", {norm.width}, Presence(is_value && is_add))};
    const int64_t threads = ceil_div(norm.width, kPackSize<T> * kFusedNormPacks);
    if (norm.width % kPackSize<T> || threads > kNormDerivativeThreads ||
        !are_pack_aligned(norm.x.data, norm.tangent.data, norm.out.data, norm.weight.data,
                          p.other.data, p.second_out.data)) {
      throw std::invalid_argument("rows must be aligned to 16 bytes, and fit in a block");
    }
    if (is_add) return body.template operator()<NormFusion::kAdd>(p, threads);
    if (fusion == "gate_after") return body.template operator()<NormFusion::kGateAfter>(p, threads);
    if (fusion == "gate_first") return body.template operator()<NormFusion::kGateFirst>(p, threads);
    throw std::invalid_argument("fusion must be add, gate_after or gate_first");
  });
}

void value(const Call& call, cudaStream_t stream) {
  dispatch_fused<Pass::kValue>(
      call, [&]<NormFusion kFusion, class T>(const FusedNorm<T>& p, int threads) {
        const dim3 block = row_block(threads, kNormDerivativeThreads);
        launch(fused_norm_value_kernel<T, kFusion>, {ceil_div(p.norm.batch.size(), block.y), block},
               stream, p);
      });
}

void gradient(const Call& call, cudaStream_t stream) {
  dispatch_fused<Pass::kGradient>(call, [&]<NormFusion kFusion, class T>(FusedNorm<T> p,
                                                                         int threads) {
    const auto kernel = fused_norm_gradient_kernel<T, kFusion>;
    const Batch batch = p.norm.batch;
    const dim3 block = row_block(threads, kNormDerivativeThreads, 256);
    const size_t shared_bytes = block.x * Weights<T, FusedNormLayout<T>>::kBytesPerThread;
    const int64_t one_wave =
        std::max<int64_t>(resident_blocks(kernel, block, shared_bytes) / batch.groups, 1);
    const int parts = split_rows(p.norm, call, std::min(one_wave, ceil_div(batch.items, block.y)));
    launch(kernel, {batch.groups * parts, block, shared_bytes}, stream, p, parts);
    reduce_partials(stream, p.norm.weight_sums, p.norm.bias_sums);
  });
}

const Registration<value, 0> kAddValue("jaxkern_add_rms_norm_fwd");
const Registration<gradient, 0> kAddGradient("jaxkern_add_rms_norm_vjp", norm_gradient_workspace);
const Registration<value, 1> kGatedValue("jaxkern_gated_rms_norm_fwd");
const Registration<gradient, 1> kGatedGradient("jaxkern_gated_rms_norm_vjp",
                                               norm_gradient_workspace);

}  // namespace
}  // namespace jaxkern::norm
