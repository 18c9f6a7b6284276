// Attention's gradients, in the block of block.cuh. With keys as the rows, everything is the
// transpose of what problem.h says, so one loop serves all of them:
//
//   scores = first resident x score stream^T        S, or S^T
//   d_scores = second resident x other stream^T     dO V^T, or its transpose
//   first += C dZ x score stream                    dQ or dK
//   second += P x other stream                      dV
//
// The pass that has both results may give dQ too, as query_sums.cuh describes.
// Unless each pair needs its own slope C, the exponentials overlap the GEMM of d_scores.
#pragma once

#include "ops/attention/flash/modified.cuh"
#include "ops/attention/flash/stats.cuh"

namespace jaxkern::attention {

// Whether the GEMM of d_scores is still running when `scores` is ready.
template <class Tiling>
constexpr bool kStartsBoth = Tiling::kPass == Pass::kKeyValueGradient ||
                             (Tiling::kPass != Pass::kValueGradient && Tiling::kOverlapsGemms);

// Waits for a step's two stages, and starts its first two GEMMs.
template <class Tiling, class Scores>
__device__ Step<Tiling> start_step(Consumer<Tiling>& block, int position, int head, Scores& scores,
                                   Scores& d_scores, Stage& stage, Stage& other) {
  const auto multiply_scores = [&] { block.template multiply_resident<0>(scores, stage); };
  const auto multiply_d_scores = [&] { block.template multiply_resident<1>(d_scores, other); };
  constexpr bool kHasBoth = Tiling::kPass != Pass::kValueGradient;
  if constexpr (kHasBoth) other = block.acquire();
  if constexpr (kHasBoth && !kStartsBoth<Tiling>)
    block.template multiply_and_release<1>(d_scores, other);
  stage = block.acquire();
  block.in_turn([&] {
    gemm_commit(multiply_scores);
    if constexpr (kStartsBoth<Tiling>) gemm_commit(multiply_d_scores);
  });
  return block.step_at(position, head);
}

// Adds to the gradients of the elements that a score function reads. A thread often reads one
// element many times in a row, as with a slope for each head, so it sums such runs itself.
template <class Tiling>
class ReadGradients {
 public:
  __device__ explicit ReadGradients(const Consumer<Tiling>& block)
      : scores_(block.operands.problem, block.task().item),
        factor_(block.scales().weights),
        adds_(block.slice() == 0) {}

  __device__ void add(int half, const Score<Tiling>& z, float weight, float d_weight) {
#pragma unroll
    for (int read = 0; read < kReads<Tiling>; ++read) {
      Run& run = runs_[read][half];
      if (z.read_offsets[read] != run.offset) {
        flush(read, run);
        run = {z.read_offsets[read], 0};
      }
      run.sum += weighted(weight, d_weight * z.read_slopes[read]);
    }
  }

  __device__ void flush() const {
#pragma unroll
    for (int i = 0; i < 2 * kReads<Tiling>; ++i) flush(i / 2, runs_[i / 2][i % 2]);
  }

 private:
  struct Run {
    int offset;
    float sum;
  };

  __device__ void flush(int read, Run run) const {
    if constexpr (kReads<Tiling> > 0) {
      if (run.sum == 0 || !adds_) return;
      atomicAdd(scores_.derivative_at(read, run.offset), run.sum * factor_);
    }
  }

