// Runs one pass of attention: its plan, its kernel at the narrowest tiling that fits, its repair.
#pragma once

#include <algorithm>

#include "cuda/mma/tensor_map.cuh"
#include "ops/attention/flash/block.cuh"

namespace jaxkern {

// The scratch that Attention does not hold.
struct PlanMemory {
  PaddedIds query_ids, key_ids;
  TilePlan* tiles;
  int* next_ticket;
};

template <class T>
void repair_rows(const Attention<T>& p, AttentionPass pass, cudaStream_t stream);

// Calls body.operator()<kKeyTiles, kValueTiles>().
template <class Body>
void dispatch_widths(int key_width, int value_width, Body body) {
  const int widest = std::max(key_width, value_width);
  if (widest <= 64) return body.template operator()<1, 1>();
  if (widest <= 128) return body.template operator()<2, 2>();
  if (key_width <= 192 && value_width <= 128) return body.template operator()<3, 2>();
  body.template operator()<4, 4>();
}

template <class T>
void summarize_ids(const Attention<T>& p, const PlanMemory& memory, cudaStream_t stream) {
  const Visibility& visibility = p.visibility;
  if (!visibility.rows.ids) return;
  summarize_ids(p.batch, visibility.rows, memory.query_ids, visibility.columns, memory.key_ids,
                stream);
}

template <class Tiling, class T>
void set_operands(AttentionKernel<T>& k) {
  using enum AttentionPass;
  const Attention<T>& p = k.problem;
  const auto queries = [&](auto x, int width) {
    return rows_first(x, p.batch, p.queries(), p.heads, width);
  };
  const auto keys = [&](auto x, int width) {
    return rows_first(x, p.batch, p.keys(), p.key_heads, width);
  };
  const auto set = [](auto& to, std::initializer_list<TileArray<T>> arrays) {
    std::ranges::copy(arrays, to);
  };
  const TileArray<T> query = queries(p.query, p.key_width), key = keys(p.key, p.key_width);
  const TileArray<T> value = keys(p.value, p.value_width);

  if constexpr (Tiling::kPass == kValue) {
    set(k.residents, {query});
    set(k.streams, {key, value});
  } else if constexpr (Tiling::kPass == kTangent) {
    // An absent tangent borrows its primal's tensor map, to be read out of bounds.
    const auto or_zeros = [](TileArray<T> tangent, TileArray<T> primal) {
      primal.rows = 0;
      return tangent ? tangent : primal;
    };
    set(k.residents, {query, or_zeros(queries(p.d_query, p.key_width), query)});
    set(k.streams, {or_zeros(keys(p.d_key, p.key_width), key), key,
                    or_zeros(keys(p.d_value, p.value_width), value), value});
  } else {
    const TileArray<T> d_out = queries(p.d_out, p.value_width);
    Tiling::kRowsAreKeys ? set(k.residents, {key, value}) : set(k.residents, {query, d_out});
    if (Tiling::kPass == kQueryGradient) return set(k.streams, {value, key});
    Tiling::kPass == kValueGradient ? set(k.streams, {query, d_out})
                                    : set(k.streams, {d_out, query});
  }
}

template <class Tiling, class Task, class T>
void run_pass(const Attention<T>& p, const PlanMemory& memory, cudaStream_t stream) {
  // With fewer stages than this, they are worth more than a second set of resident tiles.
  constexpr int kWantedStages = 4;
  constexpr bool kRowsAreKeys = Tiling::kRowsAreKeys;
  const auto kernel = attention_kernel<Tiling, Task>;
  const unsigned threads = max_block_threads(kernel);
  BlockLayout<Tiling> layout = {consumers_in(threads), kMaxResidentStages};
  if (layout.shared_bytes(kWantedStages) > size_t(max_shared_bytes())) layout.resident_stages = 1;

  AttentionKernel<T> k = {
      .problem = p,
      .plan = {.batch = p.batch,
               .visibility = kRowsAreKeys ? p.visibility.transposed() : p.visibility,
               .tile_rows = layout.consumers * kTileSize,
               .tile_columns = Tiling::kColumns,
               .row_ids = kRowsAreKeys ? memory.key_ids : memory.query_ids,
               .column_ids = kRowsAreKeys ? memory.query_ids : memory.key_ids,
               .tiles = memory.tiles,
               .next_ticket = memory.next_ticket},
      .heads = kRowsAreKeys ? p.key_heads * p.parts : p.heads,
      .stages = stages_for(layout, max_shared_bytes(), Tiling::kMaxStages),
      .resident_stages = layout.resident_stages};
  set_operands<Tiling>(k);
  const int64_t tasks = p.batch.size() * k.heads * k.plan.row_tiles();
  if (tasks > INT32_MAX / 2) throw std::invalid_argument("the batch is too large; split it");
  plan_tiles(k.plan, stream);
  launch(kernel,
         {std::min<int64_t>(tasks, multiprocessor_count()), threads, layout.shared_bytes(k.stages)},
         stream, k);
  repair_rows(p, Tiling::kPass, stream);
}

}  // namespace jaxkern
