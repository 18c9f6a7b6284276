#include "ops/attention/flash/read.cuh"
#include "ops/attention/flash/tangent.cuh"
#include "xla/handler.h"

namespace jaxkern {
namespace {

void attention_tangent(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T> p = read_attention<T>(call);
    const int t = p.queries(), s = p.keys();
    p.out = read_only<T>(call, "out", {t, p.heads, p.value_width});
    p.logsumexp = read_only<float>(call, "logsumexp", {p.heads, t});
    p.d_query = read_only<T>(call, "d_query", {t, p.heads, p.key_width}, kOptional);
    p.d_key = read_only<T>(call, "d_key", {s, p.key_heads, p.key_width}, kOptional);
    p.d_value = read_only<T>(call, "d_value", {s, p.key_heads, p.value_width}, kOptional);
    p.d_sinks = call.input<float>("d_sinks", {p.heads}, kOptional);
    p.d_out = call.output<T>("d_out", {t, p.heads, p.value_width});
    const PlanMemory memory = allocate_scratch(call, p, false);
    summarize_ids(p, memory, stream);
    dispatch_widths(p.key_width, p.value_width, [&]<int kKeys, int kValues>() {
      run_pass<AttentionTiling<T, AttentionPass::kTangent, kKeys, kValues>, AttentionTangent>(
          p, memory, stream);
    });
  });
}

const Registration<attention_tangent> kTangentHandler("jaxkern_dot_product_attention_jvp",
                                                      attention_workspace<false>);

}  // namespace
}  // namespace jaxkern
