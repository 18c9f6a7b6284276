#include <algorithm>

#include "cuda/mma/tensor_map.h"
#include "ops/scan/linear_attention/chunked.h"
#include "ops/scan/linear_attention/read.h"
#include "xla/handler.h"

namespace jaxkern::scan {
namespace {

constexpr int kGateWords = sizeof(ChunkGates) / sizeof(float);

Items<const float> read_gates(const Call& call, const LinearAttentionSizes& n) {
  const Items<const float> gates = call.input<float>("gates", {n.heads, n.chunks(), kGateWords});
  if (!are_pack_aligned(gates.data)) {
    throw std::invalid_argument("gates is not aligned to 16 bytes");
  }
  return gates;
}

// A decay for each channel is copied in packs.
Items<const float> read_log_decay(const Call& call, const LinearAttentionSizes& n) {
  const Items<const float> x = call.input<float>("log_decay", {n.steps, n.heads, n.decay_width()});
  if (n.has_channel_decay && !are_pack_aligned(x.data)) {
    throw std::invalid_argument("log_decay is not aligned to 16 bytes");
  }
  return x;
}

// A call's arrays, described for tiled copies.
template <class T>
struct TiledCall {
  const Call& call;
  LinearAttentionSizes n;
  Tiler tiler;

  // [steps, heads, width]
  TileArray<T> input(const char* name, int heads, int width, bool is_required = true) const {
    const auto x = call.input<T>(name, {n.steps, heads, width}, Presence(is_required));
    return tiler.rows_first(x, n.steps, heads, width);
  }
  TileArray<T> output(const char* name, int heads, int width, bool is_required = true) const {
    const auto x = call.output<T>(name, {n.steps, heads, width}, Presence(is_required));
    return tiler.rows_first(x, n.steps, heads, width);
  }

  // [heads, chunks, value_width, key_width]
  TileArray<T> input_states(const char* name, Presence presence = kRequired) const {
    return states(call.input<T>(name, {n.heads, n.chunks(), n.value_width, n.key_width}, presence));
  }
  TileArray<T> output_states(const char* name, Presence presence = kRequired) const {
    return states(
        call.output<T>(name, {n.heads, n.chunks(), n.value_width, n.key_width}, presence));
  }
  TileArray<T> states(auto x) const {
    return tiler.heads_first(x, n.heads * n.chunks(), n.value_width, n.key_width);
  }