  const ItemScores<Tiling> scores_;
  const float factor_;
  const bool adds_;  // Every slice finds the same sums.
  Run runs_[kReads<Tiling> + 1][2] = {};
};

// A step for keys of 192 and values of 128, whose two results leave no registers for `scores` and
// `d_scores` at once. It has no score function, softcap or dropout.
template <class Tiling>
__device__ void step_in_few_registers(Consumer<Tiling>& block, const Walk<Tiling>& walk,
                                      bool is_last, auto& d_key, auto& d_value) {
  using Fragment = typename Consumer<Tiling>::Fragment;
  const StatsReader<Tiling> stats(block);
  typename Consumer<Tiling>::Scores scores, d_scores;
  const Stage d_out = block.acquire(), queries = block.acquire();
  gemm_commit([&] { block.template multiply_resident<0>(scores, queries); });
  const Step<Tiling> step = block.step_at(walk.position, walk.query_head(block.task()));
  gemm_wait<0>(scores);
  block.mask(scores, step, queries);
  const float scale_log2 = block.scale_log2();
  for_each<decltype(scores)>([&](int half, int i) {
    float& x = scores.at(half, i);
    x = exp2_approx(fmaf(x, scale_log2, -stats.shift(queries, half, i)));
  });
  fence_operands(scores);
  Fragment probabilities = Fragment::of([&](int half, int i) { return scores.at(half, i); });
  gemm_commit([&] { block.template multiply_resident<1>(d_scores, d_out); }, probabilities);
  gemm_commit([&] { block.accumulate(d_value, probabilities, d_out); }, d_value);
  gemm_wait<1>(d_scores);
  if (is_last) block.release_residents();
  for_each<decltype(scores)>([&](int half, int i) {
    float& d_score = d_scores.at(half, i);
    d_score = probabilities.at(half, i) * (d_score - stats.delta(queries, half, i));
  });
  fence_operands(d_scores);
  gemm_wait_here<0>(d_value, probabilities);
  block.release(d_out);
  Fragment weights = Fragment::of([&](int half, int i) { return d_scores.at(half, i); });
  gemm_sync([&] { block.accumulate(d_key, weights, queries); }, d_key, weights);
  block.release(queries);
}

template <class Tiling>
__device__ void gradient_task(const AttentionOf<Tiling>& p, Consumer<Tiling>& block,
                              QueryTerms<Tiling>& query_terms) {
  using enum Pass;
  using Scores = typename Consumer<Tiling>::Scores;
  using Fragment = typename Consumer<Tiling>::Fragment;
  constexpr bool kHasFirst = Tiling::kPass != kValueGradient;
  constexpr bool kHasSecond = Tiling::kPass == kKeyValueGradient || !kHasFirst;
  Accumulator<kTileSize * Tiling::kKeyTiles> first = {};
  Accumulator<kTileSize * Tiling::kValueTiles> second = {};
  const StatsReader<Tiling> stats(block);
  ReadGradients<Tiling> read_gradients(block);

  Walk<Tiling> walk(p, block.task());
  for (int left = block.task().steps; left > 0; --left, walk.advance()) {
    if constexpr (Tiling::kHasFewRegisters) {
      step_in_few_registers(block, walk, left == 1, first, second);
      continue;
    }
    Scores scores, d_scores;
    Stage other, stage;
    const Step<Tiling> step = start_step(block, walk.position, walk.query_head(block.task()),
                                         scores, d_scores, stage, other);
    const StepScores modified(block, step);
    const auto is_kept = block.dropout(step, stage);
    gemm_wait<kStartsBoth<Tiling>>(scores);
    // dZ, before the factor P.
    const auto d_weight = [&](int half, int i) {
      return fmaf(is_kept(half, i) ? d_scores.at(half, i) : 0, block.dropout_factor(),
                  -stats.delta(stage, half, i));
    };
    const auto finish_d_scores = [&] {
      if constexpr (kHasFirst) gemm_wait_here<0>(d_scores);
      if (Tiling::kOverlapsGemms && !kHasSecond) block.release(other);
    };

    if constexpr (Tiling::kNeedsSlopes) {
      block.mask(scores, step, stage);
      finish_d_scores();
      modified.for_each(scores, [&](int half, int i, const Score<Tiling>& z) {
        const float weight =
            probability_if_visible(scores.at(half, i), z.value, stats.logsumexp(stage, half, i));
        scores.at(half, i) = weight;
        read_gradients.add(half, z, weight, d_weight(half, i));
        d_scores.at(half, i) = weighted(weight, z.slope * d_weight(half, i));
      });
    } else {
      if constexpr (Tiling::kIsModified) modified.apply(scores);
      if constexpr (Tiling::kHasSoftcap) block.apply_softcap(scores);
      if constexpr (Tiling::kHasSoftcap && kHasFirst) {
        fence_operands(scores);
        gemm_wait<0>(d_scores);
        for_each<Scores>([&](int half, int i) {
          const float capped = scores.at(half, i);
          d_scores.at(half, i) = d_weight(half, i) * fmaf(-capped, capped, 1);
        });
        // Otherwise the capped scores would stay live beside their exponentials.
        fence_operands(d_scores);
      }
      block.mask(scores, step, stage);
      const float scale_log2 = block.scale_log2();
      for_each<Scores>([&](int half, int i) {
        float& x = scores.at(half, i);
        x = Tiling::kIsModified ? probability(x, stats.logsumexp(stage, half, i))
                                : exp2_approx(fmaf(x, scale_log2, -stats.shift(stage, half, i)));
      });
      fence_operands(scores);
      finish_d_scores();
      if constexpr (kHasFirst) {
        const float slope = Tiling::kIsModified ? modified.constant_slope() : 1;
        for_each<Scores>([&](int half, int i) {
          float& d_score = d_scores.at(half, i);
          d_score =
              scores.at(half, i) * (Tiling::kHasSoftcap ? d_score : slope * d_weight(half, i));
        });
      }
    }

    Fragment probabilities, weights;
    if constexpr (kHasFirst) {
      weights = Fragment::of([&](int half, int i) { return d_scores.at(half, i); });
    }
    if constexpr (kHasSecond && Tiling::kHasDropout) {
      for_each<Scores>([&](int half, int i) {
        if (!is_kept(half, i)) scores.at(half, i) = 0;
      });
    }
    if (left == 1 && !Tiling::kSumsQueries) block.release_residents();
    if constexpr (kHasSecond) {
      probabilities = Fragment::of([&](int half, int i) { return scores.at(half, i); });
    }

    if constexpr (kHasFirst && kHasSecond) {
      if constexpr (Tiling::kSumsQueries) query_terms.share(weights);
      typename QueryTerms<Tiling>::Term term;
      block.in_turn([&] {
        gemm_commit(
            [&] {
              block.accumulate(second, probabilities, other);
              block.accumulate(first, weights, stage);
            },
            first, second, probabilities, weights);
        // The GEMMs for dK and dV come first, so the other consumer has time to finish its dZ.
        if constexpr (Tiling::kSumsQueries) query_terms.multiply(term);
      });
      gemm_wait<Tiling::kSumsQueries ? 1 : 0>(first, second, probabilities, weights);
      block.release(other);
      block.release(stage);
      if constexpr (Tiling::kSumsQueries) {
        gemm_wait<0>(term);
        if (left == 1) block.release_residents();
        query_terms.hand_over(term);
      }
    } else if constexpr (kHasFirst) {
      gemm_sync([&] { block.accumulate(first, weights, stage); }, first, weights);
      block.release(stage);
    } else {
      block.release(stage);
      other = block.acquire();
      gemm_sync([&] { block.accumulate(second, probabilities, other); }, second, probabilities);
      block.release(other);
    }
  }

  read_gradients.flush();
  const HeadScales scales = block.scales();
  float check = 0;
  if constexpr (kHasFirst) {
    const float factor = Tiling::kRowsAreKeys ? scales.d_key : scales.d_query;
    check += block.template store<kTileSize * Tiling::kKeyTiles>(
        Tiling::kRowsAreKeys ? p.d_key : p.d_query, p.key_width,
        [&](int half, int i) { return first.at(half, i) * factor; });
  }
  if constexpr (kHasSecond) {
    const float factor = scales.d_value * block.dropout_factor();
    check += block.template store<kTileSize * Tiling::kValueTiles>(
        p.d_value, p.value_width, [&](int half, int i) { return second.at(half, i) * factor; });
  }
  // The repair of an extreme row also gives the keys' repair its exact logsumexp.
  if constexpr (!Tiling::kRowsAreKeys) check += stats.has_extreme_row();
  block.flag_for_repair(check);
}

template <class Config>
constexpr Block kFlashGradientBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_gradient(const PassOperandsOf<Config>& operands) {
  run_pass<Config>(operands, [](const auto& p, auto& block) {
    auto query_terms = block.query_terms();
    while (block.start_task()) gradient_task(p, block, query_terms);
  });
}

}  // namespace jaxkern::attention
