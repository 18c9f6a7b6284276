// Attention's value, by an online softmax, in the block of block.cuh.
//
// A step starts S for its own keys and P V for the keys before, and takes its exponentials while
// the second of those GEMMs runs.
#pragma once

#include "ops/attention/flash/block.cuh"

namespace jaxkern::attention {

struct ValueTasks {
  // Past this, the rounding of a row's maximum could take all its probabilities out of range.
  static constexpr float kMaxRowMax = 1 << 20;

  template <class T, class Tiling>
  __device__ static void run(const Attention<T>& p, Consumer<Tiling>& block) {
    using Warpgroup = Consumer<Tiling>;
    using Scores = typename Warpgroup::Scores;
    using Out = Accumulator<kTileSize * Tiling::kValueTiles>;
    Out out = {};
    RowValues row_max = {-INFINITY, -INFINITY}, row_sum = {};  // The maximum is in base 2.

    // Turns scores into probabilities, and returns the factor for what came before.
    const auto softmax = [&](Scores& scores, int column, int keys) {
      if (block.has_softcap()) block.apply_softcap(scores);
      block.mask(scores, column, keys);
      block.release(keys);
      if (column + Tiling::kColumns == block.task().end) block.release_residents();
      const float scale_log2 = block.scale_log2();
      RowValues rescale;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Values<float, 2> maxima = {scores.at(half, 0), scores.at(half, 1)};
#pragma unroll
        for (int i = 2; i < Scores::kCount; ++i)
          maxima[i % 2] = fmaxf(maxima[i % 2], scores.at(half, i));
        const float previous = row_max[half];
        row_max[half] = fmaxf(previous, scale_log2 * quad_max(fmaxf(maxima[0], maxima[1])));
        const float shift = row_max[half] == -INFINITY ? 0 : row_max[half];
        rescale[half] = exp2_approx(previous - shift);
        row_sum[half] *= rescale[half];
#pragma unroll
        for (int i = 0; i < Scores::kCount; ++i) {
          scores.at(half, i) = exp2_approx(fmaf(scores.at(half, i), scale_log2, -shift));
          row_sum[half] += scores.at(half, i);
        }
      }
      return rescale;
    };
    const auto rounded = [](Scores& x) {
      return Warpgroup::Fragment::of([&](int half, int i) { return x.at(half, i); });
    };

    if (block.task().steps) {
      Scores scores;
      int column = block.task().begin, keys = block.acquire();
      gemm_commit([&] { block.template multiply_resident<0>(scores, keys); });
      gemm_wait<0>(scores);
      softmax(scores, column, keys);
      typename Warpgroup::Fragment probabilities = rounded(scores);

      while ((column += Tiling::kColumns) < block.task().end) {
        const int values = block.acquire();
        keys = block.acquire();
        gemm_commit([&] { block.template multiply_resident<0>(scores, keys); }, out, probabilities);
        gemm_commit([&] { block.accumulate(out, probabilities, values); });
        gemm_wait<1>(scores);
        const RowValues rescale = softmax(scores, column, keys);
        fence_operands(scores);
        gemm_wait_here<0>(out, probabilities);
        block.release(values);
        probabilities = rounded(scores);
        Warpgroup::template for_each<Out>(
            [&](int half, int i) { out.at(half, i) *= rescale[half]; });
      }

      const int values = block.acquire();
      gemm_sync([&] { block.accumulate(out, probabilities, values); }, out, probabilities);
      block.release(values);
    }

    const Position at = block.item();
    const int head = block.task().head;
    const float sink = p.sinks ? p.sinks[at][head] * kLog2E : -INFINITY;
    RowValues factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = fmaxf(row_max[half], sink), shift = largest == -INFINITY ? 0 : largest;
      const float rescale = exp2_approx(row_max[half] - shift);
      const float total = quad_sum(row_sum[half]) * rescale + exp2_approx(sink - shift);
      factors[half] = total == 0 ? 0 : __fdividef(rescale, total);
      if (fabsf(row_max[half]) > kMaxRowMax && row_max[half] != -INFINITY) factors[half] = NAN;
      if (p.logsumexp && threadIdx.x % 4 == 0 && block.row(half) < block.rows()) {
        p.logsumexp[at][int64_t{head} * block.rows() + block.row(half)] =
            (shift + __log2f(total)) * kLn2;
      }
    }
    block.flag_for_repair(block.template store<4 * Out::kCount>(
        p.out, p.value_width, [&](int half, int i) { return out.at(half, i) * factors[half]; }));
  }
};

template <class Config>
constexpr Block kFlashValueBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_value(const PassOperands<typename Config::T>& p) {
  run_pass<Config, ValueTasks>(p);
}

}  // namespace jaxkern::attention
