// Attention's tangent, in the block of block.cuh. O and the logsumexp are given, so it takes five
// GEMMs. The exponentials overlap the two of dS, and the product P dZ overlaps P dV.
//
// The mean of dZ over a row's first tile is subtracted from dZ. The exact result is the same, but
// P dZ is rounded to 16 bits, and an offset common to all keys would cancel only after that.
#pragma once

#include "ops/attention/flash/block.cuh"

namespace jaxkern::attention {

struct TangentTasks {
  // A tile whose probabilities sum to less adds nothing, and has no mean to speak of.
  static constexpr float kNegligible = 1e-20f;

  template <class T, class Tiling>
  __device__ static void run(const Attention<T>& p, Consumer<Tiling>& block) {
    using Warpgroup = Consumer<Tiling>;
    using Scores = typename Warpgroup::Scores;
    using Fragment = typename Warpgroup::Fragment;
    constexpr int kWidth = kTileSize * Tiling::kValueTiles;
    Accumulator<kWidth> d_out = {};
    RowValues shift, d_row_sum = {}, offset = {};
    bool has_offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t query = int64_t{block.task().head} * block.rows() + block.row(half);
      shift[half] =
          shift_for(block.row(half) < block.rows() ? p.logsumexp[block.item()][query] : -INFINITY);
      has_offset[half] = shift[half] == INFINITY;
    }

    for (int column = block.task().begin; column < block.task().end; column += Tiling::kColumns) {
      Scores scores, d_scores;
      const int d_keys = block.acquire();
      if constexpr (!kAreGemmsAsynchronous) {  // There may be only one stage.
        block.template multiply_resident<0>(d_scores, d_keys);
        block.release(d_keys);
      }
      const int keys = block.acquire();
      gemm_commit([&] { block.template multiply_resident<0>(scores, keys); });
      gemm_commit([&] {
        if (kAreGemmsAsynchronous) block.template multiply_resident<0>(d_scores, d_keys);
        block.template multiply_resident<1>(d_scores, keys, true);
      });
      gemm_wait<1>(scores);

      if (block.has_softcap()) {
        block.apply_softcap(scores);
        fence_operands(scores);
        gemm_wait<0>(d_scores);
        Warpgroup::template for_each<Scores>([&](int half, int i) {
          d_scores.at(half, i) *= fmaf(-scores.at(half, i), scores.at(half, i), 1);
        });
      }
      block.mask(scores, column, keys);
      const float scale_log2 = block.scale_log2();
      Fragment probabilities = Fragment::of([&](int half, int i) {
        return exp2_approx(fmaf(scores.at(half, i), scale_log2, -shift[half]));
      });
      fence_operands(probabilities);

      const auto find_offsets = [&] {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float sum = 0, d_sum = 0;
#pragma unroll
          for (int i = 0; i < Scores::kCount; ++i) {
            sum += probabilities.at(half, i);
            d_sum += probabilities.at(half, i) * d_scores.at(half, i);
          }
          sum = quad_sum(sum);
          d_sum = quad_sum(d_sum);
          if (has_offset[half] || sum < kNegligible) continue;
          offset[half] = p.scale * __fdividef(d_sum, sum);
          has_offset[half] = true;
        }
      };
      // Waiting only in a branch and after it keeps ptxas from waiting before the exponentials. All
      // warps must wait at the same instruction, so that branch cannot depend on a warp's rows.
      if (column == block.task().begin) {
        gemm_wait<0>(d_scores);
        find_offsets();
      }
      gemm_wait<0>(d_scores);
      if (!__all_sync(kFullMask, has_offset[0] && has_offset[1])) find_offsets();
      if (kAreGemmsAsynchronous) block.release(d_keys);
      block.release(keys);
      if (column + Tiling::kColumns == block.task().end) block.release_residents();

      const int d_values = block.acquire();
      gemm_commit([&] { block.accumulate(d_out, probabilities, d_values); }, d_out, probabilities);
      if (!kAreGemmsAsynchronous) block.release(d_values);
      Fragment weights = Fragment::of([&](int half, int i) {
        const float weight =
            probabilities.at(half, i) * fmaf(d_scores.at(half, i), p.scale, -offset[half]);
        d_row_sum[half] += weight;
        return weight;
      });
      const int values = block.acquire();
      gemm_commit([&] { block.accumulate(d_out, weights, values); }, weights);
      gemm_wait<0>(d_out, probabilities, weights);
      if (kAreGemmsAsynchronous) block.release(d_values);
      block.release(values);
    }

    const Position at = block.item();
    const int head = block.task().head;
    const T* outs[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      d_row_sum[half] = quad_sum(d_row_sum[half]);
      if (p.sinks) {
        const float probability = exp2_approx(p.sinks[at][head] * kLog2E - shift[half]);
        d_row_sum[half] +=
            weighted(probability, (p.d_sinks ? p.d_sinks[at][head] : 0) - offset[half]);
      }
      const int64_t query = min(block.row(half), block.rows() - 1);
      outs[half] = p.out[at] + (query * p.heads + head) * p.value_width + Scores::first_column();
    }
    Values<Pack<T, 2>, kWidth / 8> out[2];
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      out[i % 2][i / 2] = load<2>(outs[i % 2] + (i / 2 * 8 < p.value_width ? i / 2 * 8 : 0));
    }
    block.flag_for_repair(
        block.template store<kWidth>(p.d_out, p.value_width, [&](int half, int i) {
          return d_out.at(half, i) - d_row_sum[half] * out[half][i / 2].values()[i % 2];
        }));
  }
};

template <class Config>
constexpr Block kFlashTangentBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_tangent(const PassOperands<typename Config::T>& p) {
  run_pass<Config, TangentTasks>(p);
}

}  // namespace jaxkern::attention
