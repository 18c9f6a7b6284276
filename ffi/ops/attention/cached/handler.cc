#include <algorithm>

#include "ops/attention/cached/problem.h"
#include "runtime/instances.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

// The cache is written in place, so it is found among the results. It may be float8.
void* read_cache(const Call& call, const char* name, int64_t bytes) {
  const Buffer* const cache = call.buffer(name);
  if (!cache || int64_t(cache->bytes) != bytes) {
    throw std::invalid_argument(std::string(name) + " does not match the other operands");
  }
  return cache->data;
}

template <class T>
CachedAttention<T> read(const Call& call, const Instance& kernel) {
  const int b = kernel.setting("sequences"), t = kernel.setting("tokens"),
            k = kernel.setting("key_heads");
  const int g = kernel.setting("group"), half = kernel.setting("rope_half");
  const int d = kernel.setting("key_width"), v = kernel.setting("value_width");
  const int pages = call.size("new_keys", -4), slots = call.size("new_keys", -3);
  const int page_size = kernel.setting("page_size"), shares = kernel.setting("shares");
  const int table_size = page_size ? call.size("page_table", -1) : 1;
  const int64_t room = int64_t{table_size} * slots, rows = int64_t{t} * g;
  if ((page_size ? slots != page_size : pages != b) || room > kMaxAxisLength ||
      b * ceil_div(room, kTileSize) * shares > UINT32_MAX) {
    throw std::invalid_argument("the kernel does not suit this cache");
  }
  const bool has_values = !kernel.setting("is_latent");
  const int64_t channel_bytes = int64_t{pages} * slots * k * kernel.setting("stored_bytes");
  const auto norm = [&](const char* name, const char* setting) -> const void* {
    if (!kernel.setting(setting)) return nullptr;
    if (kernel.setting("norm_bytes") == 4) return call.whole<float>(name, {d});
    return call.whole<T>(name, {d});
  };
  const auto is_by_head = [&](const char* name) {
    return call.has(name) && call.buffer(name)->shape.size() > 1;
  };
  const auto scales = [&](const char* name) {
    return is_by_head(name) ? call.whole<float>(name, {k}) : call.whole<float>(name, {}, kOptional);
  };
  return {.query = call.whole<T>("query", {b, t, k, g, d}),
          .key = call.whole<T>("key", {b, t, k, d}),
          .value = call.whole<T>("value", {b, t, k, v}, Presence{has_values}),
          .keys = read_cache(call, "new_keys", channel_bytes * d),
          .values = has_values ? read_cache(call, "new_values", channel_bytes * v) : nullptr,
          .out = call.whole<T>("out", {b, t, k, g, v}),
          .lengths = call.whole<int32_t>("lengths", {b}),
          .counts = call.whole<int32_t>("counts", {b}, kOptional),
          .starts = call.whole<int32_t>("starts", {b}, kOptional),
          .page_table = call.whole<int32_t>("page_table", {b, table_size}, Presence{page_size > 0}),
          .query_norm = norm("query_norm", "has_query_norm"),
          .key_norm = norm("key_norm", "has_key_norm"),
          .cos = call.whole<float>("cos", {b, t, half}, Presence{half > 0}),
          .sin = call.whole<float>("sin", {b, t, half}, Presence{half > 0}),
          .sinks = call.whole<float>("sinks", {k, g}, kOptional),
          .factor = call.whole<float>("factor", {}, kOptional),
          .key_scales = scales("key_scale"),
          .value_scales = scales("value_scale"),
          .key_scale_stride = is_by_head("key_scale"),
          .value_scale_stride = is_by_head("value_scale"),
          .partial_outs = call.whole<float>("partial_outs", {2 * shares - 1, k, rows, v}),
          .partial_stats = call.whole<float>("partial_stats", {2 * shares - 1, k, rows, 2}),
          .eps = float(call.option<double>("eps")),
          .scale = float(call.option<double>("scale")),
          .softcap = float(call.option<double>("softcap")),
          .window = int(std::clamp<int64_t>(call.option<int64_t>("window"), 0, room)),
          .pages = pages,
          .table_size = table_size,
          .room = int(room)};
}

void step(const Call& call, Stream stream) {
  const Instances instances(call, stream);
  const Instance kernel = instances["cached_attention"];
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    const CachedAttention<T> p = read<T>(call, kernel);
    if (!are_pack_aligned(p.query, p.key, p.value, p.keys, p.values, p.out, p.query_norm,
                          p.key_norm, p.cos, p.sin, p.partial_outs, p.partial_stats)) {
      throw std::invalid_argument("an array is not aligned");
    }
    bool follows = false;
    const auto launch = [&](const Instance& instance, int64_t blocks) {
      instance.launch({.blocks = blocks, .is_dependent = follows}, p);
      follows = instances.can_launch_early;
    };
    const int64_t key_heads = kernel.setting("key_heads"), shares = kernel.setting("shares");
    const int tokens = kernel.setting("tokens"), rows = tokens * kernel.setting("group");
    if (!kernel.setting("appends")) {
      launch(instances["append_tokens"],
             kernel.setting("sequences") * key_heads * tiles_for(tokens));
    }
    launch(kernel, shares * key_heads * tiles_for(rows));
    if (shares == 1) return;
    const Instance merge = instances["merge_shares"];
    const int64_t packs = key_heads * rows * kernel.setting("value_width") / 8;
    launch(merge,
           (shares - 1) * ceil_div(packs * merge.setting("lanes"), merge.setting("threads")));
  });
}

const Registration<step> kStep("jaxkern_cached_attention_fwd");

}  // namespace
}  // namespace jaxkern::attention
