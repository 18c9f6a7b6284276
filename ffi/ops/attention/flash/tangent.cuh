// Attention's tangent, in the block of block.cuh. O and the logsumexp are given, so it takes five
// GEMMs. The exponentials overlap the two of dS, and the product P dZ overlaps P dV.
//
// The mean of dZ over a row's first tile is subtracted from dZ. The exact result is the same, but
// P dZ is rounded to 16 bits, and an offset common to all keys would cancel only after that.
#pragma once

#include "ops/attention/flash/modified.cuh"

namespace jaxkern::attention {

// A tile whose probabilities sum to less adds nothing, and has no mean to speak of.
constexpr float kNegligibleProbability = 1e-20f;

// Turns the products into probabilities, and their tangents into dZ.
template <class Tiling, class Scores>
__device__ void modify_tangents(const Consumer<Tiling>& block, const Step<Tiling>& step,
                                const StepScores<Tiling>& modified, const Logsumexp (&totals)[2],
                                Scores& products, Scores& d_scores) {
  const auto& p = block.operands.problem;
  const HeadScales scales = block.scales();
  const float inverse_weights = __fdividef(1, scales.weights);
  const BiasTile<Tiling, Tiling::kHasBiasTangent> d_bias(p.tangents.bias, block, step);
  const ItemScores<Tiling> item_scores(p, block.task().item);
  modified.for_each(products, [&](int half, int i, const Score<Tiling>& z) {
    const float product = products.at(half, i);
    const float weight = probability_if_visible(product, z.value, totals[half]);
    float d_x = scales.d_products * d_scores.at(half, i);
    if (Tiling::kHasScales) d_x = fmaf(scales.d_scale, product, d_x);
    const float direct = inverse_weights * item_scores.direct_tangent(z, d_bias.at(half, i));
    d_scores.at(half, i) = weight == 0 ? 0 : fmaf(z.slope, d_x, direct);
    products.at(half, i) = weight;
  });
}

template <class Tiling>
__device__ void tangent_task(const AttentionOf<Tiling>& p, Consumer<Tiling>& block) {
  using Scores = typename Consumer<Tiling>::Scores;
  using Fragment = typename Consumer<Tiling>::Fragment;
  constexpr int kWidth = kTileSize * Tiling::kValueTiles;
  const int head = block.task().head;
  const float to_d_z = Tiling::kIsModified ? 1 : block.scales().d_products;
  Accumulator<kWidth> d_out = {};
  RowValues d_row_sum = {}, offset = {};
  Logsumexp totals[2];  // Each high part is as shift_for gives it.
  bool has_offset[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    totals[half] = load_logsumexp(p, block.item(), head, block.row(half));
    totals[half].high = shift_for<Tiling::kIsModified>(totals[half]);
    has_offset[half] = totals[half].high == INFINITY;
  }

  for (int position = block.task().begin; position < block.task().end;
       position += Tiling::kColumns) {
    Scores scores, d_scores;
    const Stage d_keys = block.acquire();
    if constexpr (!Tiling::kOverlapsGemms) block.template multiply_and_release<0>(d_scores, d_keys);
    const Stage keys = block.acquire();
    gemm_commit([&] { block.template multiply_resident<0>(scores, keys); });
    gemm_commit([&] {
      if (Tiling::kOverlapsGemms) block.template multiply_resident<0>(d_scores, d_keys);
      block.template multiply_resident<1>(d_scores, keys, true);
    });
    const Step<Tiling> step = block.step_at(position, head);
    // The stage is released before these are needed.
    Values<uint32_t, Tiling::kColumnTiles> kept = {};
    const auto dropout = block.dropout(step, keys);
    for_each<Scores>([&](int half, int i) {
      constexpr int kCount = Consumer<Tiling>::kElementsPerTile;
      kept[i / kCount] |= uint32_t{dropout(half, i)} << bit_of_element(half, i % kCount);
    });
    const auto if_kept = [&](int half, int i, float x) {
      return !Tiling::kHasDropout || block.has_bit(kept, half, i) ? x : 0;
    };
    const StepScores modified(block, step);
    gemm_wait<1>(scores);

    if constexpr (Tiling::kHasSoftcap) {
      block.apply_softcap(scores);
      fence_operands(scores);
      gemm_wait<0>(d_scores);
      for_each<Scores>([&](int half, int i) {
        d_scores.at(half, i) *= fmaf(-scores.at(half, i), scores.at(half, i), 1);
      });
    }
    block.mask(scores, step, keys);
    Fragment probabilities;
    if constexpr (Tiling::kIsModified) {
      gemm_wait<0>(d_scores);
      modify_tangents(block, step, modified, totals, scores, d_scores);
      probabilities = Fragment::of([&](int half, int i) { return scores.at(half, i); });
    } else {
      const float scale_log2 = block.scale_log2();
      probabilities = Fragment::of([&](int half, int i) {
        return exp2_approx(fmaf(scores.at(half, i), scale_log2, -totals[half].high));
      });
    }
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
        if (has_offset[half] || sum < kNegligibleProbability) continue;
        offset[half] = to_d_z * __fdividef(d_sum, sum);
        has_offset[half] = true;
      }
    };
    // Waiting only in a branch and after it keeps ptxas from waiting before the exponentials. All
    // warps must wait at the same instruction, so that branch cannot depend on a warp's rows.
    if (position == block.task().begin) {
      gemm_wait<0>(d_scores);
      find_offsets();
    }
    gemm_wait<0>(d_scores);
    if (!__all_sync(kFullMask, has_offset[0] && has_offset[1])) find_offsets();
    if (Tiling::kOverlapsGemms) block.release(d_keys);
    block.release(keys);
    if (position + Tiling::kColumns == block.task().end) block.release_residents();

