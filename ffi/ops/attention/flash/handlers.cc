// Each pass of attention is three kernels: its schedule, the pass itself, and its repair.

#include "cuda/mma/tensor_map.h"
#include "ops/attention/flash/schedule.h"
#include "ops/attention/repair/launch.h"
#include "xla/handler.h"

namespace jaxkern::attention {
namespace {

// Which of its optional parts a workspace has. `mask_heads` is 0 without a mask, and
// `summed_width` is the keys' width if there are QuerySums, or else 0.
struct Needs {
  bool has_ids, has_low_shifts, is_gradient;
  int64_t mask_heads, summed_width;
};

struct PassMemory {
  RepairMemory repair;
  PaddedIds query_ids, key_ids;
  TileRange* tiles;
  Visit* visits;
  int* next_ticket;
  float* low_shifts;
  QuerySums query_sums = {};
  int32_t* query_flags = nullptr;  // The keys' flags are still in use when these are set.

  PassMemory(Scratch& scratch, Extent n, Needs needs) : repair(scratch, n, needs.is_gradient) {
    const int64_t queries = padded_length(n.queries), keys = padded_length(n.keys);
    const auto take_ids = [&](int64_t length) {
      const int64_t count = needs.has_ids * n.items * length;
      return PaddedIds{scratch.take<int32_t>(count), scratch.take<IdSummary>(count / kTileSize)};
    };
    query_ids = take_ids(queries), key_ids = take_ids(keys);
    const int64_t rows = needs.is_gradient ? std::max(queries, keys) : queries;
    const int64_t schedules = n.items * std::max<int64_t>(needs.mask_heads, 1);
    tiles = scratch.take<TileRange>(schedules * rows / kTileSize);
    visits = scratch.take<Visit>(n.items * needs.mask_heads * (queries / kTileSize) *
                                 (keys / kTileSize));
    next_ticket = scratch.take<int>(1);
    low_shifts = scratch.take<float>(needs.has_low_shifts * n.items * n.heads * queries);
    if (!needs.summed_width) return;
    const int64_t heads = n.items * n.heads;
    query_sums.groups =
        scratch.take<SumGroup>(heads * queries / kTileSize * ceil_div(needs.summed_width, 8));
    const int64_t words = heads * kMaxAdders * (1 + keys / kMaxTileRows);
    query_sums.progress = scratch.take<unsigned>(words);
    query_sums.cleared =
        needs.mask_heads ? static_cast<void*>(query_sums.groups) : query_sums.progress;
    query_sums.cleared_packs =
        ceil_div(query_sums.progress - static_cast<unsigned*>(query_sums.cleared) + words,
                 kPackSize<unsigned>);
    query_flags = scratch.take<int32_t>(heads * queries / kRowsPerFlag);
  }
};

template <bool kIsGradient>
int64_t workspace(const Sizes& n) {
  Scratch scratch;
  PassMemory(scratch, Extent::of(n),
             {n.at("has_ids") != 0, kIsGradient && n.at("is_modified"), kIsGradient,
              n.at("mask_heads"), n.at("sums_queries") * n.at("d")});
  return scratch.words();
}

MaskTiles read_mask_tiles(const Call& call, Extent n) {
  const auto tiles = [](int64_t length) { return padded_length(length) / kTileSize; };
  const PairArray states =
      read_pair_array(call, "mask_states", n.items, n.heads, tiles(n.queries), tiles(n.keys));
  return {states.slices, read_slices(call, "mask_bits", n.items), states.head_stride,
          states.query_stride, states.key_stride};
}

BiasGradient read_bias_gradient(const Call& call, Extent n, const PairArray& bias,
                                Schedule schedule) {
  const unsigned slices = call.size("d_bias", -4), heads = call.size("d_bias", -3);
  const int parts = call.size("d_bias", -5), rows = call.size("d_bias", -2);
  const int columns = call.size("d_bias", -1);
  const auto tiles = [](int64_t length, int64_t size) { return unsigned(ceil_div(length, size)); };
  const BiasGradient::Axes kept = {slices, heads, tiles(rows, schedule.tile_rows),
                                   tiles(columns, schedule.tile_columns)};
  const BiasGradient::Axes summed = {unsigned(n.items / slices), unsigned(n.heads / heads),
                                     bias.query_stride ? 1 : tiles(n.queries, kMaxTileRows),
                                     bias.key_stride ? 1 : tiles(n.keys, kMaxTileRows)};
  if (rows != (bias.query_stride ? n.queries : std::min<int64_t>(kMaxTileRows, n.queries)) ||
      columns != (bias.key_stride ? n.keys : std::min<int64_t>(kMaxTileRows, n.keys)) ||
      (heads != 1 && heads != n.heads) ||
      std::max(parts * kept.size(), summed.size()) > INT32_MAX / 2) {
    throw std::invalid_argument("d_bias does not suit the bias, or the batch is too large");
  }
  return {kept,
          summed,
          parts,
          call.whole<int32_t>("d_bias_items", {slices, summed.items}),
          call.buffer("d_bias")->data,
          rows,
          columns};
}

template <class T, class R>
void set_tile_arrays(PassOperands<T, R>& operands, Pass pass, const Tiler& tiler) {
  using enum Pass;
  const Attention<T, R>& p = operands.problem;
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
    set(operands.residents, {query, or_zeros(queries(p.tangents.query, p.key_width), query)});
    set(operands.streams, {or_zeros(keys(p.tangents.key, p.key_width), key), key,
                           or_zeros(keys(p.tangents.value, p.value_width), value), value});
  } else {
    const TileArray<T> d_out = queries(p.d_out, p.value_width);
    rows_are_keys(pass) ? set(operands.residents, {key, value})
                        : set(operands.residents, {query, d_out});
    if (!rows_are_keys(pass)) return set(operands.streams, {value, key});
    pass == kValueGradient ? set(operands.streams, {query, d_out})
                           : set(operands.streams, {d_out, query});
  }
}

// Launches the passes of one call.
template <class T, class R>
class Passes {
 public:
  Passes(const Call& call, Stream stream, const Attention<T, R>& p, QueryStats* stats = nullptr)
      : instances(call, stream),
        call_(call),
        p_(p),
        stats_(stats),
        mask_(read_mask_tiles(call, Extent::of(p))),
        scratch_(call),
        memory_(scratch_, Extent::of(p),
                {bool(p.visibility.rows.ids), stats && p.logsumexp_low, stats != nullptr,
                 mask_.states ? mask_heads() : 0, instances.has("round_sums") ? p.key_width : 0}) {
    memory_.repair.give_to(p_);
    if (!are_pack_aligned(p.out.data, p.out_low.data, p.tangents.out.data, p.d_query.data,
                          p.d_key.data, p.d_value.data, p.bias.slices.data,
                          p.tangents.bias.slices.data, p.dropout.query_words, p.dropout.key_words,
                          stats)) {
      throw std::invalid_argument("an array is not aligned to 16 bytes");
    }
    const Visibility& sides = p.visibility;
    if (!sides.rows.ids) return;
    const Instance kernel = instances["summarize_ids"];
    const int64_t warps =
        p.batch.size() * (padded_length(p.queries()) + padded_length(p.keys())) / kTileSize;
    kernel.launch(
        {ceil_div(warps * kWarpSize, kernel.setting("threads"))},
        SummarizeIds{p.batch, {sides.rows, memory_.query_ids}, {sides.columns, memory_.key_ids}});
  }

