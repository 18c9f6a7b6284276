// Attention's gradients, in the block of block.cuh. With keys as the rows, everything is the
// transpose of what problem.h says, so one loop serves all of them:
//
//   scores = first resident x score stream^T        S, or S^T
//   d_scores = second resident x other stream^T     dO V^T, or its transpose
//   first += dS x score stream                      dQ or dK
//   second += P x other stream                      dV
//
// The exponentials overlap the GEMM of d_scores. A first kernel computes each query's QueryStats.
#pragma once

#include "ops/attention/flash/block.cuh"

namespace jaxkern::attention {

struct GradientTasks {
  template <class T, class Tiling>
  __device__ static void run(const Attention<T>& p, Consumer<Tiling>& block) {
    using enum Pass;
    using Warpgroup = Consumer<Tiling>;
    using Scores = typename Warpgroup::Scores;
    using Fragment = typename Warpgroup::Fragment;
    constexpr bool kHasFirst = Tiling::kPass != kValueGradient;
    constexpr bool kHasSecond = Tiling::kPass == kKeyValueGradient || !kHasFirst;
    Accumulator<kTileSize * Tiling::kKeyTiles> first = {};
    Accumulator<kTileSize * Tiling::kValueTiles> second = {};

    RowValues row_shift, row_delta;
    if constexpr (!Tiling::kRowsAreKeys) {
      const QueryStats& stats =
          p.stats[(block.global_head() * padded_length(block.rows()) + block.row(0)) / kTileSize];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        row_shift[half] = stats.shift[Scores::row_in_warpgroup(half)];
        row_delta[half] = stats.delta[Scores::row_in_warpgroup(half)];
      }
    }

    int column = block.task().begin;
    for (int left = block.task().steps; left > 0; --left) {
      Scores scores, d_scores;
      int other, stage;
      const auto multiply_scores = [&] { block.template multiply_resident<0>(scores, stage); };
      const auto multiply_d_scores = [&] { block.template multiply_resident<1>(d_scores, other); };
      if constexpr (!kHasFirst) {
        stage = block.acquire();
        gemm_commit(multiply_scores);
        gemm_wait<0>(scores);
      } else if constexpr (kAreGemmsAsynchronous) {
        other = block.acquire();
        stage = block.acquire();
        gemm_commit(multiply_scores);
        gemm_commit(multiply_d_scores);
        gemm_wait<1>(scores);
      } else {  // There may be only one stage.
        other = block.acquire();
        multiply_d_scores();
        if (!kHasSecond) block.release(other);
        stage = block.acquire();
        multiply_scores();
      }

      // Calls visit(half, i, statistic of that element's query).
      const auto with_stat = [&](auto member, const RowValues& of_rows, auto visit) {
#pragma unroll
        for (int i = 0; i < Scores::kCount; i += 2) {
          float2 pair;
          if constexpr (Tiling::kRowsAreKeys) {
            const float* const stats =
                block.columns(stage).stats.at[Scores::offset(i) / kTileSize].*member;
            pair = *reinterpret_cast<const float2*>(stats + Scores::offset(i) % kTileSize +
                                                    Scores::first_column());
          }
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            visit(half, i, Tiling::kRowsAreKeys ? pair.x : of_rows[half]);
            visit(half, i + 1, Tiling::kRowsAreKeys ? pair.y : of_rows[half]);
          }
        }
      };

      // With a cap, delta is subtracted here, before the factor C.
      if (block.has_softcap()) {
        block.apply_softcap(scores);
        if constexpr (kHasFirst) {
          fence_operands(scores);
          gemm_wait<0>(d_scores);
          with_stat(&QueryStats::delta, row_delta, [&](int half, int i, float delta) {
            const float capped = scores.at(half, i);
            d_scores.at(half, i) = (d_scores.at(half, i) - delta) * fmaf(-capped, capped, 1);
          });
          fence_operands(
              d_scores);  // Or the capped scores would stay live beside their exponentials.
        }
      }
      block.mask(scores, column, stage);
      const float scale_log2 = block.scale_log2();
      with_stat(&QueryStats::shift, row_shift, [&](int half, int i, float shift) {
        scores.at(half, i) = exp2_approx(fmaf(scores.at(half, i), scale_log2, -shift));
      });
      fence_operands(scores);

