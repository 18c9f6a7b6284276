// A depthwise causal convolution. With x[-1], x[-2], ... from `initial`,
//
//   y[t] = activation(bias + sum over lag <= max_lag[t] of weight[taps - 1 - lag] * x[t - lag])
//
// `max_lag` counts the earlier steps of the same segment. A tap beyond it is skipped, not
// multiplied by 0, so that not even a NaN crosses a boundary.
#pragma once

#include "common/batch.h"
#include "common/partial_sums.h"

namespace jaxkern::scan {

constexpr int kMaxTaps = 16;  // A GPU thread holds the window in registers.

template <class T>
struct Convolution {
  using A = Accum<T>;

  Batch batch;
  int steps, channels, taps;
  bool silu;
  Items<const T> x, initial;
  Items<const int32_t> max_lag;
  Parameter<T> weight, bias;
  Items<const T> tangent_in;  // d_x for the tangent, d_y for the gradient
  Items<T> out;               // y, d_y or d_x

  struct {
    Items<const T> initial;
    Parameter<T> weight, bias;
  } tangent;

  struct {
    Items<T> initial;
    PartialSums<A> weight, bias;
  } gradient;

  // Row t of a sequence that `before` extends into the past, or null where it has none.
  template <class U>
  JAXKERN_INLINE U* row(const Items<U>& rows, const Items<U>& before, Position at, int t) const {
    if (t >= 0) return rows && t < steps ? rows[at] + int64_t{t} * channels : nullptr;
    return before && t > -taps ? before[at] + int64_t{taps - 1 + t} * channels : nullptr;
  }

  JAXKERN_INLINE int max_lag_at(Position at, int t) const {
    const int lags = max_lag ? max_lag[at][t] : taps;
    return lags < taps ? lags : taps - 1;
  }
};

template <class A>
JAXKERN_INLINE A silu(A z) {
  return z * sigmoid(z);
}

template <class A>
JAXKERN_INLINE A silu_derivative(A z) {
  const A s = sigmoid(z);
  return s + s * (z - z * s);
}

}  // namespace jaxkern::scan