  void compute_stats() const { launch_by_query_tile("query_stats", p_); }

  void run(Pass pass, std::string_view role) const {
    const Instance kernel = instances[role];
    const int slices = pass == Pass::kBiasGradient ? 1 : kernel.setting("slices");
    for (int slice = 0; slice < slices; slice += kernel.setting("consumers")) {
      launch(pass, kernel, slice);
      if (kernel.setting("sums_queries")) {
        Attention<T, R> for_queries = p_;
        for_queries.flags = memory_.query_flags;
        launch_by_query_tile("round_sums", for_queries);
        repair(instances, for_queries, Pass::kQueryGradient);
      }
      if (pass != Pass::kBiasGradient) repair(instances, p_, pass);
    }
  }

  const Instances instances;

 private:
  int mask_heads() const { return mask_.head_stride ? p_.heads : 1; }

  TileArray<T> bias_tiles() const {
    const int slices = call_.buffer("bias")->shape[1], heads = call_.size("bias", -3);
    const int64_t elements = int64_t{heads} * p_.queries() * p_.keys();
    if (call_.buffer("bias")->bytes != slices * elements * sizeof(T)) {
      throw std::invalid_argument("a staged bias must have 16 bits for every pair");
    }
    const Items<T> items = {static_cast<T*>(p_.bias.slices.data), 0, elements};
    return Tiler(instances, {1, slices}).heads_first(items, heads, p_.queries(), p_.keys());
  }

  void launch_by_query_tile(std::string_view role, const Attention<T, R>& p) const {
    instances[role].launch({p.batch.size() * p.heads * padded_length(p.queries()) / kTileSize},
                           PassOperands<T, R>{.problem = p,
                                              .stats = stats_,
                                              .low_shifts = memory_.low_shifts,
                                              .query_sums = memory_.query_sums});
  }

