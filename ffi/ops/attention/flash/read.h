// Reads what the handlers of all passes have in common, and divides their workspace.
#pragma once

#include <algorithm>

#include "ops/attention/flash/schedule.h"
#include "xla/call.h"

namespace jaxkern::attention {

// The scratch that Attention does not hold.
struct ScheduleMemory {
  PaddedIds query_ids, key_ids;
  TileRange* tiles;
  int* next_ticket;
};

// The workspace's parts, in words of 32 bits. Each is a multiple of 16 bytes.
struct AttentionScratch {
  int64_t query_ids, key_ids, tiles, flags, exact_stats;

  AttentionScratch(int64_t items, int64_t heads, int64_t queries, int64_t keys, bool has_ids,
                   bool is_gradient) {
    const int64_t rows = padded_length(is_gradient ? std::max(queries, keys) : queries);
    query_ids = has_ids * items * padded_length(queries);
    key_ids = has_ids * items * padded_length(keys);
    tiles = ceil_div(items * rows / kTileSize * sizeof(TileRange) + sizeof(int), kPackBytes) * 4;
    flags = items * heads * rows / kRowsPerFlag;
    exact_stats = is_gradient * items * heads * padded_length(queries) * 2;
  }

  static int64_t summaries(int64_t ids) { return ids / kTileSize * sizeof(IdSummary) / 4; }

  int64_t words() const {
    return query_ids + key_ids + summaries(query_ids + key_ids) + tiles + flags + exact_stats;
  }
};

template <bool kIsGradient>
int64_t attention_workspace(const Sizes& n) {
  return AttentionScratch(n.at("groups") * n.at("items"), n.at("k") * n.at("g"), n.at("t"),
                          n.at("s"), n.at("has_ids"), kIsGradient)
      .words();
}

template <class T>
Attention<T> read_attention(const Call& call) {
  const int t = call.size("query", -3), n = call.size("query", -2), d = call.size("query", -1);
  const int s = call.size("key", -3), k = call.size("key", -2), v = call.size("value", -1);
  const auto integers = [&](const char* name, Call::Core core, bool is_required = false) {
    return call.input<int32_t>(name, core, Presence(is_required));
  };
  const auto side = [&](const char* name) { return clamp_window(call.option<int64_t>(name)); };
  const bool has_ids = call.has("query_ids") || call.has("key_ids");
  const Attention<T> p = {
      .batch = call.batch(),
      .visibility = {.rows = {t, integers("query_length", {}), integers("query_ids", {t}, has_ids)},
                     .columns = {s, integers("key_length", {}), integers("key_ids", {s}, has_ids)},
                     .left = side("left"),
                     .right = side("right"),
                     .offset = integers("offset", {})},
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
      .sinks = call.input<float>("sinks", {n}, kOptional)};
  if (n % k || std::max(d, v) > kMaxHeadSize || std::max(t, s) > kMaxSequenceLength ||
      !(p.scale > 0) || !(p.softcap >= 0)) {
    throw std::invalid_argument("there is no kernel for these heads, lengths, scale or cap");
  }
  return p;
}

// An operand that Attention declares as a result, since it is one in another pass.
template <class T>
Items<T> read_only(const Call& call, const char* name, Call::Core core,
                   Presence presence = kRequired) {
  const Items<const T> x = call.input<T>(name, core, presence);
  return {const_cast<T*>(x.data), x.group_stride, x.item_stride};
}

// Gives `p` its scratch, once its arrays are all set.
template <class T>
ScheduleMemory allocate_scratch(const Call& call, Attention<T>& p, bool is_gradient) {
  const AttentionScratch words(p.batch.size(), p.heads, p.queries(), p.keys(),
                               bool(p.visibility.rows.ids), is_gradient);
  int32_t* next = call.workspace<int32_t>(words.words()).data();
  if (!are_pack_aligned(next, p.out.data, p.d_out.data, p.d_query.data, p.d_key.data,
                        p.d_value.data, p.stats)) {
    throw std::invalid_argument("an array is not aligned to 16 bytes");
  }
  const auto take = [&](int64_t count) { return count ? (next += count) - count : nullptr; };
  const auto take_ids = [&](int64_t count) {
    return PaddedIds{take(count), reinterpret_cast<IdSummary*>(take(words.summaries(count)))};
  };
  ScheduleMemory memory = {take_ids(words.query_ids), take_ids(words.key_ids)};
  memory.next_ticket = take(words.tiles);
  memory.tiles = reinterpret_cast<TileRange*>(memory.next_ticket + 1);
  p.flags = take(words.flags);
  p.exact_stats = reinterpret_cast<ExactStats*>(take(words.exact_stats));
  return memory;
}

}  // namespace jaxkern::attention
