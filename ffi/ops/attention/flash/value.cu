#include "ops/attention/flash/read.cuh"
#include "ops/attention/flash/value.cuh"
#include "xla/handler.h"

namespace jaxkern {
namespace {

void attention_value(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T> p = read_attention<T>(call);
    p.out = call.output<T>("out", {p.queries(), p.heads, p.value_width});
    p.logsumexp = call.output<float>("logsumexp", {p.heads, p.queries()}, kOptional);
    const PlanMemory memory = allocate_scratch(call, p, false);
    summarize_ids(p, memory, stream);
    dispatch_widths(p.key_width, p.value_width, [&]<int kKeys, int kValues>() {
      run_pass<AttentionTiling<T, AttentionPass::kValue, kKeys, kValues>, AttentionValue>(p, memory,
                                                                                          stream);
    });
  });
}

const Registration<attention_value> kValueHandler("jaxkern_dot_product_attention_value",
                                                  attention_workspace<false>);

}  // namespace
}  // namespace jaxkern