  TileArray<T> matrices(auto x, int count) const {
    return tiler.heads_first(x, n.heads * n.chunks() * count, kTileSize, kTileSize);
  }
};

void prepare(const Call& call, Stream stream) {
  const LinearAttentionSizes n = read_sizes(call, "key", kMaxChunkedKeyWidth);
  const int h = n.heads, d = n.key_width, c = n.chunks();
  const bool is_delta = call.has("beta");
  const int matrices = is_delta ? 2 : 1, operands = is_delta ? 3 : 2;
  dispatch<Float16, BFloat16>(call.dtype("key"), [&]<class T>() {
    const Instances instances(call, stream);
    const TiledCall<T> arrays = {call, n, {instances, n.batch}};
    ChunkPrepare<T> p = {.matrices = arrays.matrices(
                             call.output<T>("matrices", {h, c, matrices, kTileSize, kTileSize},
                                            Presence(n.has_channel_decay)),
                             matrices),
                         .decayed = arrays.output("decayed", h * operands, d, n.has_channel_decay),
                         .sizes = n,
                         .scale = float(call.option<double>("scale")),
                         .in = read_inputs<T>(call, n),
                         .gates = call.output<float>("gates", {h, c, kGateWords})};
    p.in.query = call.input<T>("query", {n.steps, n.key_heads, d}, Presence(n.has_channel_decay));
    p.in.log_decay = read_log_decay(call, n);
    if (!are_pack_aligned(p.in.query.data, p.in.key.data, p.gates.data)) {
      throw std::invalid_argument("query, key and gates are not aligned to 16 bytes");
    }
    if (p.chunk_count() > INT32_MAX)
      throw std::invalid_argument("the batch is too large; split it");
    if (n.has_channel_decay) {
      instances["prepare_channel_decay"].launch({p.chunk_count()}, p);
    } else {
      instances["prepare_gates"].launch({ceil_div(p.chunk_count() * kWarpSize, kWarpgroupSize)}, p);
    }
  });
}

void chunk_scan(const Call& call, Stream stream) {
  const LinearAttentionSizes n = read_sizes(call, "state", kMaxChunkedKeyWidth);
  const int h = n.heads, d = n.key_width, v = n.value_width, c = n.chunks();
  const bool is_delta = call.has("beta");
  const int matrices = is_delta ? 2 : 1, segments = call.size("state", -4);
  const int segment_chunks = ceil_div(c, segments);
  if ((segments - 1) * segment_chunks >= c) throw std::invalid_argument("a segment would be empty");
  dispatch<Float16, BFloat16>(call.dtype("key"), [&]<class T>() {
    const Instances instances(call, stream);
    const TiledCall<T> arrays = {call, n, {instances, n.batch}};
    const auto keys = [&](const char* name) {
      return n.has_channel_decay ? arrays.input("decayed", h * (is_delta ? 3 : 2), d)
                                 : arrays.input(name, n.key_heads, d);
    };
    const Instance kernel = instances["chunk_scan"];
    const bool reverse = kernel.setting("is_reverse"), has_query = reverse || call.has("query");
    // Consumers take the tiles of one head's columns, or the heads of one group.
    const int consumers = kernel.setting("consumers");
    const int blocks = kernel.setting("shares_head")
                           ? h * ceil_div(tiles_for(v), consumers)
                           : n.key_heads * ceil_div(n.group_size(), consumers);
    const ChunkScan<T> p = {
        .query = has_query ? keys("query") : TileArray<T>{},
        .key = keys("key"),
        .value = arrays.input("value", h, v, false),
        .matrices =
            arrays.matrices(call.input<T>("matrices", {h, c, matrices, kTileSize, kTileSize},
                                          Presence(n.has_channel_decay)),
                            matrices),
        .solves =
            arrays.matrices(call.input<T>("solves", {h, c, kTileSize, kTileSize}, kOptional), 1),
        .saved_solves = arrays.matrices(
            call.output<T>("saved_solves", {h, c, kTileSize, kTileSize}, kOptional), 1),
        .out = arrays.output("out", h, v, has_query && !reverse),
        .checkpoints = arrays.output_states("checkpoints", kOptional),
        .added_outputs = arrays.input("added_outputs", h, v, false),
        .added_states = arrays.input_states("added_states", Presence(call.has("added_outputs"))),
        .sizes = n,
        .scale = float(call.option<double>("scale")),
        .segments = segments,
        .segment_chunks = segment_chunks,
        .gates = read_gates(call, n),
        .initial = call.input<float>("initial", {segments, h, d, v}, kOptional),
        .state = call.output<float>("state", {segments, h, d, v}),
        .blocks = blocks};
    if ((p.solves || p.saved_solves) && (!is_delta || n.has_channel_decay)) {
      throw std::invalid_argument("only the delta rule with one decay a head has solves");
    }
    if (p.saved_solves && has_query) {
      throw std::invalid_argument("only a scan with no query saves its solves");
    }
    kernel.launch({n.batch.size() * segments * blocks}, p);
  });
}

void join_segments(const Call& call, Stream stream) {
  const int s = call.size("increments", -4), h = call.size("increments", -3);
  const int d = call.size("increments", -2), v = call.size("increments", -1);
  if (d > kNarrowKeyWidth || v % 8)
    throw std::invalid_argument("there is no kernel for these widths");
  const JoinSegments p = {.batch = call.batch(),
                          .segments = s,
                          .heads = h,
                          .key_width = d,
                          .value_width = v,
                          .reverse = call.option<bool>("reverse"),
                          .transitions = call.input<float>("transitions", {s, h, d, d}),
                          .increments = call.input<float>("increments", {s, h, d, v}),
                          .initial = call.input<float>("initial", {h, d, v}, kOptional),
                          .incoming = call.output<float>("incoming", {s, h, d, v})};
  if (!are_pack_aligned(p.incoming.data))
    throw std::invalid_argument("incoming is not aligned to 16 bytes");
  const int64_t blocks = p.batch.size() * h * p.column_tiles();
  Instances(call, stream)["join_segments"].launch({blocks}, p);
}

void chunk_tangent(const Call& call, Stream stream) {
  const LinearAttentionSizes n = read_sizes(call, "errors", kMaxChunkedKeyWidth);
  const int h = n.heads, k = n.key_heads, d = n.key_width, v = n.value_width;
  const bool is_delta = call.has("beta");
  dispatch<Float16, BFloat16>(call.dtype("key"), [&]<class T>() {
    const Instances instances(call, stream);
    const TiledCall<T> arrays = {call, n, {instances, n.batch}};
    const ChunkTangent<T> p = {
        .query = arrays.input("query", k, d),
        .key = arrays.input("key", k, d),
        .d_query = arrays.input("d_query", k, d),
        .d_key = arrays.input("d_key", k, d),
        .d_value = arrays.input("d_value", h, v, is_delta),
        .errors = arrays.input("errors", h, v),
        .checkpoints = arrays.input_states("checkpoints"),
        .values = is_delta ? arrays.output("value", h, v) : TileArray<T>{},
        .added_outputs = arrays.output("added_outputs", h, v),
        .added_states = arrays.output_states("added_states"),
        .sizes = n,
        .scale = float(call.option<double>("scale")),
        .gates = read_gates(call, n),
        .d_log_decay = call.input<float>("d_log_decay", {n.steps, h, 1}),
        .d_beta = call.input<float>("d_beta", {n.steps, h}, Presence(is_delta))};
    instances["chunk_tangent"].launch({n.batch.size() * n.chunks() * h}, p);
  });
}

void chunk_gradient(const Call& call, Stream stream) {
  const LinearAttentionSizes n = read_sizes(call, "d_out", kMaxChunkedKeyWidth);
  const int t = n.steps, h = n.heads, d = n.key_width, v = n.value_width;
  const int parts = read_parts(call, n), all_parts = n.key_heads * parts;
  const int64_t tasks = n.batch.size() * n.chunks() * all_parts;
  const bool is_delta = call.has("beta");
  if (tasks > INT32_MAX) throw std::invalid_argument("the batch is too large; split it");
  if (n.has_channel_decay && all_parts != h) {
    throw std::invalid_argument("with a decay for each channel, d_key must have every head");
  }
  dispatch<Float16, BFloat16>(call.dtype("key"), [&]<class T>() {
    const Instances instances(call, stream);
    const TiledCall<T> arrays = {call, n, {instances, n.batch}};
    const ChunkGradient<T> p = {
        .query = arrays.input("query", n.key_heads, d),
        .key = arrays.input("key", n.key_heads, d),
        .d_out = arrays.input("d_out", h, v),
        .errors = arrays.input("errors", h, v),
        .d_updates = arrays.input("d_updates", h, v, is_delta),
        .checkpoints = arrays.input_states("checkpoints"),
        .d_checkpoints = arrays.input_states("d_checkpoints"),
        .d_query = arrays.output("d_query", all_parts, d),
        .d_key = arrays.output("d_key", all_parts, d),
        .d_value = is_delta ? arrays.output("d_value", h, v) : TileArray<T>{},
        .sizes = n,
        .scale = float(call.option<double>("scale")),
        .parts = parts,
        .gates = read_gates(call, n),
        .log_decay = read_log_decay(call, n),
        .needs_repair = call.input<int32_t>("needs_repair", {n.key_heads}),
        .d_log_decay = call.output<float>("d_log_decay", {t, h, n.d_decay_width()}),
        .d_beta = call.output<float>("d_beta", {t, h}, Presence(is_delta))};
    if (n.has_channel_decay) return instances["channel_gradient"].launch({tasks}, p);
    instances["chunk_gradient"].launch({std::min<int64_t>(tasks, instances.device.multiprocessors)},
                                       p);
  });
}

const Registration<chunk_tangent> kChunkTangent("jaxkern_chunked_attention_tangent");
const Registration<join_segments> kJoinSegments("jaxkern_chunked_attention_join");
const Registration<prepare> kPrepare("jaxkern_chunked_attention_prepare");
const Registration<chunk_scan> kChunkScan("jaxkern_chunked_attention_scan");
const Registration<chunk_gradient> kChunkGradient("jaxkern_chunked_attention_gradient");

}  // namespace
}  // namespace jaxkern::scan
