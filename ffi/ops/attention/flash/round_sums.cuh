// Turns the sums of query_sums.cuh into the queries' gradient. A block has 64 queries of one head.
#pragma once

#include "ops/attention/flash/results.cuh"
#include "ops/attention/flash/schedule.h"
#include "ops/attention/pairs.cuh"

namespace jaxkern::attention {

template <class Config>
constexpr Block kRoundSumsBlock = {.threads = kWarpgroupSize};

template <class Config>
JAXKERN_KERNEL round_sums(const PassOperandsOf<Config>& operands) {
  const auto& p = operands.problem;
  constexpr int kWidth = Config::kKeyTiles * kTileSize;
  const auto [item, head, tile, index] = QueryTile::of_block(p, blockIdx.x);
  const int groups = p.key_width / 8;
  Accumulator<kWidth> sums = {};
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) {
    const SumGroup& from = operands.query_sums.groups[index * groups + i];
    if (i < groups) sums.groups[i] = load<4, Reuse::kNone>(from.of_thread[threadIdx.x]).values();
  }

  const float factor = scales_of<Config>(p, item, head / p.group_size()).d_query;
  const ResultRows rows = {p.batch.locate(item), int64_t{item} * p.heads + head, head, p.heads,
                           p.queries(),          tile * kTileSize + sums.row(0)};
  // If a query's window is empty, its sums may never have been written.
  const RowWindow window = p.visibility.window(rows.at);
  const float check = rows.store<kWidth>(p.d_query, p.key_width, 0, [&](int half, int i) {
    const int row = rows.own_row + 8 * half;
    return window.begin(row) < window.end(row) ? sums.at(half, i) * factor : 0;
  });
  const float* const shifts = operands.stats[index].shift;
  rows.flag_for_repair(p.flags, check + (isnan(shifts[sums.row(0)]) || isnan(shifts[sums.row(1)])));
}

}  // namespace jaxkern::attention
