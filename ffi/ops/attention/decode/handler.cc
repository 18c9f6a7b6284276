#include <algorithm>
#include <bit>

#include "cuda/sizes.h"
#include "ops/attention/decode/problem.h"
#include "ops/attention/limits.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

// Many short blocks even out caches of unequal length, but each one writes a partial result.
constexpr int64_t kWantedBlocks = 2048;
constexpr int64_t kMinSplitKeys = 256, kMaxSplitKeys = 2048;

int split_keys(int64_t key_heads_in_batch, int64_t keys) {
  const int64_t wanted = ceil_div(keys, ceil_div(kWantedBlocks, key_heads_in_batch));
  return std::bit_ceil<uint64_t>(std::clamp(wanted, kMinSplitKeys, kMaxSplitKeys));
}

int64_t workspace(const Sizes& sizes) {
  const int64_t key_heads = sizes.at("groups") * sizes.at("items") * sizes.at("k");
  const int64_t splits = ceil_div(sizes.at("s"), split_keys(key_heads, sizes.at("s")));
  return splits == 1 ? 0 : key_heads * sizes.at("g") * splits * (sizes.at("d") + 2);
}

template <class T>
AttentionDecode<T> read_decode(const Call& call) {
  const int n = call.size("query", -2), d = call.size("query", -1);
  const int s = call.size("key", -3), k = call.size("key", -2);
  if (k == 0 || n % k || n / k > kMaxDecodeGroup || d % kPackSize<T> || d > kMaxDecodeHeadSize ||
      s > kMaxSequenceLength) {
    throw std::invalid_argument("there is no kernel for these heads or lengths");
  }
  const auto side = [&](const char* name) { return clamp_window(call.option<int64_t>(name)); };
  AttentionDecode<T> p = {.batch = call.batch(),
                          .keys = s,
                          .heads = n,
                          .key_heads = k,
                          .width = d,
                          .left = side("left"),
                          .right = side("right"),
                          .scale = float(call.option<double>("scale")),
                          .softcap = float(call.option<double>("softcap")),
                          .query = call.input<T>("query", {n, d}),
                          .key = call.input<T>("key", {s, k, d}),
                          .value = call.input<T>("value", {s, k, d}),
                          .query_length = call.input<int32_t>("query_length", {}, kOptional),
                          .key_length = call.input<int32_t>("key_length", {}, kOptional),
                          .offset = call.input<int32_t>("offset", {}, kOptional),
                          .sinks = call.input<float>("sinks", {n}, kOptional),
                          .out = call.output<T>("out", {n, d})};
  p.split_keys = split_keys(p.batch.size() * k, s);
  p.splits = ceil_div(s, p.split_keys);
  if (p.splits > 1) {
    WorkspaceAllocator<float> scratch(call);
    const int64_t partials = p.batch.size() * n * p.splits;
    p.split_outs = scratch.take(partials * d);
    p.split_stats = reinterpret_cast<SplitStats*>(scratch.take(2 * partials));
  }
  return p;
}

void decode(const Call& call, Stream stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    const AttentionDecode<T> p = read_decode<T>(call);
    const Instances instances(call, stream);
    // XLA may pass a slice of a cache, at any alignment.
    const bool is_aligned = are_pack_aligned(p.query.data, p.key.data, p.value.data);
    instances[is_aligned ? "aligned" : "unaligned"].launch(
        {p.batch.size() * p.splits * p.key_heads}, p);
    if (p.splits == 1) return;
    const int64_t warps = std::min<int64_t>(ceil_div(p.splits, 4), kWarpSize);
    instances["merge_splits"].launch(
        {.blocks = p.batch.size() * p.heads, .threads = warps * kWarpSize}, p);
  });
}

const Registration<decode> kDecode("jaxkern_decode_attention_fwd", workspace);

}  // namespace
}  // namespace jaxkern::attention
