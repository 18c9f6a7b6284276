// The bias's gradient, in the block of block.cuh. A task computes one tile of dZ, and the tasks of
// a ticket are summed in registers. So a bias that a large batch shares needs no atomics, and no
// array of each item's gradient.
//
// No GEMM follows dZ, so a hidden NaN cannot spread, and this pass needs no repair.
#pragma once

#include "ops/attention/flash/gradient.cuh"

namespace jaxkern::attention {

template <class Tiling, class Scores>
__device__ void add_bias_terms(Consumer<Tiling>& block, Scores& sums) {
  const StatsReader<Tiling> stats(block);
  Scores scores, d_scores;
  Stage other, stage;
  const Step<Tiling> step = start_step(block, 0, block.task().head, scores, d_scores, stage, other);
  const StepScores modified(block, step);
  gemm_wait<kStartsBoth<Tiling>>(scores);
  block.mask(scores, step, stage);
  gemm_wait<0>(d_scores);
  if (Tiling::kOverlapsGemms) block.release(other);
  block.release_residents();

  const auto is_kept = block.dropout(step, stage);
  const float factor = block.scales().weights;
  modified.for_each(scores, [&](int half, int i, const Score<Tiling>& z) {
    const float weight =
        probability_if_visible(scores.at(half, i), z.value, stats.logsumexp(stage, half, i));
    const float d_weight = fmaf(is_kept(half, i) ? d_scores.at(half, i) : 0, block.dropout_factor(),
                                -stats.delta(stage, half, i));
    sums.at(half, i) += factor * weighted(weight, z.bias_slope * d_weight);
  });
  fence_operands(sums);
  block.release(stage);
}

template <class Tiling, class Scores>
__device__ void store_bias_gradient(const BiasGradient& p, unsigned ticket, Scores& sums) {
  using Result = typename Tiling::BiasResult;
  const unsigned tile_row = ticket / p.kept.columns;
  const int first_row = tile_row % p.kept.rows * Tiling::kRows;
  const int column = ticket % p.kept.columns * Tiling::kColumns + Scores::first_column();
  Result* const matrix =
      static_cast<Result*>(p.result) + int64_t{tile_row / p.kept.rows} * p.rows * p.columns;
  constexpr int kCount = Tiling::kBiasHasEvenKeys ? 2 : 1;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + Consumer<Tiling>::row_in_task(half);
    Result* const to = matrix + int64_t{row} * p.columns + column;
    const int end = row < p.rows ? p.columns - column : 0;
#pragma unroll
    for (int i = 0; i < Scores::kCount; i += kCount) {
      Values<float, kCount> values;
      values[0] = sums.at(half, i), values[kCount - 1] = sums.at(half, i + kCount - 1);
      if (Scores::offset(i) < end) store(to + Scores::offset(i), values);
    }
  }
}

template <class Config>
constexpr Block kFlashBiasGradientBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_bias_gradient(const PassOperandsOf<Config>& operands) {
  run_pass<Config>(operands, [&]<class Tiling>(const auto&, Consumer<Tiling>& block) {
    typename Consumer<Tiling>::Scores sums = {};
    while (block.start_task()) {
      if (block.task().steps) add_bias_terms(block, sums);
      if (block.task().finished_ticket < 0) continue;
      if (block.slice() == 0) {
        store_bias_gradient<Tiling>(operands.d_bias, block.task().finished_ticket, sums);
      }
      sums = {};
    }
  });
}

}  // namespace jaxkern::attention
