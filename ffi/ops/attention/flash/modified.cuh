// A step's scores under a score function, with the bias read from global memory in the
// accumulator's own layout.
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

// A function from (half, i, product of Q and K) to that pair's Score.
template <class Tiling>
__device__ auto score_function(const Consumer<Tiling>& block, const Step<Tiling>& step) {
  const auto& p = block.operands.problem;
  return [scores = ItemScores<Tiling>(p, block.task().item), first = block.pair(step, 0, 0),
          scale = block.scale(), bias = BiasTile<Tiling, Tiling::kHasBias>(p.bias, block, step)](
             int half, int i, float product) {
    const int down = 8 * half, across = Consumer<Tiling>::Scores::offset(i);
    const Pair pair = {first.item, first.head, first.query + (Tiling::kRowsAreKeys ? across : down),
                       first.key + (Tiling::kRowsAreKeys ? down : across)};
    return scores.of(pair, __fmul_rn(scale, product), bias.at(half, i));
  };
}

// The derivatives mask the products, and not the scores, since they need both of a pair at once.
__device__ inline float probability_if_visible(float product, float score, Logsumexp total) {
  return product == -INFINITY ? 0 : probability(score, total);
}

}  // namespace jaxkern::attention
