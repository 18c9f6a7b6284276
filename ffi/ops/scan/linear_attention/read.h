// Reads what all of linear attention's handlers have in common.
#pragma once

#include "ops/scan/linear_attention/problem.h"
#include "xla/call.h"

namespace jaxkern::scan {

// `rows` names an array of [steps, heads, value_width].
inline LinearAttentionSizes read_sizes(const Call& call, std::string_view rows, int max_key_width) {
  const LinearAttentionSizes sizes = {.batch = call.batch(),
                                      .steps = call.size("key", -3),
                                      .heads = call.size("log_decay", -2),
                                      .key_heads = call.size("key", -2),
                                      .key_width = call.size("key", -1),
                                      .value_width = call.size(rows, -1),
                                      .has_channel_decay = call.size("log_decay", -1) > 1};
  if (sizes.heads % sizes.key_heads || sizes.key_width > max_key_width ||
      sizes.value_width > kMaxRecurrentWidth ||
      int64_t{sizes.heads} * sizes.chunks() > kMaxAxisLength / 2) {
    throw std::invalid_argument("there is no kernel for these heads, widths or lengths");
  }
  return sizes;
}

// All are optional. `prefix` is "d_" for the tangents.
template <class T>
LinearAttentionInputs<T> read_inputs(const Call& call, const LinearAttentionSizes& sizes,
                                     const std::string& prefix = "") {
  const int t = sizes.steps, h = sizes.heads, k = sizes.key_heads;
  const int d = sizes.key_width, v = sizes.value_width;
  return {call.input<T>(prefix + "query", {t, k, d}, kOptional),
          call.input<T>(prefix + "key", {t, k, d}, kOptional),
          call.input<T>(prefix + "value", {t, h, v}, kOptional),
          call.input<float>(prefix + "log_decay", {t, h, sizes.decay_width()}, kOptional),
          call.input<float>(prefix + "beta", {t, h}, kOptional),
          call.input<float>(prefix + "initial", {h, d, v}, kOptional)};
}

// Nonzero for the key heads whose chunked scan ended in a state that is not finite.
inline Items<const int32_t> read_needs_repair(const Call& call, const LinearAttentionSizes& sizes) {
  return call.input<int32_t>("needs_repair", {sizes.key_heads}, kOptional);
}

// Into how many parts the heads of a group are divided. Each gives its own d_query and d_key.
inline int read_parts(const Call& call, const LinearAttentionSizes& sizes) {
  const int parts = call.size("d_key", -2) / sizes.key_heads;
  if (parts < 1 || sizes.group_size() % parts) {
    throw std::invalid_argument(
        "d_key must have a multiple of the key heads that divides the heads");
  }
  return parts;
}

}  // namespace jaxkern::scan
