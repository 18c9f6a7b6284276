// The online softmax of one row, which every kernel of attention uses.
#pragma once

#include "ops/attention/problem.h"

namespace jaxkern::attention {

struct Normalizer {
  float factor;  // For the row's weighted sum of values.
  Logsumexp logsumexp;
};

// In base 2, a kernel folds log2(e) into its scale, which saves an instruction for each score.
// Otherwise the maximum is subtracted first, so scores of any size keep their differences.
template <bool kIsInBase2>
struct alignas(8) OnlineSoftmax {
  float row_max, row_sum;

  __device__ static constexpr OnlineSoftmax empty() { return {-INFINITY, 0}; }
  __device__ static float power(float x) { return exp2_approx(kIsInBase2 ? x : x * kLog2E); }

  // What scores are reduced by. A row that has seen nothing keeps weights of 0.
  __device__ float shift() const { return row_max == -INFINITY ? 0 : row_max; }
  __device__ float weight(float score) const { return power(score - shift()); }

  // Makes room for scores up to `largest`, and returns the factor for what was summed before.
  __device__ float raise(float largest) {
    const float previous = row_max;
    row_max = fmaxf(row_max, largest);
    const float rescale = weight(previous);
    row_sum *= rescale;
    return rescale;
  }

  struct Factors {
    float own, other;
  };

  // Joins the softmax of other keys, and returns the factors for the two weighted sums.
  __device__ Factors merge(OnlineSoftmax other) {
    const Factors factors = {raise(other.row_max), weight(other.row_max)};
    row_sum += factors.other * other.row_sum;
    return factors;
  }

  // A sink of -inf is none.
  __device__ Normalizer finish(float sink) const {
    OnlineSoftmax all = *this;
    const float rescale = all.merge({kIsInBase2 ? sink * kLog2E : sink, 1}).own;
    if (all.row_sum == 0) return {0, {-INFINITY, 0}};
    const float top = kIsInBase2 ? all.row_max * kLn2 : all.row_max;
    const float rest = __log2f(all.row_sum) * kLn2, high = __fadd_rn(top, rest);
    return {__fdividef(rescale, all.row_sum), {high, __fadd_rn(top, -high) + rest}};
  }
};

__device__ inline float probability(float score, Logsumexp total) {
  return exp2_approx(fmaf(score - total.high, kLog2E, -kLog2E * total.low));
}

template <class T, class R>
__device__ float sink_of(const Attention<T, R>& p, Position at, int head) {
  return p.sinks ? p.sinks[at][head] : -INFINITY;
}

template <class T, class R>
__device__ void store_logsumexp(const Attention<T, R>& p, Position at, int head, int query,
                                Logsumexp total) {
  if (p.logsumexp) p.logsumexp[at][p.query_index(head, query)] = total.high;
  if (p.logsumexp_low) p.logsumexp_low[at][p.query_index(head, query)] = total.low;
}

// A row that sees nothing gets +inf, which gives every score a probability of 0.
template <class T, class R>
__device__ Logsumexp load_logsumexp(const Attention<T, R>& p, Position at, int head, int query) {
  const int64_t index = p.query_index(head, query);
  const float high = query < p.queries() ? p.logsumexp[at][index] : -INFINITY;
  if (high == -INFINITY) return {INFINITY, 0};
  return {high == INFINITY ? NAN : high, p.logsumexp_low ? p.logsumexp_low[at][index] : 0};
}

}  // namespace jaxkern::attention
