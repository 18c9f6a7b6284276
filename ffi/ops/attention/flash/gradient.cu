#include "ops/attention/flash/gradient.cuh"
#include "ops/attention/flash/read.cuh"
#include "xla/handler.h"

namespace jaxkern {
namespace {

// Gives d_query and the queries' statistics, and if they are wanted d_key and d_value.
void attention_gradient(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T> p = read_attention<T>(call);
    const int t = p.queries(), s = p.keys(), tiles = padded_length(t) / kTileSize;
    const int64_t parts = call.option<int64_t>("parts");
    if (parts < 1 || p.group_size() % parts)
      throw std::invalid_argument("parts must divide a group's heads");
    p.parts = parts;
    p.out = read_only<T>(call, "out", {t, p.heads, p.value_width});
    p.d_out = read_only<T>(call, "d_out", {t, p.heads, p.value_width});
    p.logsumexp = read_only<float>(call, "logsumexp", {p.heads, t});
    p.d_query = call.output<T>("d_query", {t, p.heads, p.key_width});
    p.d_key = call.output<T>("d_key", {s, p.key_heads * parts, p.key_width}, kOptional);
    p.d_value =
        call.output<T>("d_value", {s, p.key_heads * parts, p.value_width}, Presence(bool(p.d_key)));
    p.stats = reinterpret_cast<QueryStats*>(
        call.output<float>("stats", {p.heads, tiles, 2, kTileSize}).data);
    const PlanMemory memory = allocate_scratch(call, p, true);
    summarize_ids(p, memory, stream);
    dispatch_widths(p.key_width, p.value_width, [&]<int kKeys, int kValues>() {
      run_gradient<kKeys, kValues>(p, memory, stream);
    });
  });
}

const Registration<attention_gradient> kGradientHandler("jaxkern_dot_product_attention_gradient",
                                                        attention_workspace<true>);

}  // namespace
}  // namespace jaxkern