  void launch(Pass pass, const Instance& kernel, int first_slice) const {
    const int row_tiles = kernel.setting("slices") > 1 ? 1 : kernel.setting("consumers");
    const bool by_key = rows_are_keys(pass);
    PassOperands<T, R> operands = {
        .problem = p_,
        .schedule = {.batch = p_.batch,
                     .visibility = by_key ? p_.visibility.transposed() : p_.visibility,
                     .heads = mask_heads(),
                     .tile_rows = row_tiles * kTileSize,
                     .tile_columns = kernel.setting("columns"),
                     .is_sorted = !kernel.setting("sums_queries"),
                     .row_ids = by_key ? memory_.key_ids : memory_.query_ids,
                     .column_ids = by_key ? memory_.query_ids : memory_.key_ids,
                     .mask = by_key ? mask_.transposed() : mask_,
                     .tiles = memory_.tiles,
                     .visits = memory_.visits,
                     .next_ticket = memory_.next_ticket},
        .heads = by_key ? p_.key_heads * p_.parts : p_.heads,
        .heads_per_wave = int(std::max<int64_t>(call_.option<int64_t>("heads_per_wave"), 1)),
        .first_slice = first_slice,
        .stats = stats_,
        .low_shifts = memory_.low_shifts,
        .query_sums = memory_.query_sums};
    set_tile_arrays(operands, pass, Tiler(instances, p_.batch));
    if (kernel.setting("stages_bias")) operands.bias = bias_tiles();
    const Schedule& schedule = operands.schedule;
    int64_t tasks = p_.batch.size() * operands.heads * schedule.row_tiles();
    if (tasks > INT32_MAX / 2) throw std::invalid_argument("the batch is too large; split it");
    if (schedule.heads > 1 && schedule.heads != operands.heads) {
      throw std::invalid_argument("a mask for each head needs a part for each head");
    }

    // The bias's gradient finds its own tiles, and needs only the first block's reset of the
    // tickets.
    const bool is_for_bias = pass == Pass::kBiasGradient;
    const int lanes = std::min(schedule.row_tiles(), kSectionTiles) * kTileLanes;
    const int64_t sections = schedule.heads * ceil_div(schedule.row_tiles(), kSectionTiles);
    instances["schedule_tiles"].launch({.blocks = is_for_bias ? 1 : p_.batch.size() * sections,
                                        .threads = ceil_div(lanes, kWarpSize) * kWarpSize},
                                       schedule);
    if (is_for_bias) {
      operands.d_bias = read_bias_gradient(call_, Extent::of(p_), p_.bias, schedule);
      tasks = operands.d_bias.parts * operands.d_bias.kept.size();
    }
    kernel.launch({std::min<int64_t>(tasks, instances.device.multiprocessors)}, operands);
  }

  const Call& call_;
  Attention<T, R> p_;
  QueryStats* const stats_;
  const MaskTiles mask_;
  Scratch scratch_;
  const PassMemory memory_;
};

void value(const Call& call, Stream stream) {
  dispatch_attention(call, "out", [&]<class T, class R>() {
    Attention<T, R> p = read_attention<T, R>(call);
    read_value_results(call, p);
    Passes(call, stream, p).run(Pass::kValue, "value");
  });
}

void tangent(const Call& call, Stream stream) {
  dispatch_attention(call, "out", [&]<class T, class R>() {
    Attention<T, R> p = read_attention<T, R>(call);
    const int t = p.queries(), s = p.keys();
    read_residuals(call, p);
    p.tangents = {call.input<T>("d_query", {t, p.heads, p.key_width}, kOptional),
                  call.input<T>("d_key", {s, p.key_heads, p.key_width}, kOptional),
                  call.input<T>("d_value", {s, p.key_heads, p.value_width}, kOptional),
                  call.input<float>("d_sinks", {p.heads}, kOptional),
                  read_pair_array(call, "d_bias", p.batch.size(), p.heads, t, s),
                  call.output<R>("d_out", {t, p.heads, p.value_width})};
    p.d_logsumexp = call.output<float>("d_logsumexp", {p.heads, t}, kOptional);
    p.d_captured = read_captured(call, "d_score_input", p.batch.size());
    Passes(call, stream, p).run(Pass::kTangent, "tangent");
  });
}

// Gives d_query and the queries' statistics, and whichever other gradients are wanted. Those of a
// score function's arrays are added to the operands that they alias.
void gradient(const Call& call, Stream stream) {
  dispatch_attention(call, "out", [&]<class T, class R>() {
    Attention<T, R> p = read_attention<T, R>(call);
    p.parts = call.option<int64_t>("parts");
    if (p.parts < 1 || p.group_size() % p.parts) {
      throw std::invalid_argument("parts must divide a group's heads");
    }
    read_gradients(call, p);
    p.d_captured = read_captured(call, "d_score_input", p.batch.size());
    const int tiles = padded_length(p.queries()) / kTileSize;
    float* const stats = call.output<float>("stats", {p.heads, tiles, 2, kTileSize}).data;
    const Passes passes(call, stream, p, reinterpret_cast<QueryStats*>(stats));
    passes.compute_stats();
    if (!passes.instances.has("round_sums")) passes.run(Pass::kQueryGradient, "query_gradient");
    if (call.buffer("d_bias")) passes.run(Pass::kBiasGradient, "bias_gradient");
    if (!p.d_key) return;
    if (passes.instances.has("key_value_gradient")) {
      return passes.run(Pass::kKeyValueGradient, "key_value_gradient");
    }
    passes.run(Pass::kKeyGradient, "key_gradient");
    passes.run(Pass::kValueGradient, "value_gradient");
  });
}

const Registration<value> kValue("jaxkern_flash_attention_fwd", workspace<false>);
const Registration<tangent> kTangent("jaxkern_flash_attention_jvp", workspace<false>);
const Registration<gradient> kGradient("jaxkern_flash_attention_vjp", workspace<true>);

}  // namespace
}  // namespace jaxkern::attention
