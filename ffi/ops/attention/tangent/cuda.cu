#include <algorithm>

#include "cuda/launch.cuh"
#include "ops/attention/tangent/kernels.cuh"
#include "xla/handler.h"

namespace jaxkern {
namespace {

template <class T>
AttentionTangent<T> read_tangent(const Call& call) {
  const int t = call.size("query", -3), n = call.size("query", -2), d = call.size("query", -1);
  const int s = call.size("key", -3), k = call.size("key", -2);
  const auto window = [&](const char* side) {
    const int64_t size = call.option<int64_t>(side);
    return int(std::clamp<int64_t>(size, -kMaxSequenceLength, kMaxSequenceLength));
  };
  const AttentionTangent<T> p = {.batch = call.batch(),
                                 .queries = t,
                                 .keys = s,
                                 .heads = n,
                                 .key_heads = k,
                                 .width = d,
                                 .left = window("left"),
                                 .right = window("right"),
                                 .scale = float(call.option<double>("scale")),
                                 .query = call.input<T>("query", {t, n, d}),
                                 .key = call.input<T>("key", {s, k, d}),
                                 .value = call.input<T>("value", {s, k, d}),
                                 .out = call.input<T>("out", {t, n, d}),
                                 .d_query = call.input<T>("d_query", {t, n, d}, kOptional),
                                 .d_key = call.input<T>("d_key", {s, k, d}, kOptional),
                                 .d_value = call.input<T>("d_value", {s, k, d}, kOptional),
                                 .query_length = call.input<int32_t>("query_length", {}, kOptional),
                                 .key_length = call.input<int32_t>("key_length", {}, kOptional),
                                 .d_out = call.output<T>("d_out", {t, n, d})};
  if (n % k || d % kPackSize<T> || d > kMaxHeadSize || std::max(t, s) > kMaxSequenceLength ||
      !(p.scale > 0)) {
    throw std::invalid_argument("there is no kernel for these heads, lengths or scale");
  }
  return p;
}

template <int kColumnTiles, bool kAligned = true, class T>
void launch_tangent(const AttentionTangent<T>& p, cudaStream_t stream) {
  const auto kernel = attention_tangent_kernel<T, kColumnTiles, kAligned>;
  const unsigned threads = max_block_threads(kernel), tile = threads / kThreadsPerQuery;
  const size_t bytes = kAttentionMatrices * kColumnTiles * tile * kPacksPerTileRow * kPackBytes;
  launch(kernel, {p.batch.size() * p.heads * ceil_div(p.queries, tile), threads, bytes}, stream, p);
}

void tangent(const Call& call, cudaStream_t stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    const AttentionTangent<T> p = read_tangent<T>(call);
    if (!are_pack_aligned(p.query.data, p.key.data, p.value.data, p.out.data, p.d_query.data,
                          p.d_key.data, p.d_value.data, p.d_out.data)) {
      return launch_tangent<2, false>(p, stream);
    }
    if (p.width <= 64) return launch_tangent<1>(p, stream);
    launch_tangent<2>(p, stream);
  });
}

const Registration<tangent> kTangent("jaxkern_dot_product_attention_jvp");

}  // namespace
}  // namespace jaxkern
