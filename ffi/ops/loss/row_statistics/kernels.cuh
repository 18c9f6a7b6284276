// What log-probabilities, entropy and KL divergence need of a row of float32 logits, in one read.
//
// With z = cap(logits + bias) / temperature, m its maximum and e = exp(z - m), they are m, its
// first column, sum(e) and the moment sum(e (z - m)). With a second row z', they are m, m', sum(e),
// sum(e') and the moment sum(e ((z - m) - (z' - m'))). Without one, z' is a single 0.
// A block streams a row, and each thread rescales its sums as its maxima rise.
//
// Shared memory: only the reduction's scratch.
#pragma once

#include <limits>

#include "cuda/row.cuh"

namespace jaxkern::loss {

constexpr int kStatisticsThreads = 256;

struct RowStatistics {
  float row_max, row_sum, moment, other_max, other_sum;

  // Moves the sums to maxima that are no lower.
  __device__ void rebase(float new_max, float new_other_max) {
    const float fall = row_max - new_max, other_fall = other_max - new_other_max;
    const float rescale = fast_exp(fall);
    row_sum *= rescale;
    moment = weighted(rescale, moment) + weighted(row_sum, fall - other_fall);
    other_sum *= fast_exp(other_fall);
    row_max = new_max;
    other_max = new_other_max;
  }
};

struct LogitRows {
  Batch batch;
  int width;
  float inverse_temperature, softcap;  // A softcap of 0 is none.
  Items<const float> logits, other;    // The rows of both start equally far into a pack.
  Parameter<float> bias;               // Optional, and only without `other`.
  Items<float> statistics;
  Items<int32_t> argmax;
};

template <int N>
struct LogitPacks {
  Pack<float, N> logits, other;
};

template <bool kHasOther>
__global__ void __launch_bounds__(kStatisticsThreads) row_statistics_kernel(const LogitRows p) {
  // The maxima start finite, since -inf - -inf is NaN.
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  const bool has_row = row_index() < p.batch.size();
  const Position at = p.batch.locate(has_row ? row_index() : 0);
  const float *const logits = p.logits[at], *const other = p.other[at];
  const float* const bias = p.bias.of_group<float>(at.group);
  RowStatistics own = {.row_max = kLowest, .other_max = kHasOther ? kLowest : 0};
  int argmax = 0;

  stream_row<kPackSize<float>>(
      logits, has_row ? p.width : 0,
      [&]<int N>(int column) {
        return LogitPacks<N>{load<N>(logits + column),
                             kHasOther ? load<N>(other + column) : Pack<float, N>{}};
      },
      [&]<int N>(int column, const LogitPacks<N>& packs) {
        auto z = packs.logits.values(), other_z = packs.other.values();
        float new_max = own.row_max, new_other_max = own.other_max;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (!kHasOther && p.bias) z[i] += bias[column + i];
          if (!kHasOther && p.softcap != 0) z[i] = capped_logit(z[i], p.softcap, 1 / p.softcap);
          z[i] = __fmul_rn(z[i], p.inverse_temperature);
          other_z[i] = __fmul_rn(other_z[i], p.inverse_temperature);
          // A row's ragged start comes last.
          if (z[i] > new_max || (N == 1 && z[i] == new_max && column < argmax)) argmax = column + i;
          new_max = fmaxf(new_max, z[i]);
          new_other_max = fmaxf(new_other_max, other_z[i]);
        }
        if (new_max > own.row_max || new_other_max > own.other_max)
          own.rebase(new_max, new_other_max);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float shifted = z[i] - own.row_max, other_shifted = other_z[i] - own.other_max;
          const float weight = fast_exp(shifted);
          own.row_sum += weight;
          own.moment += weighted(weight, shifted - other_shifted);
          if (kHasOther) own.other_sum += fast_exp(other_shifted);
        }
      });

  const float row_max = row_reduce_max(own.row_max);
  argmax = row_reduce(Values<int, 1>{own.row_max == row_max ? argmax : p.width}, p.width,
                      [](int a, int b) { return min(a, b); })[0];
  own.rebase(row_max, kHasOther ? row_reduce_max(own.other_max) : 0);
  const auto sums = row_reduce_sum(Values<float, 3>{own.row_sum, own.moment, own.other_sum});
  if (!has_row || threadIdx.x > 0) return;
  *reinterpret_cast<RowStatistics*>(p.statistics[at]) = {own.row_max, sums[0], sums[1],
                                                         own.other_max, kHasOther ? sums[2] : 1};
  *p.argmax[at] = argmax;
}

}  // namespace jaxkern::loss