      Fragment probabilities, weights;
      if constexpr (kHasFirst) {
        gemm_wait_here<0>(d_scores);
        if (kAreGemmsAsynchronous && !kHasSecond) block.release(other);
        with_stat(&QueryStats::delta, row_delta, [&](int half, int i, float delta) {
          float& d_score = d_scores.at(half, i);
          d_score = scores.at(half, i) * (block.has_softcap() ? d_score : d_score - delta);
        });
        weights = Fragment::of([&](int half, int i) { return d_scores.at(half, i); });
      }
      if (left == 1) block.release_residents();
      if constexpr (kHasSecond) {
        probabilities = Fragment::of([&](int half, int i) { return scores.at(half, i); });
      }

      if constexpr (kHasFirst && kHasSecond) {
        gemm_sync(
            [&] {
              block.accumulate(second, probabilities, other);
              block.accumulate(first, weights, stage);
            },
            first, second, probabilities, weights);
        block.release(other);
        block.release(stage);
      } else if constexpr (kHasFirst) {
        gemm_sync([&] { block.accumulate(first, weights, stage); }, first, weights);
        block.release(stage);
      } else {
        block.release(stage);
        other = block.acquire();
        gemm_sync([&] { block.accumulate(second, probabilities, other); }, second, probabilities);
        block.release(other);
      }
      column += Tiling::kColumns;
      if (Tiling::kRowsAreKeys && column == block.task().end) column = block.task().begin;
    }

    float check = 0;
    if constexpr (kHasFirst) {
      check += block.template store<kTileSize * Tiling::kKeyTiles>(
          Tiling::kRowsAreKeys ? p.d_key : p.d_query, p.key_width,
          [&](int half, int i) { return first.at(half, i) * p.scale; });
    }
    if constexpr (kHasSecond) {
      check += block.template store<kTileSize * Tiling::kValueTiles>(
          p.d_value, p.value_width, [&](int half, int i) { return second.at(half, i); });
    }
    // The repair of an extreme row also gives the keys' repair its ExactStats.
    if constexpr (!Tiling::kRowsAreKeys) check += isnan(row_shift[0]) || isnan(row_shift[1]);
    block.flag_for_repair(check);
  }
};

template <class Config>
constexpr Block kFlashGradientBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_gradient(const PassOperands<typename Config::T>& p) {
  run_pass<Config, GradientTasks>(p);
}

// A block has 64 queries of one head, with eight lanes for each.
template <class Config>
constexpr Block kQueryStatsBlock = {.threads = kTileSize * kPacksPerTileRow};

template <class Config>
JAXKERN_KERNEL query_stats(const Attention<typename Config::T>& p) {
  using T = typename Config::T;
  constexpr int kSize = kPackSize<T>;
  // Neighbouring blocks read neighbouring heads.
  const int tiles = padded_length(p.queries()) / kTileSize, head = blockIdx.x % p.heads;
  const int tile = blockIdx.x / p.heads % tiles, item = blockIdx.x / p.heads / tiles;
  const int row = threadIdx.x / kPacksPerTileRow, query = tile * kTileSize + row;
  const Position at = p.batch.locate(item);

  float delta = 0, logsumexp = -INFINITY;
  if (query < p.queries()) {
    logsumexp = p.logsumexp[at][int64_t{head} * p.queries() + query];
    const int64_t offset = (int64_t{query} * p.heads + head) * p.value_width;
#pragma unroll 2
    for (int column = threadIdx.x % kPacksPerTileRow * kSize; column < p.value_width;
         column += kTileSize) {
      const auto out = load<kSize, Reuse::kNone>(p.out[at] + offset + column).values();
      const auto d_out = load<kSize>(p.d_out[at] + offset + column).values();
#pragma unroll
      for (int i = 0; i < kSize; ++i) delta += weighted(out[i], d_out[i]);
    }
  }
  delta = quad_sum(delta);
  delta += __shfl_xor_sync(kFullMask, delta, 4);
  if (threadIdx.x % kPacksPerTileRow > 0) return;
  QueryStats& stats = p.stats[(int64_t{item} * p.heads + head) * tiles + tile];
  stats.shift[row] = shift_for(logsumexp);
  stats.delta[row] = delta;
}

}  // namespace jaxkern::attention