    Fragment dropped;
    if constexpr (Tiling::kHasDropout) {
      dropped = Fragment::of(
          [&](int half, int i) { return if_kept(half, i, probabilities.at(half, i)); });
    }
    Fragment& of_d_values = Tiling::kHasDropout ? dropped : probabilities;
    const Stage d_values = block.acquire();
    gemm_commit([&] { block.accumulate(d_out, of_d_values, d_values); }, d_out, of_d_values);
    if (!Tiling::kOverlapsGemms) gemm_wait<0>(d_out, of_d_values), block.release(d_values);
    Fragment weights = Fragment::of([&](int half, int i) {
      const float weight =
          probabilities.at(half, i) * fmaf(d_scores.at(half, i), to_d_z, -offset[half]);
      d_row_sum[half] += weight;
      return if_kept(half, i, weight);
    });
    const Stage values = block.acquire();
    gemm_commit([&] { block.accumulate(d_out, weights, values); }, weights);
    gemm_wait<0>(d_out, of_d_values, weights);
    if (Tiling::kOverlapsGemms) block.release(d_values);
    block.release(values);
  }

  using Result = typename Tiling::Result;
  const Position at = block.item();
  const HeadScales scales = block.scales();
  const Result* outs[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    d_row_sum[half] = quad_sum(d_row_sum[half]) * scales.weights;
    const float mean = offset[half] * scales.weights;
    if (p.sinks) {
      const float sink = p.sinks[at][head];
      const float weight = Tiling::kIsModified ? probability(sink, totals[half])
                                               : exp2_approx(sink * kLog2E - totals[half].high);
      const float d_sink = p.tangents.sinks ? p.tangents.sinks[at][head] : 0;
      d_row_sum[half] += weighted(weight, d_sink - mean);
    }
    if (p.d_logsumexp && threadIdx.x % 4 == 0 && block.row(half) < block.rows()) {
      p.d_logsumexp[at][p.query_index(head, block.row(half))] = d_row_sum[half] + mean;
    }
    const int64_t query = min(block.row(half), block.rows() - 1);
    outs[half] = p.out[at] + (query * p.heads + head) * p.value_width + Scores::first_column();
  }
  Values<Pack<Result, 2>, kWidth / 8> out[2];
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i) {
    const int column = block.slice() * kWidth + i / 2 * 8;
    out[i % 2][i / 2] = load<2>(outs[i % 2] + (column < p.value_width ? column : 0));
  }
  const float factor = scales.out * scales.weights * block.dropout_factor();
  block.flag_for_repair(
      block.template store<kWidth>(p.tangents.out, p.value_width, [&](int half, int i) {
        return factor * d_out.at(half, i) - d_row_sum[half] * out[half][i / 2].values()[i % 2];
      }));
}

template <class Config>
constexpr Block kFlashTangentBlock = kPassBlock<Config>;

template <class Config>
JAXKERN_KERNEL flash_tangent(const PassOperandsOf<Config>& operands) {
  run_pass<Config>(operands, [](const auto& p, auto& block) {
    while (block.start_task()) tangent_task(p, block);
  });
}

}  // namespace jaxkern::attention
