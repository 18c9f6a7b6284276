// Each query's shift and delta, which a first kernel computes for all passes of the gradient.
#pragma once

#include "ops/attention/flash/consumer.cuh"

namespace jaxkern::attention {

// A block has 64 queries of one head, with eight lanes for each. It also clears the QuerySums.
template <class Config>
constexpr Block kQueryStatsBlock = {.threads = kTileSize * kPacksPerTileRow};

template <class Config>
JAXKERN_KERNEL query_stats(const PassOperandsOf<Config>& operands) {
  const auto& p = operands.problem;
  constexpr int kSize = kPackSize<typename Config::T>;
  const auto [item, head, tile, index] = QueryTile::of_block(p, blockIdx.x);
  const int row = threadIdx.x / kPacksPerTileRow, query = tile * kTileSize + row;
  const Position at = p.batch.locate(item);
  const Logsumexp total = load_logsumexp(p, at, head, query);

  float delta = 0;
  if (query < p.queries()) {
    const int64_t offset = (int64_t{query} * p.heads + head) * p.value_width;
#pragma unroll 2
    for (int column = threadIdx.x % kPacksPerTileRow * kSize; column < p.value_width;
         column += kTileSize) {
      const auto out = load<kSize, Reuse::kNone>(p.out[at] + offset + column).values();
      const auto low = p.out_low
                           ? load<kSize, Reuse::kNone>(p.out_low[at] + offset + column).values()
                           : Values<float, kSize>{};
      const auto d_out = load<kSize>(p.d_out[at] + offset + column).values();
#pragma unroll
      for (int i = 0; i < kSize; ++i) delta += weighted(out[i] + low[i], d_out[i]);
    }
  }
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       i < operands.query_sums.cleared_packs; i += int64_t{gridDim.x} * blockDim.x) {
    reinterpret_cast<uint4*>(operands.query_sums.cleared)[i] = {};
  }
  delta = quad_sum(delta);
  delta += __shfl_xor_sync(kFullMask, delta, 4);
  if (threadIdx.x % kPacksPerTileRow > 0) return;
  const HeadScales scales = scales_of<Config>(p, item, head / p.group_size());
  delta /= scales.out;
  if (p.d_logsumexp && total.high != INFINITY) {
    delta -= p.d_logsumexp[at][p.query_index(head, query)] / scales.weights;
  }
  operands.stats[index].shift[row] = shift_for<Config::kIsModified>(total);
  operands.stats[index].delta[row] = delta;
  if (Config::kIsModified) operands.low_shifts[index * kTileSize + row] = total.low;
}

// The statistics of the query of element (half, i). For rows of queries they are in registers, and
// for columns of queries in the score stream's stage.
template <class Tiling>
class StatsReader {
 public:
  __device__ explicit StatsReader(const Consumer<Tiling>& block) : block_(block) {
    if constexpr (Tiling::kRowsAreKeys) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t query = block.global_head() * padded_length(block.rows()) + block.row(half);
      const QueryStats& stats = block.operands.stats[query / kTileSize];
      shifts_[half] = stats.shift[query % kTileSize];
      deltas_[half] = stats.delta[query % kTileSize];
      if (Tiling::kIsModified) low_shifts_[half] = block.operands.low_shifts[query];
    }
  }

  __device__ float shift(Stage stage, int half, int i) const {
    return read(&QueryStats::shift, shifts_, stage, half, i);
  }
  __device__ float delta(Stage stage, int half, int i) const {
    return read(&QueryStats::delta, deltas_, stage, half, i);
  }
  __device__ Logsumexp logsumexp(Stage stage, int half, int i) const {
    if constexpr (Tiling::kRowsAreKeys && Tiling::kIsModified) {
      return {shift(stage, half, i), by_column(block_.columns().low_shifts[stage.index].at, i)};
    } else {
      return {shifts_[half], low_shifts_[half]};
    }
  }
  __device__ bool has_extreme_row() const { return isnan(shifts_[0]) || isnan(shifts_[1]); }

 private:
  __device__ float read(auto member, const RowValues& of_rows, Stage stage, int half, int i) const {
    if constexpr (Tiling::kRowsAreKeys) {
      constexpr int kCount = Consumer<Tiling>::kElementsPerTile;
      return by_column(block_.columns().stats[stage.index].at[i / kCount].*member, i % kCount);
    } else {
      return of_rows[half];
    }
  }

  const Consumer<Tiling>& block_;
  RowValues shifts_, low_shifts_, deltas_;
};

}  // namespace jaxkern::attention
