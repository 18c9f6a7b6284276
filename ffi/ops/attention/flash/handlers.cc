// Each pass of attention is three kernels: its schedule, the pass itself, and its repair.

#include "cuda/mma/tensor_map.h"
#include "ops/attention/flash/read.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

template <class T>
void set_tile_arrays(PassOperands<T>& operands, Pass pass, const Tiler& tiler) {
  using enum Pass;
  const Attention<T>& p = operands.problem;
  const auto queries = [&](auto x, int width) {
    return tiler.rows_first(x, p.queries(), p.heads, width);
  };
  const auto keys = [&](auto x, int width) {
    return tiler.rows_first(x, p.keys(), p.key_heads, width);
  };
  const auto set = [](auto& to, std::initializer_list<TileArray<T>> arrays) {
    std::ranges::copy(arrays, to);
  };
  const TileArray<T> query = queries(p.query, p.key_width), key = keys(p.key, p.key_width);
  const TileArray<T> value = keys(p.value, p.value_width);

  if (pass == kValue) {
    set(operands.residents, {query});
    set(operands.streams, {key, value});
  } else if (pass == kTangent) {
    // An absent tangent borrows its primal's tensor map, to be read out of bounds.
    const auto or_zeros = [](TileArray<T> tangent, TileArray<T> primal) {
      primal.rows = 0;
      return tangent ? tangent : primal;
    };
    set(operands.residents, {query, or_zeros(queries(p.d_query, p.key_width), query)});
    set(operands.streams, {or_zeros(keys(p.d_key, p.key_width), key), key,
                           or_zeros(keys(p.d_value, p.value_width), value), value});
  } else {
    const TileArray<T> d_out = queries(p.d_out, p.value_width);
    rows_are_keys(pass) ? set(operands.residents, {key, value})
                        : set(operands.residents, {query, d_out});
    if (pass == kQueryGradient) return set(operands.streams, {value, key});
    pass == kValueGradient ? set(operands.streams, {query, d_out})
                           : set(operands.streams, {d_out, query});
  }
}

// Launches the passes of one call.
template <class T>
class Passes {
 public:
  Passes(const Call& call, Stream stream, Attention<T>& p, bool is_gradient)
      : instances(call, stream), memory_(allocate_scratch(call, p, is_gradient)), p_(p) {
    const Visibility& sides = p.visibility;
    if (!sides.rows.ids) return;
    const Instance kernel = instances["summarize_ids"];
    const int64_t warps =
        p.batch.size() * (padded_length(p.queries()) + padded_length(p.keys())) / kTileSize;
    kernel.launch(
        {ceil_div(warps * kWarpSize, kernel.setting("threads"))},
        SummarizeIds{p.batch, {sides.rows, memory_.query_ids}, {sides.columns, memory_.key_ids}});
  }

  void run(Pass pass, std::string_view role) const {
    const Instance kernel = instances[role];
    const bool by_key = rows_are_keys(pass);
    PassOperands<T> operands = {
        .problem = p_,
        .schedule = {.batch = p_.batch,
                     .visibility = by_key ? p_.visibility.transposed() : p_.visibility,
                     .tile_rows = kernel.setting("consumers") * kTileSize,
                     .tile_columns = kernel.setting("columns"),
                     .row_ids = by_key ? memory_.key_ids : memory_.query_ids,
                     .column_ids = by_key ? memory_.query_ids : memory_.key_ids,
                     .tiles = memory_.tiles,
                     .next_ticket = memory_.next_ticket},
        .heads = by_key ? p_.key_heads * p_.parts : p_.heads};
    set_tile_arrays(operands, pass, Tiler(instances, p_.batch));
    const Schedule& schedule = operands.schedule;
    const int64_t heads = p_.batch.size() * operands.heads, tasks = heads * schedule.row_tiles();
    if (tasks > INT32_MAX / 2) throw std::invalid_argument("the batch is too large; split it");

    const int lanes = std::min(schedule.row_tiles(), kSectionTiles) * kTileLanes;
    instances["schedule_tiles"].launch(
        {.blocks = p_.batch.size() * ceil_div(schedule.row_tiles(), kSectionTiles),
         .threads = ceil_div(lanes, kWarpSize) * kWarpSize},
        schedule);
    kernel.launch(persistent(tasks), operands);
    const int64_t flags = heads * ceil_div(schedule.visibility.rows.count, kRowsPerFlag);
    instances["repair_rows"].launch(persistent(flags),
                                    RepairRows<T>{p_, schedule.visibility, pass, operands.heads});
  }

  const Instances instances;

 private:
  Grid persistent(int64_t tasks) const {
    return {std::min<int64_t>(tasks, instances.device.multiprocessors)};
  }

  const ScheduleMemory memory_;
  const Attention<T>& p_;
};

void value(const Call& call, Stream stream) {
  dispatch<Float16, BFloat16>(call.dtype("query"), [&]<class T>() {
    Attention<T> p = read_attention<T>(call);
    p.out = call.output<T>("out", {p.queries(), p.heads, p.value_width});
    p.logsumexp = call.output<float>("logsumexp", {p.heads, p.queries()}, kOptional);
    Passes(call, stream, p, false).run(Pass::kValue, "value");
  });
}

void tangent(const Call& call, Stream stream) {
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
    Passes(call, stream, p, false).run(Pass::kTangent, "tangent");
  });
}

// Gives d_query and the queries' statistics, and if they are wanted d_key and d_value.
void gradient(const Call& call, Stream stream) {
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
    const Passes passes(call, stream, p, true);
    passes.instances["query_stats"].launch({p.batch.size() * p.heads * tiles}, p);
    passes.run(Pass::kQueryGradient, "query_gradient");
    if (!p.d_key) return;
    if (passes.instances.has("key_value_gradient")) {
      return passes.run(Pass::kKeyValueGradient, "key_value_gradient");
    }
    passes.run(Pass::kKeyGradient, "key_gradient");
    passes.run(Pass::kValueGradient, "value_gradient");
  });
}

const Registration<value> kValue("jaxkern_flash_attention_fwd", attention_workspace<false>);
const Registration<tangent> kTangent("jaxkern_flash_attention_jvp", attention_workspace<false>);
const Registration<gradient> kGradient("jaxkern_flash_attention_vjp", attention_workspace<true>);

}  // namespace
}  // namespace jaxkern::attention
