// Attention's value, by an online softmax, in the block of block.cuh.
//
// A step starts S for its own keys and P V for the keys before, and takes its exponentials while
// the second of those GEMMs runs.
#pragma once

#include "ops/attention/flash/modified.cuh"

namespace jaxkern::attention {

// Past this, rounding a row's maximum in base 2 could take all its probabilities out of range.
constexpr float kMaxRowMax = 1 << 20;

template <class Tiling>
__device__ void value_task(const AttentionOf<Tiling>& p, Consumer<Tiling>& block) {
  using Scores = typename Consumer<Tiling>::Scores;
  using Fragment = typename Consumer<Tiling>::Fragment;
  using Out = Accumulator<kTileSize * Tiling::kValueTiles>;
  using Softmax = OnlineSoftmax<!Tiling::kIsModified>;
  // What the values have in common passes into O exactly only if the probabilities that weight
  // them, which are rounded, sum to 1.
  constexpr bool kIsWide = std::is_same_v<typename Tiling::Result, float>;
  constexpr bool kSumsRounded = (Tiling::kSavesOutLow || kIsWide) && !Tiling::kHasDropout;
  Out out = {};
  Softmax rows[2] = {Softmax::empty(), Softmax::empty()};  // Their sums are of this lane's keys.
  RowValues rounded_sums = {};

  // Turns products into probabilities, and returns the factor for what came before.
  const auto softmax = [&](Scores& scores, const Step<Tiling>& step,
                           const StepScores<Tiling>& modified, int position, Stage keys) {
    if constexpr (Tiling::kIsModified) modified.apply(scores);
    if (Tiling::kHasSoftcap) block.apply_softcap(scores);
    block.mask(scores, step, keys);
    const auto is_kept = block.dropout(step, keys);
    if (!Tiling::kHasDropout) block.release(keys);
    if (position + Tiling::kColumns == block.task().end) block.release_residents();
    const float scale = Tiling::kIsModified ? 1 : block.scale_log2();
    RowValues rescale;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Values<float, 2> maxima = {scores.at(half, 0), scores.at(half, 1)};
#pragma unroll
      for (int i = 2; i < Scores::kCount; ++i) {
        maxima[i % 2] = fmaxf(maxima[i % 2], scores.at(half, i));
      }
      rescale[half] = rows[half].raise(scale * quad_max(fmaxf(maxima[0], maxima[1])));
      const float shift = rows[half].shift();
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        scores.at(half, i) = Softmax::power(fmaf(scores.at(half, i), scale, -shift));
        rows[half].row_sum += scores.at(half, i);
      }
      rounded_sums[half] *= rescale[half];
    }
    if constexpr (Tiling::kHasDropout) {
      for_each<Scores>([&](int half, int i) {
        if (!is_kept(half, i)) scores.at(half, i) = 0;
      });
      fence_operands(scores);
      block.release(keys);
    }
    return rescale;
  };
  const auto rounded = [](Scores& x) {
    return Fragment::of([&](int half, int i) { return x.at(half, i); });
  };
  // A GEMM may be reading the probabilities meanwhile.
  const auto add_rounded = [&](const Fragment& probabilities) {
    if constexpr (kSumsRounded) {
      for_each<Scores>([&](int half, int i) { rounded_sums[half] += probabilities.at(half, i); });
    }
  };

  const int head = block.task().head;
  if (block.task().steps) {
    Scores scores;
    int position = block.task().begin;
    Stage keys = block.acquire();
    gemm_commit([&] { block.template multiply_resident<0>(scores, keys); });
    const Step<Tiling> first_step = block.step_at(position, head);
    const StepScores first_scores(block, first_step);
    gemm_wait<0>(scores);
    softmax(scores, first_step, first_scores, position, keys);
    Fragment probabilities = rounded(scores);

    while ((position += Tiling::kColumns) < block.task().end) {
      const Stage values = block.acquire();
      keys = block.acquire();
      gemm_commit([&] { block.template multiply_resident<0>(scores, keys); }, out, probabilities);
      gemm_commit([&] { block.accumulate(out, probabilities, values); });
      const Step<Tiling> step = block.step_at(position, head);
      const StepScores modified(block, step);
      add_rounded(probabilities);
      gemm_wait<1>(scores);
      const RowValues rescale = softmax(scores, step, modified, position, keys);
      fence_operands(scores);
      gemm_wait_here<0>(out, probabilities);
      block.release(values);
      probabilities = rounded(scores);
      for_each<Out>([&](int half, int i) { out.at(half, i) *= rescale[half]; });
    }

    const Stage values = block.acquire();
    gemm_commit([&] { block.accumulate(out, probabilities, values); }, out, probabilities);
    add_rounded(probabilities);
    gemm_wait<0>(out, probabilities);
    block.release(values);
  }

  const Position at = block.item();
  const float sink = sink_of(p, at, head), scale = block.scales().out * block.dropout_factor();
  RowValues factors, precise_factors;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float row_max = rows[half].row_max;
    const Normalizer total = Softmax{row_max, quad_sum(rows[half].row_sum)}.finish(sink);
    factors[half] = precise_factors[half] = scale * total.factor;
    if constexpr (kSumsRounded) {
      precise_factors[half] =
          scale * Softmax{row_max, quad_sum(rounded_sums[half])}.finish(sink).factor;
    }
    if (kIsWide) factors[half] = precise_factors[half];
    if (!Tiling::kIsModified && fabsf(row_max) > kMaxRowMax && row_max != -INFINITY) {
      factors[half] = NAN;
    }
    if (threadIdx.x % 4 == 0 && block.row(half) < block.rows()) {
      store_logsumexp(p, at, head, block.row(half), total.logsumexp);
    }
  }
  // Each sum gives way to its low part at once, since there are no registers for both.
  const auto element = [&](int half, int i) {
    const float high = out.at(half, i) * factors[half];
    if constexpr (Tiling::kSavesOutLow) {
      const float stored = widen(narrow<typename Tiling::T>(high));
      out.at(half, i) = fmaf(out.at(half, i), precise_factors[half], -stored);
    }
    return high;
  };
  block.flag_for_repair(block.template store<4 * Out::kCount>(p.out, p.value_width, element));
  if constexpr (Tiling::kSavesOutLow) {
    block.template store<4 * Out::kCount>(p.out_low, p.value_width,
                                          [&](int half, int i) { return out.at(half, i); });
  }
}

template <class Config>
constexpr Block kFlashValueBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_value(const PassOperandsOf<Config>& operands) {
  run_pass<Config>(operands, [](const auto& p, auto& block) {
    while (block.start_task()) value_task(p, block);
  });
}

}  // namespace jaxkern::attention
