// Reads what attention's handlers have in common.
#pragma once

#include <algorithm>
#include <string>

#include "ops/attention/problem.h"
#include "xla/call.h"

namespace jaxkern::attention {

// Calls `body.operator()<T, R>()` with the types of the operands and of the result `name`.
template <class Body>
void dispatch_attention(const Call& call, std::string_view name, Body body) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    dispatch<T, float>(call.dtype(name), [&]<class R>() { body.template operator()<T, R>(); });
  });
}

// An operand or a result of shape [1, slices, ...]. If there are several slices but fewer than
// `items`, the operand "<name>_index" gives each item's.
inline Slices read_slices(const Call& call, const std::string& name, int64_t items) {
  const Buffer* const array = call.buffer(name);
  if (!array) return {};
  if (array->shape.size() < 2) throw std::invalid_argument(name + " has no axis of slices");
  const int64_t count = array->shape[1];
  const bool is_indexed = count != 1 && count != items;
  return {array->data, is_indexed ? call.whole<int32_t>(name + "_index", {items}) : nullptr,
          count == 1 ? 0 : int64_t(array->bytes) / count};
}

// Each of the last three axes has the given size, or 1.
inline PairArray read_pair_array(const Call& call, const std::string& name, int64_t items,
                                 int heads, int queries, int keys) {
  if (!call.buffer(name)) return {};
  const int64_t n = call.size(name, -3), t = call.size(name, -2), s = call.size(name, -1);
  if ((n != 1 && n != heads) || (t != 1 && t != queries) || (s != 1 && s != keys)) {
    throw std::invalid_argument(name + " does not broadcast to the scores");
  }
  return {read_slices(call, name, items), n > 1 ? t * s : 0, t > 1 ? s : 0, s > 1};
}

// The arrays "<prefix>0", "<prefix>1" and so on.
inline Captured read_captured(const Call& call, const std::string& prefix, int64_t items) {
  Captured captured;
  for (int i = 0; i < kMaxCaptured; ++i) {
    captured.arrays[i] = read_slices(call, prefix + std::to_string(i), items);
  }
  return captured;
}

inline Mask read_mask(const Call& call, int64_t items, int heads, int queries, int keys) {
  return {read_pair_array(call, "mask", items, heads, queries, keys),
          read_captured(call, "mask_input", items)};
}

inline Visibility read_visibility(const Call& call, int queries, int keys) {
  const auto integers = [&](const char* name, Call::Core core, bool is_required = false) {
    return call.input<int32_t>(name, core, Presence(is_required));
  };
  const auto reach = [&](const char* side, const char* traced) {
    return Reach{clamp_window(call.option<int64_t>(side)), integers(traced, {})};
  };
  const bool has_ids = call.has("query_ids") || call.has("key_ids");
  return {
      .rows = {queries, integers("query_length", {}), integers("query_ids", {queries}, has_ids)},
      .columns = {keys, integers("key_length", {}), integers("key_ids", {keys}, has_ids)},
      .left = reach("left", "window_left"),
      .right = reach("right", "window_right"),
      .offset = integers("offset", {})};
}

inline Dropout read_dropout(const Call& call, int heads, int queries, int keys) {
  if (!call.has("query_words")) return {.factor = 1};
  const auto words = [&](const char* name, int positions) {
    const Call::Core shape = {call.batch().size(), heads, padded_length(positions)};
    return reinterpret_cast<const uint32_t*>(call.whole<int32_t>(name, shape));
  };
  return {words("query_words", queries), words("key_words", keys),
          uint32_t(call.option<int64_t>("dropout_threshold")),
          float(call.option<double>("dropout_factor"))};
}

