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
  constexpr int kWidth = Config::kKeyTiles * kTileSize, kGroups = kTileSize / 8;
  const auto [item, head, tile, index] = QueryTile::of_block(p, blockIdx.x);
  Accumulator<kWidth> sums;
#pragma unroll
  for (int i = 0; i < kWidth / 8; ++i) {
    const SumTile& from = operands.query_sums.tiles[index * Config::kKeyTiles + i / kGroups];
    sums.groups[i] = load<4, Reuse::kNone>(from.groups[i % kGroups][threadIdx.x]).values();
  }

  const float factor = scales_of<Config>(p, item, head / p.group_size()).d_query;
  const ResultRows rows = {p.batch.locate(item), int64_t{item} * p.heads + head, head, p.heads,
                           p.queries(),          tile * kTileSize + sums.row(0)};
  const float check = rows.store<kWidth>(
      p.d_query, p.key_width, 0, [&](int half, int i) { return sums.at(half, i) * factor; });
  const float* const shifts = operands.stats[index].shift;
  rows.flag_for_repair(p.flags, check + (isnan(shifts[sums.row(0)]) || isnan(shifts[sums.row(1)])));
}

}  // namespace jaxkern::attention
