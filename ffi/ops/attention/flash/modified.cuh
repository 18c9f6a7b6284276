// A step's scores under a score function. A bias that the producer cannot copy in tiles is read
// from global memory, in the accumulator's own layout.
#pragma once

#include "ops/attention/flash/consumer.cuh"

namespace jaxkern::attention {

// This thread's part of one tile of the bias, or of its tangent. Positions past the end, which are
// masked, repeat the last ones: under a condition, each load would compute its whole address again.
template <class Tiling, bool kIsPresent>
class BiasTile {
 public:
  __device__ BiasTile(const PairArray& bias, const Consumer<Tiling>& block,
                      const Step<Tiling>& step) {
    if constexpr (!kIsPresent) return;
    const int column = step.column + Scores::first_column();
    const int64_t row_stride = Tiling::kRowsAreKeys ? bias.key_stride : bias.query_stride;
    stride_ = Tiling::kRowsAreKeys ? bias.query_stride : 1;
    remaining_ = block.operands.schedule.visibility.columns.count - column;
    const Bias* const of_head = bias.at<Bias>({block.task().item, step.head, 0, 0});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half] = of_head + min(block.row(half), block.rows() - 1) * row_stride +
                    (kHasColumns ? int64_t{column} * stride_ : 0);
    }
  }

  __device__ float at(int half, int i) const {
    if constexpr (!kIsPresent) {
      return 0;
    } else if constexpr (!kHasColumns) {
      return load<1>(rows_[half]).values()[0];
    } else {
      constexpr int kCount = Tiling::kBiasHasEvenKeys && !Tiling::kRowsAreKeys ? 2 : 1;
      const int offset = min(Scores::offset(i - i % kCount), remaining_ - kCount);
      const Bias* const from = rows_[half] + int64_t{offset} * (Tiling::kRowsAreKeys ? stride_ : 1);
      return load<kCount>(from).values()[i % kCount];
    }
  }

 private:
  using Bias = typename Tiling::Bias;
  using Scores = typename Consumer<Tiling>::Scores;
  static constexpr bool kHasColumns =
      Tiling::kRowsAreKeys ? Tiling::kBiasHasQueries : Tiling::kBiasHasKeys;

  const Bias* rows_[2];
  int stride_, remaining_;
};

// The scores of one step. A pass makes it while the GEMM of the products runs.
template <class Tiling>
class StepScores {
 public:
  __device__ StepScores(Consumer<Tiling>& block, const Step<Tiling>& step)
      : block_(block),
        scores_(block.operands.problem, block.task().item),
        first_(block.pair(step, 0, 0)),
        scale_(block.scale()),
        bias_(block.operands.problem.bias, block, step) {
    // This has the compiler start now on what all pairs share, such as a head's slope.
    if constexpr (Tiling::kIsModified) asm volatile("" ::"f"(scores_.of(first_, 0, 0).value));
  }

  // If it is the same for all pairs.
  __device__ float constant_slope() const { return scores_.of(first_, 0, 0).slope; }

  // Calls visit(half, i, that pair's Score). A step must call it once.
  template <class Scores, class Visit>
  __device__ void for_each(Scores& products, Visit visit) const {
    constexpr int kCount = Consumer<Tiling>::kElementsPerTile;
#pragma unroll
    for (int tile = 0; tile < Tiling::kColumnTiles; ++tile) {
      FragmentA<typename Tiling::Bias, kTileSize> staged;
      if constexpr (Tiling::kStagesBias) staged = block_.load_bias(tile);
      attention::for_each<Accumulator<kTileSize>>([&](int half, int in_tile) {
        const int i = tile * kCount + in_tile, down = 8 * half, across = Scores::offset(i);
        const Pair pair = {first_.item, first_.head,
                           first_.query + (Tiling::kRowsAreKeys ? across : down),
                           first_.key + (Tiling::kRowsAreKeys ? down : across)};
        float bias = bias_.at(half, i);
        if constexpr (Tiling::kStagesBias) bias = staged.at(half, in_tile);
        visit(half, i, scores_.of(pair, __fmul_rn(scale_, products.at(half, i)), bias));
      });
    }
  }

  // Turns the products into scores.
  template <class Scores>
  __device__ void apply(Scores& products) const {
    for_each(products, [&](int half, int i, const auto& z) { products.at(half, i) = z.value; });
  }

 private:
  Consumer<Tiling>& block_;
  const ItemScores<Tiling> scores_;
  const Pair first_;
  const float scale_;
  const BiasTile<Tiling, Tiling::kHasBias && !Tiling::kStagesBias> bias_;
};

// For a pass that masks the products and not the scores, since it needs both of a pair at once.
__device__ inline float probability_if_visible(float product, float score, Logsumexp total) {
  const float weight = probability(score, total);
  return product == -INFINITY ? 0 : weight;
}

}  // namespace jaxkern::attention