template <class T, class R>
Attention<T, R> read_attention(const Call& call) {
  const int t = call.size("query", -3), n = call.size("query", -2), d = call.size("query", -1);
  const int s = call.size("key", -3), k = call.size("key", -2), v = call.size("value", -1);
  const int64_t items = call.batch().size();
  const float* const scales = call.whole<float>("scales", {items, k, kHeadScales}, kOptional);
  static_assert(sizeof(HeadScales) == kHeadScales * sizeof(float));
  const Attention<T, R> p = {.batch = call.batch(),
                             .visibility = read_visibility(call, t, s),
                             .heads = n,
                             .key_heads = k,
                             .key_width = d,
                             .value_width = v,
                             .parts = 1,
                             .scale = float(call.option<double>("scale")),
                             .softcap = float(call.option<double>("softcap")),
                             .query = call.input<T>("query", {t, n, d}),
                             .key = call.input<T>("key", {s, k, d}),
                             .value = call.input<T>("value", {s, k, v}),
                             .sinks = call.input<float>("sinks", {n}, kOptional),
                             .scales = reinterpret_cast<const HeadScales*>(scales),
                             .dropout = read_dropout(call, n, t, s),
                             .mask = read_mask(call, items, n, t, s),
                             .bias = read_pair_array(call, "bias", items, n, t, s),
                             .captured = read_captured(call, "score_input", items)};
  if (n % k || std::max(d, v) > kMaxHeadSize || d % kPackSize<T> || v % kPackSize<T> ||
      std::max(t, s) > kMaxSequenceLength || items > INT32_MAX || !(p.scale > 0) ||
      !(p.softcap >= 0)) {
    throw std::invalid_argument("there is no kernel for these heads, lengths, scale or cap");
  }
  return p;
}

template <class T, class R>
void read_value_results(const Call& call, Attention<T, R>& p) {
  const int t = p.queries(), n = p.heads;
  p.out = call.output<R>("out", {t, n, p.value_width});
  p.out_low = call.output<T>("out_low", {t, n, p.value_width}, kOptional);
  p.logsumexp = call.output<float>("logsumexp", {n, t}, kOptional);
  p.logsumexp_low = call.output<float>("logsumexp_low", {n, t}, kOptional);
}

// An operand that Attention declares as a result, since it is one in another pass.
template <class T>
Items<T> read_only(const Call& call, const char* name, Call::Core core,
                   Presence presence = kRequired) {
  const Items<const T> x = call.input<T>(name, core, presence);
  return {const_cast<T*>(x.data), x.group_stride, x.item_stride};
}

template <class T, class R>
void read_residuals(const Call& call, Attention<T, R>& p) {
  const int t = p.queries(), n = p.heads;
  p.out = read_only<R>(call, "out", {t, n, p.value_width});
  p.out_low = read_only<T>(call, "out_low", {t, n, p.value_width}, kOptional);
  p.logsumexp = read_only<float>(call, "logsumexp", {n, t});
  p.logsumexp_low = read_only<float>(call, "logsumexp_low", {n, t}, kOptional);
}

// `p.parts` must be set.
template <class T, class R>
void read_gradients(const Call& call, Attention<T, R>& p) {
  const int t = p.queries(), s = p.keys(), parts = p.key_heads * p.parts;
  read_residuals(call, p);
  p.d_out = call.input<T>("d_out", {t, p.heads, p.value_width});
  p.d_logsumexp = read_only<float>(call, "d_logsumexp", {p.heads, t}, kOptional);
  p.d_query = call.output<R>("d_query", {t, p.heads, p.key_width});
  p.d_key = call.output<R>("d_key", {s, parts, p.key_width}, kOptional);
  p.d_value = call.output<R>("d_value", {s, parts, p.value_width}, Presence(bool(p.d_key)));
}

// The sizes of a call that its workspace depends on.
struct Extent {
  int64_t items, heads, queries, keys;

  static Extent of(const Sizes& n) {
    return {n.at("groups") * n.at("items"), n.at("k") * n.at("g"), n.at("t"), n.at("s")};
  }
  static Extent of(const auto& p) { return {p.batch.size(), p.heads, p.queries(), p.keys()}; }
};

// Divides a workspace of 32-bit words into parts that are aligned to 16 bytes. With no workspace,
// it only adds up their sizes.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(const Call& call) : call_(&call) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t first = words_;
    words_ += ceil_div(count * sizeof(T), kPackBytes) * kPackSize<int32_t>;
    if (!call_ || count == 0) return nullptr;
    int32_t* const part = call_->workspace<int32_t>(words_).data() + first;
    if (!are_pack_aligned(part)) throw std::invalid_argument("the workspace is not aligned");
    return reinterpret_cast<T*>(part);
  }

  int64_t words() const { return words_; }

 private:
  const Call* call_ = nullptr;
  int64_t words_ = 0;
};

}  // namespace jaxkern::attention
